"""Tiny environments with known answers, and settings that learn them quickly."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnasium import spaces

import jaxgae
from jaxgae import TimeStep

# Makes another process compile as quickly as conftest.py makes this one.
UNTUNED = (
    "import dataclasses, gc; gc.set_threshold(100_000);"
    "import jax; from jaxgae.core import backend;"
    "jax.config.update('jax_disable_most_optimizations', True);"
    "backend.CPU = dataclasses.replace(backend.CPU, tunes_compiler=False);"
)


def settings(*overrides):
    small = {
        "total_steps": 10_240,
        "max_devices": 1,
        "env": {"num_envs": 4},
        "time": {"gamma": 0.99, "lam": 0.95},
        "learner": {
            "rollout_steps": 64,
            "epochs": 10,
            "learning_rate": 3e-3,
            "entropy_weight": 0.01,
        },
        "network": {"hidden": [32]},
        "eval": {"episodes": 16, "max_steps": 100},
    }
    return jaxgae.Config.load(small, *overrides)


# Without these, training compiles in about half the time.
BARE = {
    "time": {"center_rewards": False},
    "learner": {
        "epochs": 1,
        "minibatches": 1,
        "restarts": False,
        "scale_rewards": False,
        "normalize_advantages": False,
        "normalize_observations": False,
    },
    "network": {"hidden": [], "compress": False},
}


def bare(*overrides):
    """Settings for a test whose subject is not what is learned."""
    return settings(BARE, *overrides)


@struct.dataclass
class Wage:
    """Every step is the same. Both numbers are parameters, so one program serves all."""

    pay: float = 1.0
    lasts: float = 1.0
    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, key):
        return (), TimeStep(observation=0)

    def step(self, key, state, action):
        return (), TimeStep(observation=0, reward=self.pay, duration=self.lasts)


@dataclasses.dataclass
class Bandit:
    """One state. Action i pays `rewards[i]` and lasts `durations[i]`."""

    rewards: tuple = (1.0,)
    durations: tuple = (1.0,)
    max_episode_steps: int | None = None
    terminates: bool = False
    reward_at: str = "start"
    observation: float = 1800.0
    observation_space = spaces.Box(-np.inf, np.inf, (1,))

    @property
    def action_space(self):
        return spaces.Discrete(len(self.rewards))

    def reset(self, key):
        return (), TimeStep(observation=jnp.full(1, self.observation))

    def step(self, key, state, action):
        return (), TimeStep(
            observation=jnp.full(1, self.observation),
            reward=jnp.array(self.rewards)[action],
            duration=jnp.array(self.durations)[action],
            terminated=self.terminates,
        )


@dataclasses.dataclass
class Counter:
    """Observes its step count n, pays n and lasts n / 2. It is truncated after three steps."""

    observation_space = spaces.Box(0, 3, (1,))
    action_space = spaces.Discrete(2)
    max_episode_steps = 3

    def reset(self, key):
        return 0, TimeStep(observation=jnp.zeros(1))

    def step(self, key, state, action):
        count = state + 1
        return count, TimeStep(observation=jnp.full(1, count), reward=count, duration=count / 2)


class Everything:
    """Every kind of space, with random masks, durations and endings."""

    observation_space = spaces.Dict(
        {
            "image": spaces.Box(0, 255, (9, 9, 1), np.uint8),
            "side/input": spaces.Tuple(
                (spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2))
            ),
            "vector": spaces.Box(-np.inf, np.inf, (2,)),
        }
    )
    action_space = spaces.Dict(
        {"branches": spaces.MultiDiscrete([2, 3]), "force": spaces.Box(-2, 4, (2,))}
    )
    max_episode_steps = 5

    def reset(self, key):
        return self.step(key, (), None)

    def step(self, key, state, action):
        draws = jax.random.uniform(key, (8,))
        bits = (draws < 0.5).astype(int)
        return (), TimeStep(
            observation={
                "image": jnp.full((9, 9, 1), 255 * draws[0]).astype(jnp.uint8),
                "side/input": (bits[1] - 1, bits[2:4], bits[4:6]),
                "vector": 100 + draws[:2],
            },
            reward=draws[5],
            duration=2 * draws[6],
            terminated=draws[7] < 0.1,
            action_mask={
                "branches": (jnp.ones(2, bool), jnp.array([bits[0], 1, bits[1]], bool)),
                "force": None,
            },
        )


# The tutorial's page and notebook at their smallest.
BRIEF_TUTORIAL = "TRIALS = 262_144, 64, 30", "TRIALS = 512, 2, 2"
BRIEF_LIMITS = {
    "warm_starts": {"_STEPS": 512, "_LEAST_ROLLOUTS": 1, "_LEAST_GRADIENT_STEPS": 64},
    "explanation": {"_ROUNDS": 1, "_LEAST_DECISIONS": 1},
    "rule_tuning": {"_LEAST_RACE": 0},
}
