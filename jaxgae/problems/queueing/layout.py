"""Which station can serve which class, and what follows from that alone."""

import dataclasses
import functools
from types import ModuleType

import numpy as np
import scipy

from jaxgae.core.types import Numbers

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
