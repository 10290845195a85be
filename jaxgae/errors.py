"""Errors that the command line shows as one message, without a traceback."""

import importlib
from typing import Any


class ConfigError(ValueError):
    """The settings, the environment or the run folder cannot be used as given."""


class TrainingError(RuntimeError):
    """A run met data on which it cannot continue."""


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(f"{error.name} is not installed: pip install 'jaxgae[{extra}]'") from None
