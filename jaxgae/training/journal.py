"""The record of one config's seeds: log rows, failures, and their copies on disk."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxgae.core.errors import ConfigError, TrainingError
from jaxgae.core.files import flush_to_disk
from jaxgae.learners.algorithm import Algorithm
from jaxgae.learners.state import Start, State
from jaxgae.reports import plots
from jaxgae.reports.logs import Tracker
from jaxgae.storage import checkpoints, store
from jaxgae.storage.folder import Row, RunFolder, write_json
from jaxgae.training.results import Best


@dataclasses.dataclass
class Journal:
    """`slots` are the seeds' places in the run's states, which a sweep shares among journals.

    Once they have `imitated` a rule or a log, even step 0 is worth a checkpoint.
    """

    seeds: Sequence[int]
    slots: range
    folder: RunFolder | None = None
    starts: Sequence[Start] = ()
    imitated: bool = False
    trackers: Sequence[Tracker] = ()
    rows: list[Row] = dataclasses.field(default_factory=list)
    failures: dict[int, str] = dataclasses.field(default_factory=dict)
    saved_step: int = 0
    best: dict[int, Best] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._times = {row["seed"]: row["time"] for row in self.rows}

    @property
    def seconds(self) -> float:
        return self.rows[-1]["wall_time"] if self.rows else 0.0

    @property
    def steps_per_second(self) -> float:
        """Of all that trained together, averaged over the time, however often it was resumed."""
        speeds = {row["wall_time"]: row["steps_per_second"] for row in self.rows}
        weights = np.diff([0, *speeds])
        return float(np.average([*speeds.values()], weights=weights)) if speeds else 0.0

    @property
    def has_unsaved_best(self) -> bool:
        return any(own.step > self.saved_step for own in self.best.values())

    def has_value(self, name: str) -> bool:
        return any(row.get(name) is not None for row in self.rows)

    def log(self, step: int, chunks: dict[int, Row], seconds: float, speed: float) -> list[Row]:
        """Add a row for each seed that has a summarised chunk in `chunks`, by slot."""
        timing = {"wall_time": self.seconds + seconds, "steps_per_second": speed}
        rows = []
        for seed, slot in zip(self.seeds, self.slots, strict=True):
            if chunk := dict(chunks.get(slot, {})):
                self._times[seed] = self._times.get(seed, 0.0) + chunk.pop("elapsed")
                rows.append(
                    {"step": step, "seed": seed, "time": self._times[seed], **chunk, **timing}
                )
        if self.folder:
            with self._writing():
                self.folder.summary.unlink(missing_ok=True)
                self.folder.append_metrics(rows)
        self.rows += rows
        for tracker in self.trackers:
            tracker.log(rows)
        return rows

    def save(self, step: int, algorithm: Algorithm, states: State, keep: int | None) -> None:
        if self.folder and (step > self.saved_step or self.imitated):
            with self._writing():
                flush_to_disk(self.folder.metrics)
                failures = [self.failures.get(seed) for seed in self.seeds]
                agent, discounting = algorithm.agent, algorithm.learner.discounting(states)
                taken = checkpoints.taken(step, agent, states, self.slots, failures, discounting)
                checkpoints.save(self.folder, taken)
                self.saved_step, self.imitated = step, False
                store.prune(self.folder, keep, {own.step for own in self.best.values()})

    def rewind(self, description: dict[str, Any]) -> None:
        """Make a resumed run's folder as it was at its checkpoint, but for a new config."""
        assert self.folder
        self.folder.rewind(self.saved_step, self.rows)
        write_json(self.folder.config, description)

    def prove(self) -> None:
        """Try now what will otherwise be done first at the end."""
        if self.folder:
            try:
                store.prove(self.folder)
                plots.prove()
            except ConfigError:
                raise
            except Exception as error:
                raise ConfigError(
                    f"checkpoints or plots cannot be written to {self.folder.path}: {error!r}"
                ) from error

    def plot(self) -> None:
        if self.folder and self.rows:
            with self._writing():
                plots.plot_curves(self.rows, self.folder.curves)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            assert self.folder
            raise TrainingError(
                f"cannot write to {self.folder.path}: {error}. Once that is put right, the run can "
                f"be resumed from step {self.saved_step:,}"
            ) from error
