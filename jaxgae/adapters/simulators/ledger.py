"""The payments and figures of one step of a discrete-event model, each with its time."""

import numpy as np

# A step has room for this many payments: `TimeStep.reward_parts` needs one shape.
PARTS = 12
_WINDOWS = PARTS // 2

# An amount, the time from the decision to its start, and the time over which it is spread.
Payment = tuple[float, float, float]


class Ledger:
    """Rates and levels carry on from step to step. Sums and amounts belong to one."""

    def __init__(self) -> None:
        self._rate = 0.0
        self._levels: dict[str, float] = {}
        self.open(0.0)

    @property
    def level_names(self) -> tuple[str, ...]:
        return tuple(self._levels)

    def open(self, now: float) -> None:
        """Start a step."""
        self._start = self._rate_since = now
        self._payments: list[Payment] = []
        self._amounts: dict[str, float] = {}
        # Of each level that changed in this step: its integral, and the times that this covers.
        self._areas: dict[str, tuple[float, float, float]] = {}

    def pay(self, now: float, amount: float) -> None:
        offset = now - self._start
        if self._payments and self._payments[-1][1:] == (offset, 0.0):
            amount += self._payments.pop()[0]
        if amount:
            self._payments.append((amount, offset, 0.0))

    def pay_rate(self, now: float, rate: float) -> None:
        if rate != self._rate:
            self._payments += self._accrued(now)
            self._rate, self._rate_since = rate, now

    def count(self, name: str, amount: float) -> None:
        self._amounts[name] = self._amounts.get(name, 0.0) + amount

    def set_level(self, now: float, name: str, level: float) -> None:
        if (before := self._levels.get(name)) is None:
            self._areas[name] = 0.0, now, now
        else:
            area, first, last = self._areas.get(name) or (0.0, self._start, self._start)
            self._areas[name] = area + before * (now - last), first, now
        self._levels[name] = level

    def statement(self, now: float) -> tuple[float, float, np.ndarray, dict[str, float]]:
        """Return the step so far: its total, duration, payments [3, PARTS] and figures."""
        duration, payments = now - self._start, self._payments + self._accrued(now)
        figures = self._amounts | self._levels
        for name, (area, first, last) in self._areas.items():
            if now > first:
                figures[name] = (area + self._levels[name] * (now - last)) / (now - first)
        total = float(sum(payment[0] for payment in payments))
        return total, duration, packed(payments, duration), figures

    def _accrued(self, now: float) -> list[Payment]:
        span = now - self._rate_since
        amount = self._rate * span
        return [(amount, self._rate_since - self._start, span)] if amount else []


def packed(payments: list[Payment], duration: float) -> np.ndarray:
    """Return amounts, offsets and spans [3, PARTS], which are exact where the payments fit."""
    if len(payments) > PARTS:
        return _merged(np.array(payments), duration)
    table = np.zeros((3, PARTS))
    for slot, payment in enumerate(payments):
        table[:, slot] = payment
    return table


def _merged(payments: np.ndarray, duration: float) -> np.ndarray:
    """Replace neighbours by one even stream with their total, mean time and variance in time.

    That is right to second order for any discount. Gains and costs stay apart, since what nearly
    cancels has no mean time, and the windows are shortest early on, where payments count most.
    """
    amounts, middles, spans = _cut_at_windows(payments, duration)
    windows = np.minimum(np.sqrt(middles / duration) * _WINDOWS, _WINDOWS - 1).astype(int)
    slots = windows + _WINDOWS * (amounts < 0)
    totals = np.bincount(slots, amounts, PARTS)
    shares = amounts / totals[slots]
    means = np.bincount(slots, shares * middles, PARTS)
    variances = np.bincount(slots, shares * ((middles - means[slots]) ** 2 + spans**2 / 12), PARTS)
    # No stream may start before the decision.
    widths = np.minimum(np.sqrt(12 * variances), 2 * means)
    return np.array([totals, means - widths / 2, widths])


def _cut_at_windows(payments: np.ndarray, duration: float) -> np.ndarray:
    """Return amounts, middles and spans [3, N] of pieces that each lie within one window."""
    sums, streams = payments[payments[:, 2] == 0], payments[payments[:, 2] > 0]
    amounts, offsets, spans = streams.T[..., None]
    edges = duration * np.linspace(0, 1, _WINDOWS + 1) ** 2
    edges[-1] = np.inf
    # From each stream's own start, so that the shortest keeps its amount.
    cuts = np.clip(edges - offsets, 0, spans)
    lengths = np.diff(cuts)
    pieces = np.array([amounts * lengths / spans, offsets + cuts[:, :-1] + lengths / 2, lengths])
    return np.hstack([sums.T, pieces[:, pieces[0] != 0]])
