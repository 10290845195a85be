"""Exponential decay over real durations.

Decay is held as a rate, -ln(factor), because float32 has no digits left for a factor near 1.
A rate may be infinite (a factor of 0); no time then means no decay, so 0 ** 0 is 1.
Nothing here checks its arguments, and all of it works on traced values. What a program calls
several times is jitted, so that it is traced once.
"""

import math
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

RewardAt: TypeAlias = Literal["start", "end", "spread"]

# Under this exponent the gradient of (1 - exp(-x)) / x cancels badly, so its series is used.
# Ten terms reach double precision there.
_SERIES_LIMIT = 0.1
_SERIES_TERMS = 10


def rate_of(factor: ArrayLike) -> float | jax.Array:
    """Return -ln(factor), infinite at 0. A host number gives a Python float, taken in float64."""
    if isinstance(factor, int | float | np.number):
        return math.inf if factor == 0 else 0.0 - math.log(factor)
    factor = _at_least_float32(factor)
    is_zero = factor == 0
    return jnp.where(is_zero, jnp.inf, -jnp.log(jnp.where(is_zero, 1, factor)))


@jax.jit
def decay(rate: ArrayLike, durations: ArrayLike) -> jax.Array:
    """Return exp(-rate * durations)."""
    exponent, vanished = _exponent(rate, durations)
    return jnp.where(vanished, 0, jnp.exp(-exponent))


def reward_weight(rate: ArrayLike, durations: ArrayLike, reward_at: RewardAt) -> jax.Array:
    """Return what a reward of 1, paid as `reward_at` says, is worth at the start of its step."""
    if reward_at == "start":
        return jnp.ones_like(decay(rate, durations))
    return {"end": decay, "spread": _mean_decay}[reward_at](rate, durations)


def discounted_span(rate: ArrayLike, durations: ArrayLike) -> jax.Array:
    """Return (1 - exp(-rate * durations)) / rate: the worth of earning 1 per unit of time."""
    return _mean_decay(rate, durations) * durations


class Factor(NamedTuple):
    """A number in [0, 1], such as gamma, to be raised to real powers.

    Attributes:
        rate: -ln(factor), or NaN or negative for a factor that is out of range.
        at_zero: Always 0, but with the factor's own gradient where the factor is 0. The rate is
            infinite there and can carry none. None where that gradient is not wanted.
    """

    rate: ArrayLike
    at_zero: ArrayLike | None = None

    def power(self, durations: ArrayLike) -> jax.Array:
        """Return factor ** durations."""
        decayed = decay(self.rate, durations)
        if self.at_zero is None:
            return decayed
        # Of all powers, only the first has a slope at 0 that is both finite and not 0.
        return decayed + jnp.where(durations == 1, self.at_zero, 0)


@jax.jit
def _mean_decay(rate: ArrayLike, durations: ArrayLike) -> jax.Array:
    """Return the mean of exp(-rate * t) for t from 0 to each duration."""
    exponent, vanished = _exponent(rate, durations)
    is_small = exponent < _SERIES_LIMIT
    # Each branch gets an input that is safe for it, as `where` differentiates both.
    small, large = jnp.where(is_small, exponent, 0), jnp.where(is_small, 1, exponent)
    series = jnp.ones_like(small)
    for order in range(_SERIES_TERMS, 1, -1):
        series = 1 - small * (1 / order) * series
    return jnp.where(vanished, 0, jnp.where(is_small, series, -jnp.expm1(-large) / large))


def _exponent(rate: ArrayLike, durations: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Return rate * durations, with 0 for an infinite rate, and where the product is infinite."""
    rate, durations = _at_least_float32(rate), _at_least_float32(durations)
    is_instant = rate == jnp.inf
    return jnp.where(is_instant, 0, rate) * durations, is_instant & (durations > 0)


def _at_least_float32(number: ArrayLike) -> jax.Array:
    array = jnp.asarray(number)
    return array if array.dtype in (jnp.float32, jnp.float64) else array.astype(jnp.float32)
