"""A config on its way into a run folder, and out again."""

import functools
import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxgae.api.environments import is_factory
from jaxgae.config import Config, ConfigSource
from jaxgae.config.sources import read_settings, with_defaults
from jaxgae.core.errors import ConfigError
from jaxgae.core.types import EnvSource
from jaxgae.storage.store import FORMAT_VERSION
from jaxgae.training import resources

_PACKAGES = ("jaxgae", "jax", "flax", "optax", "orbax-checkpoint", "gymnasium", "numpy")
_EARLIER_DEFAULTS = {
    "total_steps": 500_000,
    "env.num_envs": 4,
    "time.lam": 0.95,
    "time.center_rewards": False,
    "learner.rollout_steps": 128,
    "learner.epochs": 4,
    "learner.minibatches": 4,
    "learner.learning_rate": 2.5e-4,
    "learner.entropy_weight": 0.01,
    "learner.entropy_schedule": "constant",
    "network.activation": "tanh",
}
_EARLIER_A2C_DEFAULTS = {
    "learner.rollout_steps": 16,
    "learner.epochs": 1,
    "learner.minibatches": 1,
    "learner.learning_rate": 1e-3,
}


def describe(config: Config, given: list[str]) -> dict[str, Any]:
    """Return the content of config.json. `given` are the parts that came as objects."""
    versions = {name: _version(name) for name in _PACKAGES}
    return {
        "format_version": FORMAT_VERSION,
        **config.model_dump(),
        "given_parts": given,
        "kwargs_types": _types(config.env.kwargs),
        "directory": os.getcwd(),
        "versions": {"python": platform.python_version(), **versions},
        "device": jax.devices()[0].device_kind,
        "num_devices": jax.device_count(),
        "num_cores": resources.cores(),
    }


def stored_config(stored: dict[str, Any], *overrides: str, env: EnvSource = None) -> Config:
    """Return the config in a config.json, which must name the environment unless `env` does."""
    if stored.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise ConfigError(
            f"this run has format version {stored['format_version']}, and needs a newer jaxgae"
        )
    settings = {key: stored[key] for key in Config.model_fields if key in stored}
    if "restarts" not in settings["learner"]:
        settings = _upgraded(settings)
    if "directory" not in stored and not settings["env"].get("duration_key"):
        # Its release did not look through `info` for time, and it must go on as it began.
        settings["env"] = {**settings["env"], "duration_key": ""}
    if "kwargs_types" in stored:
        try:
            kwargs = _typed(settings["env"]["kwargs"], stored["kwargs_types"])
        except _NotData as error:
            if env is None or isinstance(env, str) or is_factory(env):
                raise ConfigError(
                    f"env.kwargs held a {error}, which a run folder cannot store: pass the "
                    "finished environment, not a factory, as env= from Python"
                ) from None
            kwargs = {}
        settings["env"] = {**settings["env"], "kwargs": kwargs}
    return runnable(Config.load(anchored(settings, stored.get("directory")), *overrides), env)


def anchored(config: ConfigSource, directory: str | None) -> dict[str, Any]:
    """Return settings whose relative paths lead where they did in the run's `directory`.

    Where they lead nowhere, the project has moved, and they stay relative.
    """

    def anchor(value: Any) -> Any:
        if type(value) is dict:
            return {key: anchor(part) for key, part in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(anchor, value))
        if not (directory and isinstance(value, str | Path)):
            return value
        # A bare word such as "train" may well be a folder's name by chance.
        is_path = isinstance(value, Path) or os.path.dirname(value)
        path = os.path.join(directory, value)
        return type(value)(path) if (os.path.exists if is_path else os.path.isfile)(path) else value

    settings = read_settings(config)
    if directory != os.getcwd():
        settings["start_from"] = anchor(settings.get("start_from"))
        settings["env"]["kwargs"] = anchor(settings["env"].get("kwargs", {}))
    return settings


def runnable(config: Config, env: EnvSource) -> Config:
    if config.env.id is None and env is None:
        raise ConfigError(
            "this run's environment was given as env=: pass it again from Python. To score the run "
            "with a command, name it as env.id=python:MODULE:FACTORY"
        )
    if isinstance(env, tuple) or (hasattr(env, "step") and not is_factory(env)):
        return Config.load(config, "env.kwargs=null")  # It stands for what they made.
    return config


def given_parts(stored: dict[str, Any]) -> list[str]:
    """Return the keywords that a run was given as objects. Format 1 knew only of a transform."""
    return stored.get("given_parts", ["transform"] if stored.get("own_transform") else [])


def with_earlier_defaults(source: ConfigSource) -> Config:
    """Read a config as the releases did whose defaults were the same for every environment."""
    time, settings = Config.load(source).time, read_settings(source)
    if settings.get("algorithm") == "a2c":
        settings = with_defaults(settings, _EARLIER_A2C_DEFAULTS)
    unit = {"time.lam_per": "decision" if time.horizon_decisions else "time"}
    discount = {} if time.has_discount else {"time.gamma": 0.99}
    return Config.checked(_upgraded(with_defaults(settings, _EARLIER_DEFAULTS | unit | discount)))


def _upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """A run from before these keys did without them, and centred with no discount for a rate."""
    keys = "learner.restarts", "learner.common_noise", "network.compress"
    settings = with_defaults(settings, dict.fromkeys(keys, False))
    time = settings["time"]
    if time["center_rewards"] and (time.get("gamma") == 1 or time.get("discount_rate") == 0):
        time["objective"] = "average"
    return settings


class _NotData(Exception):
    pass


def _types(value: Any) -> list[Any] | None:
    """Record what JSON forgets: it turns tuples and arrays into lists, and objects into text."""
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return ["dict", {key: _types(part) for key, part in value.items()}]
    if type(value) in (list, tuple):
        return [type(value).__name__, list(map(_types, value))]
    if isinstance(value, Path):
        return ["path", str(value)]
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype.kind in "biuf":
        return ["jax" if isinstance(value, jax.Array) else "numpy", str(value.dtype)]
    return (
        None
        if type(value) in (type(None), str, bool, int, float)
        else ["object", type(value).__name__]
    )


def _typed(value: Any, types: list[Any] | None) -> Any:
    match types:
        case None:
            return value
        case ["dict", parts]:
            return {key: _typed(part, parts.get(key)) for key, part in value.items()}
        case ["list" | "tuple" as kind, parts]:
            return (list if kind == "list" else tuple)(map(_typed, value, parts))
        case ["path", text]:
            return Path(text)
        case ["numpy", dtype]:
            return np.array(value, dtype)[()]
        case ["jax", dtype]:
            return jax.numpy.array(value, dtype)
    raise _NotData(types[1])


@functools.cache
def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
