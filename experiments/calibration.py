"""How often the default 95% intervals of `evaluate` and `compare` cover the exact value.

python -m experiments.calibration --seeds 200
"""

import argparse
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete
from scipy import stats

import jaxgae

TINY = {"total_steps": 64, "network.hidden": [], "time.gamma": 0.9, "learner.rollout_steps": 16}


@dataclasses.dataclass
class LongTail:
    """An episode has a log-normal number of steps, and each pays 1."""

    median: float = 10.0
    spread: float = 1.5
    observation_space, action_space = Discrete(1), Discrete(2)

    def reset(self, key):
        steps = self.median * jnp.exp(self.spread * jax.random.normal(key))
        return steps, jaxgae.TimeStep(observation=0)

    def step(self, key, left, action):
        return left - 1, jaxgae.TimeStep(observation=0, reward=1.0, terminated=left <= 1)

    def mean_steps(self):
        return stats.lognorm(self.spread, scale=self.median).sf(np.arange(10**6)).sum()


class Coin:
    """Every policy is worth 0."""

    observation_space, action_space = Discrete(1), Discrete(2)

    def reset(self, key):
        return (), jaxgae.TimeStep(observation=0)

    def step(self, key, state, action):
        luck = jax.random.normal(jax.random.fold_in(key, action))
        return (), jaxgae.TimeStep(observation=0, reward=luck, terminated=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Calls:
    """A day has 5 calls, or one day in five 20, each of which is then four times as often late."""

    chance: float
    observation_space, action_space = Discrete(1), Discrete(2)

    def reset(self, key):
        return (0, jax.random.bernoulli(key, 0.2)), jaxgae.TimeStep(observation=0)

    def step(self, key, state, action):
        count, stormy = state[0] + 1, state[1]
        late = jax.random.bernoulli(key, self.chance * jnp.where(stormy, 4, 1))
        ended, info = count == jnp.where(stormy, 20, 5), {"late": late, "calls": 1}
        return (count, stormy), jaxgae.TimeStep(observation=0, terminated=ended, info=info)

    def share(self):
        return self.chance * (0.8 * 5 + 0.2 * 20 * 4) / (0.8 * 5 + 0.2 * 20)


def untrained(env):
    """Return a policy that takes the last allowed choice. Unlike a rule, it runs compiled."""
    algorithm = jaxgae.make_algorithm(TINY, env=env)
    policy = algorithm.policy(jax.jit(algorithm.init)(jax.random.key(0)))

    def ramp(leaf):
        return np.arange(leaf.size) if leaf.ndim == 1 else np.zeros(leaf.shape)

    return policy.replace(params=jax.tree.map(ramp, policy.params))


def covers(row, exact):
    return row["mean"] is not None and abs(row["mean"] - exact) <= row["half_width"]


def long_tail(seeds, **shape):
    env = LongTail(**shape)
    only, exact = {"one": untrained(env)}, env.mean_steps()
    for seed in seeds:
        yield covers(jaxgae.compare(only, env=env, seed=seed).table[0], exact)


def queue(seeds, load):
    """One server holds load / (1 - load) jobs on average, and each costs 1."""
    env = jaxgae.envs.QueueingNetwork(arrival_rates=[load], service_rates=[1])
    only = {"serve": untrained(env)}
    for seed in seeds:
        yield covers(jaxgae.compare(only, env=env, seed=seed).table[0], -load / (1 - load))


def late_share(seeds, chance):
    env, config = Calls(chance), {"env.report.share": "late / calls"}
    for seed in seeds:
        (row,) = jaxgae.compare({"any": lambda seen, mask: 0}, config, env=env, seed=seed).table
        yield abs(row["info"]["share"] - env.share()) <= row["info_half_width"]["share"]


def winner(seeds):
    """The best of eight equal runs, whose seeds include that of the comparison."""
    for seed in seeds:
        config = jaxgae.Config.load(TINY, {"seed": seed})
        grid = {"learner.learning_rate": [0.01, 0.1], "seed": range(seed, seed + 4)}
        policy = jaxgae.sweep(config, grid, env=Coin()).results[0].policy()
        yield covers(jaxgae.compare({"winner": policy}, env=Coin(), seed=seed).table[0], 0)


CASES = {
    "episodes with a long tail": long_tail,
    "a queue at a load of 0.5": functools.partial(queue, load=0.5),
    "a queue at a load of 0.95": functools.partial(queue, load=0.95),
    "the winner of a sweep among equals": winner,
    "a share of 10%": functools.partial(late_share, chance=0.04),
    "a share of 0.5%": functools.partial(late_share, chance=0.002),
    "a share of 0.1%": functools.partial(late_share, chance=0.0004),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--only", default="", help="a word in the names of the cases to run")
    options = parser.parse_args()
    seeds = range(options.seeds)
    for name, case in CASES.items():
        if options.only in name:
            print(f"| {name} | {np.mean(list(case(seeds))):.1%} |", flush=True)
