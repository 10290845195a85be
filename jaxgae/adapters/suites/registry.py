"""The outside libraries whose environments train by name, and recognising their objects.

Each has a module here with `make(name, **kwargs)`, and with `adapt(theirs)`, which takes whatever
the library makes and returns one of our environments. Playground is in that of brax.
"""

import contextlib
import importlib
import io
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Annotated, Any, TypeAlias

import numpy as np
from gymnasium import Space, spaces

from jaxgae.core.errors import ConfigError, nearest, require
from jaxgae.core.types import EnvSource

Theirs: TypeAlias = Annotated[Any, "an object of a library that is an optional dependency"]

# From the prefix of an id to the package that is imported.
SUITES = {
    "brax": "brax",
    "craftax": "craftax",
    "envpool": "envpool",
    "gymnax": "gymnax",
    "jaxmarl": "jaxmarl",
    "jumanji": "jumanji",
    "playground": "mujoco_playground",
}
_WITH_PARAMS = "craftax", "gymnax"
# The time limits that an environment or its `params` enforce themselves.
_LIMITS = {
    "craftax": "max_timesteps",
    "gymnax": "max_steps_in_episode",
    "jaxmarl": "max_steps",
    "jumanji": "time_limit",
}


def make(suite: str, name: str, /, **kwargs: object) -> EnvSource:
    with _quietly():
        require(SUITES[suite], suite)
    adapter = _adapter(suite)
    return (adapter.make_playground if suite == "playground" else adapter.make)(name, **kwargs)


def adapted(env: EnvSource, steps: int | None = None) -> EnvSource:
    """Return one of ours for a suite's environment or `(env, params)`, and any other as it is.

    Its time limit will not end an episode before `steps`.
    """
    parts = env if isinstance(env, tuple) and env else (env,)
    suite = _suite_of(parts[0])
    if suite is None:
        return env
    if len(parts) > 1 + (paired := suite in _WITH_PARAMS):
        form = "alone or as (env, params)" if paired else "alone"
        raise ConfigError(f"pass a {suite} environment {form}, not in a tuple of {len(parts)}")
    ours = _adapter(suite).adapt(*parts)
    if steps and (name := _LIMITS.get(suite)):
        if not paired:
            refuse_longer(ours._env, name, steps)
        elif getattr(ours.params, name, steps) < steps:
            return ours.replace(params=ours.params.replace(**{name: steps}))
    return ours


def refuse_longer(env: Theirs, name: str, steps: int | None) -> None:
    """An attribute that `env` was made with may shape its observations too, so it stays."""
    if steps and isinstance(limit := getattr(env, name, None), int) and 0 < limit < steps:
        raise ConfigError(
            f"env.max_episode_steps is {steps}, but the environment ends its episodes at {name} = "
            f"{limit}: raise that, as with env.kwargs.{name}"
        )


def check_name(library: str, name: str, known: Iterable[str]) -> None:
    if name not in (names := list(known)):
        raise ConfigError(f"{library} has no {name!r}{nearest(name, names)}")


@contextlib.contextmanager
def checked_kwargs() -> Iterator[None]:
    """Around a library's constructor, which takes `env.kwargs`."""
    try:
        yield
    except TypeError as error:
        raise ConfigError(f"env.kwargs: {error}") from error


def gymnax_space(space: Theirs) -> Space:
    """Convert a space of gymnax, or of a library that copies its classes."""
    match type(space).__name__:
        case "Discrete":
            return spaces.Discrete(int(space.n))
        case "Box":
            low, high = (
                np.full(space.shape, bound, np.float32) for bound in (space.low, space.high)
            )
            return spaces.Box(low, high)
        case "Dict":
            return spaces.Dict({key: gymnax_space(part) for key, part in space.spaces.items()})
        case "Tuple":
            return spaces.Tuple([gymnax_space(part) for part in space.spaces])
    raise ConfigError(f"{type(space).__name__} spaces are not supported")


def _suite_of(env: object) -> str | None:
    """A user's subclass counts as its library's, and so does a wrapper that forwards to gymnax."""
    if not hasattr(env, "step"):  # A library also has spaces, parameters and states.
        return None
    by_package = {package: suite for suite, package in SUITES.items()}
    for kind in type(env).__mro__:
        if suite := by_package.get(kind.__module__.partition(".")[0]):
            return suite
    # xminigrid has `default_params` too, but no spaces.
    forwards = hasattr(env, "default_params") and callable(getattr(env, "observation_space", None))
    return "gymnax" if forwards else None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """On import, JaxMARL sets both streams to the process's original ones, and then prints."""
    streams = {name: getattr(sys, name) for name in ("stdout", "stderr", "__stdout__")}
    vars(sys).update(dict.fromkeys(("stdout", "__stdout__"), io.StringIO()))
    try:
        yield
    finally:
        vars(sys).update(streams)


def _adapter(suite: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{'brax' if suite == 'playground' else suite}")
