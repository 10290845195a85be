"""Copies of the log for TensorBoard and Weights & Biases."""

import shutil
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

from jaxgae.core.errors import require
from jaxgae.storage.folder import Row

PACKAGES = {"tensorboard": "tensorboardX", "wandb": "wandb"}


class Tracker(Protocol):
    def log(self, rows: list[Row]) -> None: ...

    def close(self) -> None: ...


def open_tracker(name: str, folder: Path, config: dict[str, Any], earlier: list[Row]) -> Tracker:
    """A resumed run's `earlier` rows are logged afresh, so that none is missing or doubled."""
    tracker: Tracker = (
        _TensorBoard(folder, config) if name == "tensorboard" else _Wandb(folder, config)
    )
    tracker.log(earlier)
    return tracker


def _scalars(row: Row) -> dict[str, float]:
    return {name: x for name, x in row.items() if x is not None and name not in ("step", "seed")}


class _TensorBoard:
    """Each seed is one of TensorBoard's runs, so their curves share a chart."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        folder, library = folder / "tensorboard", require(PACKAGES["tensorboard"], "tensorboard")
        shutil.rmtree(folder, ignore_errors=True)
        seeds = range(config["seed"], config["seed"] + config["num_seeds"])
        self._writers = {
            seed: library.SummaryWriter(str(folder / f"seed_{seed}")) for seed in seeds
        }

    def log(self, rows: list[Row]) -> None:
        for row in rows:
            for name, value in _scalars(row).items():
                self._writers[row["seed"]].add_scalar(name, value, row["step"])

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()


class _Wandb:
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self._several = config["num_seeds"] > 1
        self._run = require("wandb", "wandb").init(
            dir=folder, name=folder.name, config=config, reinit="create_new"
        )

    def log(self, rows: list[Row]) -> None:
        for step, group in groupby(rows, lambda row: row["step"]):
            scalars = {
                f"{name}/seed_{row['seed']}" if self._several else name: value
                for row in group
                for name, value in _scalars(row).items()
            }
            self._run.log(scalars, step=step, commit=True)

    def close(self) -> None:
        self._run.finish()
