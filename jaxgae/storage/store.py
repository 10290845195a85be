"""Named arrays and their JSON description, kept by step. What they mean is not known here."""

import hashlib
import importlib
import json
import warnings
from collections.abc import Container
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from jaxgae.core.errors import ConfigError
from jaxgae.core.files import as_json
from jaxgae.storage.folder import RunFolder

FORMAT_VERSION = 2
# Format 1 has no checksum of its files, so there the kind of error is the proof.
_LOST = FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError
_LOSS_CODES = "DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE"

Arrays = dict[str, np.ndarray]
Description = dict[str, Any]


class Damaged(Exception):
    """There is proof that a checkpoint's files are not as they were written."""


def save(folder: RunFolder, step: int, description: Description, arrays: Arrays) -> None:
    """Write `checkpoints/<step>`, which appears only once it is whole."""
    _write(folder.checkpoints / str(step), description, arrays)


def prune(folder: RunFolder, keep: int | None, spared: Container[int] = ()) -> None:
    if keep:
        _orbax().keep_newest(folder.checkpoints, keep, spared)


def prove(folder: RunFolder) -> None:
    """Write a small checkpoint and read it back, so that no run finds out at its end."""
    with folder.scratch() as scratch:
        _write(scratch / "0", {}, {"trial": np.ones(1)})
        _read(scratch / "0")


def checkpoints(folder: RunFolder) -> list[Path]:
    """Newest first."""
    return [folder.checkpoints / str(step) for step in _orbax().steps(folder.checkpoints)]


def last_good(folder: RunFolder) -> tuple[Description, Arrays]:
    """Return the newest checkpoint that is whole, with a warning for each damaged one after it."""
    problems = []
    for path in checkpoints(folder):
        try:
            checkpoint = _read(path)
        except Damaged as damage:
            problems.append(f"the checkpoint {path} is damaged ({damage})")
            continue
        except OSError as error:
            raise ConfigError(f"cannot read the checkpoint {path}: {error}") from error
        for problem in problems:
            warnings.warn(f"{problem}, so that of step {int(path.name):,} is used", stacklevel=4)
        return checkpoint
    if problems:
        raise ConfigError(
            f"{problems[0]}, and there is no good one before it: restore a copy, or train "
            f"again in a new folder"
        )
    raise ConfigError(f"{folder.path} is not a run folder with a checkpoint")


def at(folder: RunFolder, step: int) -> tuple[Description, Arrays]:
    if (path := folder.checkpoints / str(step)) not in (found := checkpoints(folder)):
        steps = ", ".join(each.name for each in reversed(found)) or "none"
        raise ConfigError(f"{folder.path} has no checkpoint of step {step}; its steps: {steps}")
    try:
        return _read(path)
    except (Damaged, OSError) as error:
        raise ConfigError(f"cannot read the checkpoint {path}: {error}") from error


def _write(path: Path, description: Description, arrays: Arrays) -> None:
    def describe(unfinished: Path) -> None:
        whole = {
            "format_version": FORMAT_VERSION,
            **description,
            "files_sha256": _files(unfinished),
        }
        whole["sha256"] = _digest(whole, arrays)
        (unfinished / "agent.json").write_text(as_json(whole), encoding="utf-8")

    try:
        _orbax().save(path, arrays, describe)
    except ValueError as error:  # So TensorStore reports what the system refuses.
        raise OSError(_first_line(error)) from error


def _read(path: Path) -> tuple[Description, Arrays]:
    """Raise Damaged only with proof, and an OSError for any other failure."""
    try:
        description = json.loads((path / "agent.json").read_bytes())
        is_newer = description["format_version"] > FORMAT_VERSION
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise Damaged(f"agent.json: {error}") from None
    if is_newer:
        version = description["format_version"]
        raise ConfigError(f"{path} has format version {version}, and needs a newer jaxgae")
    try:
        arrays = _orbax().restore(path)
    except Exception as error:  # Orbax and TensorStore raise plain Exception too.
        if written := description.get("files_sha256"):
            proved = written != _files(path)
        else:
            proved = isinstance(error, _LOST) or any(sign in str(error) for sign in _LOSS_CODES)
        raise (Damaged if proved else OSError)(_first_line(error)) from error
    expected = description.pop("sha256", None)
    if expected is not None and expected != _digest(description, arrays):
        raise Damaged("its checksum does not match")
    return description, arrays


def _files(path: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(filter(Path.is_file, (path / "arrays").rglob("*")), key=Path.as_posix):
        with file.open("rb") as opened:
            digest.update(hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()


def _digest(description: dict[str, Any], arrays: Arrays) -> str:
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(name.encode() + array.tobytes())
    return digest.hexdigest()


def _first_line(error: Exception) -> str:
    """TensorStore follows its messages with pages of detail in square brackets."""
    return str(error).partition("\n")[0].partition(" [source locations")[0] or repr(error)


def _orbax() -> ModuleType:
    try:
        return importlib.import_module("jaxgae.storage.orbax")
    except Exception as error:  # A clash of versions, as with protobuf, is seldom an ImportError.
        raise ConfigError(f"Orbax, which stores checkpoints, fails to import: {error!r}") from error
