"""The classic tasks against Gymnasium's own."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgae.envs import Acrobot, CartPole, FrozenLake, Pendulum

KEY = jax.random.key(0)
PAIRS = [(CartPole(), "CartPole-v1"), (Pendulum(), "Pendulum-v1"), (Acrobot(), "Acrobot-v1")]
IDS = [name for _, name in PAIRS]


@pytest.mark.parametrize(("env", "name"), [*PAIRS, (FrozenLake(), "FrozenLake-v1")])
def test_spaces_and_time_limit_are_gymnasiums(env, name):
    theirs = gymnasium.make(name)
    assert env.observation_space == theirs.observation_space
    assert env.action_space == theirs.action_space
    assert env.max_episode_steps == theirs.spec.max_episode_steps


def compare_steps(env, theirs, state_range, count=500):
    """Step both from the same states; return which of the steps terminated."""
    high = np.array(state_range)
    states = np.random.default_rng(0).uniform(-high, high, (count, len(high)))
    theirs.action_space.seed(0)
    actions = np.array([theirs.action_space.sample() for _ in range(count)])
    if actions.dtype.kind == "f":
        actions *= 2  # Half of them need clipping.
    expected = []
    for state, action in zip(states, actions, strict=True):
        theirs.reset()
        theirs.state = state
        expected.append(theirs.step(action)[:3])
    observations, rewards, terminated = map(np.array, zip(*expected, strict=True))

    with jax.enable_x64():
        _, ours = jax.jit(jax.vmap(env.step, (None, 0, 0)))(KEY, states, actions)
    # Both round the observation to float32, and Gymnasium does so with a torque too.
    np.testing.assert_allclose(ours.observation, observations, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(ours.reward, rewards, rtol=1e-6)
    np.testing.assert_array_equal(ours.terminated, terminated)
    np.testing.assert_array_equal(ours.duration, 1.0)
    return terminated


def test_cart_pole_steps_like_gymnasium():
    fell = compare_steps(CartPole(), gymnasium.make("CartPole-v1").unwrapped, [2.6, 3, 0.25, 3])
    assert 0 < fell.mean() < 1


def test_acrobot_steps_like_gymnasium():
    reached = compare_steps(Acrobot(), gymnasium.make("Acrobot-v1").unwrapped, [3.1, 3.1, 12, 28])
    assert 0 < reached.mean() < 1


@pytest.mark.parametrize("changes", [{}, {"gravity": 4, "mass": 2, "length": 0.5, "tick": 0.01}])
def test_pendulum_steps_like_gymnasium(changes):
    env, theirs = Pendulum(**changes), gymnasium.make("Pendulum-v1").unwrapped
    theirs.g, theirs.m, theirs.l, theirs.dt = env.gravity, env.mass, env.length, env.tick
    compare_steps(env, theirs, [10, 8])


@pytest.mark.parametrize(("env", "name"), PAIRS, ids=IDS)
def test_a_float32_trajectory_follows_gymnasiums(env, name):
    theirs = gymnasium.make(name).unwrapped
    theirs.reset(seed=0)
    theirs.action_space.seed(0)
    state, step = jnp.asarray(theirs.state, jnp.float32), jax.jit(env.step)
    for _ in range(30):
        action = theirs.action_space.sample()
        observation, _, terminated, _, _ = theirs.step(action)
        state, ours = step(KEY, state, action)
        np.testing.assert_allclose(ours.observation, observation, atol=1e-4)
        assert ours.terminated == terminated
        if terminated:
            break


@pytest.mark.parametrize(
    ("env", "high"), [(CartPole(), 0.05), (Pendulum(), np.array([np.pi, 1])), (Acrobot(), 0.1)]
)
def test_starts_fill_gymnasiums_range(env, high):
    states = np.asarray(jax.jit(jax.vmap(env.reset))(jax.random.split(KEY, 2000))[0]) / high
    np.testing.assert_allclose(states.min(0), -1, atol=0.02)
    np.testing.assert_allclose(states.max(0), 1, atol=0.02)


def test_real_time_pendulum_pays_a_rate():
    env = Pendulum(tick=0.0125, real_time=True)
    _, timestep = env.step(KEY, jnp.array([1.0, 2.0]), jnp.array([1.0]))
    assert timestep.duration == 0.0125
    assert timestep.reward == pytest.approx(-(1 + 0.4 + 0.001) / 4)


@pytest.mark.parametrize(
    "kwargs",
    [{}, {"map_name": "8x8"}, {"is_slippery": False}, {"desc": ["SFH", "GSF"]}, {"desc": ["SG"]}],
    ids=str,
)
def test_frozen_lake_follows_gymnasiums_table(kwargs):
    env, theirs = FrozenLake(**kwargs), gymnasium.make("FrozenLake-v1", **kwargs).unwrapped
    draws = 2000
    keys = jax.random.split(KEY, draws)
    tolerance = 5 * 0.5 / np.sqrt(draws)  # Five standard errors of a frequency, at most.

    def frequencies(cells):
        return np.bincount(cells, minlength=theirs.desc.size) / draws

    starts = frequencies(jax.jit(jax.vmap(env.reset))(keys)[1].observation)
    np.testing.assert_allclose(starts, theirs.initial_state_distrib, atol=tolerance)

    step = jax.jit(jax.vmap(env.step, (0, None, None)))
    for cell in np.flatnonzero(np.isin(theirs.desc.ravel(), [b"S", b"F"])):
        for action, outcomes in theirs.P[cell].items():
            ours = jax.device_get(step(keys, cell, action)[1])
            seen = set(zip(ours.observation, ours.reward, ours.terminated, strict=True))
            assert seen == {outcome[1:] for outcome in outcomes}
            chances, reached, _, _ = zip(*outcomes, strict=True)
            expected = np.bincount(reached, chances, theirs.desc.size)
            np.testing.assert_allclose(frequencies(ours.observation), expected, atol=tolerance)
