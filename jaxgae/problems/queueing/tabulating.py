"""A small network as tables for the exact solver."""

import math

import numpy as np
from scipy import sparse

from jaxgae.core.types import Numbers
from jaxgae.exact import Tables
from jaxgae.problems.queueing.layout import Layout

_NEGLIGIBLE_TAIL = 1e-7
_MOST_STATE_ACTIONS = 4_000_000


def default_limit(load: float) -> int:
    """The busiest station holds n jobs or more for about load ** n of the time."""
    if load >= 1:
        raise ValueError(f"a load of {load:.3g} needs an explicit max_tabulated_jobs")
    return math.ceil(math.log(_NEGLIGIBLE_TAIL, load))


def all_queues(layout: Layout, limit: int) -> np.ndarray:
    """Return [N, K] every way to hold at most `limit` jobs, in lexical order."""
    classes, actions = len(layout.stations), math.prod(layout.sizes.tolist())
    if (states := math.comb(limit + classes, classes)) * actions > _MOST_STATE_ACTIONS:
        raise ValueError(
            f"up to {limit} jobs make {states:,} states with {actions:,} actions each, too many "
            "for tables: lower max_tabulated_jobs, or simulate this network"
        )
    queues = np.zeros((1, 0), int)
    for _ in range(classes):
        room = limit + 1 - queues.sum(1)
        counts = np.arange(room.sum()) - np.repeat(room.cumsum() - room, room)
        queues = np.column_stack([np.repeat(queues, room, axis=0), counts])
    return queues


def all_actions(layout: Layout) -> np.ndarray:
    return np.argwhere(np.ones(layout.sizes, bool))


def tabulate(
    layout: Layout,
    queues: np.ndarray,
    masks: np.ndarray,
    arrival_rates: Numbers,
    service_rates: Numbers,
    routing: Numbers,
    holding_costs: Numbers,
    duration_law: str,
) -> Tables:
    """Arrivals are lost while the network is full. They still end a step, so that all steps do."""
    jobs, classes = queues.sum(1), queues.shape[1]
    unit = np.eye(classes + 1, classes, dtype=int)
    onward = np.column_stack([routing, (1 - routing.sum(1)).clip(0)])[layout.served]
    activities, targets = np.nonzero(onward > 1e-12)
    changes = np.vstack([unit[:-1], unit[targets] - unit[layout.served[activities]]])
    move_rates = layout.rates(service_rates)[activities] * onward[activities, targets]
    arriving = np.broadcast_to(arrival_rates, queues.shape)

    transitions, durations, allowed = [], [], []
    for action in all_actions(layout):
        rates = np.hstack([arriving, layout.busy(queues, action)[:, activities] * move_rates])
        durations.append(1 / rates.sum(1))
        states, events = np.nonzero(rates)
        lost = (events < classes) & (jobs[states] == jobs.max())
        reached = _positions(queues, queues[states] + changes[events] * ~lost[:, None])
        chances = rates[states, events] * durations[-1][states]
        transitions.append(sparse.coo_array((chances, (states, reached)), (len(jobs),) * 2))
        allowed.append(masks[:, action[layout.station] == layout.position].all(1))
    return Tables(
        transitions=transitions,
        rewards=-(queues @ holding_costs) * np.array(durations),
        durations=durations,
        allowed=np.array(allowed),
        reward_at="spread",
        duration_law=duration_law,
    )


def _positions(queues: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """As big-endian bytes, rows sort in lexical order."""
    rows = (np.ascontiguousarray(x, ">u4").view(f"S{4 * x.shape[1]}") for x in (queues, wanted))
    return np.searchsorted(next(rows).ravel(), next(rows).ravel())
