"""From a Config and a user's parts to an algorithm."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxgae.api.defaults import with_measured_settings, with_sizes_and_rates
from jaxgae.api.environments import make_driver
from jaxgae.api.kinds import agent_by_kind
from jaxgae.api.measures import constraints_of, watched_measures
from jaxgae.api.parts import Parts
from jaxgae.api.survey import Survey
from jaxgae.api.warm_starts import starting_policies, weights_for
from jaxgae.config import Config
from jaxgae.core import masks
from jaxgae.core.errors import ConfigError
from jaxgae.core.spec import Spec
from jaxgae.envs.driver import Driver
from jaxgae.envs.simulators.driver import SimulatorDriver
from jaxgae.estimators.decay import rate_of
from jaxgae.learners.algorithm import Algorithm
from jaxgae.learners.following import collector_for
from jaxgae.learners.learner import Learner, Setup
from jaxgae.learners.optimizer import Optimizer, adam
from jaxgae.learners.own_learner import OwnLearner
from jaxgae.learners.ppo.advantages import Advantages
from jaxgae.learners.ppo.constrained import ConstrainedPPO
from jaxgae.learners.ppo.credit import credit_for
from jaxgae.learners.ppo.learner import PPO
from jaxgae.learners.ppo.loss import clipped_surrogate, default_loss, policy_gradient
from jaxgae.learners.ppo.rewards import RewardStream
from jaxgae.learners.ppo.update import Update
from jaxgae.learners.settings import Hyperparameters, Settings
from jaxgae.learners.state import Start
from jaxgae.models.agent import Agent
from jaxgae.models.architecture import Architecture, Conventions
from jaxgae.models.counts import counted_leaves
from jaxgae.models.encoder import image_layouts
from jaxgae.models.sets.naming import chosen_set, set_leaves
from jaxgae.policies.kinds import policy_of
from jaxgae.policies.policy import Policy

_CRITICS = {"ppo": "own", "a2c": "own", "mappo": "central", "poca": "counterfactual"}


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
    agent = agent_by_kind(config, driver.spec, functools.partial(_agent, parts, conventions))
    length = config.sequence_length_for(agent.has_memory)
    measures = watched_measures(config, driver)
    setup = Setup(
        spec=driver.spec,
        settings=_filled(Settings, config, sequence_length=length, num_envs=driver.num_envs),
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
    return _filled(
        Hyperparameters,
        config,
        discount_rate=config.time.beta,
        trace_rate=rate_of(config.time.lam),
        iterations=float(config.iterations),
        baseline_weight=config.learner.baseline_weight if config.algorithm == "poca" else None,
    )


def _agent(parts: Parts, conventions: Conventions, config: Config, spec: Spec) -> Agent:
    critic = _CRITICS[config.algorithm]
    if critic != "own" and spec.members is None:
        raise ConfigError(
            f"{config.algorithm} trains a team, but this environment has one agent: "
            'use algorithm = "ppo"'
        )
    if parts.model is not None and config.network.memory != "none":
        raise ConfigError("network.memory cannot go with model: a model has its own memory")
    is_ours = parts.network is None and parts.model is None
    images = image_layouts(spec.observation_space, config.network.images, warn=is_ours)
    sets = set_leaves(spec.observation_space, config.network.sets)
    chosen, others = chosen_set(
        config.network.choose_from, sets, spec.observation_space, spec.action_space
    )
    keys = config.network.critic_only
    architecture = _filled(
        Architecture,
        config,
        images=images,
        sets=sets,
        choose_from=chosen,
        other_choices=others,
        counts=counted_leaves(spec.observation_space, config.network.counts, images),
        masked=spec.masked and bool(masks.branch_sizes(spec.action_space)),
        critic_only=tuple(sorted({*(spec.critic_only if keys is None else keys)})),
        members=spec.members,
        own_clocks=spec.own_clocks,
        critic=critic,
        constrained=bool(config.constraints),
        conventions=conventions,
    )
    return Agent(
        spec.observation_space, spec.action_space, architecture, parts.network, parts.model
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


def _filled(record: type, config: Config, **derived: object) -> Any:
    """Give each field of a record the config's key of that name, unless it is `derived`."""
    time = config.time
    values = {
        **dict(config.learner),
        **dict(config.network),
        **dict(time),
        "algorithm": config.algorithm,
        "center_rewards": time.center_rewards or time.objective == "average",
        **derived,
    }
    return record(**{field.name: values[field.name] for field in dataclasses.fields(record)})
