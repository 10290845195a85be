"""Parameters drawn anew for each episode, so that one policy serves a whole range of them.

The draw is part of the environment's state, and here the policy observes it. To hide it, leave it
out of the observation and give the network a memory.

python -m experiments.recipes.randomised
"""

import jax
import jax.numpy as jnp
from gymnasium import spaces

import jaxgae

SLOWEST, FASTEST = 0.02, 2.0


class RandomDemand:
    """JobSelection, with a rate of offers that is log-uniform between two bounds."""

    observation_space = spaces.Dict(offer=spaces.Discrete(3), log_rate=spaces.Box(-5, 5, ()))
    action_space = spaces.Discrete(2)
    max_episode_steps = 100

    def reset(self, key):
        rate_key, key = jax.random.split(key)
        log_rate = jax.random.uniform(rate_key, minval=jnp.log(SLOWEST), maxval=jnp.log(FASTEST))
        return self.shown(log_rate, *self.inner(log_rate).reset(key))

    def step(self, key, state, action):
        log_rate, state = state
        return self.shown(log_rate, *self.inner(log_rate).step(key, state, action))

    def inner(self, log_rate):
        return jaxgae.envs.JobSelection(offer_rate=jnp.exp(log_rate))

    def shown(self, log_rate, state, timestep):
        observation = {"offer": timestep.observation, "log_rate": log_rate}
        return (log_rate, state), timestep.replace(observation=observation)


def main():
    config = {"total_steps": 2**19, "time.discount_rate": 0.005, "eval.episodes": 0}
    policy = jaxgae.train(config, env=RandomDemand()).policy()
    seen = ({"offer": [0, 1, 2], "log_rate": jnp.log(jnp.full(3, x))} for x in (SLOWEST, FASTEST))
    return [policy.act(observation)[0].tolist() for observation in seen]


if __name__ == "__main__":
    print("accepts each type of job, when offers are rare and when they are many:", *main())
