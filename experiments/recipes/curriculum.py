"""A curriculum: the goal moves away as the agent learns, and nothing compiles twice.

python -m experiments.recipes.curriculum
"""

import jax
import jax.numpy as jnp
from flax import struct
from gymnasium import spaces

import jaxgae

CONFIG = {"env": {"num_envs": 16}, "learner": {"rollout_steps": 64, "learning_rate": 3e-3}}


@struct.dataclass
class Corridor:
    """Only its end pays. It is a pytree, so `length` becomes one of a state's `env_parameters`."""

    length: float = 40.0
    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)
    max_episode_steps = 50

    def reset(self, key):
        return 0, jaxgae.TimeStep(observation=0)

    def step(self, key, place, action):
        place = jnp.maximum(place + 2 * action - 1, 0)
        arrived = place >= self.length
        return place, jaxgae.TimeStep(observation=0, reward=arrived, terminated=arrived)


def main(first_length: float = 4.0) -> tuple[float, dict[str, jax.Array]]:
    """Return the length that was reached, and the last iteration's metrics."""
    algorithm = jaxgae.make_algorithm(CONFIG, env=Corridor())

    def iterate(state, _):
        state, metrics = algorithm.step(state)
        length = state.env_parameters["length"]
        length = jnp.where(metrics["return"] > 0.9, jnp.minimum(length + 4, 40), length)
        return state.replace(env_parameters={"length": length}), metrics

    state = jax.jit(algorithm.init)(jax.random.key(0))
    state = state.replace(env_parameters={"length": first_length})
    state, metrics = jax.lax.scan(iterate, state, length=60)
    return float(state.env_parameters["length"]), jax.tree.map(lambda x: x[-1], metrics)


if __name__ == "__main__":
    for first in (4.0, 40.0):
        length, metrics = main(first)
        print(f"from length {first:g}: {metrics['return']:.0%} of episodes reach {length:g}")
