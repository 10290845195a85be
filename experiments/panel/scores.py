"""Score a greedy policy or a rule against the optimum, without simulation noise."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from scipy import sparse, stats
from scipy.sparse import csgraph

from experiments.panel.lost_sales import LostSales
from experiments.panel.resources import ARRIVAL_RATE, Act, Resources, Rule
from experiments.panel.units import InUnits
from jaxgae import exact

# Lost sales and resources ask about batches of many sizes. Padding them lets a policy compile once.
BATCH = 2048


def share_of_optimum(env: Any, policy: Any) -> float:
    """Return the greedy policy's rate in percent of the best: for a cost, best over paid."""
    rate, best = reward_rate(env, policy), optimal_rate(env)
    return 100 * (rate / best if best > 0 else best / rate)


def optimal_rate(env: Any) -> float:
    """Return the best reward rate. That of an `InUnits` is in the inner environment's units."""
    return _problem(env).optimal_rate


def reward_rate(env: Any, policy: Any) -> float:
    """Return the greedy policy's reward rate, in the units of `optimal_rate`."""
    problem, act = _problem(env), _act_of(policy)
    if isinstance(problem.env, LostSales | Resources):
        return problem.env.rate_of(functools.partial(_in_batches, act))
    tables = problem.tables
    mask = None if tables.allowed.all() else tables.allowed.T
    actions = act(problem.env.table_observations(), mask)
    # Where chance decides which closed class a policy ends up in, the worst one counts.
    chains = _closed_classes(tables, np.asarray(actions))
    return min(exact.solve(chain, objective="average").reward_rate for chain in chains)


def cycle_time(env: Resources, policy: Any = None) -> float:
    """Return the mean time from a case's arrival to its end, or with no policy the least."""
    return -(optimal_rate(env) if policy is None else reward_rate(env, policy)) / ARRIVAL_RATE


def drained_cycle_time(
    env: Resources, policy: Any, episodes: int = 1000, cases: int = 2500, seed: int = 0
) -> tuple[float, float]:
    """Return the published score, by simulation, and the half-width of its 95% interval."""
    times = env.drained_cycle_times(_act_of(policy), episodes, cases, seed)
    return float(times.mean()), float(stats.t.ppf(0.975, episodes - 1) * stats.sem(times))


def optimal_rule(env: Resources) -> Rule:
    return env.rule_from(_problem(env).solution.policy)


class _Problem:
    def __init__(self, env: Any) -> None:
        self.env = env

    @functools.cached_property
    def tables(self) -> exact.Tables:
        return self.env.tables()

    @functools.cached_property
    def solution(self) -> exact.Solution:
        return exact.solve(self.tables, objective="average")

    @functools.cached_property
    def optimal_rate(self) -> float:
        if isinstance(self.env, LostSales):
            return self.env.optimal_rate()
        return self.solution.reward_rate


_PROBLEMS: dict[str, _Problem] = {}


def _problem(env: Any) -> _Problem:
    while isinstance(env, InUnits):
        env = env.env
    # The built-in problems compare by identity, but their reprs hold all their parameters.
    return _PROBLEMS.setdefault(repr(env), _Problem(env))


def _act_of(policy: Any) -> Act:
    """A rule, which takes one observation and its mask, must be one that JAX can trace."""
    if callable(policy):
        return jax.vmap(policy)
    return lambda observations, masks: policy.act(observations, action_mask=masks)[0]


def _in_batches(act: Act, observations: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
    rows = np.arange(len(observations))
    batches = np.pad(rows, (0, -len(rows) % BATCH)).reshape(-1, BATCH)
    actions = [act(observations[own], None if masks is None else masks[own]) for own in batches]
    return np.concatenate(actions)[rows]


def _closed_classes(tables: exact.Tables, actions: np.ndarray) -> Iterator[exact.Tables]:
    """Yield each closed class that `actions` reach from state 0, as a problem with one action."""
    states = np.arange(tables.num_states)
    moves = sparse.vstack(tables.transitions, format="csr")[actions * len(states) + states]

    def expected(table: np.ndarray) -> np.ndarray:
        if table.ndim == 3:
            return moves.multiply(table[actions, states]).sum(1)
        return np.broadcast_to(table, tables.allowed.shape)[actions, states]

    rewards, durations = expected(tables.rewards), expected(tables.durations)
    _, labels = csgraph.connected_components(moves, connection="strong")
    source, target = (labels[ends] for ends in moves.tocoo().coords)
    reached = csgraph.breadth_first_order(moves, 0, return_predecessors=False)
    for label in np.setdiff1d(labels[reached], source[source != target]):
        own = np.flatnonzero(labels == label)
        yield exact.Tables(
            transitions=[moves[own][:, own]], rewards=[rewards[own]], durations=[durations[own]]
        )
