"""Open networks of queues with several classes of job, and the criss-cross network."""

import functools
import math
import re
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxgae.core.records import is_traced
from jaxgae.core.timestep import TimeStep, numbered
from jaxgae.core.types import Key, Numbers
from jaxgae.envs.parameters import Parameterised, static, with_parameters
from jaxgae.envs.variates import categorical, exponential
from jaxgae.exact import Tables
from jaxgae.problems.queueing_stations import (
    IndexRule,
    Layout,
    Stations,
    all_queues,
    by_index,
    default_limit,
    standard_rules,
    tabulate,
)

_NUMBERS = "arrival_rates", "service_rates", "routing", "holding_costs"
_ROUNDING = 1e-6
_MOST_STATE_ACTIONS = 4_000_000

# From Dai and Gluzman, *Queueing Network Controls via Deep Reinforcement Learning*.
_PRESETS: dict[str, dict[str, Numbers]] = {
    "n_model": {
        "arrival_rates": [1.235, 0.38],
        "service_rates": [[1, 0], [0.5, 1]],
        "holding_costs": [3, 1],
    },
    "criss_cross_heavy": {
        "arrival_rates": [0.9, 0, 0.9],
        "service_rates": [2, 1, 2],
        "stations": [0, 1, 0],
        "routing": [[0, 1, 0], [0, 0, 0], [0, 0, 0]],
    },
}

# The criss-cross network's stations are imbalanced or balanced, in light, medium or heavy traffic.
_REGIMES = [balance + traffic for traffic in "LMH" for balance in "IB"]
_STATION_2_RATES = {"I": 1.5, "B": 1.0}
_ARRIVAL_RATES = {"L": 0.3, "M": 0.6, "H": 0.9}


class QueueingNetwork(Parameterised):
    """S stations serve K classes of job, which arrive at random and may become another class.

    The observation is the K queue lengths, which start at 0 and count jobs in service. The action
    [S] gives each station the position of a class among its own, in class order. Service is
    exponential and may be interrupted. A step lasts until the next arrival or end of service, and
    its reward is -(holding_costs . queues) * duration. Classes and stations are counted from 0.

    Attributes:
        preset: "reentrant_2" and longer lines, "n_model" or "criss_cross_heavy". It supplies the
            numbers that are not given, and is "reentrant_2" if no rates are.
        arrival_rates: [K] Poisson rates from outside.
        service_rates: [K], or [S, K] with 0 where a station cannot serve a class.
        stations: For each class, its station or a list of them. By default each has its own.
        routing: [K, K] the chance that a served job becomes each class. Otherwise it leaves.
        holding_costs: [K] the cost of a job for a unit of time; 1 by default.
        may_idle: A station may choose an empty class, and so idle, if all its waiting jobs would
            only join other queues. Otherwise the mask makes it work whenever it can.
        mean_durations: A step takes its expected time. Long-run averages are the same, with less
            noise; discounted values are not.
        max_tabulated_jobs: In `tables` alone, arrivals are lost while the network holds this
            many jobs. The default grows with the load.

    One queue at a load of 0.5 holds 0.5 / (1 - 0.5) jobs on average:

    >>> from jaxgae import exact
    >>> from jaxgae.envs import QueueingNetwork
    >>> queue = QueueingNetwork(arrival_rates=[1], service_rates=[2])
    >>> queue.load, round(-exact.solve(queue.tables(), objective="average").reward_rate, 3)
    (0.5, 1.0)
    """

    preset: str | None = static(default=None)
    arrival_rates: Numbers = None
    service_rates: Numbers = None
    stations: Any = static(default=None)
    routing: Numbers = None
    holding_costs: Numbers = None
    may_idle: bool = static(default=False)
    mean_durations: bool = static(default=False)
    max_tabulated_jobs: int | None = static(default=None)

    reward_at: ClassVar[str] = "spread"

    def __post_init__(self) -> None:
        if self.preset is None and self.arrival_rates is None and self.service_rates is None:
            self._store("preset", "reentrant_2")
        supplied = {} if self.preset is None else _preset(self.preset)
        supplied = {name: value for name, value in supplied.items() if getattr(self, name) is None}
        for name, value in supplied.items():
            self._store(name, value)
        if self.arrival_rates is None or self.service_rates is None:
            raise ValueError("give arrival_rates and service_rates, or a preset")
        self._check_numbers("non-negative", "arrival_rates", shape=(None,))
        count = len(self.arrival_rates)
        if other := [name for name, value in supplied.items() if np.shape(value)[-1] != count]:
            raise ValueError(
                f"arrival_rates has {count} classes, which the {other[0]} of the preset "
                f"{self.preset} cannot serve: for a network of your own, set preset to null or None"
            )
        defaults = {"routing": np.zeros((count, count)), "holding_costs": np.ones(count)}
        for name, default in defaults.items():
            self._store(name, default if getattr(self, name) is None else getattr(self, name))
            self._check_numbers("non-negative", name, shape=default.shape)
        nested = np.iterable(self.service_rates) and any(map(np.iterable, self.service_rates))
        self._check_numbers("non-negative", "service_rates", shape=(None,) * nested + (count,))
        self._store("stations", _stations(self.stations, self.service_rates))
        self._check_flag("may_idle")
        self._check_flag("mean_durations")
        self._check_count("max_tabulated_jobs", optional=True)
        if not is_traced([getattr(self, name) for name in _NUMBERS]):
            self._check_flows()

    def replace(self, **changes: Any) -> "QueueingNetwork":
        """Return a copy with some parameters changed. A new preset brings its own numbers."""
        if "preset" in changes:
            changes = dict.fromkeys((*_NUMBERS, "stations")) | changes
        rates = changes.get("service_rates")
        # Stations that were read from the old rates are read again from the new.
        if (
            rates is not None
            and not is_traced([rates, self.service_rates])
            and np.ndim(rates) == self.service_rates.ndim == 2
            and self.stations == _stations(None, self.service_rates)
        ):
            changes = {"stations": None} | changes
        return super().replace(**changes)

    @property
    def observation_space(self) -> spaces.Box:
        """The number of jobs of each class."""
        return spaces.Box(0, np.inf, (len(self.stations),), np.float32)

    @property
    def action_space(self) -> spaces.MultiDiscrete:
        """For each station, which of its classes it serves."""
        return spaces.MultiDiscrete(self._layout.sizes)

    @property
    def observation_names(self) -> list[str]:
        """From `queue_1` up, as in its info."""
        return [*numbered("queue", self.stations)]

    @property
    def action_names(self) -> list[str]:
        """From `station_1` up."""
        return [*numbered("station", self._layout.sizes)]

    @property
    def info_kinds(self) -> dict[str, str]:
        """The numbers of jobs in its info are levels."""
        return dict.fromkeys(["jobs", *numbered("queue", self.stations)], "time_mean")

    @property
    def load(self) -> float:
        """The share of its time that the busiest station must work, with work shared at best."""
        onward = np.eye(len(self.stations)) - np.asarray(self.routing, float).T
        flows = np.linalg.solve(onward, np.asarray(self.arrival_rates, float))
        return self._layout.load(flows, np.asarray(self.service_rates, float))

    def reset(self, key: Key) -> tuple[jax.Array, TimeStep]:
        """Start with an empty network."""
        queues = jnp.zeros(len(self.stations), jnp.int32)
        return queues, self._seen(queues)

    def step(self, key: Key, state: jax.Array, action: jax.Array) -> tuple[jax.Array, TimeStep]:
        """Serve until the next arrival or end of service."""
        for_time, for_event, for_route = jax.random.uniform(key, (3,))
        layout, classes = self._layout, np.arange(len(self.stations))
        serving = layout.busy(state, jnp.asarray(action)) * layout.rates(self.service_rates)
        rates = jnp.concatenate([jnp.sum(self.arrival_rates, keepdims=True), serving])
        # The outside is one more class, which sends jobs in and is never empty.
        source = jnp.append(len(classes), layout.served)[categorical(for_event, rates)]
        onward = jnp.vstack([self.routing, self.arrival_rates / rates[0]])
        edges = jnp.cumsum(onward, axis=1)[source]
        # Within rounding of 1, a row sends every job on.
        target = jnp.sum(edges <= for_route * jnp.where(edges[-1] > 1 - _ROUNDING, edges[-1], 1))
        queues = state + (classes == target) - (classes == source)
        duration = 1 / rates.sum() if self.mean_durations else exponential(for_time, rates.sum())
        return queues, self._seen(queues).replace(
            reward=-jnp.sum(self.holding_costs * state) * duration,
            duration=duration,
            info={"jobs": state.sum(), **numbered("queue", state)},
        )

    def rules(self) -> dict[str, IndexRule]:
        """Return "c_mu", "max_weight" and "max_pressure", for `compare`. None of them idles.

        With costs c, rates mu, queues x and routing P, a station serves the class k with the most
        c_k mu_k, c_k x_k mu_k, or (c_k x_k - sum_j P_kj c_j x_j) mu_k.
        """
        numbers = self.service_rates, self.routing, self.holding_costs
        return standard_rules(self._layout, *numbers)

    def priority(self, order: Sequence[int]) -> IndexRule:
        """Return the rule under which each station serves its first waiting class in `order`."""
        if sorted(order) != list(range(count := len(self.stations))):
            raise ValueError(f"order must list each class from 0 to {count - 1} once, got {order}")
        ranks = np.argsort(order)[self._layout.served]
        return by_index("priority", self._layout, lambda queues: -ranks)

    def tables(self) -> Tables:
        """Return tables for the exact solver, over `table_observations` and `table_actions`."""
        layout, queues = self._layout, self.table_observations().astype(int)
        masks, actions = self._mask(queues, np), self.table_actions()
        allowed = [masks[:, action[layout.station] == layout.position].all(1) for action in actions]
        return self._tables(queues, actions, allowed)

    def table_observations(self) -> np.ndarray:
        """Return the observation [N, K] of each state of `tables`, in order."""
        limit = self.max_tabulated_jobs or default_limit(self.load)
        classes, actions = len(self.stations), math.prod(self._layout.sizes.tolist())
        if (states := math.comb(limit + classes, classes)) * actions > _MOST_STATE_ACTIONS:
            raise ValueError(
                f"up to {limit} jobs make {states:,} states with {actions:,} actions each, too "
                "many for tables: lower max_tabulated_jobs, or simulate this network"
            )
        return all_queues(classes, limit).astype(np.float32)

    def table_actions(self) -> np.ndarray:
        """Return each action [A, S] of `tables`, in the order of `np.ravel_multi_index`."""
        return np.argwhere(np.ones(self._layout.sizes, bool))

    @property
    def _layout(self) -> Layout:
        return Layout(self.stations)

    def _tables(self, queues: np.ndarray, actions: Numbers, allowed: Numbers = None) -> Tables:
        """Each of `actions` is [S], or [N, S] where it depends on the state."""
        layout = self._layout
        arrivals, services, routing, costs = (np.asarray(getattr(self, x), float) for x in _NUMBERS)
        # The events are each class's arrival, then each way for an activity to send its job on.
        unit = np.eye(len(arrivals) + 1, len(arrivals), dtype=int)
        onward = np.column_stack([routing, (1 - routing.sum(1)).clip(0)])[layout.served]
        activities, targets = np.nonzero(onward > 1e-12)
        changes = np.vstack([unit[:-1], unit[targets] - unit[layout.served[activities]]])
        moving = layout.rates(services)[activities] * onward[activities, targets]
        # A lost arrival still ends a step, so that all steps do end.
        arriving = np.broadcast_to(arrivals, queues.shape)
        rates = (
            np.hstack([arriving, layout.busy(queues, action)[:, activities] * moving])
            for action in actions
        )
        law = "fixed" if self.mean_durations else "exponential"
        return tabulate(queues, changes, rates, queues @ costs, law, allowed)

    def _seen(self, queues: jax.Array) -> TimeStep:
        return TimeStep(observation=queues.astype(jnp.float32), action_mask=self._mask(queues, jnp))

    def _mask(self, queues: Numbers, xp: ModuleType) -> Numbers:
        urgent = available = self._layout.available(queues)
        if self.may_idle:
            urgent = available & (self.routing.sum(1) < 1 - _ROUNDING)[self._layout.served]
        return available | ~self._layout.anywhere(urgent, xp)

    def _check_flows(self) -> None:
        if not self.arrival_rates.any():
            raise ValueError("arrival_rates must have a rate above 0")
        if (sums := self.routing.sum(1)).max() > 1 + _ROUNDING:
            raise ValueError(f"row {sums.argmax()} of routing adds up to {sums.max():g}, above 1")
        if np.abs(np.linalg.eigvals(self.routing)).max() > 1 - _ROUNDING:
            raise ValueError("routing keeps some jobs in the network for ever")
        if not (rates := self._layout.rates(self.service_rates)).all():
            index = rates.argmin()
            station, served = self._layout.station[index], self._layout.served[index]
            raise ValueError(
                f"service_rates must be above 0 for class {served} at station {station}"
            )
        if (load := self.load) >= 1 - _ROUNDING:
            warnings.warn(
                f"this network's load is {load:.3g}, so its queues grow without limit under any "
                "policy: lower arrival_rates or raise service_rates",
                stacklevel=4,
            )


class CrissCross(Parameterised):
    """Station 1 serves class 1 (action 0) or class 3 (action 1), or the other if it has none.

    It is a `QueueingNetwork` with one choice and no mask, in which a served class-1 job goes on to
    station 2 as class 2. The observation is the three queue lengths. The regimes are those of Dai
    and Gluzman, *Queueing Network Controls via Deep Reinforcement Learning*.

    Attributes:
        regime: "IL", "BL", "IM", "BM", "IH" or "BH"; it supplies the rates that are not given.
        arrival_rates: The Poisson rates of classes 1 and 3.
        service_rates: The exponential rates of classes 1, 2 and 3.
        max_tabulated_jobs: In `tables` alone, arrivals are lost while the network holds this
            many jobs. The default grows with the load.

    The least mean number of jobs is the published one:

    >>> from jaxgae import exact
    >>> from jaxgae.envs import CrissCross
    >>> best = exact.solve(CrissCross(regime="IL").tables(), objective="average")
    >>> round(-best.reward_rate, 3)
    0.671
    """

    regime: str = static(default="IL")
    arrival_rates: Numbers = None
    service_rates: Numbers = None
    max_tabulated_jobs: int | None = static(default=None)

    reward_at: ClassVar[str] = "spread"
    observation_names: ClassVar = ("queue_1", "queue_2", "queue_3")
    action_names: ClassVar = ("serve_1", "serve_3")

    def __post_init__(self) -> None:
        if self.regime not in _REGIMES:
            raise ValueError(f"regime must be one of {_REGIMES}, got {self.regime!r}")
        if self.arrival_rates is None:
            self._store("arrival_rates", [_ARRIVAL_RATES[self.regime[1]]] * 2)
        if self.service_rates is None:
            self._store("service_rates", [2, _STATION_2_RATES[self.regime[0]], 2])
        self._check_numbers("positive", "arrival_rates", shape=(2,))
        self._check_numbers("positive", "service_rates", shape=(3,))
        self._check_count("max_tabulated_jobs", optional=True)

    def replace(self, **changes: Any) -> "CrissCross":
        """Return a copy with some parameters changed. A new regime brings its own rates."""
        if "regime" in changes:
            changes = {"arrival_rates": None, "service_rates": None} | changes
        return super().replace(**changes)

    @property
    def observation_space(self) -> spaces.Box:
        """The number of jobs of classes 1, 2 and 3."""
        return spaces.Box(0, np.inf, (3,), np.float32)

    @property
    def action_space(self) -> spaces.Discrete:
        """Station 1 serves class 1 (0) or class 3 (1)."""
        return spaces.Discrete(2)

    def reset(self, key: Key) -> tuple[jax.Array, TimeStep]:
        """Start with an empty network."""
        queues = jnp.zeros(3, jnp.int32)
        return queues, TimeStep(observation=queues.astype(jnp.float32))

    def step(self, key: Key, state: jax.Array, action: jax.Array) -> tuple[jax.Array, TimeStep]:
        """Serve until the next arrival or departure."""
        queues, timestep = self._network.step(key, state, _assignment(state, action))
        return queues, timestep.replace(action_mask=None, info={})

    def tables(self) -> Tables:
        """Return the problem for the exact solver, with the states of `table_observations`."""
        queues = self.table_observations().astype(int)
        return self._network._tables(queues, [_assignment(queues, action) for action in (0, 1)])

    def table_observations(self) -> np.ndarray:
        """Return the observation of each state of `tables`, in order."""
        return self._network.table_observations()

    @property
    def _network(self) -> QueueingNetwork:
        arrivals = self.arrival_rates[np.array([0, 0, 1])] * np.array([1, 0, 1])
        rates = {"arrival_rates": arrivals, "service_rates": self.service_rates}
        return with_parameters(_criss_cross(self.max_tabulated_jobs), rates)


@functools.cache
def _criss_cross(max_tabulated_jobs: int | None) -> QueueingNetwork:
    """Built once, since checking a network solves a linear program."""
    return QueueingNetwork(preset="criss_cross_heavy", max_tabulated_jobs=max_tabulated_jobs)


def _assignment(queues: Numbers, action: Numbers) -> Numbers:
    """Return [..., 2] the network's action for a `CrissCross` action, in NumPy or in JAX."""
    serves_third = (queues[..., 0] == 0) | ((action == 1) & (queues[..., 2] > 0))
    return serves_third[..., None] * np.array([1, 0])


def _preset(name: str) -> dict[str, Numbers]:
    if isinstance(name, str) and name in _PRESETS:
        return _PRESETS[name]
    if match := re.fullmatch(r"reentrant_([2-9]|[1-9]\d)", str(name)):
        return _reentrant_line(int(match[1]))
    raise ValueError(
        f"preset must be {', '.join(_PRESETS)} or reentrant_2 to reentrant_99, got {name!r}"
    )


def _reentrant_line(stations: int) -> dict[str, Numbers]:
    """Three streams pass every station, and the first comes round again as the second."""
    classes = 3 * stations
    routing = np.eye(classes, k=3)
    routing[classes - 3, 1] = 1
    return {
        "arrival_rates": 9 / 140 * np.isin(np.arange(classes), (0, 2)),
        "service_rates": 1 / np.resize([8, 2, 4, 6, 7, 1], classes),
        "stations": np.arange(classes) // 3,
        "routing": routing,
    }


def _stations(given: Any, rates: Numbers) -> Stations:
    """Return the stations of each class."""
    count = rates.shape[-1]
    if given is None and rates.ndim == 2:
        if is_traced(rates):
            raise ValueError("traced service_rates [S, K] need stations")
        given = [np.flatnonzero(column) for column in rates.T]
    given = range(count) if given is None else given
    each = [np.unique(servers) for servers in given] if np.iterable(given) else []
    if len(each) == count and (
        unserved := [k for k, servers in enumerate(each) if not servers.size]
    ):
        raise ValueError(f"no station serves class {unserved[0]}")
    if len(each) != count or any(servers.dtype.kind not in "iu" for servers in each):
        raise ValueError(f"stations must give a station for each of {count} classes, got {given!r}")
    used = np.unique(np.concatenate(each)).tolist()
    if used != list(range(len(rates) if rates.ndim == 2 else len(used))):
        raise ValueError(f"stations are counted from 0 and each needs a class, but {used} have one")
    return tuple(tuple(servers.tolist()) for servers in each)
