"""How a Gaussian's raw sample becomes a member of a Box."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from jaxgae.core.errors import ConfigError

# Bounds such as finfo.max are a common way to write "none".
_UNBOUNDED = 1e18
_FEWEST_STEPS = 64


class Intervals:
    """Each entry is `centre + radius * unit`, clipped to its bounds.

    Between two bounds, units of -1 and 1 reach them. With one bound, -1 or 1 reaches that. With
    none, the centre is 0 and the radius 1. Without `inside`, one bound counts as none until the
    clip, and whole numbers go through float32.
    """

    def __init__(self, box: Box, inside: bool) -> None:
        low, high = box.low.ravel().astype(float), box.high.ravel().astype(float)
        self._whole = box.low.dtype.kind != "f"
        self.has_low, self.has_high = low > -_UNBOUNDED, high < _UNBOUNDED
        if inside:  # A box of whole numbers stores an infinite bound as its dtype's.
            self.has_low &= box.bounded_below.ravel()
            self.has_high &= box.bounded_above.ravel()
        self.bounded, self.free = self.has_low & self.has_high, high > low
        low, high = np.where(self.has_low, low, -np.inf), np.where(self.has_high, high, np.inf)
        # Whole numbers are rounded, so each needs half a unit on both sides to be equally likely.
        start = np.where(self.bounded, low - 0.5 * self._whole, -1)
        stop = np.where(self.bounded, high + 0.5 * self._whole, 1)
        centre, radius = (start + stop) / 2, (stop - start) / 2
        self._origin = None
        if inside:
            one_sided = self.has_low ^ self.has_high
            bound = np.where(one_sided, np.where(self.has_low, low, high), 0)
            # A radius that float32 can still tell from a large bound.
            radius = np.where(one_sided, np.maximum(np.abs(bound) / 1000, 1), radius)
            centre = np.where(one_sided, bound + np.where(self.has_low, radius, -radius), centre)
            if self._whole:
                low, high, centre = self._counted_from_middle(box, low, high, centre)
            else:
                _warn_if_coarse(box, centre[self.free], radius[self.free])
            low, high = _float32_inside(low, high)
        self.low, self.high, self.centre, self.radius = np.array(
            [low, high, centre, radius], np.float32
        )

    def __call__(self, unit: jax.Array) -> jax.Array:
        action = jnp.clip(self.centre + self.radius * unit, self.low, self.high)
        action = jnp.round(action) if self._whole else action
        if self._origin is None:
            return action
        return action.astype(jnp.int32).astype(self._origin.dtype) + self._origin

    def unit_of(self, action: jax.Array) -> jax.Array:
        """Undo a call, for an action inside the box."""
        if self._origin is not None:
            action = (action.astype(self._origin.dtype) - self._origin).astype(jnp.int32)
        return (action.astype(jnp.float32) - self.centre) / np.where(self.free, self.radius, 1)

    def _counted_from_middle(
        self, box: Box, low: np.ndarray, high: np.ndarray, centre: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Add a whole origin last, as float32 holds whole numbers only up to 2 ** 24."""
        kind = np.iinfo(np.uint32 if box.low.dtype.kind == "u" else np.int32)
        bounds = np.concatenate([low[self.has_low], high[self.has_high]])
        if ((bounds < kind.min) | (bounds > kind.max)).any():
            raise ConfigError(
                f"whole-number actions must fit in 32 bits, and those of {box} do not: let the "
                "environment add an offset or multiply"
            )
        origin = np.floor(centre).clip(kind.min, kind.max)
        self._origin = origin.astype(kind.dtype)
        low, high = (
            np.clip(np.array([box.low.ravel(), box.high.ravel()], float), kind.min, kind.max)
            - origin
        )
        return np.maximum(low, -(2**31)), np.minimum(high, 2**31 - 1), centre - origin


def _float32_inside(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Round bounds towards each other, unless no float32 lies between them."""
    least, most = np.array([low, high], np.float32)
    inner_low = np.where(least < low, np.nextafter(least, np.float32(np.inf)), least)
    inner_high = np.where(most > high, np.nextafter(most, np.float32(-np.inf)), most)
    fits = inner_low <= inner_high
    return np.where(fits, inner_low, least), np.where(fits, inner_high, most)


def _warn_if_coarse(box: Box, centre: np.ndarray, radius: np.ndarray) -> None:
    if (
        box.dtype == np.float64
        and (2 * radius < _FEWEST_STEPS * np.spacing(np.float32(abs(centre)))).any()
    ):
        warnings.warn(
            f"actions are computed in float32, which has few values inside {box}: let the "
            "environment add the offset",
            stacklevel=2,
        )
