"""Long simulations of a queueing network under a rule, and a search among fixed priorities."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxgae
from jaxgae.envs import QueueingNetwork

SEARCH = {"eval": {"episodes": 32, "warmup_steps": 25_000, "max_steps": 25_000}}


def mean_cost(
    env: QueueingNetwork, rule: Callable, key: jax.Array, warmup: int, steps: int
) -> jax.Array:
    """Return one run's cost for a unit of time. Unlike `compare`, this checks no action."""

    def step(queues: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        queues, row = env.step(key, queues, rule(queues))
        return queues, jnp.stack([-row.reward, row.duration])

    def block(queues: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        queues, rows = jax.lax.scan(step, queues, jax.random.split(key, 100))
        return queues, rows.sum(0)

    keys = jax.random.split(key, (warmup + steps) // 100)
    cost, time = jax.lax.scan(block, env.reset(key)[0], keys)[1][warmup // 100 :].sum(0)
    return cost / time


def costs(env: QueueingNetwork, rule: Callable, runs: int, warmup: int, steps: int) -> np.ndarray:
    keys = jax.random.split(jax.random.key(0), runs)
    return np.asarray(jax.jit(jax.vmap(lambda key: mean_cost(env, rule, key, warmup, steps)))(keys))


@jax.jit
def by_rank(queues: jax.Array, action_mask: jax.Array, ranks: jax.Array) -> jax.Array:
    """Each station of a re-entrant line serves its waiting class with the lowest of `ranks`."""
    return jnp.where(queues.reshape(-1, 3) > 0, ranks, 3).argmin(1)


def best_priority(env: QueueingNetwork, config: dict = SEARCH, trials: int = 100) -> list[int]:
    """Search a re-entrant line's priorities, on other random numbers than `costs` uses.

    The candidates have one order at all odd stations and one at all even ones, or are the best
    known such pair with another order at one station.
    """
    stations, orders = len(env.action_space.nvec), list(itertools.permutations(range(3)))
    alternating = [np.resize(pair, (stations, 3)) for pair in itertools.product(orders, repeat=2)]
    known = np.resize([(1, 2, 0), (2, 1, 0)], (stations, 3))
    changed = [
        np.where(np.arange(stations)[:, None] == station, order, known)
        for station, order in itertools.product(range(stations), orders)
    ]
    candidates = np.unique(alternating + changed, axis=0).argsort(-1)
    best = jaxgae.tune_rule(by_rank, {"ranks": candidates}, config, env=env, trials=trials)
    return (best.settings["ranks"].argsort(-1) + 3 * np.arange(stations)[:, None]).ravel().tolist()
