"""Which station of a queueing network serves which class, with index rules and exact tables."""

import dataclasses
import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from scipy import sparse

from jaxgae.core.types import FlatMask, Numbers
from jaxgae.exact import Tables

Stations = tuple[tuple[int, ...], ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """An activity is a station serving a class. They are in the order of a flat action mask.

    The methods take queues [..., K] and actions [..., S], as NumPy or JAX arrays.
    """

    stations: Stations

    @functools.cached_property
    def _activities(self) -> np.ndarray:
        return np.array(sorted((s, k) for k, own in enumerate(self.stations) for s in own)).T

    @property
    def station(self) -> np.ndarray:
        return self._activities[0]

    @property
    def served(self) -> np.ndarray:
        return self._activities[1]

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.station)

    @property
    def position(self) -> np.ndarray:
        return np.arange(len(self.station)) - (self.sizes.cumsum() - self.sizes)[self.station]

    @property
    def rivals(self) -> list[int]:
        """The stations that have a choice, and share a class with another such station."""
        choosing = [[s for s in own if self.sizes[s] > 1] for own in self.stations]
        return sorted({s for own in choosing if len(own) > 1 for s in own})

    @property
    def _earlier(self) -> np.ndarray:
        """[A, A] whether the first has the better claim to a job that both could serve."""
        rank = np.argsort(np.argsort(self.sizes[self.station] > 1, kind="stable"))
        return (self.served[:, None] == self.served) & (rank[:, None] < rank)

    def rates(self, service_rates: Numbers) -> Numbers:
        """Return each activity's rate, from rates [K] or [S, K]."""
        by_class = service_rates.ndim == 1
        return service_rates[self.served] if by_class else service_rates[self.station, self.served]

    def busy(self, queues: Numbers, action: Numbers) -> Numbers:
        """Return [..., A] which activities are under way. A job has one server at a time."""
        chosen = action[..., self.station] == self.position
        taken = (chosen[..., None] & self._earlier).sum(-2) if self._earlier.any() else 0
        return chosen & (queues[..., self.served] > taken)

    def available(self, queues: Numbers) -> Numbers:
        """Return [..., A] which have a job, once the stations with no choice have taken theirs."""
        return queues[..., self.served] > self._earlier[self.sizes[self.station] == 1].sum(0)

    def anywhere(self, flags: Numbers, xp: ModuleType) -> Numbers:
        """Return [..., A] whether any activity of the same station has its flag."""
        if len(set(self.sizes.tolist())) == 1:
            size = int(self.sizes[0])
            return xp.repeat(flags.reshape(*flags.shape[:-1], -1, size).any(-1), size, axis=-1)
        return (flags[..., None] & (self.station[:, None] == self.station)).any(-2)

    def load(self, flows: np.ndarray, service_rates: np.ndarray) -> float:
        """Return the least share of its time that the busiest station needs for these flows [K]."""
        count = len(self.station)
        works = np.arange(len(self.sizes))[:, None] == self.station
        serves = (np.arange(len(flows))[:, None] == self.served) * self.rates(service_rates)
        # The solver takes tiny coefficients for 0, so each class gets its own unit of time.
        fastest = serves.max(1)
        serves, flows = serves / fastest[:, None], flows / fastest
        best = scipy.optimize.linprog(
            np.append(np.zeros(count), 1),
            A_ub=np.column_stack([works, -np.ones(len(works))]),
            b_ub=np.zeros(len(works)),
            A_eq=np.column_stack([serves, np.zeros(len(serves))]),
            b_eq=flows,
        )
        return float(best.fun)


IndexRule: TypeAlias = Callable[[jax.Array, FlatMask], jax.Array]


def by_index(name: str, layout: Layout, index: Callable[[jax.Array], Numbers]) -> IndexRule:
    """`index` maps queues [K] to a number for each activity. The first wins a tie."""
    firsts = layout.sizes.cumsum() - layout.sizes
    # [S, most classes] each station's activities, with its last one repeated to fill the row.
    own = firsts[:, None] + np.minimum(np.arange(layout.sizes.max()), layout.sizes[:, None] - 1)

    def rule(queues: jax.Array, action_mask: FlatMask = None) -> jax.Array:
        queues = jnp.asarray(queues)
        if queues.shape != (len(layout.stations),):
            raise ValueError(f"a rule takes {len(layout.stations)} queues, not {queues.shape}")

        def best(left: jax.Array) -> jax.Array:
            return jnp.where(layout.available(left), index(queues), -jnp.inf)[own].argmax(-1)

        action, left = best(queues), queues
        # In the order of their claims, each takes a job from those that the others have left.
        for station in layout.rivals:
            has_work = layout.available(left)[own[station]].any()
            action = action.at[station].set(jnp.where(has_work, best(left), action)[station])
            served = jnp.asarray(layout.served[own[station]])[action[station]]
            left = left.at[served].add(-1)
        return action

    rule.__name__ = name
    return jax.jit(rule)


def standard_rules(
    layout: Layout, service_rates: Numbers, routing: Numbers, holding_costs: Numbers
) -> dict[str, IndexRule]:
    rates, served = layout.rates(service_rates), layout.served

    def pressure(queues: jax.Array) -> jax.Array:
        weights = holding_costs * queues
        return rates * (weights - routing @ weights)[served]

    indices: dict[str, Callable[[jax.Array], Numbers]] = {
        "c_mu": lambda queues: rates * holding_costs[served],
        "max_weight": lambda queues: rates * (holding_costs * queues)[served],
        "max_pressure": pressure,
    }
    return {name: by_index(name, layout, index) for name, index in indices.items()}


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
