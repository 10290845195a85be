"""The files of a run, and the lock that keeps a second process out of them."""

import contextlib
import itertools
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from jaxgae.core.errors import ConfigError
from jaxgae.core.files import PARTIAL, as_json, local, remove, replacing

Row = dict[str, Any]

_IN_EVERY_ROW = {"step", "seed", "time", "wall_time", "steps_per_second"}
_LOCK, _UNFINISHED = ".lock", ".orbax-checkpoint-tmp"


class RunFolder:
    """With `in_held_sweep`, this process holds the lock of the sweep around the folder."""

    def __init__(self, path: str | os.PathLike[str], in_held_sweep: bool = False) -> None:
        self.path, self._in_held_sweep = local(path).expanduser().absolute(), in_held_sweep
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
        if self._in_held_sweep and not self.config.exists():
            yield  # A lock for each of a sweep's new folders would use up the file handles.
            return
        if not self._in_held_sweep and (sweep := RunFolder(self.path.parent)).sweep_plan.exists():
            with sweep.locked():
                pass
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

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=self.path) as path:
            yield Path(path)

    def create(self, config: dict[str, Any]) -> None:
        self.check_unused()
        write_json(self.config, config)
        self.checkpoints.mkdir()

    def abandon(self) -> None:
        """Undo `create` for a run that failed before it learned. Others' files stay."""
        for name in ("checkpoints", "metrics.jsonl", "tensorboard", "wandb", "config.json"):
            remove(self.path / name)

    def read_config(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.config.read_bytes()))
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
        rows, lines = [], self._log_lines()
        for number, line in lines.items():
            try:
                row = json.loads(line)
                if row["step"] > last_step:
                    break
                fault = f"lacks {min(lost)!r}" if (lost := _IN_EVERY_ROW - row.keys()) else None
            except (KeyError, TypeError, ValueError):
                if not line.endswith(b"\n"):
                    break
                fault = "is damaged"
            if fault:
                raise ConfigError(f"line {number} of {self.metrics} {fault}: delete that line")
            rows.append(row)
        return rows

    def has_rows_after(self, rows: list[Row]) -> bool:
        return len(self._log_lines()) > len(rows)

    def append_metrics(self, rows: list[Row]) -> None:
        with self.metrics.open("a", encoding="utf-8", newline="") as file:
            file.write(_lines(rows))

    def rewind(self, step: int, rows: list[Row]) -> None:
        """Make the folder as it was at `step`. Later checkpoints are damaged, and are set aside."""
        self.checkpoints.mkdir(exist_ok=True)
        for checkpoint in self.checkpoints.iterdir():
            if checkpoint.name.isdecimal() and int(checkpoint.name) > step:
                name = self.path / f"damaged-checkpoint-{checkpoint.name}"
                copies = (name.with_name(f"{name.name}-{count}") for count in itertools.count(2))
                checkpoint.rename(
                    next(x for x in itertools.chain([name], copies) if not x.exists())
                )
            elif checkpoint.suffix == _UNFINISHED:
                remove(checkpoint)
        with replacing(self.metrics, through_link=False) as partial:
            partial.write_text(_lines(rows), encoding="utf-8", newline="")

    def _log_lines(self) -> dict[int, bytes]:
        lines = self.metrics.read_bytes().splitlines(keepends=True) if self.metrics.exists() else []
        return {number: line for number, line in enumerate(lines, 1) if line.strip()}

    def _contents(self) -> Iterator[Path]:
        return (path for path in self.path.iterdir() if not path.name.startswith((_LOCK, PARTIAL)))


def _lines(rows: list[Row]) -> str:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows)


def write_json(path: Path, data: Any) -> None:
    with replacing(path, through_link=False) as partial:
        partial.write_text(as_json(data), encoding="utf-8")
