"""A brax environment as one of ours."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np

from jaxgae.adapters.suites import playground
from jaxgae.adapters.suites.brax_wrappers import Episodes, without_training_wrappers
from jaxgae.adapters.suites.foreign import Theirs, check_name, checked_kwargs
from jaxgae.adapters.suites.physics import FromPhysics
from jaxgae.core.errors import ConfigError, require
from jaxgae.core.types import EnvState, Key

# A bare environment has no time limit. This is that of `brax.envs.create`.
_USUAL = Episodes(length=1000, repeat=1)
_BACKENDS = ("generalized", "mjx", "positional", "spring")


def make(name: str, /, **kwargs: Any) -> Theirs:
    """`kwargs` are those of `brax.envs.create`."""
    envs = require("brax.envs", "brax")
    check_name("brax", name, envs._envs)
    if "backend" in kwargs:
        check_name("brax", kwargs["backend"], _BACKENDS)
    try:
        with checked_kwargs():
            return envs.create(name, **kwargs)
    except ConfigError:
        raise
    except ValueError as error:
        raise ConfigError(f"brax cannot make {name}: {error}") from error


def adapt(env: Theirs) -> FromPhysics:
    bare, episodes = without_training_wrappers(env)
    if playground.is_theirs(bare):
        return playground.adapt(env)
    if not isinstance(bare, require("brax.envs", "brax").Env):
        raise ConfigError(f"{type(bare).__name__} is no brax.envs.Env: pass the one that it wraps")
    with _clashes_explained():
        return FromPhysics(bare, (episodes or _USUAL).checked(), functools.partial(_reset, bare))


@contextlib.contextmanager
def _clashes_explained() -> Iterator[None]:
    """brax no longer maintains its own backends, and newer MuJoCo and JAX break parts of them."""
    try:
        yield
    except AttributeError as error:
        if not type(error.obj).__module__.startswith("mujoco"):
            raise
        raise ConfigError(
            f"this brax backend does not work with mujoco {require('mujoco', 'brax').__version__} "
            f"({error}): try backend=\"mjx\", or pip install 'mujoco==3.6.*' 'mujoco-mjx==3.6.*'"
        ) from error
    except TypeError as error:
        if "'a_min'" not in str(error):
            raise
        raise ConfigError(
            f"this environment does not work with JAX {jax.__version__} ({error}). If it is "
            "brax's swimmer, whose fluid forces make that call, use playground:SwimmerSwimmer6"
        ) from error


def _reset(env: Theirs, key: Key) -> EnvState:
    """brax 0.14 checks a model for a feature that newer MuJoCo lacks, and crashes on its absence.

    Its physics never reads that field, so the check is shown a model that passes.
    """
    mjcf = require("brax.io.mjcf", "brax")
    validate = mjcf.validate_model
    with mock.patch.object(mjcf, "validate_model", lambda model: validate(_WithSolmix(model))):
        return env.reset(key)


class _WithSolmix:
    def __init__(self, model: Theirs) -> None:
        self._model = model
        self.geom_solmix = getattr(model, "geom_solmix", np.ones(1))

    def __getattr__(self, name: str) -> Theirs:
        return getattr(self._model, name)
