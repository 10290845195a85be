"""The runs of a search among training settings: launching them, ranking them and their log."""

import dataclasses
import json
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxgae.api.launch import Call, launch
from jaxgae.api.plan import Plan, constraints_of, opened
from jaxgae.api.search import Range, Settings
from jaxgae.api.sweeps import Summary, badness, by_program, measure_for
from jaxgae.api.warm_starts import is_imitated
from jaxgae.config import Config
from jaxgae.core import backend
from jaxgae.core.errors import ConfigError, TrainingError
from jaxgae.core.files import remove, replacing
from jaxgae.evaluation.scores import summarize_scores
from jaxgae.evaluation.verdicts import MEASURES
from jaxgae.storage.folder import RunFolder
from jaxgae.training import resources
from jaxgae.training.results import Result

# A folder's version stands for these, too: the lengths of the stages, as shares of a full run,
# the trials that are proposed at once, and the seeds that the winner is trained on again.
SHARES, BATCH, FRESH_SEEDS = (1 / 16, 1 / 4, 1.0), 8, 3
_LEAST_ITERATIONS = 8
_SHORT_EVALUATION_STEPS = 1_000, 10_000
_KEPT = "steps", "eval", "failures", "constraints"


class Job(NamedTuple):
    """A trial's run for a share of the full length. The winner's `fresh` runs count from 1."""

    trial: int
    share: float
    fresh: int = 0


class Trials:
    """Trains each job at most once, also from one process to the next if there is a `root`.

    Attributes:
        settings: Of each trial that has been proposed, by its number.
        summaries: Of each job that has ended, well or badly.
        results: Of the winner's fresh runs in this process.
        error: The first that ended a job in this process.
    """

    def __init__(
        self,
        config: Config,
        ranges: Mapping[str, Range],
        plan: Plan,
        root: RunFolder | None,
        call: Call,
    ) -> None:
        """`plan` is any of this search's, and need not stay open."""
        self._config, self._ranges, self._root, self._call = config, ranges, root, call
        self._parts, self._width = plan.given, _width(plan)
        self._constraints = constraints_of(plan.configs[0])
        # The last plan, and the searched settings that its environment and survey depend on.
        self._last: tuple[Settings, Plan] = {}, plan
        self.settings: dict[int, Settings] = {}
        self.summaries: dict[Job, Summary] = {}
        self.results: dict[Job, Result] = {}
        self.error: Exception | None = None
        self._lines: dict[Job, str] = {}
        self.log = root and root.path / "trials.jsonl"
        if self.log and self.log.exists():
            for number, line in enumerate(self.log.read_bytes().splitlines(), 1):
                try:
                    self._read(line)
                except (LookupError, TypeError, ValueError, AttributeError):
                    raise ConfigError(
                        f"line {number} of {self.log} is damaged: delete it, and that run is "
                        "trained again"
                    ) from None

    def train(self, jobs: Sequence[Job], show: Callable[[], None]) -> None:
        """Train those of one stage that have not ended yet. `show` is called after each launch."""
        jobs = [job for job in jobs if job not in self.summaries]
        try:
            groups = by_program([*map(self._config_of, jobs)], self._parts.env)
        except Exception:  # It comes again in the job that is to blame.
            groups = [[index] for index in range(len(jobs))]
        for group in groups:
            for first in range(0, len(group), self._width):
                self._attempt([jobs[index] for index in group[first : first + self._width]])
                show()

    def ranked(self, jobs: Iterable[Job], by: str | None) -> tuple[list[Job], str]:
        """Return the best first, and the measure. Short of failing, a longer run is ahead.

        Otherwise the order is a sweep's. But short runs may all break a limit, and the one that
        earns most has then broken it most, so the nearest to it comes first.
        """
        jobs = list(jobs)
        longest = max(jobs, key=lambda job: (not self.has_failed(job), job.share)).share
        by = by or measure_for([self.summaries[job] for job in jobs if job.share == longest])

        def order(job: Job) -> tuple[float, ...]:
            failed, *faults, loss = badness(self.summaries[job], by)
            return failed, -job.share, *faults, self._shortfall(job), loss, job.trial

        return sorted(jobs, key=order), by

    def has_failed(self, job: Job) -> bool:
        return all(self.summaries[job]["failures"])

    def folder(self, job: Job) -> RunFolder | None:
        if self._root and job.fresh:
            return RunFolder(self._root.path / f"winner-{job.fresh}", in_held_sweep=True)
        return None

    def _shortfall(self, job: Job) -> float:
        limits = self.summaries[job].get("constraints", {})
        return sum(
            constraint.shortfall(value)
            for constraint in self._constraints
            if (own := limits.get(constraint.measure.key))
            for value, verdict in zip(own["value"], own["verdict"], strict=True)
            if verdict == "broken"
        )

    def _config_of(self, job: Job) -> Config:
        """A stage's trials share their seeds, so luck cancels. The next has others, so it ends."""
        config = self._config
        turn = job.fresh if job.share == 1 else 1 + FRESH_SEEDS + SHARES.index(job.share)
        seed = {"seed": (config.seed + turn * config.num_seeds) % 2**31}
        unused = {} if job.fresh else {"loggers": (), "eval.every": None}
        return Config.load(config, self.settings[job.trial], seed, unused)

    def _attempt(self, jobs: list[Job]) -> None:
        """Where jobs cannot train together, each is tried alone, so that one spoils no other."""
        try:
            results = self._launched(jobs)
        except Exception as error:
            self._call.interrupts.raise_pending()
            if jobs[0].fresh:  # These settings have run before, so they are not to blame.
                raise
            if len(jobs) == 1:
                self.error = self.error or error
                self._write({jobs[0]: _failure(error, self._config.num_seeds)})
                return
            results = {}
        if not results:
            for job in jobs:
                self._attempt([job])
            return
        self._write({job: result.summary for job, result in results.items()})
        self.results |= {job: result for job, result in results.items() if job.fresh}
        self._call.results[0] = results[jobs[0]]  # From now on there is something to recover.

    def _launched(self, jobs: list[Job]) -> dict[Job, Result]:
        """Copies of the last job fill the launch, so that every launch has the same program."""
        configs = [*map(self._config_of, jobs)]
        configs += configs[-1:] * (self._width - len(jobs))
        folders = dict.fromkeys(range(self._width)) | dict(enumerate(map(self.folder, jobs)))
        call = dataclasses.replace(self._call, results={})
        settings = self.settings[jobs[0].trial].items()
        basis = {key: x for key, x in settings if key.startswith(("env", "network"))}
        like = self._last[1] if basis == self._last[0] else None
        with warnings.catch_warnings():
            if not jobs[0].fresh:  # The table has what they would say of each poor trial.
                warnings.filterwarnings("ignore", "(?!still waiting)", UserWarning)
            with opened(configs, self._parts, like=like) as plan:
                self._last = basis, plan
                if len({*map(plan.constants, range(len(jobs)))}) > 1:
                    return {}
                # A resumed simulator starts new episodes, so the score would depend on the stop.
                for folder in filter(None, folders.values()):
                    remove(folder.path)
                launch(call, _shortened(plan, jobs[0].share), folders)
        return {job: call.results[index] for index, job in enumerate(jobs)}

    def _write(self, summaries: Mapping[Job, Summary]) -> None:
        """The file is replaced whole, so that no crash leaves half a line."""
        with self._call.interrupts.held():
            for job, summary in summaries.items():
                self.summaries[job] = {key: summary[key] for key in _KEPT if key in summary}
                settings = self.settings[job.trial]
                point = {key: each.place(settings[key]) for key, each in self._ranges.items()}
                row = {**job._asdict(), "point": point, **self.summaries[job]}
                self._lines[job] = json.dumps(row, default=operator.methodcaller("item")) + "\n"
            if self.log:
                with replacing(self.log, through_link=False) as partial:
                    partial.write_text("".join(self._lines.values()), "utf-8", newline="")
        self._call.interrupts.raise_pending()

    def _read(self, line: bytes) -> None:
        if not line.strip():
            return
        row = json.loads(line)
        job = Job(operator.index(row["trial"]), row["share"], operator.index(row["fresh"]))
        settings = {key: each.value(row["point"][key]) for key, each in self._ranges.items()}
        outside = any(each.place(settings[key]) is None for key, each in self._ranges.items())
        if outside or job.share not in SHARES or row["steps"] < 0:
            raise ValueError
        if (folder := self.folder(job)) and not folder.summary.exists():
            return
        self.settings[job.trial], self._lines[job] = settings, json.dumps(row) + "\n"
        self.summaries[job] = {key: row[key] for key in _KEPT if key in row}
        for by in (None, *MEASURES):
            self.ranked([job], by)  # It reads all the rest.


def _width(plan: Plan) -> int:
    """Return how many trials train side by side. On a CPU, more than one a core gain nothing."""
    config = plan.configs[0]
    # Simulators take turns in any case, and configs that imitate together share one pupil.
    if not plan.algorithm.driver.compiled or is_imitated(plan.parts.start_from):
        return 1
    if not backend.profile().threads_seeds:
        return BATCH
    cores = jax.device_count() if jax.device_count() > 1 else resources.cores()
    room = max(min(cores, config.max_devices or cores) // config.num_seeds, 1)
    return max(width for width in range(1, room + 1) if BATCH % width == 0)


def _shortened(plan: Plan, share: float) -> Plan:
    """A poor policy would otherwise take longer to evaluate than it took to train."""
    if share == 1:
        return plan
    config, (least, most) = plan.configs[0], _SHORT_EVALUATION_STEPS
    iterations = min(max(round(share * config.iterations), _LEAST_ITERATIONS), config.iterations)
    steps = min(max(iterations * config.learner.rollout_steps // 4, least), most)
    return plan.lasting(iterations, config.eval.max_steps or steps)


def _failure(error: Exception, seeds: int) -> dict[str, Any]:
    is_ours = isinstance(error, ConfigError | TrainingError)
    reason = str(error) if is_ours else f"{type(error).__name__}: {error}"
    return {"steps": 0, "eval": summarize_scores([None] * seeds), "failures": [reason] * seeds}
