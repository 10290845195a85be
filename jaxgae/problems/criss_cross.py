"""Schedule the criss-cross queueing network."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from scipy import sparse

from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Key, Numbers
from jaxgae.envs.parameters import Parameterised, static
from jaxgae.envs.variates import categorical, exponential
from jaxgae.exact import Tables

# Imbalanced or balanced stations, in light, medium or heavy traffic.
_REGIMES = [balance + traffic for traffic in "LMH" for balance in "IB"]
_STATION_2_RATES = {"I": 1.5, "B": 1.0}
_ARRIVAL_RATES = {"L": 0.3, "M": 0.6, "H": 0.9}

# [event, class] arrivals of classes 1 and 3, then the ends of service of classes 1, 2 and 3.
_CHANGES = np.array([[1, 0, 0], [0, 0, 1], [-1, 1, 0], [0, -1, 0], [0, 0, -1]], np.int32)

_NEGLIGIBLE_TAIL = 1e-7
_MOST_DEFAULT_JOBS = 200


class CrissCross(Parameterised):
    """Station 1 serves class 1 (action 0) or class 3 (action 1), or the other if it has none.

    A served class-1 job goes on to station 2 as class 2. State and observation are the three
    queue lengths, which start at 0 and have no limit. A step lasts until the next arrival or
    departure, and costs the number of jobs times that time. The regimes are those of Dai and
    Gluzman, *Queueing Network Controls via Deep Reinforcement Learning*.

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
        for_time, for_event = jax.random.uniform(key, (2,))
        served = jnp.stack(_in_service(state, action))
        rates = jnp.concatenate([self.arrival_rates, served * self.service_rates])
        duration = exponential(for_time, rates.sum())
        queues = state + jnp.asarray(_CHANGES)[categorical(for_event, rates)]
        return queues, TimeStep(
            observation=queues.astype(jnp.float32),
            reward=-state.sum() * duration,
            duration=duration,
        )

    def tables(self) -> Tables:
        """Return the problem for the exact solver, with the states of `table_observations`."""
        queues = self._tabulated_queues()
        jobs = queues.sum(1)
        position = np.zeros((jobs.max() + 1,) * 3, np.int32)
        position[tuple(queues.T)] = np.arange(len(queues))
        arriving = np.outer(jobs < jobs.max(), self.arrival_rates)

        transitions, durations = [], []
        for action in (0, 1):
            served = np.column_stack(_in_service(queues.T, action))
            rates = np.hstack([arriving, served * np.asarray(self.service_rates)])
            durations.append(1 / rates.sum(1))
            states, events = np.nonzero(rates)
            reached = position[tuple((queues[states] + _CHANGES[events]).T)]
            chances = rates[states, events] * durations[-1][states]
            transitions.append(sparse.coo_array((chances, (states, reached)), (len(jobs),) * 2))
        return Tables(
            transitions=transitions,
            rewards=-jobs * np.array(durations),
            durations=durations,
            reward_at=self.reward_at,
            duration_law="exponential",
        )

    def table_observations(self) -> np.ndarray:
        """Return the observation of each state of `tables`, in order."""
        return self._tabulated_queues().astype(np.float32)

    def _tabulated_queues(self) -> np.ndarray:
        limit = self.max_tabulated_jobs or self._default_limit()
        first, second, third = np.ogrid[: limit + 1, : limit + 1, : limit + 1]
        return np.argwhere(first + second + third <= limit)

    def _default_limit(self) -> int:
        first, second, third = np.asarray(self.arrival_rates)[[0, 0, 1]] / self.service_rates
        load = float(max(first + third, second))
        # The busier station holds n jobs or more for about load ** n of the time.
        if load**_MOST_DEFAULT_JOBS > _NEGLIGIBLE_TAIL:
            raise ValueError(f"a load of {load:.3g} needs an explicit max_tabulated_jobs")
        return math.ceil(math.log(_NEGLIGIBLE_TAIL, load))


def _in_service(queues: Numbers, action: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """Say whether each class is being served; works on NumPy and JAX arrays alike."""
    first, second, third = queues > 0
    serve_first = first & ((action == 0) | ~third)
    return serve_first, second, third & ~serve_first
