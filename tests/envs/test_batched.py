import jax
import jax.numpy as jnp
import pytest
from gymnasium import spaces

from jaxgae import ConfigError, TimeStep
from jaxgae.envs import ChosenHold
from jaxgae.envs.jax_driver import JaxDriver

KEY = jax.random.key(0)


class Drift:
    """Starts from a whole 0 and adds halves, and keeps its mask in the observation."""

    observation_space = spaces.Dict(action_mask=spaces.MultiBinary(2))
    action_space = spaces.Discrete(2)
    max_episode_steps = 2

    def __init__(self, padding=0, reward=0.0):
        self.padding, self.reward = jnp.zeros(padding), reward

    def reset(self, key):
        return (0, self.padding), TimeStep(observation={"action_mask": jnp.array([0, 1])})

    def step(self, key, state, action):
        return (state[0] + 0.5, self.padding), self.reset(key)[1].replace(reward=self.reward)


def positions(envs):
    def step(state, noise):
        state, *_ = envs.receive(envs.send(state, jnp.zeros(1, int), noise))
        return state, state.inner[0][0]

    keys = jax.random.split(KEY, (2, 3))
    noise = jax.tree.map(lambda x: x[:, None], envs.noise(*keys))
    return envs.scan(step, envs.reset(KEY)[0], noise)[1].tolist()


@pytest.mark.parametrize("padding", [0, 1000], ids=["resets in bulk", "resets step by step"])
def test_a_state_resets_and_takes_the_dtype_that_steps_give_it(padding):
    assert positions(JaxDriver(Drift(padding), 1)) == [0.5, 0, 0.5]


def test_a_mask_in_the_observation_is_used_and_passes_through_a_hold():
    assert JaxDriver(Drift(), 1).reset(KEY)[1].action_mask.tolist() == [[0, 1]]
    held = JaxDriver(ChosenHold(Drift(), ticks=(1, 2)), 1)
    assert held.reset(KEY)[1].action_mask.tolist() == [[0, 1, 1, 1]]


def test_a_reward_that_is_not_a_scalar_is_refused():
    with pytest.raises(ConfigError, match=r"reward has shape \(1,\) instead of \(\)"):
        positions(JaxDriver(Drift(reward=jnp.ones(1)), 1))
