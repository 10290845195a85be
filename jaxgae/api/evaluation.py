"""Scoring policies and rules on fresh episodes, alone or side by side."""

import contextlib
import copy
import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import gymnasium

from jaxgae.api.defaults import with_info_kinds
from jaxgae.api.environments import is_factory, make_driver, make_rendering_driver
from jaxgae.api.limits import check_actions, check_evaluation_memory
from jaxgae.api.plan import constraints_of, watched_measures
from jaxgae.api.run_config import stored_config
from jaxgae.api.scenarios import Scenario, Scenarios, blaming, scenarios_of
from jaxgae.api.trust import check_trusted
from jaxgae.config import Config, ConfigSource
from jaxgae.core import spaces
from jaxgae.core.errors import ConfigError, require
from jaxgae.core.roster import Roster
from jaxgae.core.spec import Spec
from jaxgae.core.types import EnvSource, PyTree
from jaxgae.envs.driver import Driver
from jaxgae.evaluation.evaluator import (
    LEAST_RUNS,
    Episodes,
    Evaluator,
    doubts_of,
    film,
    without_unheard,
)
from jaxgae.evaluation.scores import Evaluation, Share
from jaxgae.evaluation.verdicts import (
    COLUMNS,
    INFO_COLUMNS,
    MEASURES,
    doubts_about_returns,
    doubts_about_scenarios,
    paired_table,
    usual_measure,
)
from jaxgae.learners.collector import Actor, PolicyActor, RuleActor
from jaxgae.learners.metrics import Constraint, Measures
from jaxgae.learners.rule_collector import TreeActor
from jaxgae.models.agent import Agent, bare_agent
from jaxgae.models.kinds import KindsAgent
from jaxgae.policies.policy import Explore, Policy, exploration_of
from jaxgae.policies.rules import RuleFunction, rule_for
from jaxgae.policies.tree import Tree
from jaxgae.reports import plots, tables
from jaxgae.reports.progress import wait_display
from jaxgae.storage.folder import RunFolder

Contestant: TypeAlias = Policy | RuleFunction


def evaluate(
    policy: Contestant,
    config: ConfigSource | None = None,
    *,
    env: EnvSource = None,
    explore: Explore | None = None,
    seed: int = 0,
    gif: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Evaluation:
    """Score a policy, or a `rule(observation, action_mask) -> action`, on fresh episodes.

    `config` gives the `[env]` and `[eval]` sections, and may be a run folder. The same `seed` gives
    every policy the same start states. `explore` is as in `Policy.act`; by default a policy is
    greedy, unless it was trained under constraints. With `gif`, one more episode is rendered to
    that file. `progress` is as in `train`.

    >>> import jaxgae
    >>> def short_jobs_only(offer, action_mask):
    ...     return int(offer == 0)
    >>> config = jaxgae.Config.load("job_selection", "eval.max_steps=300")
    >>> round(jaxgae.evaluate(short_jobs_only, config).reward_rate, 1)
    1.3
    """
    return evaluate_all([policy], config_of(config, env), env, explore, seed, gif, progress)[0][0]


def config_of(source: ConfigSource | None, env: EnvSource, *overrides: str) -> Config:
    if isinstance(source, str | os.PathLike) and (folder := RunFolder(source)).config.is_file():
        config = stored_config(stored := folder.read_config(), *overrides, env=env)
        if env is None and config.env.id == stored["env"].get("id"):
            check_trusted(folder, config, ["env.id"])
        return config
    return Config.load({} if source is None else source, *overrides)


def evaluate_all(
    contestants: Sequence[Contestant],
    config: Config,
    env: EnvSource,
    explore: Explore | None,
    seed: int,
    gif: str | os.PathLike[str] | None,
    progress: bool | None,
) -> tuple[list[Evaluation], list[Constraint]]:
    """Score each on the same episodes. The first is filmed. Also return the limits to judge by."""
    check_evaluation_memory(config)
    if gif is not None:
        with contextlib.closing(make_rendering_driver(config.env, env)) as driver:
            actor, weights = player_of(contestants[0], driver.spec, explore)
            film(driver, actor, weights, Episodes(seed), Path(gif))
    (scores,), constraints = _in_all(contestants, [Scenario(config, env)], explore, seed, progress)
    return scores, constraints


class _Played(NamedTuple):
    scores: list[Evaluation]
    evaluators: list[Evaluator]
    measures: Measures
    constraints: list[Constraint]


def _in_all(
    contestants: Sequence[Contestant],
    scenarios: Sequence[Scenario],
    explore: Explore | None,
    seed: int,
    progress: bool | None,
) -> tuple[list[list[Evaluation]], list[Constraint]]:
    """Return the scores by scenario and contestant, and the limits to judge by."""
    # A mistake in the last must not wait for the others to be played.
    drivers = [None, *(_tried(each, contestants, explore) for each in scenarios[1:])]
    played: list[_Played] = []
    with wait_display("evaluating", progress) as show:

        def show_all(share: float) -> None:
            show((len(played) + share) / len(scenarios))

        for scenario, driver in zip(scenarios, drivers, strict=True):
            with blaming(scenario.name):
                played.append(_play(contestants, scenario, driver, explore, seed, show_all))
    evaluators = [each for own in played for each in own.evaluators]
    heard = set().union(*(each.heard for each in evaluators))
    for doubt in doubts_of(evaluators):
        warnings.warn(doubt, stacklevel=4)
    scores = [[without_unheard(x, own.measures, heard) for x in own.scores] for own in played]
    return scores, played[0].constraints


def _tried(
    scenario: Scenario, contestants: Sequence[Contestant], explore: Explore | None
) -> Driver | None:
    """Make one environment, and see that all fit it. Return its driver if that is worth keeping."""
    one = scenario.config.env.model_copy(update={"num_envs": 1, "workers": 0})
    with blaming(scenario.name), contextlib.closing(make_driver(one, scenario.env)) as driver:
        for each in contestants:
            player_of(each, driver.spec, explore)
    return driver if driver.compiled else None


def _play(
    contestants: Sequence[Contestant],
    scenario: Scenario,
    ready: Driver | None,
    explore: Explore | None,
    seed: int,
    show: Callable[[float], None],
) -> _Played:
    config, env, _ = scenario
    # A run that skipped its own evaluation can still be scored.
    section, rewind = config.eval, _rewinder(env if contestants[1:] else None)
    num_envs = min(section.episodes or LEAST_RUNS, LEAST_RUNS)
    evaluators: list[Evaluator] = []
    driver: Driver
    with contextlib.ExitStack() as stack:

        def opened() -> Driver:
            stack.close()
            if evaluators:
                rewind()
            driver = ready or make_driver(config.env, env, most_envs=num_envs)
            return stack.enter_context(contextlib.closing(driver))

        def score(index: int, episodes: int | None) -> Evaluation:
            nonlocal driver
            # A simulator may remember what it has played, as one that walks through its data does.
            driver = driver if driver.compiled or not evaluators else opened()
            limits = episodes, section.max_steps, watched_measures(config, driver)
            actor, weights = players[index]
            evaluators.append(Evaluator(driver, actor, *limits, section.warmup_steps))
            found = evaluators[-1](
                weights,
                driver.parameters,
                Episodes(seed),
                lambda x: show((index + x) / len(players)),
            )
            if not isinstance(contestants[index], Policy):
                driver.check_readings()
            return found

        driver = opened()
        config = with_info_kinds(config, driver.spec)
        measures = watched_measures(config, driver)
        # All are checked before the first is scored.
        players = [player_of(each, driver.spec, explore) for each in contestants]
        scores = [score(index, section.episodes or None) for index in range(len(players))]
        # Where one needed more episodes, so do the gains.
        most = max(scores, key=lambda each: len(each.returns))
        for index, each in enumerate(scores):
            is_alike = each.ended.any() == most.ended.any() and not each.unscored
            if is_alike and len(each.returns) < len(most.returns):
                scores[index] = score(index, len(most.returns))
    return _Played(scores, evaluators, measures, constraints_of(config))


def _rewinder(env: EnvSource) -> Callable[[], None]:
    """Return a function that puts a simulator back as it is now. A rule may hold that object."""
    is_simulator = isinstance(env, gymnasium.Env) or hasattr(env, "possible_agents")
    layers = [env] if is_simulator and not is_factory(env) else []
    while layers and hasattr(inner := vars(layers[-1]).get("env"), "step"):
        layers.append(inner)

    def copied(attributes: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return copy.deepcopy(attributes, {id(layer): layer for layer in layers})

    try:
        saved = copied(list(map(vars, layers)))
    except Exception:  # One that cannot be copied serves all in turn.
        saved = []

    def rewind() -> None:
        for layer, attributes in zip(layers, copied(saved), strict=False):
            vars(layer).clear()
            vars(layer).update(attributes)

    return rewind


def player_of(contestant: Contestant, spec: Spec, explore: Explore | None) -> tuple[Actor, PyTree]:
    if isinstance(contestant, Policy):
        agent = _agent_for(contestant, spec)
        way = exploration_of(contestant._explore(explore))
        return PolicyActor(agent, way), contestant._weights
    if not callable(contestant):
        hint = ": use its policy()" * hasattr(contestant, "policy")
        hint += ": use its rule" * hasattr(contestant, "rule")
        hint += ": use load_policy" * isinstance(contestant, str | os.PathLike)
        raise ConfigError(
            f"expected a policy or a rule(observation, action_mask), not a "
            f"{type(contestant).__name__}{hint}"
        )
    actor = RuleActor(bare_agent(spec), rule_for(contestant, spec))
    if isinstance(contestant, Tree) and contestant.fits(spec.observation_space, spec.action_space):
        return TreeActor(actor, contestant), contestant.arrays()
    return actor, None


def _agent_for(policy: Policy, spec: Spec) -> Agent:
    """Members act on their own views, so a policy also serves a team of another size."""
    agent, team = policy._agent.fitted_to(spec.observation_space), spec.members
    if isinstance(agent, KindsAgent):
        _check_members(agent.roster, spec.roster)
    trained = {"observation_space": agent.observation_space, "action_space": agent.actions.space}
    for name, own in trained.items():
        if not spaces.interchangeable(own, given := getattr(spec, name)):
            raise ConfigError(f"the policy's {name} is {own}, but the environment's is {given}")
    agent.names.check_order(spec.names)
    if (team is None) != (agent.architecture.members is None):
        kinds = ("one agent", "a team") if team else ("a team", "one agent")
        raise ConfigError(f"the policy is for {kinds[0]}, but the environment is for {kinds[1]}")
    check_actions(agent.actions.space, agent.architecture, spec, "the policy", may_widen=True)
    return agent.resized(team) if team and team != agent.architecture.members else agent


def _check_members(trained: Roster, given: Roster | None) -> None:
    """With several kinds, a member's place says which policy it follows."""
    old, new = (own and (own.names, own.entries) for own in (trained, given))
    if old != new:
        found = given.described(given.entries) if given else "one agent"
        raise ConfigError(
            f"the policy is for the members {trained.described(trained.entries)}, grouped by their "
            f"spaces, but the environment has {found}"
        )


if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Prints as a table. `measure` is "return" or "reward_rate", and `evaluations` are by name.

    `table` has a dict for each contestant, in the order given: its `name`, its `mean` with the
    `half_width` of the 95% interval, its `gain` on the first with the paired `gain_half_width`,
    and whether that gain is `within_noise`. `info`, `info_half_width`, `info_gain` and
    `info_gain_half_width` hold the same by reported key. `verdicts` has "met", "broken" or
    "undecided" for each limited key, and `unmet` lists those that are not met.
    Where the mean is None, `unscored` says why.

    With scenarios, each has such rows in turn, which name their `scenario`. A gain is then on the
    first contestant in the same scenario, and `evaluations` are by (scenario, name).
    """

    measure: str
    table: list[dict[str, Any]]
    evaluations: dict[Any, Evaluation]
    _constraints: Sequence[Constraint] = ()

    def __repr__(self) -> str:
        scores = list(self.evaluations.values())
        episodes = min(len(own.returns) for own in scores)
        # A limit may be on another average of its key than the one that is reported.
        limited = {
            str(limit): [own.figures[limit.name].value for own in scores]
            for limit in self._constraints
        }
        shares = {key for own in scores for key, x in own.reported.items() if isinstance(x, Share)}
        text = tables.comparison(self.table, self.measure, episodes, limited, shares)
        if not any(each.ended.any() for each in scores):
            text += "\nNone of them ended, so the task is taken for one that never does"
        return text

    def to_pandas(self) -> Any:
        """Return the table as a DataFrame, with columns `info.KEY`, `info_gain.KEY` and so on."""
        plain = "scenario", "name", *COLUMNS, "within_noise", "unmet"
        rows = [
            {name: row[name] for name in plain if name in row}
            | {f"{name}.{key}": row[name][key] for name in INFO_COLUMNS for key in row["info"]}
            for row in self.table
        ]
        return require("pandas", "notebook").DataFrame(rows)

    def plot(self) -> "Figure":
        """Draw each one's gain on the first, and its reported figures, with 95% intervals."""
        return plots.gains(self.table, self.measure)


def compare(
    policies: Mapping[str, Contestant],
    config: ConfigSource | None = None,
    *,
    env: EnvSource = None,
    scenarios: Scenarios | None = None,
    seed: int = 0,
    measure: str | None = None,
    explore: Explore | None = None,
    progress: bool | None = None,
) -> Comparison:
    """Score policies and rules, by name, on the same random episodes, each against the first.

    Over episodes i, gain = mean(x_i - first_i), with Student's interval on those differences.
    `measure` is "return" or "reward_rate"; by default the return, if episodes terminate or all
    last equally long. `scenarios`, such as {"usual": {}, "busy": {"demand": 1.2}}, repeats all that
    with other arguments for the environment. The other arguments are as in `evaluate`.

    >>> import jaxgae
    >>> rules = {"all": lambda offer, mask: 1, "short": lambda offer, mask: int(offer == 0)}
    >>> config = jaxgae.Config.load("job_selection", "eval.max_steps=300")
    >>> short = jaxgae.compare(rules, config).table[1]
    >>> round(short["gain"], 1), short["within_noise"]
    (0.9, False)
    """
    if not (isinstance(policies, Mapping) and policies):
        raise ConfigError('compare needs a dict by name, such as {"fifo": rule, "ppo": policy}')
    if measure not in (None, *MEASURES):
        raise ConfigError(f'measure must be "return" or "reward_rate", not {measure!r}')
    check_evaluation_memory(config := config_of(config, env))
    cases = scenarios_of(scenarios, config, env)
    scored, constraints = _in_all([*policies.values()], cases, explore, seed, progress)
    usual = {usual_measure([each.summary() for each in own]) for own in scored}
    measure = measure or ("return" if usual == {"return"} else "reward_rate")
    table, evaluations = [], dict[Any, Evaluation]()
    doubts = [*doubts_about_scenarios([case.name for case in cases], scored)]
    for (*_, case), own in zip(cases, scored, strict=True):
        scores = dict(zip(map(str, policies), own, strict=True))
        label, where = ({}, "") if case is None else ({"scenario": case}, f"in {case!r}, ")
        table += [label | row for row in paired_table(scores, measure, constraints)]
        evaluations |= {(case, name) if label else name: x for name, x in scores.items()}
        doubts += [where + x for x in doubts_about_returns(scores)] if measure == "return" else []
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=2)
    return Comparison(measure, table, evaluations, constraints)
