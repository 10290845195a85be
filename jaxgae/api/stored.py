"""A config on its way into a run folder, and out again."""

import importlib.metadata
import platform
from typing import Any

import jax

from jaxgae.config import Config, load_config
from jaxgae.errors import ConfigError
from jaxgae.run.checkpoints import FORMAT_VERSION

_PACKAGES = ("jaxgae", "jax", "flax", "optax", "orbax-checkpoint", "gymnasium", "numpy")


def describe(config: Config, own_env: bool, own_transform: bool) -> dict[str, Any]:
    """Return the content of config.json."""
    settings = config.model_dump()
    if own_env:
        settings["env"]["id"] = None
    versions = {name: _version(name) for name in _PACKAGES}
    return {
        "format_version": FORMAT_VERSION,
        **settings,
        "own_transform": own_transform,
        "unstored_kwargs": [key for key, value in config.env.kwargs.items() if not _is_data(value)],
        "versions": {"python": platform.python_version(), **versions},
        "device": jax.devices()[0].device_kind,
        "num_devices": jax.device_count(),
    }


def stored_config(stored: dict[str, Any], *overrides: str, has_env: bool = False) -> Config:
    """Return the config in a config.json, which must name the environment unless `has_env`."""
    if stored.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise ConfigError(
            f"this run has format version {stored['format_version']}, and needs a newer jaxgae"
        )
    config = load_config(
        {key: stored[key] for key in Config.model_fields if key in stored}, overrides
    )
    if unstored := stored.get("unstored_kwargs"):
        if not has_env:
            raise ConfigError(
                f"env.kwargs.{unstored[0]} was a Python object, which a run folder cannot hold: "
                "pass the finished environment as env= from Python"
            )
        return load_config(config, ["env.kwargs={}"])
    if config.env.id is None and not has_env:
        raise ConfigError("this run's environment was given as env=: pass it again from Python")
    return config


def _is_data(value: Any) -> bool:
    """Whether JSON gives the value back, but for tuples and arrays becoming lists."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_data(part) for key, part in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return value is None or isinstance(value, str | int | float) or hasattr(value, "tolist")


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
