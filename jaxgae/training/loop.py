"""Compiled chunks, with checks, logs, callbacks and checkpoints between them."""

import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxgae.core.errors import TrainingError
from jaxgae.evaluation.evaluator import doubts_of
from jaxgae.learners.algorithm import Algorithm
from jaxgae.learners.faults import describe_stray, raise_fault
from jaxgae.learners.metrics import COUNT, WEIGHT, Quotient, describe_undivided, describe_unreported
from jaxgae.learners.state import Start, State
from jaxgae.learners.timing import settings_warnings
from jaxgae.models.agent import Weights
from jaxgae.reports.logs import summarize
from jaxgae.reports.progress import progress_display, show_devices, wait_display
from jaxgae.storage.folder import Row, write_json
from jaxgae.training import machines
from jaxgae.training.callbacks import Callbacks
from jaxgae.training.interrupts import Interrupts
from jaxgae.training.journal import Journal
from jaxgae.training.judge import Case, Judge
from jaxgae.training.results import Best, Callback, Report, Result
from jaxgae.training.runner import Log, Restore, Runner, seed_state

_SECONDS_BETWEEN_CHECKPOINTS = 600


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """Counts of iterations. Chunks end on their multiples, wherever a run was resumed."""

    total: int
    log_every: int
    checkpoint_every: int | None
    keep_checkpoints: int | None
    evaluate_every: int | None = None

    def next_stop(self, done: int) -> int:
        periods = filter(None, (self.log_every, self.checkpoint_every, self.evaluate_every))
        return min(self.total, *((done // period + 1) * period for period in periods))

    def wants_evaluation(self, done: int) -> bool:
        return bool(self.evaluate_every and (done % self.evaluate_every == 0 or done == self.total))

    def wants_checkpoint(self, done: int, seconds_since_last: float) -> bool:
        if self.checkpoint_every:
            return done % self.checkpoint_every == 0
        return seconds_since_last > _SECONDS_BETWEEN_CHECKPOINTS


class Run:
    """All the seeds of some journals, trained as one program.

    A seed that fails keeps its last good state while the others go on. When none is left the run
    raises its error, unless it is `tolerant`.
    """

    def __init__(
        self,
        runner: Runner,
        schedule: Schedule,
        journals: Sequence[Journal],
        judge: Judge,
        restore: Restore | None,
        prove: Callable[[], None],
        tolerant: bool = False,
    ) -> None:
        self._runner, self._algorithm, self._judge = runner, runner.algorithm, judge
        self._schedule, self._journals, self._tolerant = schedule, journals, tolerant
        self._owners = [(journal, seed) for journal in journals for seed in journal.seeds]
        self._starts = [start for journal in journals for start in journal.starts]
        # Steps are left over where a run was resumed with another number of environments.
        self._done, self._left_over = divmod(
            journals[0].saved_step, self._algorithm.steps_per_iteration
        )
        self._adviser = Adviser(self._algorithm)
        self._unscored: dict[int, str] = {}

        def meanwhile(weights: Weights) -> None:
            prove()
            judge.rehearse(journals[0], weights)

        started = time.perf_counter()
        self._states = runner.start(self._starts, restore, meanwhile)
        self._readable = runner.readable(self._states)
        self._compile_seconds = time.perf_counter() - started
        if schedule.evaluate_every:
            runner.step_aside()  # Simulators that cannot be copied once more are refused now.

    @property
    def steps(self) -> int:
        return self._done * self._algorithm.steps_per_iteration + self._left_over

    @property
    def _alive(self) -> list[int]:
        owners = enumerate(self._owners)
        return [slot for slot, (journal, seed) in owners if seed not in journal.failures]

    def train(
        self, callbacks: Sequence[Callback], progress: bool | None, interrupts: Interrupts
    ) -> None:
        """Run to the end or until a callback returns True, evaluate, and write the summaries.

        The last good state is always saved.
        """
        total_steps = self._schedule.total * self._algorithm.steps_per_iteration + self._left_over
        progress = machines.is_writer() and progress
        if progress:
            show_devices(self._runner.devices)
        try:
            with progress_display(self.steps, total_steps, progress) as show:
                self._loop(Callbacks(callbacks, self._algorithm.driver), show, interrupts)
        finally:
            with interrupts.held():
                self._save()
                for journal in self._journals:
                    journal.plot()
        interrupts.raise_pending()
        try:
            self._evaluate_finally(progress)
        except KeyboardInterrupt:
            if self._tolerant:  # It is the whole sweep that is to stop.
                raise
            interrupts.forget()
            warnings.warn("the rest of the final evaluation is skipped", stacklevel=2)
        for journal in self._journals:
            if journal.folder:
                write_json(journal.folder.summary, self._summary(journal))

    def results(self) -> list[Result]:
        """Return each journal's result as it stands, wherever `train` has got to."""
        return [
            Result(
                **self._report_fields(journal),
                summary=self._summary(journal),
                run_dir=journal.folder.path if journal.folder else None,
            )
            for journal in self._journals
        ]

    def _evaluate_finally(self, progress: bool | None) -> None:
        alive = self._alive
        with wait_display("evaluating; Ctrl-C skips this", progress) as show:
            cases, rows = self._cases(self._readable, alive), self._runner.rows_to_evaluate
            bests = [
                (journal, seed, best.weights)
                for journal, seed, _ in cases.values()
                if (best := journal.best.get(seed)) and best.step != self.steps
            ]
            self._judge.score_ahead("last", [*cases.values()], rows, show)
            self._judge.score_ahead("best", bests, rows, show)
            for done, slot in enumerate(self._runner.turns(alive)):
                own = *cases[slot], self.steps
                if error := self._judge.final(
                    *own, lambda x, done=done: show((done + x) / len(alive))
                ):
                    self._unscored[slot] = f"the policy is trained, but has no score: {error}"
                    self._adviser.tell([f"with seed {own[1]}, {self._unscored[slot]}"])
        self._adviser.tell(doubts_of([self._judge.evaluator] if self._judge.evaluator else ()))

    def _loop(self, callbacks: Callbacks, show: Callable, interrupts: Interrupts) -> None:
        saved_at = time.monotonic()
        interrupts.raise_any()
        while self._done < self._schedule.total and self._alive:
            with machines.together():
                show(self._advance(interrupts))
                due = self._schedule.wants_checkpoint(self._done, time.monotonic() - saved_at)
                if due or any(journal.has_unsaved_best for journal in self._journals):
                    with interrupts.held():
                        self._save(only_bests=not due)
                    saved_at = time.monotonic() if due else saved_at
                wish = callbacks(self._reports, self._done == self._schedule.total)
            interrupts.raise_any()
            if machines.agree(wish)[0]:
                break

    def _advance(self, interrupts: Interrupts) -> list[Row]:
        alive, iterations = self._alive, self._schedule.next_stop(self._done) - self._done
        started = time.perf_counter()
        states, logs = self._runner.advance(self._states, iterations, alive)
        seconds = time.perf_counter() - started

        chunks, errors = self._checked(logs)
        if errors:
            interrupts.raise_any()  # A scheduler's signal kills workers too: no seed is to blame.
        readable = self._runner.readable(states)
        if self._schedule.wants_evaluation(self._done + iterations):
            self._evaluate_periodically(readable, chunks)
        if len(chunks) < len(self._owners):
            good = np.isin(range(len(self._owners)), list(chunks))
            states = self._runner.merge(good, states, self._readable)
            readable = self._runner.readable(states)
        if not self._done and chunks:
            statistics = seed_state(readable.statistics, min(chunks))
            suspects = self._algorithm.agent.encoder.coarse_parts(statistics)
            self._algorithm.driver.check_readings(suspects)
        steps = iterations * self._algorithm.steps_per_iteration
        step, speed = self.steps + steps, steps * len(alive) / seconds
        rows = []
        with interrupts.held():
            self._fail(errors)
            # The log comes first: a checkpoint must never be ahead of it.
            for journal in self._journals:
                rows += journal.log(step, chunks, seconds, speed)
            for slot, chunk in chunks.items():
                if chunk.get("eval.best"):
                    journal, seed = self._owners[slot]
                    learned = readable.weights, self._algorithm.learner.discounting(readable)
                    journal.best[seed] = Best(step, chunk, *seed_state(learned, slot))
            self._states, self._readable, self._done = states, readable, self._done + iterations
        return rows

    def _evaluate_periodically(self, states: State, chunks: dict[int, Row]) -> None:
        """Add each slot's scores to its chunk. A failed evaluation does no harm to training."""
        cases, rows = self._cases(states, list(chunks)), self._runner.rows_to_evaluate
        self._judge.score_ahead("periodic", [*cases.values()], rows, lambda share: None)
        for slot, case in cases.items():
            self._runner.step_aside()
            try:
                chunks[slot] |= self._judge.periodic(*case, chunks[slot])
            except TrainingError as error:
                self._adviser.tell([f"seed {case[1]} goes on without an evaluation: {error}"])
                self._algorithm.driver.discard()

    def _cases(self, states: State, slots: Sequence[int]) -> dict[int, Case]:
        return {slot: (*self._owners[slot], seed_state(states.weights, slot)) for slot in slots}

    def _checked(self, logs: dict[int, Log]) -> tuple[dict[int, Row], dict[int, TrainingError]]:
        """Sort each slot's metrics, or error, into summarised chunks and errors."""
        settings = self._algorithm.settings
        shape = settings.rollout_steps, settings.num_envs
        chunks, errors = {}, {}
        for slot, log in logs.items():
            journal, seed = self._owners[slot]
            try:
                if isinstance(log, TrainingError):
                    raise log
                check_chunk(log, self._algorithm.learner.must_be_finite, seed, self._done, shape)
                self._adviser.on_chunk(log)
            except TrainingError as error:
                errors[slot] = error
                continue
            chunks[slot] = summarize(log)
            # A key that has never been reported may be misspelt, so it does not count as 0.
            for name in () if self._algorithm.driver.compiled else self._algorithm.measures:
                if not (log[COUNT + name].any() or chunks[slot][name] or journal.has_value(name)):
                    chunks[slot][name] = None
            if not self._done and slot == journal.slots[0]:
                self._adviser.on_first_chunk(log, self._starts[slot])
        return chunks, errors

    def _fail(self, errors: dict[int, TrainingError]) -> None:
        if errors and len(errors) == len(self._alive) and not self._tolerant:
            raise errors[min(errors)]
        for slot, error in errors.items():
            journal, seed = self._owners[slot]
            journal.failures[seed] = str(error)
            warnings.warn(f"seed {seed} stopped at its last good state: {error}", stacklevel=2)

    def _save(self, only_bests: bool = False) -> None:
        keep = self._schedule.keep_checkpoints
        for journal in self._journals:
            if journal.has_unsaved_best or not only_bests:
                journal.save(self.steps, self._algorithm, self._readable, keep)

    def _summary(self, journal: Journal) -> dict[str, Any]:
        places = zip(journal.seeds, journal.slots, strict=True)
        return {
            "steps": self.steps,
            "seeds": list(journal.seeds),
            "steps_per_second": journal.steps_per_second,
            "compile_seconds": self._compile_seconds,
            **self._judge.summary(journal),
            "trend": [self._judge.trend(journal, seed) for seed in journal.seeds],
            "failures": [journal.failures.get(x, self._unscored.get(slot)) for x, slot in places],
        }

    def _reports(self) -> list[Report]:
        return [Report(**self._report_fields(journal)) for journal in self._journals]

    def _report_fields(self, journal: Journal) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "metrics": list(journal.rows),
            "_agent": self._algorithm.agent,
            "_states": self._readable,
            "_discounting": self._algorithm.learner.discounting(self._readable),
            "_slots": journal.slots,
            "_failures": [journal.failures.get(seed) for seed in journal.seeds],
            "_best": list(map(journal.best.get, journal.seeds)),
        }


def check_chunk(
    metrics: dict[str, np.ndarray],
    must_be_finite: Sequence[str],
    seed: int,
    done: int,
    shape: tuple[int, int],
) -> None:
    """Raise at the first bad iteration of one seed, after `done` rollouts of this [T, B] shape."""
    names = [name for name in (*must_be_finite, "parameter_norm") if name in metrics]
    finite = np.isfinite([metrics[name] for name in names])
    bad = (metrics["fault"][:, 0] >= 0) | ~finite.all(0)
    if not bad.any():
        return
    index = int(bad.argmax())
    raise_fault(metrics["fault"][index], (done + index) * shape[0], f"with seed {seed}")
    raise TrainingError(
        f"with seed {seed}, {names[finite[:, index].argmin()]} stopped being finite at "
        f"step {(done + index + 1) * math.prod(shape)}: check the size of rewards and "
        "observations, or lower learner.learning_rate"
    )


class Adviser:
    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm
        self._told: set[str] = set()

    def on_chunk(self, log: dict[str, np.ndarray]) -> None:
        space = self._algorithm.agent.observation_space
        self.tell(describe_stray(space, part) for part in set(log["stray_part"]) - {-1})

    def on_first_chunk(self, log: dict[str, np.ndarray], start: Start) -> None:
        algorithm = self._algorithm
        duration = float(log["duration"].mean())
        self.tell(settings_warnings(algorithm.settings, start.hyperparameters, duration))
        self.tell(
            describe_unreported(measure, "in the first steps")
            for name, measure in algorithm.measures.items()
            if not log[COUNT + name].any()
        )
        self.tell(
            describe_undivided(measure, "in the first steps")
            for name, measure in algorithm.measures.items()
            if isinstance(measure, Quotient) and log[WEIGHT + name].sum() <= 0
        )

    def tell(self, advice: Iterable[str]) -> None:
        for text in advice:
            if text not in self._told:
                self._told.add(text)
                warnings.warn(text, stacklevel=2)
