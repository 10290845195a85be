"""Which station of a queueing network serves which class, with index rules and exact tables."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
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

IndexRule: TypeAlias = Callable[[jax.Array, FlatMask], jax.Array]

_NEGLIGIBLE_TAIL = 1e-7


@dataclasses.dataclass(frozen=True)
class Layout:
    """An activity is a station serving a class. They are in the order of a flat action mask.

    The methods take queues [..., K] and actions [..., S], as NumPy or JAX arrays.
    """

    stations: Stations

    @functools.cached_property
    def _activities(self) -> np.ndarray:
        return np.array(
            sorted((s, k) for k, servers in enumerate(self.stations) for s in servers)
        ).T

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
        choosing = [[s for s in servers if self.sizes[s] > 1] for servers in self.stations]
        return sorted({s for servers in choosing if len(servers) > 1 for s in servers})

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


def by_index(name: str, layout: Layout, index: Callable[[jax.Array], Numbers]) -> IndexRule:
    """`index` maps queues [K] to a number for each activity. The first wins a tie."""
    firsts = layout.sizes.cumsum() - layout.sizes
    # [S, most classes] each station's activities, with its last one repeated to fill the row.
    choices = firsts[:, None] + np.minimum(np.arange(layout.sizes.max()), layout.sizes[:, None] - 1)

    def rule(queues: jax.Array, action_mask: FlatMask = None) -> jax.Array:
        queues = jnp.asarray(queues)
        if queues.shape != (len(layout.stations),):
            raise ValueError(f"a rule takes {len(layout.stations)} queues, not {queues.shape}")

        def best(left: jax.Array) -> jax.Array:
            return jnp.where(layout.available(left), index(queues), -jnp.inf)[choices].argmax(-1)

        action, left = best(queues), queues
        # In the order of their claims, each takes a job from those that the others have left.
        for station in layout.rivals:
            has_work = layout.available(left)[choices[station]].any()
            action = action.at[station].set(jnp.where(has_work, best(left), action)[station])
            served = jnp.asarray(layout.served[choices[station]])[action[station]]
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
        return rates * (weights - jnp.matmul(routing, weights, precision="highest"))[served]

    indices: dict[str, Callable[[jax.Array], Numbers]] = {
        "c_mu": lambda queues: rates * holding_costs[served],
        "max_weight": lambda queues: rates * (holding_costs * queues)[served],
        "max_pressure": pressure,
    }
    return {name: by_index(name, layout, index) for name, index in indices.items()}


def default_limit(load: float) -> int:
    """The busiest station holds n jobs or more for about load ** n of the time."""
    if load >= 1:
        raise ValueError(f"a load of {load:.3g} needs an explicit max_tabulated_jobs")
    return math.ceil(math.log(_NEGLIGIBLE_TAIL, load))


def all_queues(classes: int, limit: int) -> np.ndarray:
    """Return [N, K] every way to hold at most `limit` jobs, in lexical order."""
    queues = np.zeros((1, 0), int)
    for _ in range(classes):
        room = limit + 1 - queues.sum(1)
        counts = np.arange(room.sum()) - np.repeat(room.cumsum() - room, room)
        queues = np.column_stack([np.repeat(queues, room, axis=0), counts])
    return queues


def tabulate(
    queues: np.ndarray,
    changes: np.ndarray,
    rates_by_action: Iterable[np.ndarray],
    costs: np.ndarray,
    duration_law: str,
    allowed: Numbers = None,
) -> Tables:
    """Return the tables of a network in which the first of some exponential events ends a step.

    Args:
        queues: [N, K] the states, from `all_queues`.
        changes: [E, K] what each event adds to the queues. In a full network an arrival is lost.
        rates_by_action: For each action, [N, E] the rates of the events.
        costs: [N] for a unit of time.
        duration_law, allowed: As for `Tables`.
    """
    limit, transitions, durations = queues.max(), [], []
    is_full, is_arrival = queues.sum(1) == limit, changes.sum(1) > 0
    for rates in rates_by_action:
        durations.append(1 / rates.sum(1))
        states, events = np.nonzero(rates)
        lost = is_arrival[events] & is_full[states]
        reached = _positions(queues[states] + changes[events] * ~lost[:, None], limit)
        chances = rates[states, events] * durations[-1][states]
        transitions.append(sparse.coo_array((chances, (states, reached)), (len(queues),) * 2))
    return Tables(
        transitions=transitions,
        rewards=-costs * np.array(durations),
        durations=durations,
        allowed=allowed,
        reward_at="spread",
        duration_law=duration_law,
    )


def _positions(queues: np.ndarray, limit: int) -> np.ndarray:
    """Return the place of each row in `all_queues`, by counting the rows that come before it."""
    # ways[n] counts the ways for the classes from this one on to hold at most n jobs.
    ways, room = np.ones(limit + 1, int), limit - queues.sum(1)
    positions = np.zeros(len(queues), int)
    for jobs in queues.T[::-1]:
        ways = ways.cumsum()
        positions += ways[room + jobs] - ways[room]
        room += jobs
    return positions
