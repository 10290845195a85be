"""Score a greedy policy against the optimum, without simulation noise."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from experiments.panel.lost_sales import LostSales
from experiments.panel.units import InUnits
from jaxgae import exact

# Lost sales asks about batches of many sizes. Padding them lets a policy compile once.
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
    problem = _problem(env)
    if isinstance(problem.env, LostSales):
        return problem.env.rate_of(functools.partial(_in_batches, policy.act))
    tables = problem.tables
    mask = None if tables.allowed.all() else tables.allowed.T
    actions, _ = policy.act(problem.env.table_observations(), action_mask=mask)
    # Where chance decides which closed class a policy ends up in, the worst one counts.
    chains = _closed_classes(tables, np.asarray(actions))
    return min(exact.solve(chain, objective="average").reward_rate for chain in chains)


class _Problem:
    def __init__(self, env: Any) -> None:
        self.env = env

    @functools.cached_property
    def tables(self) -> exact.Tables:
        return self.env.tables()

    @functools.cached_property
    def optimal_rate(self) -> float:
        if isinstance(self.env, LostSales):
            return self.env.optimal_rate()
        return exact.solve(self.tables, objective="average").reward_rate


_PROBLEMS: dict[str, _Problem] = {}


def _problem(env: Any) -> _Problem:
    while isinstance(env, InUnits):
        env = env.env
    # The built-in problems compare by identity, but their reprs hold all their parameters.
    return _PROBLEMS.setdefault(repr(env), _Problem(env))


def _in_batches(act: Callable[..., Any], observations: np.ndarray) -> np.ndarray:
    padded = np.pad(observations, ((0, -len(observations) % BATCH), (0, 0)))
    batches = np.split(padded, len(padded) // BATCH)
    actions = [act(batch, action_mask=None)[0] for batch in batches]
    return np.concatenate(actions)[: len(observations)]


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
