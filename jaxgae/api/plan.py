"""From a Config and a user's parts to an algorithm."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxgae.adapters.simulators.driver import SimulatorDriver
from jaxgae.api.agents import make_agent
from jaxgae.api.defaults import with_measured_settings, with_sizes_and_rates
from jaxgae.api.environments import make_driver
from jaxgae.api.parts import Parts
from jaxgae.api.survey import Survey
from jaxgae.api.warm_starts import starting_policies, weights_for
from jaxgae.config import Config
from jaxgae.core.types import MeasureKind
from jaxgae.envs.driver import Driver
from jaxgae.estimators.decay import rate_of
from jaxgae.learners.algorithm import Algorithm
from jaxgae.learners.collector import collector_for
from jaxgae.learners.credit import credit_for
from jaxgae.learners.learner import Learner, OwnLearner, Setup
from jaxgae.learners.measures import Constraint, Measure, Measures
from jaxgae.learners.optimizer import Optimizer, adam
from jaxgae.learners.ppo.advantages import Advantages, RewardStream
from jaxgae.learners.ppo.constrained import ConstrainedPPO
from jaxgae.learners.ppo.learner import PPO
from jaxgae.learners.ppo.loss import clipped_surrogate, default_loss, policy_gradient
from jaxgae.learners.ppo.update import Update
from jaxgae.learners.state import Hyperparameters, Settings, Start
from jaxgae.models.architecture import Architecture, Conventions
from jaxgae.policies.policy import Policy, policy_of

_KINDS: dict[str, tuple[MeasureKind, ...]] = {
    "time": ("rate", "time_mean"),
    "episode": ("sum", "last"),
    "decision": ("mean",),
}


def constraints_of(config: Config) -> list[Constraint]:
    return [
        Constraint(Measure(key, _kind(limit.per, config.env.report.get(key))), side, bound)
        for key, limit in config.constraints.items()
        for side, bound in (("at_most", limit.at_most), ("at_least", limit.at_least))
        if bound is not None
    ]


def watched_measures(config: Config, driver: Driver) -> Measures:
    """Return the figures by their names in a log, and have simulators pass their keys on."""
    limited = {own.name: own.measure for own in constraints_of(config)}
    reported = {own.key: own for own in limited.values()}
    reported |= {key: Measure(key, kind) for key, kind in config.env.report.items()}
    if reported and isinstance(driver, SimulatorDriver):
        used = *reported.values(), *limited.values()
        driver.expose_info(list(reported), [own.key for own in used if own.kind in ("sum", "rate")])
    return {f"info.{key}": measure for key, measure in reported.items()} | limited


def _kind(per: str | None, reported: MeasureKind | None) -> MeasureKind:
    """A limit is per unit of time, unless its figure is reported as one that has no rate."""
    if per is None:
        return reported if reported in ("time_mean", "mean", "last") else "rate"
    return reported if reported in _KINDS[per] else _KINDS[per][0]


class Plan(NamedTuple):
    """Configs that share one program, with nothing left to choose, and each one's first scalars."""

    configs: list[Config]
    algorithm: Algorithm
    scalars: list[Start]


def make_plan(
    configs: Sequence[Config], parts: Parts, driver: Driver, stored: Architecture | None = None
) -> Plan:
    """`driver` is the first config's, and `stored` the architecture of a run that is resumed."""
    own_parts = parts.completed(configs[0])
    policies = starting_policies(own_parts)
    earlier = policies[0]._agent.architecture if policies else stored
    configs = [with_sizes_and_rates(config, own_parts, driver, earlier) for config in configs]
    survey, scalars = Survey(configs[0], driver), []
    for index, config in enumerate(configs):
        parameters = driver.parameters
        if index and parameters:
            parameters = make_driver(config.env, parts.env).parameters
        measure = functools.partial(survey, parameters)
        configs[index] = config = with_measured_settings(config, own_parts, driver.spec, measure)
        scalars.append(Start(hyperparameters=hyperparameters_of(config), env_parameters=parameters))
    # Weights that were learned before keep the conventions that they were learned with.
    conventions = earlier.conventions if earlier else _conventions(configs[0], driver, survey)
    algorithm = _algorithm(configs[0], own_parts, driver, conventions, policies)
    return Plan(configs, algorithm, scalars)


def _conventions(config: Config, driver: Driver, survey: Survey) -> Conventions:
    are_inputs = driver.spec.own_clocks or {"reward", "duration"} & {*config.network.previous}
    if not (are_inputs and (found := survey(driver.parameters))):
        return Conventions()
    return Conventions(reward_unit=found.reward or 1.0, duration_unit=found.duration or 1.0)


def _algorithm(
    config: Config,
    parts: Parts,
    driver: Driver,
    conventions: Conventions,
    policies: Sequence[Policy],
) -> Algorithm:
    has_own_functions = bool(parts.transform or parts.loss or parts.learner)
    if has_own_functions and isinstance(driver, SimulatorDriver):
        driver.expose_info()
    agent = make_agent(config, driver.spec, parts, conventions)
    length = config.sequence_length_for(agent.has_memory)
    measures = watched_measures(config, driver)
    setup = Setup(
        spec=driver.spec,
        settings=config.as_record(Settings, sequence_length=length, num_envs=driver.num_envs),
        agent=agent,
        optimizer=Optimizer(parts.optimizer or adam),
        collector=collector_for(driver, agent, config.learner.rollout_steps, "sample"),
        measures=measures,
        warm=parts.start_from is not None,
    )
    start = Start(hyperparameters=hyperparameters_of(config), env_parameters=driver.parameters)
    starts = [start.replace(weights=weights_for(agent, policy)) for policy in policies] or [start]
    learner = _learner(config, parts, setup)
    return Algorithm(driver, learner, starts, not has_own_functions, policy_of)


def try_parts(algorithm: Algorithm) -> None:
    """Trace one iteration, so that a part that does not fit is named now.

    Simulators cannot be traced, so there one is compiled and run, on a repeat of their reset.
    """
    key = jax.random.key(0)
    if isinstance(algorithm.driver, SimulatorDriver):
        with algorithm.driver.rehearsal():
            algorithm.step(algorithm.init(key))
    else:
        jax.eval_shape(lambda key: algorithm.step(algorithm.init(key)), key)


def hyperparameters_of(config: Config) -> Hyperparameters:
    return config.as_record(
        Hyperparameters,
        discount_rate=config.time.beta,
        trace_rate=rate_of(config.time.lam),
        iterations=float(config.iterations),
        baseline_weight=config.learner.baseline_weight if config.algorithm == "poca" else None,
    )


def _learner(config: Config, parts: Parts, setup: Setup) -> Learner:
    if parts.learner:
        return OwnLearner.of(functools.partial(parts.learner, **config.learner.kwargs), setup)
    surrogate = policy_gradient if config.algorithm == "a2c" else clipped_surrogate
    own = setup, advantages_of(setup, parts), Update(setup, parts.loss or default_loss, surrogate)
    return ConstrainedPPO(*own, constraints_of(config)) if config.constraints else PPO(*own)


def advantages_of(setup: Setup, parts: Parts) -> Advantages:
    stream = RewardStream(setup.settings, setup.spec.reward_at)
    credit = credit_for(setup.agent.architecture)
    return Advantages(setup.agent.actions, credit, stream, parts.transform)
