"""The plan: a config and a user's parts, resolved once into all that a run needs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxgae.api.agents import make_agent
from jaxgae.api.defaults import (
    most_envs,
    with_info_kinds,
    with_measured_settings,
    with_sizes_and_rates,
)
from jaxgae.api.environments import make_driver, make_shared_driver
from jaxgae.api.limits import check_limited_keys, check_memory, check_spaces, check_warmup
from jaxgae.api.parts import Parts
from jaxgae.api.survey import Findings, Survey, Surveyed
from jaxgae.api.warm_starts import starting_policies, weights_for
from jaxgae.config import Config
from jaxgae.config.sources import updated
from jaxgae.core import spaces
from jaxgae.core.errors import ConfigError
from jaxgae.core.records import named_leaves
from jaxgae.core.types import EnvParameters, MeasureKind
from jaxgae.envs.driver import Driver
from jaxgae.envs.parameters import numeric_parameters, traceable
from jaxgae.estimators.decay import rate_of
from jaxgae.learners.algorithm import Algorithm
from jaxgae.learners.collector import Collector, PolicyActor
from jaxgae.learners.learner import Learner, Setup, UserLearner
from jaxgae.learners.metrics import Constraint, Measure, Measures, Quotient, sources_of
from jaxgae.learners.optimizer import Optimizer, adam
from jaxgae.learners.ppo import common_noise
from jaxgae.learners.ppo.constrained import ConstrainedPPO
from jaxgae.learners.ppo.learner import PPO
from jaxgae.learners.state import Hyperparameters, Settings, Start
from jaxgae.models.architecture import Architecture, Conventions

# Scalars that cost nothing while they are off, and do nothing at infinity.
_OPTIONAL = "value_clip", "target_kl"
_OF_REPORTS = "mean", "last"
_KINDS: dict[str, tuple[MeasureKind, ...]] = {
    "time": ("rate", "time_mean"),
    "episode": ("sum", "last"),
    "decision": ("mean",),
}


@dataclasses.dataclass(frozen=True)
class Plan:
    """Configs that train as one program, with nothing left to choose.

    Attributes:
        configs: As a run folder stores them. They differ only in seeds and in `starts`.
        parts: Complete, with those that the configs name.
        given: The parts as they came.
        algorithm: The static half. Its `identity` names the compiled programs.
        starts: The data: each config's scalars and environment's parameters.
        conventions: Those that each config would have alone.
        surveyed: What random steps showed, if any were needed.
    """

    configs: list[Config]
    parts: Parts
    given: Parts
    algorithm: Algorithm
    starts: list[Start]
    conventions: list[Conventions]
    surveyed: Surveyed

    def seed_starts(self, index: int) -> list[Start]:
        """Return a start for each seed of one config. They take any warm weights in turn."""
        origins, seeds = self.algorithm.starts, range(self.configs[index].num_seeds)
        return [
            self.starts[index].replace(weights=origins[i % len(origins)].weights) for i in seeds
        ]

    def constants(self, index: int) -> Hashable:
        """Return what cannot be traced of a config's numbers and choices, and so is compiled in."""
        traced = self.starts[index].hyperparameters.kwargs
        leaves = named_leaves(self.configs[index].learner.kwargs)
        plain = ((name, repr(value)) for name, value in leaves if name not in traced)
        config = self.configs[index]
        chosen = config.network.counts, config.learner.restarts, config.learner.common_noise
        return self.conventions[index], *chosen, *plain

    def rehearse(self) -> None:
        """Name now a part of the user's that does not fit. Traced kwargs have seen to that."""
        if not (self.parts.are_built_in or self.starts[0].hyperparameters.kwargs):
            self.algorithm.rehearse()

    def lasting(self, iterations: int, max_steps: int) -> "Plan":
        """Return the same program for another length of run, and of evaluation.

        Schedules end where the run does. All that was chosen for the first length stays.
        """
        steps = iterations * self.algorithm.steps_per_iteration
        lengths = {"total_steps": steps, "eval.max_steps": max_steps}
        starts = [
            x.replace(hyperparameters=x.hyperparameters.replace(iterations=np.float32(iterations)))
            for x in self.starts
        ]
        configs = [updated(config, lengths) for config in self.configs]
        return dataclasses.replace(self, configs=configs, starts=starts)


@contextlib.contextmanager
def opened(
    configs: Sequence[Config],
    parts: Parts,
    stored: Architecture | None = None,
    like: Plan | None = None,
) -> Iterator[Plan]:
    """Make a plan that fits in memory, and close its environments after.

    One `like` it, of the same environment, network and length, saves tracing and surveying again.
    """
    first = configs[0]
    check_memory(first, len(configs))
    traced = like.algorithm.driver if like and like.algorithm.driver.compiled else None
    driver = traced or make_shared_driver(first.env, parts.env, most_envs(first))
    with contextlib.closing(driver):
        if stored is None:
            check_spaces(driver.spec)
        plan = make_plan(configs, parts, driver, stored, like.surveyed if like else None)
        check_memory(plan.configs[0], len(configs), plan.algorithm.agent)
        if stored is None:
            check_warmup(plan.configs[0], driver)
        yield plan


def make_plan(
    configs: Sequence[Config],
    given: Parts,
    driver: Driver,
    stored: Architecture | None = None,
    surveyed: Surveyed | None = None,
) -> Plan:
    """`driver` is the first config's, and `stored` the architecture of a run that is resumed."""
    parts = given.completed(configs[0])
    policies = starting_policies(parts)
    earlier = policies[0]._agent.architecture if policies else stored
    parameters = _env_parameters(configs, parts, driver)
    configs = [with_sizes_and_rates(config, parts, driver, earlier) for config in configs]
    if stored is None:
        spaces.check_resolution(driver.spec.action_space)
        configs = [with_info_kinds(config, driver.spec) for config in configs]
    survey = Survey(configs[0], driver, surveyed)
    if stored is None:
        check_limited_keys(configs[0], driver, survey)
    configs = [
        with_measured_settings(config, parts, driver, functools.partial(survey, values))
        for config, values in zip(configs, parameters, strict=True)
    ]
    configs = [Config.load(given.named_in(config)) for config in configs]
    # Weights that were learned before keep the conventions that they were learned with.
    conventions = [
        earlier.conventions
        if earlier
        else _conventions(config, driver, functools.partial(survey, values))
        for config, values in zip(configs, parameters, strict=True)
    ]
    setup = _setup(configs[0], parts, driver, conventions[0])
    learner, scalars = _learner(configs[0], parts, setup, driver), _hyperparameters(configs)
    weights = [weights_for(setup.agent, driver.spec, policy) for policy in policies]

    def planned(kwargs: EnvParameters) -> Plan:
        starts = [
            Start(
                hyperparameters=hyper.replace(
                    kwargs={name: x[index] for name, x in kwargs.items()}
                ),
                env_parameters=parameters[index],
            )
            for index, hyper in enumerate(scalars)
        ]
        algorithm = Algorithm(
            driver, learner, [starts[0].replace(weights=x) for x in weights] or starts[:1]
        )
        if kwargs:
            algorithm.rehearse()
        return Plan(list(configs), parts, given, algorithm, starts, conventions, survey.found)

    return traceable(_numeric_kwargs(configs), planned)


def env_arguments(config: Config) -> Hashable:
    """Return what tells two configs' environments apart. Objects may print alike and differ."""
    leaves = jax.tree.leaves(config.env.kwargs)
    return repr(config.env.kwargs), *(id(x) for x in leaves if not isinstance(x, str | int | float))


def constraints_of(config: Config) -> list[Constraint]:
    return [
        Constraint(_measure(config, key, _kind(limit.per, config.env.report.get(key))), side, bound)
        for key, limit in config.constraints.items()
        for side, bound in (("at_most", limit.at_most), ("at_least", limit.at_least))
        if bound is not None
    ]


def watched_measures(config: Config, driver: Driver) -> Measures:
    """Return the figures by their names in a log, and have simulators pass their keys on."""
    limited = {own.name: own.measure for own in constraints_of(config)}
    reported = {own.key: own for own in limited.values()}
    reported |= {key: _measure(config, key, kind) for key, kind in config.env.report.items()}
    if used := sources_of([*reported.values(), *limited.values()]):
        summed = [own.key for own in used if own.kind in ("sum", "rate")]
        driver.expose_info([own.key for own in used], summed)
        picked = [own for own in reported.values() if config.env.report.get(own.key) in _OF_REPORTS]
        if picked and driver.example().reward_parts is not None:  # Of simulators, SimPy's alone.
            driver.expose_info([own.repeated_key for own in picked])
    return {f"info.{key}": measure for key, measure in reported.items()} | limited


def _measure(config: Config, key: str, kind: Any) -> Measure:
    """`kind` is for a key that is no ratio."""
    if key not in (ratios := config.env.ratios):
        return Measure(key, kind)
    terms = (
        Measure(term, "time_mean" if config.env.report.get(term) == "time_mean" else "rate")
        for term in ratios[key]
    )
    return Quotient(key, "ratio", *terms)


def _kind(per: str | None, reported: str | None) -> str:
    """A limit is per unit of time, unless its figure is reported as one that has no rate."""
    if per is None:
        return reported if reported in ("time_mean", "mean", "last") else "rate"
    return reported if reported in _KINDS[per] else _KINDS[per][0]


def _env_parameters(configs: Sequence[Config], parts: Parts, first: Driver) -> list[EnvParameters]:
    found = {env_arguments(configs[0]): first.parameters}
    for config in configs:
        if (arguments := env_arguments(config)) not in found:
            found[arguments] = make_driver(config.env, parts.env).parameters
    return [found[env_arguments(config)] for config in configs]


def _conventions(
    config: Config, driver: Driver, survey: Callable[[], Findings | None]
) -> Conventions:
    are_inputs = driver.spec.own_clocks or {"reward", "duration"} & {*config.network.previous}
    if not (are_inputs and (found := survey())):
        return Conventions()
    return Conventions(reward_unit=found.reward or 1.0, duration_unit=found.duration or 1.0)


def _setup(config: Config, parts: Parts, driver: Driver, conventions: Conventions) -> Setup:
    if parts.transform or parts.loss or parts.learner:
        driver.expose_info()
    agent, steps = make_agent(config, driver.spec, parts, conventions), config.learner.rollout_steps
    length = (config.learner.sequence_length or steps) if agent.has_memory else 1
    measures = watched_measures(config, driver)
    is_shared = config.learner.common_noise and driver.num_envs >= common_noise.FEWEST_ENVS
    return Setup(
        spec=driver.spec,
        settings=config.as_record(
            Settings, sequence_length=length, num_envs=driver.num_envs, common_noise=is_shared
        ),
        agent=agent,
        optimizer=Optimizer(parts.optimizer or adam),
        collector=Collector(driver, PolicyActor(agent, "sample"), steps),
        measures=measures,
        warm=parts.start_from is not None,
    )


def _learner(config: Config, parts: Parts, setup: Setup, driver: Driver) -> Learner:
    is_plain = driver.compiled and not (driver.spec.members or parts.learner)
    if config.learner.common_noise and not is_plain:
        raise ConfigError(
            "learner.common_noise needs a JAX environment with one agent, and jaxgae's own learner"
        )
    if parts.learner:
        return UserLearner(setup, parts.learner, config.learner.kwargs, driver.sharing)
    if config.constraints:
        return ConstrainedPPO(setup, parts.loss, parts.transform, constraints_of(config))
    return PPO(setup, parts.loss, parts.transform)


def _hyperparameters(configs: Sequence[Config]) -> list[Hyperparameters]:
    used = [key for key in _OPTIONAL if any(getattr(each.learner, key) for each in configs)]

    def of(config: Config) -> Hyperparameters:
        return config.as_record(
            Hyperparameters,
            discount_rate=config.time.beta,
            trace_rate=rate_of(config.time.lam),
            iterations=config.iterations,
            baseline_weight=config.learner.baseline_weight if config.algorithm == "poca" else None,
            limits=tuple(constraint.limit for constraint in constraints_of(config)),
            kwargs={},
            **{key: getattr(config.learner, key) or np.inf for key in used},
        )

    return [jax.tree.map(np.float32, of(config)) for config in configs]


def _numeric_kwargs(configs: Sequence[Config]) -> EnvParameters:
    """Return each config's value of the kwargs that may be traced, by dotted path.

    A whole number is mostly a size, so it is tried only where the configs differ in it. It is
    then a float, since int32 would overflow and has no negative powers.
    """
    each, found = [dict(named_leaves(config.learner.kwargs)) for config in configs], {}
    for name in each[0]:
        values = [kwargs[name] for kwargs in each]
        kinds = {*map(type, values)}
        if kinds <= {int, float} and (float in kinds or len({*values}) > 1):
            found[name] = np.array(values, float)
    return numeric_parameters(found)
