"""Which of the code that a run folder names may be started, since anyone may have made the folder.

Its names are called with its arguments, and most libraries have a function that would then do harm.
"""

import contextlib
import functools
import importlib.machinery
import importlib.metadata
import inspect
import operator
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxgae.api.environments import import_named
from jaxgae.api.parts import KEYS
from jaxgae.config import Config
from jaxgae.core.errors import ConfigError
from jaxgae.storage.folder import RunFolder

CODE_KEYS = {"env": "env.id", **KEYS}
# What a library's class must have, to be called with a folder's arguments.
_METHODS = {"env.id": ("reset", "step"), "learner.id": ("learn",)}
_FRAMEWORKS = {"flax", "equinox", "optax"}


def check_trusted(folder: RunFolder, config: Config, keys: Iterable[str]) -> None:
    """Refuse the folder's config unless these keys may be followed. Nothing is called."""
    for key, text, module in _code_named(config, keys):
        if _reaches_into(folder, module):
            raise ConfigError(
                f"{folder.path} holds code that its {key}, {text}, would import from this "
                "directory: if you trust that code, move it out of the folder"
            )
        if not _is_trusted(key, text, module):
            raise ConfigError(
                f"the {key} of {folder.path} is {text!r}, which is not your own code. If you trust "
                f"it with the folder's arguments, add that name as a line to {_list_file()}"
            )


def remember(config: Config) -> None:
    """List what the user trains with, so that their own folders are never refused."""
    for key, text, module in _code_named(config, CODE_KEYS.values()):
        if not _is_trusted(key, text, module):
            with contextlib.suppress(OSError):  # A refusal says how to add it.
                _list_file().parent.mkdir(parents=True, exist_ok=True)
                with _list_file().open("a", encoding="utf-8") as file:
                    file.write(f"\n{text}\n")


def _code_named(config: Config, keys: Iterable[str]) -> Iterator[tuple[str, str, str]]:
    """Yield each key that imports a module, with its text and that module."""
    for key in keys:
        text = operator.attrgetter(key)(config) or ""
        match text.split(":", 2):
            case ["python" | "gymnasium", module, _] | ["pettingzoo", module]:
                yield key, text, module
            case ["pettingzoo", _, _]:
                raise ConfigError(f"{key} must have the form pettingzoo:MODULE, not {text}")


def _reaches_into(folder: RunFolder, module: str) -> bool:
    sweep, parts = RunFolder(folder.path.parent), module.split(".")
    root = (sweep if sweep.sweep_plan.exists() else folder).path.resolve()
    searched = (Path(x, *parts[:n]) for x in (".", *sys.path) for n in range(len(parts) + 1))
    suffixes = tuple(importlib.machinery.all_suffixes())
    return any(place.resolve().is_relative_to(root) for place in searched) and any(
        file.name.endswith(suffixes) or file.is_symlink() for file in root.rglob("*")
    )


def _is_trusted(key: str, text: str, module: str) -> bool:
    if os.path.isfile(_list_file()) and text in _list_file().read_text("utf-8-sig").split():
        return True
    # Importing some of these is enough to start a program.
    if module.partition(".")[0] in sys.stdlib_module_names or ".__main__" in module:
        return False
    if not text.startswith("python:"):  # The library's own name for an environment.
        return True
    found = import_named(text, key)
    # A module also holds whatever it has imported.
    home = module if isinstance(found, functools.partial) else getattr(found, "__module__", None)
    if key in _METHODS:
        fits = inspect.isclass(found) and all(hasattr(found, each) for each in _METHODS[key])
    else:
        kinds = found, *getattr(found, "__mro__", type(found).__mro__)
        fits = any(str(getattr(x, "__module__", "")).split(".")[0] in _FRAMEWORKS for x in kinds)
    return fits or _is_users(home or "builtins")


def _is_users(module: str) -> bool:
    """Whether a module was not installed, or comes from a package that was written for jaxgae."""
    package = module.partition(".")[0]
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    if {"site-packages", "dist-packages"} & {*file.parts}:
        names = importlib.metadata.packages_distributions().get(package, ())
        needs = (each for name in names for each in importlib.metadata.requires(name) or ())
        return package != "jaxgae" and any(re.match(r"jaxgae\b", each) for each in needs)
    is_pythons = file.is_relative_to(sysconfig.get_path("stdlib"))
    return not (is_pythons or package in {"jaxgae", *sys.stdlib_module_names})


def _list_file() -> Path:
    root = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(root, "jaxgae", "trusted")
