"""Noticing readings, such as Unix times, whose differences are too fine for float32."""

import contextlib
from collections.abc import Sequence
from itertools import compress

import jax
import numpy as np
from gymnasium.spaces import Box

from jaxgae.adapters.simulators.steps import Step, warn
from jaxgae.core import spaces
from jaxgae.core.spec import Spec
from jaxgae.core.types import Observation

# A reading needs this many float32 values between its least and its greatest.
_LEAST_LEVELS = 32
# A smaller relative spread is the rounding error of a constant.
_JITTER = 1e-14


class PrecisionCheck:
    """Follows the range of each reading that is wider than float32, as the simulator gave it."""

    def __init__(self, spec: Spec) -> None:
        self._space = spec.observation_space
        self._ranges: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def add(self, steps: Sequence[Step]) -> None:
        seen: list[Observation] = []
        for step in steps:
            present = step.attendance and step.attendance[0]
            seen += [step.observation] if present is None else compress(step.observation, present)
        # An observation that does not fit is reported elsewhere.
        with contextlib.suppress(TypeError, ValueError):
            for index, (leaf, *values) in enumerate(spaces.leaves(self._space, *seen)):
                if isinstance(leaf, Box) and np.dtype(leaf.dtype).itemsize > 2 and values:
                    given = np.array(values)
                    if given.dtype != np.float32:
                        given = given.astype(float).reshape(len(values), *leaf.shape)
                        given = np.concatenate([given, self._ranges.get(index, given[:0])])
                        self._ranges[index] = given.min(0), given.max(0)

    def judge(self) -> None:
        numbers = iter(range(len(spaces.leaves(self._space))))
        tree = spaces.map_leaves(lambda _: next(numbers), self._space)
        for path, index in jax.tree.leaves_with_path(tree):
            if index not in self._ranges:
                continue
            low, high = map(np.asarray, self._ranges[index])
            with np.errstate(all="ignore"):
                size, spread = np.maximum(abs(low), abs(high)), high - low
                gap = np.spacing(size.astype(np.float32))
                lost = (spread > _JITTER * size) & (spread < _LEAST_LEVELS * gap)
            for place in map(tuple, np.argwhere(lost)[:1].tolist()):
                warn(
                    f"observation{jax.tree_util.keystr(path)}{list(place) or ''} is near "
                    f"{high[place]:.3g} and varies by {spread[place]:.3g}, but training uses "
                    f"float32, whose values there are {gap[place]:.3g} apart: subtract a fixed "
                    "offset in the environment"
                )
