"""A limit on a reported figure."""

import dataclasses

from jaxgae.core.types import Numbers
from jaxgae.learners.measures import Measure

# A policy sits on its limit, and so is always a little to one side of it.
_TOLERANCE = 0.05
_UNITS = {"sum": "episode", "last": "episode", "mean": "decision"}


@dataclasses.dataclass(frozen=True)
class Constraint:
    """`side` is "at_most" or "at_least"."""

    measure: Measure
    side: str
    limit: float

    @property
    def name(self) -> str:
        """That of its figure in a log."""
        return f"constraint.{self.measure.key}"

    @property
    def sign(self) -> int:
        return 1 if self.side == "at_most" else -1

    @property
    def per(self) -> str:
        return _UNITS.get(self.measure.kind, "time")

    def excess(self, value: Numbers) -> Numbers:
        """Return how far a value is on the wrong side of the limit."""
        return self.sign * (value - self.limit)

    def shortfall(self, value: float | None, half_width: float | None = None) -> float:
        """Return 0 if a measured value keeps the limit, and otherwise how badly it misses."""
        if value is None:
            return float("inf")
        kept = self.excess(value) <= max(_TOLERANCE * abs(self.limit), half_width or 0)
        return 0.0 if kept else self.excess(value) / (abs(self.limit) or 1)

    def __str__(self) -> str:
        unit = "unit of time" if self.per == "time" else self.per
        per = "on average over time" if self.measure.kind == "time_mean" else f"per {unit}"
        return f"{self.measure.key} {self.side.replace('_', ' ')} {self.limit:g} {per}"
