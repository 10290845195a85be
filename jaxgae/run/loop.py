"""The host loop: compiled chunks, with checks, logs, callbacks and checkpoints between them."""

import dataclasses
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxgae.learn.algorithm import Algorithm, TrainState
from jaxgae.run import checkpoints, diagnostics
from jaxgae.run.evaluation import Evaluator
from jaxgae.run.folder import RunFolder
from jaxgae.run.host_runner import HostRunner
from jaxgae.run.logs import Row, summarize
from jaxgae.run.plots import plot_curves
from jaxgae.run.policy import Policy
from jaxgae.run.progress import progress_display
from jaxgae.run.runner import Runner, seed_state


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """A run so far, as a callback sees it. `metrics` is the log: a row per seed and chunk."""

    steps: int
    metrics: list[Row] = dataclasses.field(repr=False)
    _algorithm: Algorithm = dataclasses.field(repr=False)
    _states: TrainState = dataclasses.field(repr=False)

    def policy(self, seed_index: int = 0) -> Policy:
        """Return the policy of one seed."""
        state = seed_state(self._states, seed_index)
        units = state.rewards.units(state.hyperparameters.discount_rate)
        return Policy(self._algorithm.agent, state.weights, units)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result(Report):
    """A finished run. `summary` is the content of summary.json; `run_dir` is None without `out`."""

    summary: dict[str, Any]
    run_dir: Path | None


Callback = Callable[[Report], Any]


class Run:
    """One training run of several seeds."""

    def __init__(
        self, runner: Runner | HostRunner, iterations: int, folder: RunFolder | None
    ) -> None:
        self._runner, self._algorithm = runner, runner.algorithm
        self._seeds, self._iterations, self._folder = runner.seeds, iterations, folder
        self._rows: list[Row] = []
        self._seconds = 0.0
        self._times = np.zeros(len(self._seeds))
        started = time.perf_counter()
        self._states, self._done = runner.start(), 0
        self._compile_seconds = time.perf_counter() - started

    @property
    def _steps(self) -> int:
        return self._done * self._algorithm.steps_per_iteration

    def train(self, callbacks: Sequence[Callback], progress: bool | None) -> None:
        """Run to the end or until a callback returns True. The last good state is always saved."""
        total_steps = self._iterations * self._algorithm.steps_per_iteration
        try:
            with progress_display(total_steps, progress) as show:
                while self._done < self._iterations:
                    show(self._advance())
                    report = Report(**self._report_fields())
                    stops = [callback(report) for callback in callbacks]
                    if any(map(_is_true, stops)):
                        break
        finally:
            if self._folder and self._done:
                checkpoints.save(self._folder, self._steps, self._algorithm.agent, self._states)
                plot_curves(self._rows, self._folder.curves)
            elif self._folder:
                self._folder.abandon()

    def finish(self, evaluator: Evaluator) -> Result:
        """Evaluate every seed and write the summary."""
        scores = [
            evaluator(seed_state(self._states, index).weights, evaluation_key(seed)).summary()
            for index, seed in enumerate(self._seeds)
        ]
        summary = {
            "steps": self._steps,
            "seeds": list(self._seeds),
            "steps_per_second": self._steps * len(self._seeds) / self._seconds,
            "compile_seconds": self._compile_seconds,
            "eval": {name: [score[name] for score in scores] for name in scores[0]},
        }
        if self._folder:
            self._folder.write_summary(summary)
        run_dir = self._folder.path if self._folder else None
        return Result(**self._report_fields(), summary=summary, run_dir=run_dir)

    def _report_fields(self) -> dict[str, Any]:
        return {
            "steps": self._steps,
            "metrics": list(self._rows),
            "_algorithm": self._algorithm,
            "_states": self._states,
        }

    def _advance(self) -> list[Row]:
        iterations = min(self._runner.chunk, self._iterations - self._done)
        started = time.perf_counter()
        states, metrics = self._runner.advance(self._states, iterations)
        seconds = time.perf_counter() - started

        shape = self._algorithm.settings.rollout_steps, self._algorithm.envs.num_envs
        rows = []
        for index, seed in enumerate(self._seeds):
            own = {name: values[index] for name, values in metrics.items()}
            diagnostics.check_chunk(own, seed, self._done, shape)
            rows.append(summarize(own))
        if not self._done:
            for text in diagnostics.settings_warnings(self._algorithm, rows[0]["duration"]):
                warnings.warn(text, stacklevel=4)

        steps = iterations * self._algorithm.steps_per_iteration
        self._states, self._done = states, self._done + iterations
        self._seconds += seconds
        self._times += [row.pop("elapsed") for row in rows]
        speed = {"wall_time": self._seconds, "steps_per_second": steps * len(rows) / seconds}
        rows = [
            {"step": self._steps, "seed": seed, "time": float(elapsed), **row, **speed}
            for seed, elapsed, row in zip(self._seeds, self._times, rows, strict=True)
        ]
        self._rows += rows
        if self._folder:
            self._folder.append_metrics(rows)
        return rows


def _is_true(result: Any) -> bool:
    """Only a boolean stops a run: `lambda report: file.write(...)` returns a count."""
    is_boolean = isinstance(result, bool) or getattr(result, "dtype", None) == np.bool_
    return is_boolean and bool(np.all(result))


def evaluation_key(seed: int) -> jax.Array:
    """Return a key whose stream training never draws from: `init` splits its key in three."""
    return jax.random.fold_in(jax.random.key(seed), 2**31)
