"""Noticing, from resets and steps that happen anyway, randomness that ignores reset's seed."""

import pickle
import random
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import jax
import numpy as np

from jaxgae.adapters.simulators.steps import Step, warn
from jaxgae.adapters.simulators.wrappers import drifts, layers
from jaxgae.core.records import is_key
from jaxgae.core.types import EnvSource

_MOST_OBJECTS, _MOST_CHILDREN = 5000, 200
_NOT_SEARCHED = type, types.ModuleType, random.SystemRandom
_GLOBALS: dict[str, Callable[[], object]] = {
    "the global np.random": np.random.get_state,
    "the global random": random.getstate,
}
_COPIES = "the environments are copies that all play the same episodes"
_REMEDY = (
    "call super().reset(seed=seed) and draw all random numbers from self.np_random, or in a SimPy "
    "model from its rng"
)


class Sources(NamedTuple):
    """A digest of each of one environment's random generators, by the way that leads to it.

    With `drifts`, a wrapper changes its observations from one reset to the next.
    """

    generators: dict[str, int]
    drifts: bool


def sources_of(envs: Sequence[EnvSource]) -> list[Sources]:
    """Describe the first few, to compare them. What they share counts for the first."""
    seen: dict[int, object] = {}
    found = [Sources(dict(_generators(env, seen)), drifts(env)) for env in envs[:3]]
    for first in found[:1]:
        first.generators.update({path: _digest(read()) for path, read in _GLOBALS.items()})
    return found


class Trial(NamedTuple):
    """What one reset gave. `sources` is empty where the environments are out of reach."""

    starts: list[np.ndarray]
    sources: list[Sources]

    @classmethod
    def of(cls, starts: Sequence[Step], sources: list[Sources]) -> "Trial":
        return cls([_numbers(start) for start in starts], sources)


class SeedCheck:
    """Judges three resets: the `first`, one with `other` seeds, and the first seeds `again`."""

    def __init__(self, first: Trial, other: Trial, again: Trial) -> None:
        self._before, self._warned = again.sources, False
        # A generator that no seed moves matters only if steps turn out to draw from it.
        self._deaf = _paths(again.sources) - _changed(other.sources, again.sources)
        self._blame(_changed(first.sources, again.sources))
        if not self._warned and not any(own.drifts for own in again.sources):
            self._compare(first.starts, again.starts)

    @property
    def undecided(self) -> bool:
        return bool(self._deaf) and not self._warned

    def around_a_step(self, before: list[Sources], after: list[Sources]) -> None:
        # Anything may draw from a global generator between two steps.
        since_reset = _changed(self._before, after) - _GLOBALS.keys()
        self._blame(self._deaf & (since_reset | _changed(before, after)))

    def _blame(self, paths: set[str]) -> None:
        if not paths:
            return
        path, self._warned = min(paths), True
        states = [own.generators[path] for own in self._before if path in own.generators]
        effect = (
            _COPIES if len(set(states)) < len(states) else "the seed does not decide the episodes"
        )
        warn(f"{effect}, because reset's seed does not reach {path}: {_REMEDY}")

    def _compare(self, first: list[np.ndarray], again: list[np.ndarray]) -> None:
        if len({start.shape for start in first + again}) > 1:
            return
        both = np.array([first, again])
        moved, varied = (both[0] != both[1]).any(0), (both != both[:, :1]).any((0, 1))
        # What moves alike in all of them may be no more than a count of episodes.
        if (moved & varied).any():
            self._warned = True
            warn(f"the same seed gave different starts, so runs may not repeat: {_REMEDY}")
        elif moved.any() and not varied.any() and len(first) > 1 and not self._before:
            warn(f"{_COPIES}, whatever their seeds. If they are meant to be random, {_REMEDY}")


def _numbers(start: Step) -> np.ndarray:
    try:
        parts = [np.ravel(x) for x in jax.tree.leaves(start.observation)]
        return np.nan_to_num(np.concatenate(parts))
    except (TypeError, ValueError):  # An observation that does not fit is reported elsewhere.
        return np.zeros(0)


def _paths(sources: list[Sources]) -> set[str]:
    return {path for own in sources for path in own.generators}


def _changed(before: list[Sources], after: list[Sources]) -> set[str]:
    return {
        path
        for old, new in zip(before, after, strict=True)
        for path, state in old.generators.items()
        if new.generators.get(path, state) != state
    }


def _generators(env: EnvSource, seen: dict[int, object]) -> Iterator[tuple[str, int]]:
    """Search attributes and containers, the nearest first, without running the user's code."""
    queue = deque((type(layer).__name__, layer) for layer in reversed(layers(env)))
    for _ in range(_MOST_OBJECTS):
        if not queue:
            return
        path, value = queue.popleft()
        if id(value) in seen or issubclass(type(value), _NOT_SEARCHED):
            continue
        seen[id(value)] = value
        if (state := _state(value)) is not None:
            yield path, _digest(state)
        elif len(queue) < _MOST_OBJECTS:
            queue.extend(islice(_children(path, value), _MOST_CHILDREN))


def _digest(state: object) -> int:
    return zlib.crc32(pickle.dumps(state))


def _state(value: EnvSource) -> object:
    if issubclass(type(value), np.random.Generator):
        return value.bit_generator.state
    if issubclass(type(value), np.random.RandomState):
        return value.get_state(legacy=False)
    if isinstance(value, jax.Array) and is_key(value):
        return jax.random.key_data(value).tolist()
    return value.getstate() if issubclass(type(value), random.Random) else None


def _children(path: str, value: EnvSource) -> Iterator[tuple[str, object]]:
    if type(value) in (list, tuple):
        return ((f"{path}[{index}]", item) for index, item in enumerate(value))
    if type(value) is dict:
        items = list(islice(value.items(), _MOST_CHILDREN))
        return ((f"{path}[{key!r}]", item) for key, item in items if type(key) in (str, int))
    try:
        own = vars(value) if type(value).__dictoffset__ else {}
    except TypeError:  # A SWIG object has room for a dict, but does not show it.
        own = {}
    return ((f"{path}.{name}", item) for name, item in list(own.items()))
