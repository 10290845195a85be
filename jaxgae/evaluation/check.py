"""Trying an environment with random actions, and saying in plain words what is wrong."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable

import jax
import numpy as np

from jaxgae.core.errors import ConfigError, TrainingError
from jaxgae.core.numbers import number
from jaxgae.core.records import are_equal
from jaxgae.core.types import Numbers
from jaxgae.envs.driver import Driver
from jaxgae.learners.algorithm import Algorithm
from jaxgae.learners.collector import Collector, PolicyActor
from jaxgae.learners.faults import describe_stray, first_fault, first_stray, raise_fault
from jaxgae.learners.metrics import describe_unreported, sources_of
from jaxgae.learners.timing import settings_warnings
from jaxgae.learners.transition import Rollout
from jaxgae.models.agent import Agent
from jaxgae.models.kinds import KindsAgent, kinds_of

STEPS = 1000


@dataclasses.dataclass
class Findings:
    """Problems stop or spoil training; warnings may."""

    facts: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)


def check(build: Callable[[], contextlib.AbstractContextManager[Algorithm]]) -> Findings:
    findings = Findings()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            with build() as algorithm:
                _examine(algorithm, findings)
        except (ConfigError, TrainingError) as error:
            findings.problems.append(str(error))
        except Exception as error:  # The environment's own code.
            findings.problems.append(f"the environment raised {type(error).__name__}: {error}")
    findings.warnings += dict.fromkeys(str(warning.message) for warning in caught)
    return findings


def _examine(algorithm: Algorithm, findings: Findings) -> None:
    spec = algorithm.driver.spec
    findings.facts += _spaces(algorithm)
    if spec.members:
        clocks = "on their own clocks" if spec.own_clocks else "deciding together"
        findings.facts.append(f"team: {spec.members} members, {clocks}")
    rows, again = _random_rows(algorithm)
    _describe(rows, findings)
    for measure in {own.key: own for own in sources_of(algorithm.measures.values())}.values():
        if np.isnan(values := np.asarray(measure.reported(rows))).all():
            findings.warnings.append(describe_unreported(measure, "in these steps"))
        else:
            findings.facts.append(f"info.{measure.key}: {_span(values[~np.isnan(values)])}")
    if (stray := int(first_stray(spec.observation_space, rows))) >= 0:
        findings.problems.append(describe_stray(spec.observation_space, stray))
    findings.warnings += settings_warnings(
        algorithm.settings,
        algorithm.starts[0].hyperparameters,
        _real(rows, rows.timestep.duration).mean(),
    )
    if not are_equal(rows.timestep, again.timestep):
        findings.warnings.append(
            "the same seed gave different steps, so runs will not repeat: call "
            "super().reset(seed=seed) and draw all random numbers from self.np_random"
        )


def _spaces(algorithm: Algorithm) -> list[str]:
    spec, agent = algorithm.driver.spec, algorithm.agent
    if not isinstance(agent, KindsAgent):
        return [f"observations: {spec.observation_space}", f"actions: {spec.action_space}"]
    return [
        f"one policy for {', '.join(names)}: observations {kind.agent.observation_space}, "
        f"actions {kind.agent.actions.space}"
        for names, kind in zip(kinds_of(agent) or (), agent.kinds, strict=True)
    ]


def random_rollouts(driver: Driver, agent: Agent, steps: int) -> Callable[[], Rollout]:
    """Return a function that takes the same random steps from the same reset at every call."""
    collector = Collector(driver, PolicyActor(agent, "random"), steps)
    weights_key, start_key, key = jax.random.split(jax.random.key(0), 3)
    weights = jax.jit(agent.init)(weights_key)

    def collect() -> Rollout:
        start = collector.start(driver.parameters, start_key)
        return collector(weights, driver.parameters, start, key)[1]

    return jax.jit(collect) if collector.compiled else collect


def _random_rows(algorithm: Algorithm) -> list[Rollout]:
    """Take the same random steps twice."""
    agent = algorithm.agent
    run = random_rollouts(algorithm.driver, agent, STEPS)
    rows = run()
    fault = first_fault(agent, rows, may_terminate=algorithm.settings.objective != "average")
    raise_fault(np.asarray(fault), 0, "acting at random")
    return jax.device_get([rows, run()])


def _real(rows: Rollout, values: Numbers) -> Numbers:
    return values if rows.context.real is None else values[rows.context.real]


def _span(values: Numbers) -> str:
    return f"{number(values.min())} to {number(values.max())}, mean {number(values.mean())}"


def _describe(rows: Rollout, findings: Findings) -> None:
    timestep = rows.timestep
    for name, values in (("rewards", rows.total_reward), ("durations", timestep.duration)):
        values = _real(rows, values)
        findings.facts.append(f"{name}: {_span(values)}")
    findings.facts += [
        f"action masks: {'no' if rows.context.action_mask is None else 'yes'}",
        f"in {rows.done.size:,} random steps: {timestep.terminated.sum()} terminations, "
        f"{(timestep.truncated & ~timestep.terminated).sum()} truncations",
    ]
