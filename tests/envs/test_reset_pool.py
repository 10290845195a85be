import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jaxgae
from jaxgae import TimeStep
from tests.toys import bare, settings


@dataclasses.dataclass
class Lottery:
    """An episode shows a uniform number, and its one step pays the number in the state."""

    reset_pool: int = 0
    observation_space = spaces.Box(0, 1, ())
    action_space = spaces.Discrete(2)
    max_episode_steps = 1

    def reset(self, key):
        ticket = jax.random.uniform(key)
        return ticket, TimeStep(observation=ticket)

    def step(self, key, ticket, action):
        return ticket, TimeStep(observation=jnp.float32(0), reward=ticket)


def restarts(env, *overrides):
    """Return the starts that two rollouts restarted from."""
    algorithm = jaxgae.make_algorithm(bare(*overrides), env=env)
    state, found = jax.jit(algorithm.init)(jax.random.key(0)), []
    collect = jax.jit(algorithm.learner.collect)
    next_key = jax.jit(lambda state: algorithm.step(state)[0].key)
    for _ in range(2):
        _, rollout = collect(state)
        np.testing.assert_array_equal(rollout.context.observation, rollout.timestep.reward)
        found.append(np.unique(rollout.context.observation[1:]))
        state = state.replace(key=next_key(state))
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "overrides", "count"),
    [
        (Lottery(), ["env.reset_pool=5"], 5),
        (Lottery(3), [], 3),
        (Lottery(3), ["env.reset_pool=0"], 4 * 63),
    ],
)
def test_each_rollout_restarts_from_a_new_pool(env, overrides, count):
    first, second = restarts(env, *overrides)
    assert len(first) == len(second) == count
    assert not set(first) & set(second)


def test_evaluation_gives_the_same_distinct_episodes_with_a_pool_as_without():
    plain, pooled = (
        jaxgae.evaluate(lambda observation, mask: 0, settings(), env=Lottery(size))
        for size in (0, 1)
    )
    assert len(set(pooled.returns)) == 16
    np.testing.assert_array_equal(plain.returns, pooled.returns)


@pytest.mark.slow
def test_devices_share_one_pool():
    one, two = (
        jaxgae.train(
            bare("total_steps=512", "eval.episodes=0", f"max_devices={count}"), env=Lottery(2)
        )
        for count in (1, 2)
    )
    assert two.metrics[-1]["return"] == pytest.approx(one.metrics[-1]["return"])


def test_a_simulator_has_no_pool():
    with pytest.raises(jaxgae.ConfigError, match=r"env\.reset_pool does not apply"):
        jaxgae.train(settings("env.id=gymnasium:CartPole-v1", "env.reset_pool=4"))
