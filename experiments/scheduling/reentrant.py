"""The long-run cost of a re-entrant line under a rule or a policy, and its best fixed priority."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxgae
from jaxgae.envs import QueueingNetwork

SEARCH = {"eval": {"episodes": 32, "warmup_steps": 25_000, "max_steps": 25_000}}
BLOCK = 2500
# In standard errors: how far from 0 the control variates may be, if the queues have settled.
UNSETTLED = 5


def costs(
    env: QueueingNetwork, rule: Callable, runs: int, warmup: int, steps: int, seed: int = 0
) -> np.ndarray:
    """Return each run's estimate of the long-run cost of `rule(queues, action_mask)`.

    In a stable network, no queue and no product of two queues drifts in the long run. Their
    expected drifts therefore have a mean of 0, and explain most of a run's luck, so we take them
    out as control variates. Each half of the runs gets its coefficients from the other half.
    """
    env, skipped = env.replace(mean_durations=True), warmup // BLOCK
    block = jax.jit(jax.vmap(functools.partial(_block, env, rule)))
    keys = jax.random.split(jax.random.key(seed), (skipped + steps // BLOCK, runs))
    position, moments = jax.vmap(env.reset)(keys[0]), []
    position = position[0], position[1].action_mask
    for own in keys:
        position, found = block(position, own)
        moments.append(found)
    moments = np.array(moments[skipped:], float)
    time, paid = moments[..., 0, 0], moments[..., 1:, 0] @ np.asarray(env.holding_costs, float)
    drifts, estimates = _drifts(env, moments), np.zeros(runs)
    for fitted in (np.arange(runs) % 2 == half for half in (0, 1)):
        columns = np.concatenate([time[..., None], drifts], -1)[:, fitted]
        weights = np.linalg.lstsq(np.vstack(columns), paid[:, fitted].ravel(), rcond=1e-6)[0]
        estimates[~fitted] = ((paid - drifts @ weights[1:]).sum(0) / time.sum(0))[~fitted]
    luck = paid.sum(0) / time.sum(0) - estimates
    if abs(luck.mean()) > UNSETTLED * luck.std() / runs**0.5:
        raise ValueError("the queues drift, so the rule is unstable or needs a longer warm-up")
    return estimates


def _block(env: QueueingNetwork, rule: Callable, position: tuple, key: jax.Array) -> tuple:
    """Return [1 + K, 1 + K] the integral over time of (1, queues) times (1, who is served)."""

    def step(position: tuple, key: jax.Array) -> tuple:
        queues, mask = position
        action = rule(queues.astype(jnp.float32), mask)
        served = (action[:, None] == jnp.arange(3)).ravel() & (queues > 0)
        following, row = env.step(key, queues, action)
        terms = jnp.append(1, queues) * row.duration, jnp.append(1.0, served)
        return (following, row.action_mask), terms

    position, (left, right) = jax.lax.scan(step, position, jax.random.split(key, BLOCK))
    return position, left.T @ right


def _drifts(env: QueueingNetwork, moments: np.ndarray) -> np.ndarray:
    """Return the expected change of each queue and each product of two, from `_block`'s moments."""
    arrivals, services = np.asarray(env.arrival_rates, float), np.asarray(env.service_rates, float)
    # In a line, a served job has one place to go.
    moves = np.asarray(env.routing, float) - np.eye(len(arrivals))
    linear = np.vstack([arrivals, services[:, None] * moves])
    squares = np.vstack([np.diag(arrivals)[None], linear[1:, :, None] * moves[:, None]])
    flows = moments @ linear
    products = flows[..., 1:, :] + flows[..., 1:, :].swapaxes(-1, -2)
    products += np.tensordot(moments[..., 0, :], squares, 1)
    return np.concatenate([flows[..., 0, :], products[..., *np.triu_indices(len(arrivals))]], -1)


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
