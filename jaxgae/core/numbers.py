"""Numbers as people read them, for every table, progress line, message and axis."""

import math
from typing import SupportsFloat

# Outside this range, the zeros would have to be counted.
_SMALLEST, _LARGEST = 1e-6, 1e15
# A half-width below this share of the mean is float32's rounding.
_ROUNDING = 1e-6


def number(given: SupportsFloat | None, digits: int = 4, sign: str = "") -> str:
    """Keep `digits` significant digits, and all before the point. `sign` may be "+".

    >>> [number(x) for x in (-126723.4, 0.5, 0.00034567, 2e-9, None)]
    ['-126,723', '0.5', '0.0003457', '2e-09', 'none']
    """
    value = math.nan if given is None else float(given)
    if math.isnan(value):
        return "none"
    if value and not _SMALLEST <= abs(value) < _LARGEST:
        return f"{value:{sign}.{digits}g}"
    text = _fixed(value, max(digits - 1 - _exponent(value), 0), sign)
    return text.rstrip("0").rstrip(".") if "." in text else text


def interval(mean: float | None, half_width: float | None, sign: str = "") -> str:
    """The half-width has two digits, and the mean ends where it does, or a digit into its zeros.

    >>> interval(126723.4, 1149.0), interval(0.48912, 0.0123, "+"), interval(2.0, None)
    ('126,720 ± 1,100', '+0.489 ± 0.012', '2')
    """
    if mean is None or half_width is None or not math.isfinite(mean + half_width):
        return number(mean, sign=sign)
    mean, half_width = float(mean), float(f"{half_width:.2g}")
    if half_width <= _ROUNDING * abs(mean):
        return f"{number(mean, sign=sign)} ± 0"
    places = 1 - _exponent(half_width)
    if not _SMALLEST <= max(abs(mean), half_width) < _LARGEST:
        mean = round(mean, places)
        return f"{number(mean, max(_exponent(mean) + places + 1, 1), sign)} ± {half_width:.2g}"
    return f"{_fixed(mean, places + (places < 0), sign)} ± {_fixed(half_width, places)}"


def tick(value: float, span: float) -> str:
    """Label a place on an axis that covers `span`."""
    return number(round(float(value), 4 - _exponent(span)), 12)


def _exponent(value: float) -> int:
    return math.floor(math.log10(abs(value))) if value else 0


def _fixed(value: float, places: int, sign: str = "") -> str:
    return f"{round(value, places):{sign}z,.{max(places, 0)}f}"
