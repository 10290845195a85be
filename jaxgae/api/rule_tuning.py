"""Searching a rule's parameters on common random numbers."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax

from jaxgae.api.defaults import with_info_kinds
from jaxgae.api.environments import make_driver
from jaxgae.api.evaluation import Comparison, compare, config_of
from jaxgae.api.limits import check_evaluation_memory
from jaxgae.api.plan import constraints_of, watched_measures
from jaxgae.api.search import (
    BLIND_TRIALS,
    Range,
    Ranges,
    Search,
    Settings,
    plot_search,
    read_ranges,
)
from jaxgae.config import Config, ConfigSource
from jaxgae.core.errors import ConfigError, TrainingError, blamed, nearest, require
from jaxgae.core.types import EnvSource, PyTree
from jaxgae.envs.driver import Driver
from jaxgae.evaluation.evaluator import LEAST_RUNS, Episodes, Evaluator
from jaxgae.evaluation.race import Race, Trial, ratio_of
from jaxgae.evaluation.scores import Evaluation, half_width
from jaxgae.evaluation.tally import FIRST_STEPS, REWARD, WarmupError
from jaxgae.evaluation.verdicts import MEASURES, usual_measure
from jaxgae.learners.collector import Actor, RuleActor
from jaxgae.learners.rule_collector import JittedRuleActor
from jaxgae.models.agent import bare_agent
from jaxgae.policies.rules import RuleFunction, rule_for
from jaxgae.reports import searches
from jaxgae.reports.progress import wait_display

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_JAX_EPISODES = 128
# Where no episode ends, trials play runs of the first of these lengths that does not mislead.
# None leaves the length to the evaluator.
_LENGTHS = 400, 2000, None
# Runs mislead if their figures are this many half-widths, and this share, off those of long ones.
_NOISE, _NEGLIGIBLE = 2.0, 0.01
_LEAST_RACE = 24
# No search plays so many batches, so two seeds share none.
_STRIDE = 100_003
_FORMS = "rule(observation, action_mask, **settings), or as make_rule(**settings)"


@dataclasses.dataclass(frozen=True, repr=False)
class TunedRule:
    """The winner's `settings`, and the `rule(observation, action_mask)` that has them.

    `mean` and `half_width` are its `measure` on fresh episodes. `comparison` has those episodes in
    full, as "tuned", after the rule's "defaults" if it has such.

    `table` has a dict for each trial, the winner first: its `trial` number, its `settings`, the
    `mean` with the `half_width` of its 95% interval over the `episodes` that it played in the
    search, its paired `gain` on the winner with the `gain_half_width`, its reported figures as
    `info`, the keys of `unmet` constraints, and why it is `unscored`, if it is.
    """

    settings: Settings
    rule: RuleFunction
    measure: str
    table: list[dict[str, Any]]
    comparison: Comparison
    _ranges: dict[str, Range]

    def __repr__(self) -> str:
        return searches.tuned_rule(self.table, str(self.comparison))

    @property
    def mean(self) -> float | None:
        return self.comparison.table[-1]["mean"]

    @property
    def half_width(self) -> float | None:
        return self.comparison.table[-1]["half_width"]

    def to_pandas(self) -> Any:
        """Return the table as a DataFrame, with the columns `settings.NAME` and `info.KEY`."""
        return require("pandas", "notebook").json_normalize(self.table, max_level=1)

    def plot(self) -> "Figure":
        """Draw each trial's score against its number, and against each parameter."""
        # They played unequal numbers of episodes, so only their paired gains are comparable.
        best = self.table[0]["mean"]
        table = [x | {"mean": None if x["gain"] is None else best + x["gain"]} for x in self.table]
        return plot_search(table, self._ranges, self.measure)


def tune_rule(
    rule: Callable[..., Any],
    ranges: Ranges,
    config: ConfigSource | None = None,
    *,
    env: EnvSource = None,
    trials: int = 100,
    seed: int = 0,
    measure: str | None = None,
    progress: bool | None = None,
) -> TunedRule:
    """Find the best values for the named parameters of `rule(observation, action_mask, ...)`.

    `rule` may also be a class or function that makes a rule from them. Each of `ranges` is
    (low, high), (low, high, "log") or a list of choices. Two whole numbers give whole numbers, with
    both ends. Up to `trials` settings play the same episodes, and the close ones then play more.
    The winner keeps the config's constraints if any trial does, and is scored as `compare` would
    score it, on episodes that the search never met. The other arguments are as in `compare`.

    >>> import jaxgae
    >>> def accept_up_to(offer, action_mask, longest):
    ...     return int(offer <= longest)
    >>> config = jaxgae.Config.load("job_selection", "eval.max_steps=300")
    >>> best = jaxgae.tune_rule(accept_up_to, {"longest": (0, 2)}, config)
    >>> best.settings, round(best.mean, 1)
    ({'longest': 0}, 1.3)
    """
    if measure not in (None, *MEASURES):
        raise ConfigError(f'measure must be "return" or "reward_rate", not {measure!r}')
    known, config = read_ranges(ranges), config_of(config, env)
    family = _Family(rule, known)
    new_search = functools.partial(Search, known, trials, seed, family.defaults)
    check_evaluation_memory(config)
    is_fixed = measure == "return" or config.eval.max_steps or config.eval.warmup_steps
    steps = None if is_fixed else _LENGTHS[0]
    while True:
        search = new_search()
        most_envs = min(config.eval.episodes or LEAST_RUNS, LEAST_RUNS)
        with (
            contextlib.closing(make_driver(config.env, env, most_envs=most_envs)) as driver,
            wait_display("tuning the rule", progress) as show,
        ):
            track = _Track(family, config, driver, seed, trials, show)
            try:
                race, check = track.race(search, measure, steps)
            except _EpisodesEnd:
                race, check = track.race(new_search(), measure, None)
        ranked = race.ranked()
        table = [_row(trial, ranked[0], race) for trial in ranked]
        if table[0]["mean"] is None:
            raise ConfigError(
                f"no trial has a score: with {searches.listed(table[0]['settings'])}, for one, "
                f"{family.name} {table[0]['unscored']}"
            )
        settings = dict(table[0]["settings"])
        players = {"defaults": family(family.defaults)} if family.defaults else {}
        players["tuned"] = family(settings)
        with _naming(settings):
            fresh = compare(
                players, config, env=env, seed=seed, measure=race.measure, progress=progress
            )
        score = fresh.evaluations["tuned"]
        if check is None or not _misleads(check, score):
            break
        steps = None if score.ended.any() else _LENGTHS[_LENGTHS.index(steps) + 1]
    first, tuned = fresh.table[0], fresh.table[-1]
    if (tuned["gain"] or 0) < 0 and not (tuned["within_noise"] or first["unmet"]):
        warnings.warn("the rule's defaults beat the best trial: widen the ranges", stacklevel=2)
    for key in tuned["unmet"]:
        advice = "raise eval.episodes or trials"
        if race.shortfall(ranked[0]):
            advice = "no trial kept the constraints, so widen the ranges"
        verdict = tuned["verdicts"][key]
        warnings.warn(f"the tuned rule's limit on {key} is {verdict}: {advice}", stacklevel=2)
    return TunedRule(settings, players["tuned"], race.measure, table, fresh, known)


class _Family:
    """Gives the rule for some settings. `defaults` are its own, if it has one for each name."""

    def __init__(self, function: Callable[..., Any], names: Mapping[str, Range]) -> None:
        if not callable(function):
            raise ConfigError(f"tune_rule needs a {_FORMS}, not a {type(function).__name__}")
        self.function = function
        self._title = getattr(getattr(function, "func", function), "__name__", None)
        self._title = self._title or type(function).__name__
        self.name = f"the rule {self._title}"
        signature, blank = inspect.signature(function), dict.fromkeys(names)
        given = signature.parameters
        kinds = {each.kind for each in given.values()}
        for name in names:
            if name not in given and inspect.Parameter.VAR_KEYWORD not in kinds:
                raise ConfigError(
                    f"{self.name} has no parameter {name}{nearest(name, given)}: it takes "
                    f"{', '.join(given) or 'none'}"
                )
        self._makes_rules = inspect.isclass(function)
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            with contextlib.suppress(TypeError):
                self._makes_rules = bool(signature.bind(**blank))
        try:
            signature.bind(*() if self._makes_rules else (None, None), **blank)
        except TypeError as error:
            raise ConfigError(
                f"{self.name} cannot be called as {_FORMS}: {error}. Each of its parameters needs "
                "a range or a default"
            ) from None
        own = {x: given[x].default for x in names if x in given}
        own = {name: x for name, x in own.items() if x is not inspect.Parameter.empty}
        for name, default in own.items():
            span = names[name]
            if (
                isinstance(default, float)
                and default % 1 > 0
                and span.is_whole
                and not span.choices
            ):
                raise ConfigError(
                    f"{name} is {default} by default, but its range has only whole numbers: write "
                    f"its ends as {span.low:.1f} and {span.high:.1f}, or list the choices"
                )
        self.defaults = own if len(own) == len(names) else None
        self.is_jitted = isinstance(function, jax.stages.Wrapped) and not self._makes_rules

    def __call__(self, settings: Settings) -> RuleFunction:
        if self._makes_rules:
            with blamed(self.name, _FORMS):
                made = self.function(**settings)
            if not callable(made):
                raise ConfigError(f"{self.name} gave {made!r}, but it is called as {_FORMS}")
            return made
        bound: Any = functools.partial(self.function, **settings)
        bound.__name__ = self._title
        return jax.jit(bound) if self.is_jitted else bound


class _EpisodesEnd(Exception):
    """Short runs are for a task that never ends."""


class _Track:
    """Plays trials in one environment. Its n-th batch of episodes is the same for all of them."""

    def __init__(
        self,
        family: _Family,
        config: Config,
        driver: Driver,
        seed: int,
        trials: int,
        show: Callable[[float], None],
    ) -> None:
        config, spec = with_info_kinds(config, driver.spec), driver.spec
        self._family, self._driver, self._seed, self._show = family, driver, seed, show
        self._section, self._agent = config.eval, bare_agent(spec)
        self._measures, self._constraints = watched_measures(config, driver), constraints_of(config)
        batch = _JAX_EPISODES if driver.compiled else max(LEAST_RUNS, driver.num_envs)
        self._episodes = min(config.eval.episodes or batch, batch)
        self._trials, self._budget, self._spent = trials, 1, 0
        self._jitted = None
        if family.is_jitted and driver.compiled and (spec.roster is None or spec.roster.alike):
            actor = RuleActor(self._agent, rule_for(family.function, spec))
            self._jitted = JittedRuleActor(actor, family.function)

    def race(
        self, search: Search, measure: str | None, steps: int | None
    ) -> tuple[Race, Evaluation | None]:
        """Search, and then race the contenders. A batch has whole episodes, or runs of `steps`.

        After such runs, also return one more batch of the winner, on which it was not chosen.
        """
        if steps and self._driver.spec.max_episode_steps:
            raise _EpisodesEnd
        further = max(self._trials * 3 // 2 - search.trials, _LEAST_RACE)
        self._budget, self._spent = search.trials + further, 0
        play, proposals = functools.partial(self._play, steps=steps), iter(search.ask, None)
        trials: list[Trial] = []
        # The first are told together, as it takes several to choose the measure.
        while group := [*itertools.islice(proposals, 1 if trials else BLIND_TRIALS)]:
            if steps and not trials:  # It waits for an episode's end as long as `compare` will.
                self._score(group[0], 0, FIRST_STEPS)
            for settings in group:
                trials.append(Trial(len(trials), settings))
                play(trials[-1], 1)
            if len(trials) == len(group):
                race = self._among(trials, measure)
            for trial in trials[-len(group) :]:
                search.tell(trial.settings, race.mean(trial), shortfall=race.shortfall(trial))
        race = self._among(trials, measure)
        race.run(further, play)
        winner = race.ranked()[0]
        return race, self._score(winner.settings, winner.batches, steps) if steps else None

    def _among(self, trials: list[Trial], measure: str | None) -> Race:
        summaries = [trial.scores[0].summary() for trial in trials]
        return Race(trials, measure or usual_measure(summaries), self._constraints)

    def _play(self, trial: Trial, batches: int, steps: int | None) -> None:
        """Longer runs serve better than more of them, since their start counts for less."""
        for size in [batches] if steps else [1] * batches:
            trial.scores.append(self._score(trial.settings, trial.batches, steps and steps * size))
            trial.batches, self._spent = trial.batches + size, self._spent + size
            self._show(self._spent / self._budget)

    def _score(self, settings: Settings, batch: int, steps: int | None) -> Evaluation:
        length, warmup = self._section.max_steps, self._section.warmup_steps
        if steps:
            length, warmup = steps - steps // 4, steps // 4
        # Those of `compare` are for another occasion.
        episodes = Episodes(int(self._seed) * _STRIDE + batch, "periodic")

        def scored(actor: Actor, given: PyTree) -> Evaluation:
            limits = self._episodes, length, self._measures, warmup
            try:
                score = Evaluator(self._driver, actor, *limits)(
                    given, self._driver.parameters, episodes
                )
            except WarmupError:
                if steps:
                    raise _EpisodesEnd from None
                raise
            if steps and score.ended.any():
                raise _EpisodesEnd
            return score

        with _naming(settings):
            if self._jitted:
                # A setting that is text, or static, needs a program of its own.
                with contextlib.suppress(TypeError, ValueError):
                    return scored(self._jitted, settings)
            rule = rule_for(self._family(settings), self._driver.spec)
            return scored(RuleActor(self._agent, rule), None)


@contextlib.contextmanager
def _naming(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (ConfigError, TrainingError) as error:
        error.args = (f"with {searches.listed(settings)}: {error}",)
        raise


def _misleads(short: Evaluation, long: Evaluation) -> bool:
    """Whether a rule fares otherwise in short runs, as it does if wear shows only late."""

    def differs(name: str) -> bool:
        first, second = ratio_of(short, name), ratio_of(long, name)
        if first.value is None or second.value is None:
            return name in long._void
        error = ((first.error or 0) ** 2 + (second.error or 0) ** 2) ** 0.5
        noise = _NOISE * (half_width(error, max(len(first.amounts), 2)) or 0)
        return abs(first.value - second.value) > max(noise, _NEGLIGIBLE * abs(second.value))

    limited = (name for name in short.figures if name.startswith("constraint."))
    return bool(long.ended.any()) or any(map(differs, [REWARD, *limited]))


def _row(trial: Trial, winner: Trial, race: Race) -> dict[str, Any]:
    ratio, (gain, margin) = trial.ratio(race.measure), race.gain(trial, winner)
    reasons = [score.unscored for score in trial.scores if score.unscored]
    reasons.append("has episodes that do not end" if race.measure == "return" else "takes no time")
    return {
        "trial": trial.number,
        "settings": trial.settings,
        "mean": ratio.value,
        "half_width": ratio.half_width,
        "gain": gain,
        "gain_half_width": margin,
        "episodes": len(ratio.amounts),
        "info": {key: trial.ratio(f"info.{key}").value for key in trial.scores[0].reported},
        "unmet": race.unmet(trial),
        "unscored": reasons[0] if ratio.value is None else None,
    }
