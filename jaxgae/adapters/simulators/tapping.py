"""Listening in on the calls between the layers of an environment, and leaving no trace afterwards.

Gymnasium's own vectors lose two things as they batch their environments' steps. The first
environment fixes the dtype of a key of `info`, so durations 1 and 2.7 would arrive as 1 and 2. And
a final observation is not copied before the reset that may overwrite it. `tapped` puts both right.
"""

import contextlib
import copy
import numbers
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from jaxgae.core.types import Action, EnvSource


class Tap:
    """Stands in for a public method of one object, whose wrapper still sees that same object."""

    def __init__(self, layer: EnvSource, method: str) -> None:
        self.layer, self.original = layer, getattr(layer, method)
        self._method, self._was_own = method, method in vars(layer)
        layer.__dict__[method] = self

    def remove(self) -> None:
        own = self.layer.__dict__
        if own.get(self._method) is self:
            del own[self._method]
            if self._was_own:
                own[self._method] = self.original


class OwnOptions(Tap):
    """A vector takes `reset_mask` out of the options, before its wrappers have looked for it."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.original(*arguments, **{k: copy.copy(x) for k, x in keywords.items()})


@contextlib.contextmanager
def tapped(vector: VectorEnv, keys: set[str | None]) -> Iterator[None]:
    """Meanwhile, the numbers under `keys` reach the vector as floats.

    This lasts for one call, so that between calls the vector holds the user's own objects.
    """
    sources: list[Any] = []
    if isinstance(vector, SyncVectorEnv):
        sources, tap = vector.envs, _TappedEnv
    elif isinstance(vector, AsyncVectorEnv):
        sources, tap = vector.parent_pipes, _TappedPipe  # type: ignore[assignment]
    originals = list(sources)
    sources[:] = [tap(source, keys) for source in originals]
    try:
        yield
    finally:
        # A vector replaces the pipe of a worker that failed with None.
        sources[:] = [now and original for now, original in zip(sources, originals, strict=True)]


class _TappedEnv(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, keys: set[str | None]) -> None:
        super().__init__(env)
        self._keys = keys

    def reset(self, **options: Any) -> Any:
        return _with_floats(self.env.reset(**options), self._keys)

    def step(self, action: Action) -> Any:
        observation, *outcome = _with_floats(self.env.step(action), self._keys)
        return copy.deepcopy(observation) if any(outcome[1:3]) else observation, *outcome


class _TappedPipe:
    def __init__(self, pipe: Connection, keys: set[str | None]) -> None:
        self._pipe, self._keys = pipe, keys

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pipe, name)

    def recv(self) -> Any:
        result, succeeded = self._pipe.recv()
        return _with_floats(result, self._keys), succeeded


def _with_floats(result: Any, keys: set[str | None]) -> Any:
    """Convert the `info` that ends the result of a reset or a step. Any other result passes."""

    def converted(key: str, value: Any) -> Any:
        if key == "final_info" and isinstance(value, dict):
            return {name: converted(name, part) for name, part in value.items()}
        if isinstance(value, dict):
            return {name: converted(f"{key}.{name}", part) for name, part in value.items()}
        if key not in keys:
            return value
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return value.astype(float)
        return float(value) if isinstance(value, numbers.Real | np.bool_) else value

    if not (isinstance(result, tuple) and result and isinstance(result[-1], dict)):
        return result
    return *result[:-1], converted("final_info", result[-1])
