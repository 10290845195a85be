"""Numbers as people read them."""

import doctest
import math

import numpy as np
import pytest

from jaxgae.core import numbers
from jaxgae.core.numbers import interval, number, tick


@pytest.mark.parametrize(
    ("mean", "half_width", "text"),
    [
        (-126_723.4, 1149, "-126,720 ± 1,100"),
        (-1975.3, 172, "-1,975 ± 170"),
        (-831.86, 24.2, "-832 ± 24"),
        (1.5, 0.0996, "1.50 ± 0.10"),
        (-0.001, 0.5, "0.00 ± 0.50"),
        (0.0000312, 0.0000041, "0.0000312 ± 0.0000041"),
        (3.1234e-12, 4.1e-14, "3.123e-12 ± 4.1e-14"),
        (2.5e18, 1e17, "2.5e+18 ± 1e+17"),
        (np.float32(0.1), 1e-9, "0.1 ± 0"),
        (0, 0, "0 ± 0"),
        (9999.96, None, "10,000"),
        (1e6, math.nan, "1,000,000"),
        (None, None, "none"),
        (math.nan, 1, "none"),
        (-math.inf, 1, "-inf"),
    ],
)
def test_digits_follow_the_interval(mean, half_width, text):
    assert interval(mean, half_width) == text


def test_what_is_printed_is_close_at_every_size():
    rng = np.random.default_rng(0)
    for mean, share in 10 ** rng.uniform([-20, -5], [20, 2], (500, 2)):
        shown, spread = map(float, interval(mean, mean * share).replace(",", "").split(" ± "))
        assert abs(shown - mean) <= 0.051 * spread
        assert spread == pytest.approx(mean * share, rel=0.05, abs=0)
        assert float(number(mean).replace(",", "")) == pytest.approx(mean, rel=5e-4, abs=0)


def test_an_axis_shows_its_differences_and_no_rounding():
    assert [tick(x, 0.6) for x in (0.1 + 0.2, -3e-17, 126_720.25)] == ["0.3", "0", "126,720.25"]


def test_the_examples():
    assert not doctest.testmod(numbers).failed
