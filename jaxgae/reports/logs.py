"""A run's log: its rows, the trend that they show, and their copies for trackers."""

import math
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jaxgae.core.errors import require
from jaxgae.core.numbers import number
from jaxgae.learners.metrics import AMOUNT, COUNT, EPISODE_METRICS, WEIGHT
from jaxgae.storage.folder import Row

# What each tracker needs installed.
PACKAGES = {"tensorboard": "tensorboardX", "wandb": "wandb"}

_FEWEST_ROWS, _STANDARD_ERRORS = 12, 3
# A change counts from this share of the score, or of all that training gained if that is less.
_NOTABLE = 0.05


def summarize(metrics: dict[str, np.ndarray]) -> Row:
    """Average one seed's metrics [iterations]: totals by episode, and the rate by time."""
    row = {}
    for name, values in metrics.items():
        if name in ("fault", "stray_part") or name.startswith((AMOUNT, WEIGHT, COUNT)):
            continue
        weights = np.isfinite(values).astype(float)
        if name in EPISODE_METRICS:
            weights *= metrics["episodes"]
        amount, total = np.where(weights > 0, values, 0) @ weights, weights.sum()
        if AMOUNT + name in metrics:  # An iteration may add to one of its totals alone.
            amount, total = (metrics[own + name].sum(dtype=float) for own in (AMOUNT, WEIGHT))
        row[name] = float(amount / total) if total > 0 else math.nan
    row |= {name: int(metrics[name].sum()) for name in ("episodes", "terminations")}
    row["elapsed"] = float(metrics["elapsed"].sum(dtype=float))
    row["reward_rate"] = row["reward"] / row["duration"] if row["duration"] else math.nan
    return {name: value if math.isfinite(value) else None for name, value in row.items()}


def describe_trend(rows: Sequence[Row], can_terminate: bool = False) -> str:
    """Judge one seed's log by its last quarter, against the one before and against its start.

    `can_terminate` is whether an episode terminated in evaluation.
    """
    terminates = any(row.get("terminations", can_terminate) for row in rows)
    key, name = ("return", "return") if terminates else ("reward_rate", "reward rate")
    scores = np.array([row[key] for row in rows if row[key] is not None])
    if len(scores) < _FEWEST_ROWS:
        return f"too short to tell whether it was still improving: the log has {len(scores)} scores"
    if can_terminate and not terminates:
        return (
            "blind to how episodes end: they terminate in evaluation, but none did in training, "
            "so raise total_steps or set learner.restarts = false"
        )
    quarter = len(scores) // 4
    before, last = scores[-2 * quarter : -quarter], scores[-quarter:]
    # From neighbours, so that a steady rise does not count as noise.
    noise = np.sqrt(np.mean(np.diff(scores[-2 * quarter :]) ** 2) / 2)
    gain, change = last.mean() - scores[0], last.mean() - before.mean()
    least = max(
        _STANDARD_ERRORS * noise * np.sqrt(2 / quarter),
        _NOTABLE * min(abs(gain), abs(last.mean())),
    )
    end = number(last.mean())
    lately = f"its {name} in training went from {number(before.mean())} to {end}"
    if change > least:
        return f"still improving: {lately} in the last quarter, so raise total_steps"
    if change < -least:
        return f"getting worse: {lately} in the last quarter, so set eval.every to keep the best"
    overall = f"its {name} in training began at {number(scores[0])} and ended at {end}"
    if -gain > max(_STANDARD_ERRORS * noise, _NOTABLE * abs(scores[0])):
        return f"worse than at the start: {overall}"
    if gain <= _STANDARD_ERRORS * noise:
        return f"no clear improvement at any time: {overall}"
    return f"no longer improving: {overall}, and had levelled off by the last quarter"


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
        self._writers = {}
        for seed in range(config["seed"], config["seed"] + config["num_seeds"]):
            place = folder / f"seed_{seed}"
            # Stored runs may lack the suffix, which tells our events from a user's.
            for stale in [*place.glob("events.*.jaxgae")] or place.glob("events.out.tfevents.*"):
                stale.unlink()
            self._writers[seed] = library.SummaryWriter(str(place), filename_suffix=".jaxgae")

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
