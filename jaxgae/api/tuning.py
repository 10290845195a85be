"""Searching training settings by successive halving: many short runs, and a few full ones."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from jaxgae.api.launch import Call, check_loggers
from jaxgae.api.parts import Origin, Parts
from jaxgae.api.plan import Plan, opened
from jaxgae.api.policies import load_policy
from jaxgae.api.search import Range, Ranges, Search, Settings, plot_search, read_ranges
from jaxgae.api.sweeps import check_ranking, claimed, over_seeds, signs_for, stored_plan
from jaxgae.api.trials import BATCH, FRESH_SEEDS, SHARES, Job, Trials
from jaxgae.config import Config, ConfigSource
from jaxgae.config.sources import dotted
from jaxgae.core.errors import ConfigError, TrainingError, require
from jaxgae.core.types import EnvSource
from jaxgae.evaluation.scores import mean_and_half_width
from jaxgae.learners.learner import LearnerFactory
from jaxgae.learners.optimizer import OptimizerFactory
from jaxgae.learners.ppo.loss import Loss
from jaxgae.learners.trajectory import Transform
from jaxgae.models.modules import Module
from jaxgae.policies.policy import Policy
from jaxgae.reports import plots
from jaxgae.reports.progress import work_display
from jaxgae.reports.trials import describe_tuning
from jaxgae.storage.folder import RunFolder, write_json
from jaxgae.training import machines

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_VERSION = 1
# One trial in this many goes on to the next stage.
_THINNING = 5
_FAULTS = "failed_seeds", "unmet_seeds", "broken_seeds"
# By a key or a section, why it is no setting to search.
_FIXED = {
    "seed": "the best seed is only the luckiest",
    "num_seeds": "it changes only how sure a score is",
    "total_steps": "it is the length that the settings are tuned for",
    "eval": "all trials must be scored alike",
    "constraints": "all trials must keep the same limits",
    "env": "it changes the problem that a trial is scored on, so the easiest would win. Use sweep "
    "to see each one's score",
}
# Evaluation meets the same problem whatever these are.
_OF_TRAINING = "env.num_envs", "env.workers", "env.reward_at"


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Tuning:
    """The winner of a search, and its trials.

    Attributes:
        settings: The winner's, by dotted key.
        mean, half_width, scores: The winner's evaluation after training on fresh seeds: the mean
            over them, the half-width of its 95% interval, and each one's.
        failed_seeds, unmet_seeds, broken_seeds: Of those fresh seeds, as in a sweep.
        ranked_by: The measure of all these scores.
        table: A row for each trial, the winner first. Besides what a sweep's row has, it holds the
            `trial` number, its `steps`, whether it was `stopped` early, the `history` of its steps
            and mean at each stage, any `failure`, and whether it `is_own`, the config's settings.
        run_dirs: The run folders of the fresh seeds, if there was an `out`.
    """

    settings: Settings
    mean: float | None
    half_width: float | None
    scores: list[float | None]
    failed_seeds: int
    unmet_seeds: int
    broken_seeds: int
    ranked_by: str
    table: list[dict[str, Any]]
    run_dirs: list[Path]
    _ranges: Mapping[str, Range]
    # For each fresh seed, with those that failed last.
    _policies: Sequence[Callable[[], Policy]]

    def __repr__(self) -> str:
        return describe_tuning(vars(self))

    def policy(self, seed_index: int = 0) -> Policy:
        """Return the policy of a fresh seed. They are not ranked, but any that failed come last."""
        if not self._policies:
            raise ConfigError("the search was stopped before its winner was trained again")
        if not -(count := len(self._policies)) <= seed_index < count:
            raise IndexError(f"seed_index is {seed_index}, but the winner has {count} seed(s)")
        return self._policies[seed_index]()

    def to_pandas(self) -> Any:
        """Return the table as a DataFrame, with a column for each searched key."""
        rows = [{"trial": row["trial"], **row["settings"], **row} for row in self.table]
        return require("pandas", "notebook").DataFrame(rows).drop(columns="settings")

    def plot(self) -> "Figure":
        """Draw each trial's last score against its number, and against each setting."""
        rows = [{**row, "unmet": row["broken_seeds"]} for row in self.table]
        return plot_search(rows, self._ranges, self.ranked_by)


def tune(
    config: ConfigSource | None,
    ranges: Ranges,
    *,
    trials: int = 40,
    env: EnvSource = None,
    network: Module = None,
    model: Module = None,
    optimizer: OptimizerFactory | None = None,
    loss: Loss | None = None,
    transform: Transform | None = None,
    learner: LearnerFactory | None = None,
    start_from: Origin | None = None,
    out: str | os.PathLike[str] | None = None,
    rank_by: str | None = None,
    progress: bool | None = None,
) -> Tuning:
    """Search for the settings that train the best policy, at a fraction of the cost of full runs.

    `ranges` gives each dotted key (low, high), (low, high, "log") or a list of choices. Optuna
    proposes `trials` settings. Each trains for 1/16 of `total_steps`, the best fifth for 1/4, and
    the best fifth of those for all of it. The winner is then trained and scored on fresh seeds.
    `out` gets the trials' scores and the winner's runs; if it holds this same search, that is
    finished. The other arguments are as in `sweep`.

    >>> import jaxgae
    >>> config = jaxgae.Config.load("job_selection", "total_steps=16384", "eval.max_steps=100")
    >>> jaxgae.tune(config, {"learner.learning_rate": [0, 3e-3]}).settings
    {'learner.learning_rate': 0.003}
    """
    config = Config.load({} if config is None else config)
    parts = Parts(env, network, model, optimizer, loss, transform, learner, start_from)
    root = None if out is None else RunFolder(out)
    read = read_ranges(dotted(ranges) if isinstance(ranges, Mapping) else ranges)
    _check(config, read, parts, rank_by, root)
    search = Search(read, trials, config.seed)
    call = Call((), False, tolerant=True)
    with contextlib.ExitStack() as stack:
        with _example(config, parts, search) as plan:
            if root:
                stored = {key: _stored(each) for key, each in read.items()}
                asked = {
                    "version": _VERSION,
                    "trials": search.trials,
                    "rank_by": rank_by,
                    "ranges": stored,
                }
                signs = signs_for(root, plan, "search")
                stack.enter_context(claimed(root, [config], parts, signs, asked))
        runs = Trials(Config.load(config, _surveyed(config, plan)), read, plan, root, call)
        halving = _Halving(runs, search, config, read, plan, rank_by)
        with call.recoverable(halving.outcome), work_display(progress) as show:
            halving.run(show)
        if failure := halving.failure():
            if root and runs.log and all(map(runs.has_failed, runs.summaries)):
                for file in (runs.log, root.sweep_plan):  # The corrected call may use the folder.
                    file.unlink()
            kind = ConfigError if isinstance(runs.error, ConfigError) else TrainingError
            raise kind(f"every trial failed, as this one did: {failure}") from runs.error
        best = halving.outcome()
        if root:
            public = {key: x for key, x in vars(best).items() if not key.startswith(("_", "run_"))}
            write_json(root.path / "tuning.json", public)
            plots.save(best.plot(), root.path / "tuning.png", through_link=False)
    return best


class _Halving:
    """The stages of a search.

    Each step reads only the runs of the steps before it. So a search that is resumed takes the
    same steps, and finds those runs done.
    """

    def __init__(
        self,
        runs: Trials,
        search: Search,
        config: Config,
        ranges: Mapping[str, Range],
        plan: Plan,
        rank_by: str | None,
    ) -> None:
        self._runs, self._search, self._ranges, self._by = runs, search, ranges, rank_by
        self._seed, self._own = config.seed, _own_settings(config, plan, ranges)
        self._surveyed = _surveyed(config, plan)
        self._modules = {"network": plan.parts.network, "model": plan.parts.model}
        # There are no more stages than leave two trials for the last.
        stages = sum(search.trials > _THINNING**k for k in range(1, len(SHARES)))
        self._shares = SHARES[-1 - stages :]
        self._repeats = math.ceil(FRESH_SEEDS / config.num_seeds)
        self._asked: list[Job] = []
        self._show: Callable[[float, str], None] = lambda share, text: None

    def run(self, show: Callable[[float, str], None]) -> None:
        self._show, runs, count = show, self._runs, self._search.trials
        for first in range(0, count, BATCH):
            numbers = range(first, min(first + BATCH, count))
            self._propose(numbers)
            self._train([Job(number, self._shares[0]) for number in numbers])
        for share in self._shares[1:]:
            self._train([Job(number, share) for number in self._survivors(share)])
        # Settings that learn quickly may diverge later. The next best then gets its turn.
        while (top := self._ranked()[0]).share < 1 and not runs.has_failed(top):
            self._train([Job(top.trial, 1.0)])
        if not runs.has_failed(top):
            self._train([Job(top.trial, 1.0, 1 + index) for index in range(self._repeats)])
        show(1, f"{count:,} trials are done")

    def failure(self) -> str | None:
        """Say why the best trial failed, if even that one did."""
        top = self._ranked()[0]
        reason = self._runs.summaries[top]["failures"][0]
        return f"{self._runs.settings[top.trial]}: {reason}" if self._runs.has_failed(top) else None

    def outcome(self) -> Tuning:
        """Return the search as it stands, wherever `run` has got to."""
        runs = self._runs
        ranked, by = runs.ranked(self._furthest(), self._by)
        history: dict[int, list] = {job.trial: [] for job in ranked}
        for job in (job for job in self._ended() if not job.fresh):
            summary = runs.summaries[job]
            history[job.trial].append((summary["steps"], over_seeds(summary, by)["mean"]))
        fresh = [job for job in self._ended() if job.fresh]
        rows = [over_seeds(runs.summaries[job], by) for job in fresh]
        scores = [score for row in rows for score in row["scores"]]
        mean, half_width = mean_and_half_width(scores)
        failures = {
            (job, index): bool(failure)
            for job in fresh
            for index, failure in enumerate(runs.summaries[job]["failures"])
        }
        return Tuning(
            settings={**self._surveyed, **runs.settings[ranked[0].trial]},
            mean=mean,
            half_width=half_width,
            scores=scores,
            **{fault: sum(row[fault] for row in rows) for fault in _FAULTS},
            ranked_by=by,
            table=[self._row(job, by, history[job.trial]) for job in ranked],
            run_dirs=[folder.path for job in fresh if (folder := runs.folder(job))],
            _ranges=self._ranges,
            _policies=[self._loader(*seed) for seed in sorted(failures, key=failures.__getitem__)],
        )

    def _propose(self, numbers: range) -> None:
        """Optuna is told each trial's place in the ranking, which takes in failures and limits."""
        runs = self._runs
        if all(number in runs.settings for number in numbers):
            return
        seed = self._seed * self._search.trials + numbers.start
        search = Search(self._ranges, self._search.trials, seed, self._own)
        places = {job: place for place, job in enumerate(self._ranked() if self._asked else ())}
        for job in self._asked:
            search.tell(runs.settings[job.trial], None if runs.has_failed(job) else -places[job])
        for number in numbers:
            settings = search.ask()
            assert settings
            runs.settings.setdefault(number, settings)

    def _survivors(self, share: float) -> list[int]:
        """The config's own settings always run in full: they may be made for that length."""
        runs, latest = self._runs, self._asked[-1].share
        ranked, _ = runs.ranked((job for job in self._asked if job.share == latest), self._by)
        places = self._search.survivors([-x for x in range(len(ranked))], 100 / _THINNING)
        kept = {ranked[place].trial for place in places}
        kept |= {0} if share == 1 and self._is_own(0) else set()
        return sorted(kept - {job.trial for job in self._asked if runs.has_failed(job)})

    def _train(self, jobs: list[Job]) -> None:
        self._asked += jobs
        self._runs.train(jobs, functools.partial(self._tell, jobs))

    def _tell(self, jobs: list[Job]) -> None:
        stages = enumerate(self._shares)
        work = sum(share * math.ceil(self._search.trials / _THINNING**k) for k, share in stages)
        work += self._repeats + self._is_own(0)
        stage = [job for job in self._ended() if job[1:] == jobs[0][1:]]
        length = "full length" if jobs[0].share == 1 else f"1/{1 / jobs[0].share:.0f} of the length"
        text = "the winner on fresh seeds" if jobs[0].fresh else f"{len(stage):,} at {length}"
        self._show(min(sum(job.share for job in self._ended()) / work, 0.99), text)

    def _ended(self) -> list[Job]:
        return [job for job in self._asked if job in self._runs.summaries]

    def _furthest(self) -> list[Job]:
        return [*{job.trial: job for job in self._ended() if not job.fresh}.values()]

    def _ranked(self) -> list[Job]:
        return self._runs.ranked(self._furthest(), self._by)[0]

    def _is_own(self, trial: int) -> bool:
        return trial == 0 and self._runs.settings[0] == self._own

    def _row(self, job: Job, by: str, history: list) -> dict[str, Any]:
        summary = self._runs.summaries[job]
        return {
            "trial": job.trial,
            "settings": self._runs.settings[job.trial],
            "steps": summary["steps"],
            "stopped": job.share < 1,
            **over_seeds(summary, by),
            "failure": next(filter(None, summary["failures"]), None),
            "history": history,
            "is_own": self._is_own(job.trial),
        }

    def _loader(self, job: Job, index: int) -> Callable[[], Policy]:
        if job in self._runs.results or not (folder := self._runs.folder(job)):
            return functools.partial(self._runs.results[job].policy, index)
        return functools.partial(load_policy, folder.path, seed_index=index, **self._modules)


def _check(
    config: Config,
    ranges: Mapping[str, Range],
    parts: Parts,
    rank_by: str | None,
    root: RunFolder | None,
) -> None:
    for key, each in ranges.items():
        if key not in _OF_TRAINING and (reason := _FIXED.get(key.partition(".")[0])):
            raise ConfigError(f"{key} cannot be tuned: {reason}")
        for value in each.extremes:
            Config.load(config, {key: value})
        if not each.is_whole:  # Both ends of a count may be written as 2.0.
            Config.load(config, {key: each.low + (each.high - each.low) / math.pi})
    check_ranking([config], ranges, parts, rank_by)
    check_loggers(config, root)
    if machines.several():
        raise ConfigError(
            f"tune runs on one machine, and this job has {jax.process_count()}: use sweep there"
        )
    match root and stored_plan(root):
        case {"search": {"version": int(version)}} if version > _VERSION:
            raise ConfigError(f"this search has format version {version}, and needs a newer jaxgae")


@contextlib.contextmanager
def _example(config: Config, parts: Parts, search: Search) -> Iterator[Plan]:
    """Open one plan, so that a mistake in the environment or a part is not blamed on trials."""
    with contextlib.ExitStack() as stack:
        try:
            plan = stack.enter_context(opened([config], parts))
            plan.rehearse()
        except Exception:  # A learner may need an argument that only a range gives.
            stack.close()
            settings = search.ask() or {}
            if not any("kwargs" in key.split(".") for key in settings):
                raise
            plan = stack.enter_context(opened([Config.load(config, settings)], parts))
            plan.rehearse()
        yield plan


def _own_settings(given: Config, plan: Plan, ranges: Mapping[str, Range]) -> Settings | None:
    """Return what the config has or gets for the searched keys, if all of it is in their ranges."""
    chosen = plan.configs[0]
    values, rate, found = chosen.model_dump(), chosen.time.beta, {}
    # One discount is kept, in one of its forms.
    forms = {"gamma": math.exp(-rate), "half_life": rate and math.log(2) / rate}
    for steps in plan.surveyed.values():
        if each_decision := rate * (steps.duration if chosen.time.use_durations else 1):
            forms["horizon_decisions"] = round(1 / each_decision, 6)
    values["time"] |= forms | {"discount_rate": rate} | given.time.model_dump(exclude_defaults=True)
    for key, each in ranges.items():
        value: Any = values
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        if (place := each.place(value)) is None:
            return None
        found[key] = each.value(place)
    return found


def _surveyed(given: Config, plan: Plan) -> dict[str, Any]:
    """Return the choices that a trial would lose, if its settings spared it the survey."""
    chosen = plan.configs[0].learner
    is_frequent = not isinstance(chosen.restarts, bool)
    found = {"restarts": is_frequent and chosen.restarts, "common_noise": chosen.common_noise}
    left_out = found.keys() - given.learner.model_fields_set
    return {f"learner.{key}": x for key, x in found.items() if x and key in left_out}


def _stored(given: Range) -> dict[str, Any]:
    if given.choices:
        return {"choices": given.choices}
    return {"low": given.low, "high": given.high, "log": given.log, "whole": given.is_whole}
