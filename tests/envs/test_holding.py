"""Held actions, on an environment simple enough to follow by hand."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from jaxgae import TimeStep
from jaxgae.envs import ChosenHold, JobSelection, Pendulum, RandomHold

KEY = jax.random.key(0)


@dataclasses.dataclass
class Counter:
    """Step n pays 10 n and lasts n. Action 1 is forbidden from `forbid_from` on."""

    reward_at: str = "start"
    ends_at: int = 100
    forbid_from: int | None = None
    max_episode_steps: int | None = None
    observation_space = spaces.Box(0, np.inf, ())
    action_space = spaces.Discrete(2)

    def reset(self, key):
        return 0.0, TimeStep(observation=0.0, action_mask=self.mask(0))

    def step(self, key, state, action):
        n = jnp.where(state < self.ends_at, state + 1, jnp.nan)
        return n, TimeStep(
            observation=n,
            reward=10 * n,
            duration=n,
            terminated=n == self.ends_at,
            action_mask=self.mask(n),
        )

    def mask(self, n):
        return None if self.forbid_from is None else jnp.array([True, n < self.forbid_from])


def play(env, *actions):
    state, _ = env.reset(KEY)
    step = jax.jit(env.step)
    for action in actions:
        state, timestep = step(KEY, state, action)
    return timestep


def payments(timestep):
    """List (amount, offset, span) for the payments that are not 0."""
    spans = 0 * timestep.reward_parts if timestep.reward_spans is None else timestep.reward_spans
    rows = np.column_stack([timestep.reward_parts, timestep.reward_offsets, spans])
    assert np.isfinite(rows).all()
    assert rows[:, 0].sum() == pytest.approx(timestep.reward)
    return [tuple(row) for row in rows if row[0]]


@pytest.mark.parametrize(
    ("reward_at", "expected"),
    [
        ("start", [(10, 0, 0), (20, 1, 0), (30, 3, 0)]),
        ("end", [(10, 1, 0), (20, 3, 0), (30, 6, 0)]),
        ("spread", [(10, 0, 1), (20, 1, 2), (30, 3, 3)]),
    ],
)
def test_payments_keep_their_times(reward_at, expected):
    env = ChosenHold(Counter(reward_at), ticks=[1, 3, 5], decision_cost=0.5)
    assert env.action_space == spaces.Dict(action=spaces.Discrete(2), hold=spaces.Discrete(3))
    timestep = play(env, {"action": 0, "hold": 1})
    assert (timestep.observation, timestep.reward, timestep.duration) == (3, 59.5, 6)
    assert payments(timestep) == [(-0.5, 0, 0), *expected]
    assert timestep.action_mask is None


def test_inner_parts_are_shifted_by_the_time_before_them():
    inner = RandomHold(Counter("spread"), ticks=[2], decision_cost=1)
    timestep = play(RandomHold(inner, ticks=[2]), 0)
    first, second = [(-1, 0, 0), (10, 0, 1), (20, 1, 2)], [(-1, 3, 0), (30, 3, 3), (40, 6, 4)]
    assert payments(timestep) == first + second


def test_termination_stops_the_hold_and_later_nan_reaches_nothing():
    timestep = play(RandomHold(Counter("spread", ends_at=2), ticks=[5]), 0)
    assert (timestep.terminated, timestep.truncated) == (True, False)
    assert (timestep.observation, timestep.duration) == (2, 3)
    assert payments(timestep) == [(10, 0, 1), (20, 1, 2)]


def test_the_time_limit_counts_inner_steps():
    env = RandomHold(Counter(max_episode_steps=5), ticks=[3])
    assert not hasattr(env, "max_episode_steps")
    assert not play(env, 0).truncated
    timestep = play(env, 0, 0)
    assert (timestep.terminated, timestep.truncated) == (False, True)
    assert (timestep.observation, timestep.duration) == (5, 4 + 5)


@pytest.mark.parametrize(("action", "steps"), [(0, 4), (1, 2)])
def test_a_hold_stops_when_its_action_is_forbidden(action, steps):
    env = ChosenHold(Counter(forbid_from=2), ticks=[4])
    timestep = play(env, {"action": action, "hold": 0})
    assert timestep.observation == steps
    assert list(timestep.action_mask["action"]) == [True, False]
    assert timestep.action_mask["hold"] is None
    assert env.reset(KEY)[1].action_mask.keys() == {"action", "hold"}


def test_a_forbidden_part_of_an_action_tree_stops_the_hold():
    env = RandomHold(ChosenHold(Counter(forbid_from=2), ticks=[1]), ticks=[4])
    assert play(env, {"action": 1, "hold": 0}).observation == 2


def test_random_lengths_are_equally_likely():
    env, draws = RandomHold(Counter(), ticks=[1, 2, 4]), 6000
    step = jax.jit(jax.vmap(env.step, (0, None, None)))
    lengths = step(jax.random.split(KEY, draws), 0.0, 0)[1].observation
    shares = np.bincount(lengths.astype(int)) / draws
    np.testing.assert_allclose(shares, [0, 1 / 3, 1 / 3, 0, 1 / 3], atol=4 * (2 / 9 / draws) ** 0.5)


def test_no_key_is_used_twice():
    step = jax.jit(jax.vmap(RandomHold(JobSelection()).step, (0, None, None)))
    keys = jax.random.split(KEY)
    with jax.debug_key_reuse(True):
        step(keys, jnp.int32(0), 1)


def test_a_held_pendulum_moves_as_if_stepped_one_tick_at_a_time():
    inner, torque = Pendulum(tick=0.0125, real_time=True), jnp.array([1.5])
    state, total = inner.reset(KEY)[0], 0
    for _ in range(4):
        state, expected = jax.jit(inner.step)(KEY, state, torque)
        total += float(expected.reward)

    @jax.jit
    def held(env):
        return env.step(KEY, env.reset(KEY)[0], {"action": torque, "hold": 2})[1]

    timestep = held(ChosenHold(inner, decision_cost=0.25))
    np.testing.assert_allclose(timestep.observation, expected.observation, atol=1e-6)
    assert timestep.reward == pytest.approx(total - 0.25, rel=1e-5)
    assert timestep.duration == pytest.approx(0.05)


@pytest.mark.parametrize("wrapper", [ChosenHold, RandomHold])
@pytest.mark.parametrize(
    ("name", "value"),
    [("ticks", []), ("ticks", 4), ("ticks", [0, 1]), ("ticks", [1.5]), ("decision_cost", -1)],
)
def test_a_bad_parameter_is_named(wrapper, name, value):
    with pytest.raises(ValueError, match=f"^{name} must"):
        wrapper(Counter(), **{name: value})
