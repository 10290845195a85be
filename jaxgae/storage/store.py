"""Named arrays and their JSON description, kept by step. What they mean is not known here."""

import hashlib
import importlib
import json
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from jaxgae.core.errors import ConfigError
from jaxgae.storage.folder import RunFolder, as_json

FORMAT_VERSION = 2

Arrays = dict[str, np.ndarray]
Description = dict[str, Any]


def save(
    folder: RunFolder, step: int, description: Description, arrays: Arrays, keep: int | None
) -> None:
    """Write `checkpoints/<step>`, which appears only once it is whole, and keep the newest."""
    description = {"format_version": FORMAT_VERSION, **description}
    description["sha256"] = _digest(description, arrays)
    orbax = _orbax()
    try:
        orbax.save(
            folder.checkpoints / str(step),
            arrays,
            lambda path: (path / "agent.json").write_text(as_json(description), encoding="utf-8"),
        )
    except ValueError as error:  # So TensorStore reports a full disk.
        raise OSError(_first_line(error)) from error
    if keep:
        orbax.keep_newest(folder.checkpoints, keep)


def checkpoints(folder: RunFolder) -> list[Path]:
    """Newest first."""
    return [folder.checkpoints / str(step) for step in _orbax().steps(folder.checkpoints)]


def last_good(folder: RunFolder) -> tuple[Description, Arrays]:
    """Return the newest checkpoint that is whole, with a warning for each newer one."""
    problems = []
    for path in checkpoints(folder):
        try:
            checkpoint = _read(path)
        except ConfigError:
            raise
        except Exception as error:  # Orbax and TensorStore raise plain Exception too.
            problems.append(f"the checkpoint {path} is damaged ({_first_line(error)})")
            continue
        for problem in problems:
            warnings.warn(f"{problem}, so that of step {int(path.name):,} is used", stacklevel=4)
        return checkpoint
    if problems:
        raise ConfigError(
            f"{problems[0]}, and there is no good one before it: restore a copy, or train "
            f"again in a new folder"
        )
    raise ConfigError(f"{folder.path} is not a run folder with a checkpoint")


def _read(path: Path) -> tuple[Description, Arrays]:
    description = json.loads((path / "agent.json").read_text(encoding="utf-8"))
    if (version := description["format_version"]) > FORMAT_VERSION:
        raise ConfigError(f"{path} has format version {version}, and needs a newer jaxgae")
    arrays = _orbax().restore(path)
    expected = description.pop("sha256", None)
    if expected is not None and expected != _digest(description, arrays):
        raise ValueError("its checksum does not match")
    return description, arrays


def _digest(description: dict[str, Any], arrays: Arrays) -> str:
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(name.encode() + array.tobytes())
    return digest.hexdigest()


def _first_line(error: Exception) -> str:
    """TensorStore follows its messages with pages of detail in square brackets."""
    return str(error).partition("\n")[0].partition(" [source locations")[0] or repr(error)


def _orbax() -> ModuleType:
    return importlib.import_module("jaxgae.storage.through_orbax")
