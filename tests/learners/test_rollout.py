import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxgae.envs.jax_driver import JaxDriver
from jaxgae.learners import metrics
from jaxgae.models.agent import Agent
from jaxgae.models.architecture import Architecture
from jaxgae.policies.policy import Policy
from tests.rollouts import collect_rows, values_of
from tests.toys import Counter


@pytest.fixture(scope="module")
def collected():
    envs = JaxDriver(Counter(), 1)
    architecture = Architecture(hidden=(8,), memory="lstm", previous=("reward", "duration"))
    agent = Agent(Counter.observation_space, Counter.action_space, architecture)
    weights = jax.jit(agent.init)(jax.random.key(0))
    position, rows = collect_rows(envs, agent, weights, 7, "sample")
    return agent, weights, rows, values_of(agent, weights, position, rows)


def test_rows_hold_the_final_observation_and_no_filler(collected):
    _, _, rows, _ = collected
    assert_array_equal(rows.context.observation.ravel(), [0, 1, 2, 0, 1, 2, 0])
    assert_array_equal(rows.timestep.observation.ravel(), [1, 2, 3, 1, 2, 3, 1])
    assert_array_equal(rows.timestep.duration.ravel(), [0.5, 1, 1.5, 0.5, 1, 1.5, 0.5])
    assert_array_equal(rows.timestep.truncated.ravel(), [0, 0, 1, 0, 0, 1, 0])
    assert not rows.timestep.terminated.any()


def test_truncation_resets_memory_and_bootstraps_with_the_memory_from_before(collected):
    agent, weights, _, (values, next_values, _) = collected
    policy = Policy(agent, weights)
    memory, expected = None, []
    for count in range(4):
        previous = {"previous_reward": count, "previous_duration": count / 2}
        expected.append(policy.value([count], memory, **previous))
        _, memory = policy.act([count], memory, **previous)
    assert_allclose(values.ravel(), np.take(expected, [0, 1, 2, 0, 1, 2, 0]), atol=1e-6)
    assert_allclose(next_values.ravel(), np.take(expected, [1, 2, 3, 1, 2, 3, 1]), atol=1e-6)


def test_episode_totals_carry_across_rollouts(collected):
    _, _, rows, _ = collected
    totals, first = metrics.episode_metrics(metrics.initial_totals(1), rows)
    assert {name: float(value) for name, value in first.items()} == pytest.approx(
        {
            "return": 6,
            "episode_steps": 3,
            "episode_time": 3,
            "episodes": 2,
            "terminations": 0,
            "reward": 13 / 7,
            "duration": 6.5 / 7,
            "reward_rate": 2,
            "elapsed": 6.5,
        }
    )
    assert metrics.episode_metrics(totals, rows)[1]["return"] == (7 + 6) / 2
