"""What every built-in environment promises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgae import envs
from jaxgae.problems import BUILT_IN

KEY = jax.random.key(0)


def test_every_exported_environment_is_registered_under_its_name():
    names = set(envs.__all__) - {"Env", "ChosenHold", "RandomHold", "from_simpy"}
    assert {name: getattr(envs, name) for name in names} == BUILT_IN


@pytest.mark.parametrize("name", BUILT_IN)
def test_an_environment_can_be_traced_and_mapped_over(name):
    env = BUILT_IN[name]()
    env.action_space.seed(0)
    members = (env.num_members,) if hasattr(env, "num_members") else ()
    action = np.broadcast_to(env.action_space.sample(), members + env.action_space.shape)

    spaces = env.observation_space, env.action_space

    def two_steps(env, key):
        assert (env.observation_space, env.action_space) == spaces
        reset_key, step_key = jax.random.split(key)
        state, _ = env.reset(reset_key)

        def step(state, index):
            return env.step(jax.random.fold_in(step_key, index), state, action)

        return jax.lax.scan(step, state, jnp.arange(2))[1]

    stacked = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), env)
    in_axes = jax.tree.map(lambda _: 0, env)
    keys = jax.random.split(KEY)
    with jax.debug_key_reuse(True):
        steps = jax.jit(jax.vmap(two_steps, (in_axes, 0)))(stacked, keys)
    assert steps.reward.shape == steps.duration.shape == (2, 2)
    seen = jax.tree.map(lambda x: np.asarray(x)[0, 1, *[0] * len(members)], steps.observation)
    assert env.observation_space.contains(seen)
    # Several operations of a job shop start at one time.
    assert np.all(steps.duration >= 0 if name == "JobShop" else steps.duration > 0)


def test_parameters_may_be_tracers():
    def pay(amount):
        env = envs.JobSelection(pay=[amount, 6, 10]).replace(offer_rate=amount)
        return env.step(KEY, 0, 1)[1].reward

    np.testing.assert_array_equal(jax.jit(jax.vmap(pay))(jnp.array([1.0, 2.0])), [1, 2])


@pytest.mark.parametrize(
    ("name", "parameter", "value"),
    [
        ("CartPole", "pole_mass", 0),
        ("CartPole", "gravity", "high"),
        ("CartPole", "gravity", None),
        ("CartPole", "max_episode_steps", 2.5),
        ("Acrobot", "max_episode_steps", 0),
        ("Pendulum", "tick", float("nan")),
        ("Pendulum", "tick", [0.1]),
        ("Pendulum", "real_time", "false"),
        ("FrozenLake", "map_name", "5x5"),
        ("FrozenLake", "desc", "SFFG"),
        ("FrozenLake", "desc", ["SF", "G"]),
        ("FrozenLake", "desc", ["FF", "FG"]),
        ("FrozenLake", "desc", ["SX"]),
        ("FrozenLake", "desc", [1, 2]),
        ("JobSelection", "probabilities", [0.5, 0.3, 0.1]),
        ("JobSelection", "probabilities", []),
        ("JobSelection", "pay", [1, 2]),
        ("JobSelection", "work_times", [1, -2, 3]),
        ("TwoState", "durations", [[1, 2], [3]]),
        ("Replacement", "ages", [0, 100]),
        ("Admission", "servers", 0),
        ("Admission", "service_rates", [1]),
        ("Maintenance", "wear", [[0.5, 0.5], [0, 1]]),
        ("CrissCross", "regime", "XL"),
        ("CrissCross", "arrival_rates", 0.3),
    ],
)
def test_a_bad_parameter_is_named(name, parameter, value):
    with pytest.raises(ValueError, match=f"^{parameter} must"):
        BUILT_IN[name](**{parameter: value})
