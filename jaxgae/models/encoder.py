"""Turning raw observations into a model's inputs."""

import math
import warnings
from collections.abc import Mapping
from itertools import compress

import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from jaxgae.core import spaces
from jaxgae.core.errors import ConfigError
from jaxgae.core.types import Features, Flags, Observation
from jaxgae.models.architecture import Architecture
from jaxgae.models.categorical import one_hot
from jaxgae.models.counts import encode_counts
from jaxgae.models.moments import Moments

_LEAST_IMAGE_SIDE = 8
_FEWEST_VALUES = 4


class Encoder:
    """All boxes but images of bytes share one vector of statistics, however many they are."""

    def __init__(self, space: Space, architecture: Architecture) -> None:
        self._space, self._unit_free = space, architecture.conventions.unit_free
        self._compress = architecture.compress
        leaves = [leaf for (leaf,) in spaces.leaves(space)]
        self.layouts = architecture.images or tuple(map(_usual_layout, leaves))
        self._counted = [name in architecture.counts for name, _ in spaces.named_leaves(space)]
        self._measured = [
            architecture.normalize_observations
            and not counted
            and isinstance(leaf, Box)
            and (layout == "flat" or leaf.dtype != np.uint8)
            for leaf, layout, counted in zip(leaves, self.layouts, self._counted, strict=True)
        ]
        pairs = zip(leaves, self._measured, strict=True)
        self._sizes = [math.prod(leaf.shape) for leaf, measured in pairs if measured]

    def initial_statistics(self) -> Moments | None:
        zeros = jnp.zeros(sum(self._sizes), jnp.float32)
        return Moments(mean=zeros, variance=zeros + 1, batches=jnp.int32(0)) if zeros.size else None

    def provisional(
        self, statistics: Moments | None, seen: Observation, where: Flags
    ) -> Moments | None:
        """Return statistics for the first rollout alone, so that even that one has no unit."""
        if statistics is None or not self._unit_free:
            return statistics
        first = statistics.update(self._joined(seen), None if where is None else where.ravel())
        return first.replace(batches=statistics.batches)

    def updated(
        self, statistics: Moments | None, seen: Observation, where: Flags
    ) -> Moments | None:
        if statistics is None:
            return None
        rows, where = self._joined(seen), None if where is None else where.ravel()
        if self._unit_free:
            rows = statistics.without_outliers(rows, where)
        return statistics.update(rows, where)

    def warn_if_coarse(self, statistics: Moments | None) -> None:
        """Name a part so large that float32 skips whole numbers, if it has hardly varied."""
        if statistics is None:
            return
        size, spread = np.abs(statistics.mean), np.sqrt(np.asarray(statistics.variance))
        names = compress((name for name, _ in spaces.named_leaves(self._space)), self._measured)
        coarse = (size > 2**24) & (spread < _FEWEST_VALUES * np.spacing(size))
        for name in dict.fromkeys(np.repeat([*names], self._sizes)[coarse].tolist()):
            warnings.warn(
                f"{spaces.part(name)} is large and has hardly varied, so float32 may have lost its "
                "differences: subtract a fixed offset in the environment",
                stacklevel=2,
            )

    def real_rows(self, seen: Observation) -> tuple[Flags, ...]:
        """There are no sets here, and so no rows."""
        return ()

    def chosen_row(self, encoded: Observation, choice: Features) -> list[Features]:
        return []

    def __call__(self, statistics: Moments | None, seen: Observation) -> Observation:
        """Encode a batch as float32, keeping the space's tree. All batch axes merge into N.

        Images become [N, height, width, channels], in [0, 1] if they are bytes. Other boxes are
        normalised and keep their shape, and discrete leaves become one-hot vectors [N, F].
        """
        normalized = []
        if statistics is not None:
            scores = statistics.normalize(self._joined(seen), self._unit_free)
            if self._compress:
                # Finer near the mean, and tame in the rare states where a policy can only guess.
                scores = jnp.arcsinh(scores)
            normalized = jnp.split(scores, np.cumsum(self._sizes)[:-1], axis=-1)
        parts, kinds = (
            iter(normalized),
            zip(self.layouts, self._measured, self._counted, strict=True),
        )

        def encode(leaf: spaces.Leaf, rows: Features) -> Features:
            layout, measured, counted = next(kinds)
            if not isinstance(leaf, Box):
                return one_hot(rows.reshape(-1, math.prod(leaf.shape)), *spaces.categories(leaf))
            rows = next(parts, rows) if measured else rows
            rows = rows.reshape(-1, *leaf.shape).astype(jnp.float32)
            if counted:
                return encode_counts(rows)
            if layout != "flat" and leaf.dtype == np.uint8:
                rows = rows / max(int(leaf.high.max()), 1)
            return jnp.moveaxis(rows, 1, -1) if layout == "channels_first" else rows

        return spaces.map_leaves(encode, self._space, seen)

    def _joined(self, seen: Observation) -> Features:
        parts = zip(spaces.leaves(self._space, seen), self._measured, strict=True)
        columns = [rows.reshape(-1, math.prod(leaf.shape)) for (leaf, rows), own in parts if own]
        return jnp.concatenate(columns, axis=-1, dtype=jnp.float32)


def image_layouts(
    space: Space, setting: str | Mapping[str, str] | None, warn: bool
) -> tuple[str, ...]:
    """Return each leaf's layout. `setting` is for all boxes of three axes, or for some by name."""
    leaves = spaces.named_leaves(space)
    possible = [name for name, leaf in leaves if isinstance(leaf, Box) and len(leaf.shape) == 3]
    chosen = dict.fromkeys(possible, setting) if isinstance(setting, str) else dict(setting or {})
    if unknown := chosen.keys() - set(possible):
        raise ConfigError(
            f"network.images names {min(unknown)!r}, but the observation's boxes with three axes "
            f"are {possible}"
        )
    for name, leaf in leaves:
        looks_like_one = name in possible and sorted(leaf.shape)[1] >= _LEAST_IMAGE_SIDE
        if (
            warn
            and looks_like_one
            and name not in {*chosen, "action_mask"}
            and leaf.dtype != np.uint8
        ):
            warnings.warn(
                f"{spaces.part(name)} has the shape of an image, {leaf.shape}, but is flattened as "
                'it is not uint8. Set network.images to "channels_last", "channels_first" or '
                '"flat"',
                stacklevel=2,
            )
    return tuple(chosen.get(name) or _usual_layout(leaf) for name, leaf in leaves)


def _usual_layout(leaf: spaces.Leaf) -> str:
    if not (isinstance(leaf, Box) and leaf.dtype == np.uint8 and len(leaf.shape) == 3):
        return "flat"
    return "channels_first" if leaf.shape[0] < min(leaf.shape[1:]) else "channels_last"
