"""An own memory core: a gated running average, on a task that cannot be done without memory.

python -m experiments.recipes.memory_core
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from gymnasium import spaces

import jaxgae


class GatedAverage(nn.Module):
    """It takes one step. jaxgae carries the memory along, and clears it when an episode ends."""

    size: int = 16

    def initial_memory(self) -> jax.Array:
        return jnp.zeros(self.size)

    @nn.compact
    def __call__(self, inputs) -> dict[str, jax.Array]:
        gate = nn.sigmoid(nn.Dense(self.size)(inputs.features))
        memory = (1 - gate) * inputs.memory + gate * nn.Dense(self.size)(inputs.features)
        hidden = nn.tanh(nn.Dense(32)(jnp.concatenate([inputs.features, memory], axis=-1)))
        return {
            "policy": inputs.heads(hidden),
            "value": nn.Dense(1)(hidden)[..., 0],
            "memory": memory,
        }


class CueRecall:
    """Shows one of two cues and then blanks. The fourth action pays 1 if it matches the cue."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, key):
        cue = jax.random.bernoulli(key).astype(int)
        return (cue, 0), jaxgae.TimeStep(observation=cue)

    def step(self, key, state, action):
        cue, age = state
        reward = (age == 3) & (action == cue)
        return (cue, age + 1), jaxgae.TimeStep(observation=2, reward=reward, terminated=age == 3)


def main(out: str | None = None) -> float:
    learner = {"rollout_steps": 16, "learning_rate": 3e-3}
    config = {"total_steps": 40_960, "env": {"num_envs": 32}, "learner": learner}
    result = jaxgae.train(config, env=CueRecall(), model=GatedAverage(), out=out)
    return result.summary["eval"]["return"][0]


if __name__ == "__main__":
    print("share of cues recalled, where chance is 0.5:", main())
