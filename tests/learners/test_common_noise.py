"""Environments that share their random numbers, and serve as each other's baseline."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Discrete

import jaxgae
from jaxgae import TimeStep
from jaxgae.learners.ppo.common_noise import groups, without_luck
from tests.rollouts import iterated
from tests.toys import settings

SHARING = "learner.common_noise=true", "network.hidden=[]", "env.num_envs=32"


@dataclasses.dataclass(frozen=True)
class Lottery:
    """Action 1 earns 1 more than action 0, beside luck with a standard deviation of 1,000."""

    observation_space, action_space = Discrete(1), Discrete(2)

    def reset(self, key):
        return jax.random.uniform(key), TimeStep(observation=0)

    def step(self, key, state, action):
        return state, TimeStep(observation=0, reward=action + 1000 * jax.random.normal(key))


@pytest.mark.parametrize("count", [32, 64, 35])
def test_groups_are_of_four_and_partners_change_with_each_rollout(count):
    now, later = (np.asarray(groups(count, jnp.int32(i))) for i in (2**31 - 2, 2**31 - 1))
    assert np.bincount(now).max() == 4
    assert len(set(now)) == -(-count // 4)
    assert len(set(zip(now, later, strict=True))) == count


def test_luck_is_the_best_linear_guess_from_three_partners():
    rng, iteration = np.random.default_rng(0), jnp.int32(3)
    shared = rng.normal(size=(256, 256))[:, groups(1024, iteration)]
    advantage = shared + rng.normal(size=shared.shape)
    # The partners' mean has a variance of 4/3 and a covariance of 1, so it explains 3/4 of 2.
    for left in without_luck(advantage, advantage, iteration):
        assert np.var(left) == pytest.approx(1.25, rel=0.02)


@pytest.mark.parametrize("apart", [0.0, 1.0])
def test_the_critic_still_learns_what_all_environments_share_or_none(apart):
    rng = np.random.default_rng(0)
    advantage = rng.integers(9, size=(256, 1)) + apart * rng.normal(size=(256, 32))
    judged, target = without_luck(advantage, advantage + 5, jnp.int32(1))
    np.testing.assert_allclose(judged, advantage - advantage.mean(1, keepdims=True), atol=1e-5)
    np.testing.assert_allclose(target, advantage + 5, atol=1e-5)


def test_partners_meet_the_same_steps_with_their_own_starts_and_actions():
    algorithm = jaxgae.make_algorithm(settings(*SHARING), env=Lottery())
    collect = jax.jit(lambda key: algorithm.learner.collect(algorithm.init(key)))
    position, rollout = collect(jax.random.key(0))
    draws = np.asarray(rollout.timestep.reward - rollout.action)
    are_alike = np.isclose(draws[:, None], draws[:, :, None], atol=0.01).all(0)
    group = np.asarray(groups(32, jnp.int32(0)))
    np.testing.assert_array_equal(are_alike, group == group[:, None])
    assert np.unique(rollout.action, axis=1).shape[1] == 32
    assert max(len(np.unique(x)) for x in jax.tree.leaves(position.env)) == 32


@pytest.mark.slow
def test_it_finds_a_gain_that_luck_hides(unplotted):
    config = settings(*SHARING, "total_steps=32768", "num_seeds=8", "eval.episodes=0")
    result = jaxgae.train(jaxgae.Config.load(config, "learner.learning_rate=0.03"), env=Lottery())
    assert min(result.policy(seed).probabilities(0)[1] for seed in range(8)) > 0.9


@pytest.mark.slow
def test_a_run_that_goes_on_with_one_environment_still_learns(unplotted):
    config = settings(*SHARING, "env.id=TwoState", "total_steps=2048", "eval.episodes=0")
    result = jaxgae.resume(jaxgae.train(config), num_envs=1, total_steps=2048 + 64)
    assert abs(result.metrics[-1]["policy_loss"]) > 1e-5


@pytest.mark.slow
def test_devices_do_not_change_the_result():
    config = settings(*SHARING, "env.id=Admission", "learner.max_gradient_norm=1e9")
    algorithm = jaxgae.make_algorithm(config)
    one, two = (iterated(algorithm, 3, devices)[0] for devices in (1, 2))
    chex.assert_trees_all_close(one.optimizer, two.optimizer, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("env", ["JobCrew", "gymnasium:CartPole-v1"])
def test_it_is_refused_where_it_could_do_nothing(env):
    config = settings("learner.common_noise=true", f"env.id={env}")
    with pytest.raises(jaxgae.ConfigError, match="needs a JAX environment with one agent"):
        jaxgae.make_algorithm(config)
