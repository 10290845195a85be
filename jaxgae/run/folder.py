"""The files of a run."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxgae.errors import ConfigError
from jaxgae.run.logs import Row


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.checkpoints = self.path / "checkpoints"
        self.curves = self.path / "curves.png"

    def check_unused(self) -> None:
        if "\\" in self.path.as_posix():
            raise ConfigError(f"checkpoints cannot be stored under {self.path}: it has a backslash")
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise ConfigError(f"{self.path} already exists and is not empty: choose another folder")

    def create(self, config: dict[str, Any]) -> None:
        self.check_unused()
        try:
            # Without exist_ok, only one of two racing runs gets the folder.
            self.checkpoints.mkdir(parents=True)
        except OSError as error:
            raise ConfigError(f"cannot create the run folder {self.path}: {error}") from None
        write_json(self.path / "config.json", config)

    def abandon(self) -> None:
        """Empty the folder of a run that failed before it learned, so that it can be used again."""
        (self.path / "config.json").unlink()
        self.checkpoints.rmdir()

    def append_metrics(self, rows: list[Row]) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row, allow_nan=False) + "\n" for row in rows)

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.path / "summary.json", summary)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` only once it has been written whole."""
    partial = path.with_name(f".partial-{path.name}")
    yield partial
    partial.replace(path)


def write_json(path: Path, data: Any) -> None:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else repr(value)

    with replacing(path) as partial:
        partial.write_text(
            json.dumps(data, indent=2, default=plain, skipkeys=True) + "\n", encoding="utf-8"
        )
