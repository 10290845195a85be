"""95% intervals."""

import math
from collections.abc import Sequence

import numpy as np


def half_width(standard_error: float | None, samples: int) -> float | None:
    """Return Student's half-width, or None where there is no standard error."""
    from scipy.special import stdtrit  # Slow to import.

    return None if standard_error is None else float(stdtrit(samples - 1, 0.975) * standard_error)


def standard_error(samples: np.ndarray) -> float | None:
    return float(samples.std(ddof=1) / math.sqrt(samples.size)) if samples.size > 1 else None


def mean_and_half_width(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    """Leave out the values that are None."""
    known = np.array([value for value in values if value is not None])
    mean = float(known.mean()) if known.size else None
    return mean, half_width(standard_error(known), known.size)
