"""Noticing that a callback changed an environment in a way that training would not see."""

import hashlib
import re
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import islice
from types import ModuleType

import jax
import numpy as np

from jaxgae.adapters.simulators.driver import SimulatorDriver
from jaxgae.core.errors import TrainingError
from jaxgae.envs.driver import Driver
from jaxgae.envs.jax_driver import JaxDriver
from jaxgae.training.results import Callback, Report

# How far to look, so that an environment with a large data set costs little.
_DEPTH, _ENTRIES = 4, 10_000


def watched(callbacks: Sequence[Callback], driver: Driver) -> Sequence[Callback]:
    if callbacks and isinstance(driver, JaxDriver):
        return [*callbacks, _guard_of_a_program(driver)]
    if callbacks and isinstance(driver, SimulatorDriver) and driver.original is not None:
        return _guarded_original(callbacks, driver.original)
    return callbacks


def _guarded_original(callbacks: Sequence[Callback], simulator: object) -> list[Callback]:
    before: list[Hashable] = []

    def note(_: Report) -> None:
        before[:] = _attributes(simulator, 2)

    def compare(_: Report) -> None:
        if before != list(_attributes(simulator, 2)):
            warnings.warn(
                "a callback changed the simulator that was given as env=, but the run's other "
                "environments are copies of it: pass a factory, and change all that it makes",
                stacklevel=2,
            )

    return [note, *callbacks, compare]


def _guard_of_a_program(driver: JaxDriver) -> Callback:
    """Return a callback for after the user's. It traces anew only if an attribute has changed."""
    program, attributes = _program(driver), list(_attributes(driver.bare))

    def guard(_: Report) -> None:
        nonlocal attributes
        if list(_attributes(driver.bare)) == attributes:
            return
        if _program(driver) != program:
            raise TrainingError(
                "the environment was changed during the run, but training is compiled and would "
                "not see that. For a curriculum, change state.env_parameters on the functional "
                "core, or start a run on the new environment with start_from="
            )
        attributes = list(_attributes(driver.bare))

    return guard


def _attributes(thing: object, depth: int = _DEPTH) -> Iterator[Hashable]:
    if isinstance(thing, np.ndarray):
        yield id(thing), _digest(thing.flat[:_ENTRIES])
    elif isinstance(thing, int | float | str | np.generic):
        yield repr(thing)
    elif depth and not isinstance(thing, jax.Array | ModuleType) and not callable(thing):
        own = {**vars(type(thing)), **getattr(thing, "__dict__", {})}
        # Python's own, such as a dataclass's fields, are thousands of objects that never change.
        plain = (part for name, part in own.items() if not name.startswith("__"))
        parts = thing.values() if isinstance(thing, Mapping) else plain
        for part in islice(thing if isinstance(thing, list | tuple) else parts, _ENTRIES):
            yield from _attributes(part, depth - 1)
    else:
        yield id(thing)


def _program(driver: JaxDriver) -> list[Hashable]:
    # A new function each time, or JAX would hand back the trace that it already has.
    traced = jax.make_jaxpr(lambda key: driver.rehearse({}, key))(jax.random.key(0))
    arrays = [x for x in traced.consts if not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)]
    return [
        re.sub(r"0x[0-9a-f]+", "", str(traced)),
        *(_digest(np.asarray(array)) for array in arrays),
    ]


def _digest(array: np.ndarray) -> bytes:
    return hashlib.sha256(array.tobytes()).digest()
