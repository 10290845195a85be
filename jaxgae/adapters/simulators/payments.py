"""When within a step a SimPy model pays, in a fixed number of parts."""

import bisect
import itertools
import math
from collections.abc import Sequence

import numpy as np

# A step has room for this many payments: `TimeStep.reward_parts` needs one shape.
PARTS = 12
_WINDOWS = PARTS // 2
# Where each but the last ends, as a share of the step. Early payments count most.
_ENDS = [(window / _WINDOWS) ** 2 for window in range(1, _WINDOWS)]

# An amount, the time from the decision to its start, and the time over which it is spread.
Payment = tuple[float, float, float]


def merged(payments: Sequence[Payment], duration: float) -> list[Payment]:
    """Replace neighbours by one even stream with their total, mean time and variance in time.

    That is right to second order for any discount. Gains and costs stay apart, since what nearly
    cancels has no mean time. NumPy would take several times as long over so few numbers.
    """
    ends = [*(duration * share for share in _ENDS), math.inf]
    # Of each window's gains, and then its costs: the total, and its first two moments in time.
    sums = [[0.0, 0.0, 0.0] for _ in range(PARTS)]
    for amount, offset, span in payments:
        start = 0.0
        for window in range(bisect.bisect(ends, offset), _WINDOWS):
            # From the stream's own start, so that the shortest keeps its amount.
            end = min(ends[window] - offset, span)
            length, middle = end - start, offset + (start + end) / 2
            piece = amount * length / span if span else amount
            own = sums[window + _WINDOWS * (amount < 0)]
            own[0] += piece
            own[1] += piece * middle
            own[2] += piece * (middle * middle + length * length / 12)
            if (start := end) == span:
                break
    streams = []
    for total, first, second in sums:
        if total:
            mean = first / total
            # No stream may start before the decision.
            width = min(math.sqrt(12 * max(second / total - mean * mean, 0)), 2 * mean)
            streams.append((total, mean - width / 2, width))
    return streams


def stacked_payments(each: Sequence[Sequence[Payment]]) -> np.ndarray:
    """Return the amounts, offsets and spans [3, B, PARTS] of B steps."""
    places = [
        place
        for first, own in zip(itertools.count(0, PARTS), each)
        for place in range(first, first + len(own))
    ]
    flat = itertools.chain.from_iterable
    table = np.zeros((len(each) * PARTS, 3), np.float32)
    table[places] = np.fromiter(flat(flat(each)), np.float32).reshape(-1, 3)
    return table.T.reshape(3, len(each), PARTS)
