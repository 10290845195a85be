"""Collecting rows outside a run."""

from types import SimpleNamespace

import jax
import numpy as np

from jaxgae.learners.collector import Collector, PolicyActor, Position
from jaxgae.learners.ppo.advantages import critic_values
from jaxgae.learners.state import State
from jaxgae.models.agent import ValueUnits
from jaxgae.training.runner import CompiledRunner, seed_state
from tests.policies.making import randomized


def random_weights(agent):
    """Nothing is compiled for them, and they are small enough not to saturate an action."""
    weights = randomized(agent)._weights
    units = ValueUnits(scale=np.float32(1), offset=np.float32(0))
    return weights.replace(params=jax.tree.map(lambda x: x / 4, weights.params), units=units)


def iterated(algorithm, iterations, devices=1):
    """Return one seed's state and metrics, from the program that `train` would run."""
    runner = CompiledRunner(algorithm, [0], jax.devices()[:devices])
    states, metrics = runner.iterate(runner.start(), iterations)
    return seed_state(states, 0), metrics


def collect_rows(driver, agent, weights, steps, exploration="random"):
    """Return the position after some steps, and their rollout."""
    collector = Collector(driver, PolicyActor(agent, exploration), steps)

    def run(weights):
        start = collector.start(driver.parameters, jax.random.key(1))
        return collector(weights, driver.parameters, start, jax.random.key(2))

    return (jax.jit(run) if driver.compiled else run)(weights)


def targets_of(algorithm, rollout, values, next_values, baseline=None):
    """Return the state and targets that PPO makes of one environment's rows, from its start."""
    advantages, blank = algorithm.learner.estimate, dict.fromkeys(State.__annotations__)
    position = Position(env=None, context=jax.tree.map(lambda x: x[0], rollout.context))
    hyper = algorithm.starts[0].hyperparameters
    state = advantages.init(State(**blank | {"position": position, "hyperparameters": hyper}))
    return advantages.given(state, rollout, values, next_values, baseline)


def values_of(agent, weights, position, rollout):
    def values(weights, position, rollout):
        state = SimpleNamespace(weights=weights, position=position)
        return critic_values(agent, state, rollout, rollout.done)

    return jax.jit(values)(weights, position, rollout)
