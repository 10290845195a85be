"""The files of a run, and the lock that keeps a second process out of them."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from jaxgae.core.errors import ConfigError

Row = dict[str, Any]

_LOCK, _PARTIAL, _UNFINISHED = ".lock", ".partial-", ".orbax-checkpoint-tmp"


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.checkpoints = self.path / "checkpoints"
        self.config = self.path / "config.json"
        self.curves = self.path / "curves.png"
        self.metrics = self.path / "metrics.jsonl"
        self.sweep_plan = self.path / "plan.json"
        self.summary = self.path / "summary.json"

    def check_unused(self) -> None:
        if "\\" in self.path.as_posix():
            raise ConfigError(f"checkpoints cannot be stored under {self.path}: it has a backslash")
        if self.path.exists() and (not self.path.is_dir() or any(self._contents())):
            remedy = ", or resume it" if self.config.is_file() else ""
            raise ConfigError(
                f"{self.path} already exists and is not empty: choose another folder{remedy}"
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The system releases the lock however the process ends."""
        lock = filelock.FileLock(self.path / _LOCK, blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise ConfigError(f"another process is writing {self.path}") from None
        except OSError as error:
            raise ConfigError(f"cannot write the run folder {self.path}: {error}") from None
        try:
            yield
        finally:
            lock.release()

    def create(self, config: dict[str, Any]) -> None:
        self.check_unused()
        write_json(self.config, config)
        self.checkpoints.mkdir()

    def abandon(self) -> None:
        """Undo `create` for a run that failed before it learned. Others' files stay."""
        for name in ("checkpoints", "metrics.jsonl", "tensorboard", "wandb", "config.json"):
            _remove(self.path / name)

    def read_config(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.config.read_text(encoding="utf-8")))
        except (FileNotFoundError, NotADirectoryError):
            if self.sweep_plan.exists():
                raise ConfigError(
                    f"{self.path} is a sweep: name one of its run folders, or finish it by "
                    "running the same sweep into it"
                ) from None
            raise ConfigError(f"{self.path} is not a run folder: it has no config.json") from None
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{self.config} is damaged: {error}") from None

    def read_metrics(self, last_step: float = float("inf")) -> list[Row]:
        """Return the rows up to a step. A line that a crash cut short, the last, is left out."""
        lines = self.metrics.read_bytes().split(b"\n")[:-1] if self.metrics.exists() else []
        rows = []
        for number, line in enumerate(lines, 1):
            try:
                if (row := json.loads(line))["step"] > last_step:
                    break
            except (KeyError, TypeError, ValueError):
                raise ConfigError(
                    f"line {number} of {self.metrics} is damaged: delete that line"
                ) from None
            rows.append(row)
        return rows

    def has_rows_after(self, rows: list[Row]) -> bool:
        return self.metrics.exists() and self.metrics.stat().st_size > len(_lines(rows))

    def append_metrics(self, rows: list[Row]) -> None:
        with self.metrics.open("a", encoding="utf-8", newline="") as file:
            file.write(_lines(rows))

    def rewind(self, step: int, rows: list[Row]) -> None:
        """Make the folder as it was at `step`. Later checkpoints are damaged, and are set aside."""
        self.checkpoints.mkdir(exist_ok=True)
        for checkpoint in self.checkpoints.iterdir():
            if checkpoint.name.isdecimal() and int(checkpoint.name) > step:
                aside = self.path / f"damaged-checkpoint-{checkpoint.name}"
                _remove(aside)
                checkpoint.rename(aside)
            elif checkpoint.suffix == _UNFINISHED:
                _remove(checkpoint)
        with replacing(self.metrics) as partial:
            partial.write_text(_lines(rows), encoding="utf-8", newline="")

    def _contents(self) -> Iterator[Path]:
        return (path for path in self.path.iterdir() if not path.name.startswith((_LOCK, _PARTIAL)))


def _lines(rows: list[Row]) -> str:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary file that becomes `path` only once it has been written whole."""
    if path.is_dir():
        raise ConfigError(f"{path} is a folder, not a file to write")
    partial = path.with_name(_PARTIAL + path.name)
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove(partial)
    try:
        yield partial
        flush_to_disk(partial)
        partial.replace(path)
    finally:
        _remove(partial)


def flush_to_disk(path: Path) -> None:
    """Make a file, or all in a folder, outlast a power cut."""
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("r+b") as opened:
            os.fsync(opened)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


def as_json(data: Any) -> str:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else repr(value)

    return json.dumps(data, indent=2, default=plain, skipkeys=True) + "\n"


def write_json(path: Path, data: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(as_json(data), encoding="utf-8")
