"""The continuous part of an action: D independent Gaussians, each mapped into its interval."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from jax.scipy.special import log_ndtr, ndtr
from jax.scipy.stats import norm

from jaxgae import spaces

# Gauss-Hermite quadrature: the entropy of a squashed Gaussian has no closed form.
_NODES, _WEIGHTS = (part.astype(np.float32) for part in np.polynomial.hermite_e.hermegauss(16))
# Bounds such as finfo.max are a common way to write "none".
_UNBOUNDED = 1e18


class Intervals:
    """Every entry of every Box leaf of an action space.

    A raw sample z becomes `centre + radius * z`, clipped to the bounds, or with `squash`
    `centre + radius * tanh(z)`. Entries that lack a bound have centre 0 and radius 1 and are never
    squashed. Densities are in the box's own units; entries of zero width do not count.
    """

    def __init__(self, space: Space, squash: bool) -> None:
        boxes = [leaf for (leaf,) in spaces.leaves(space) if isinstance(leaf, Box)]
        low = np.concatenate([[], *(box.low.ravel() for box in boxes)])
        high = np.concatenate([[], *(box.high.ravel() for box in boxes)])
        self.size = len(low)
        self._has_low, self._has_high = low > -_UNBOUNDED, high < _UNBOUNDED
        self._low = np.where(self._has_low, low, -np.inf).astype(np.float32)
        self._high = np.where(self._has_high, high, np.inf).astype(np.float32)
        self._bounded = self._has_low & self._has_high
        # Whole numbers are rounded, so each needs half a unit on both sides to be equally likely.
        margin = np.concatenate(
            [[], *(np.full(box.low.size, 0.5 * (box.low.dtype.kind != "f")) for box in boxes)]
        )
        start = np.where(self._bounded, low - margin, -1)
        stop = np.where(self._bounded, high + margin, 1)
        self._centre = ((start + stop) / 2).astype(np.float32)
        self._radius = ((stop - start) / 2).astype(np.float32)
        self._free = high > low
        self._log_radius = np.log(np.where(self._free, self._radius, 1))
        self._squashed = self._bounded & squash

    def to_box(self, raw: jax.Array) -> jax.Array:
        unit = jnp.where(self._squashed, jnp.tanh(raw), raw)
        return jnp.clip(self._centre + self._radius * unit, self._low, self._high)

    def log_prob(self, mean: jax.Array, log_std: jax.Array, raw: jax.Array) -> jax.Array:
        standard = (raw - mean) * jnp.exp(-log_std)
        return self._total(norm.logpdf(standard) - log_std - self._log_stretch(raw))

    def entropy(self, mean: jax.Array, log_std: jax.Array) -> jax.Array:
        stretch = jnp.broadcast_to(self._log_radius, mean.shape)
        if self._squashed.any():
            points = mean[..., None, :] + jnp.exp(log_std) * _NODES[:, None]
            stretch = jnp.average(self._log_stretch(points), axis=-2, weights=_WEIGHTS)
        return self._total(0.5 * float(np.log(2 * np.pi * np.e)) + log_std + stretch)

    def random(self, normal: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Turn normal noise into a raw sample and its log-density, drawn as `Box.sample` draws.

        That is uniform between two bounds, exponential away from one, and normal with none.
        """
        unit = jnp.clip(2 * ndtr(normal) - 1, -1 + 1e-6, 1 - 1e-6)
        exponential = -log_ndtr(normal)
        cases = [self._squashed, self._bounded, self._has_low, self._has_high]
        raw = jnp.select(
            cases,
            [jnp.arctanh(unit), unit, self._low + exponential, self._high - exponential],
            normal,
        )
        uniform = -np.log(np.float32(2)) - self._log_radius
        log_density = jnp.select(
            cases, [uniform, uniform, -exponential, -exponential], norm.logpdf(normal)
        )
        return raw, self._total(log_density)

    def _log_stretch(self, raw: jax.Array) -> jax.Array:
        # log(1 - tanh(z) ** 2), in a form that stays finite where tanh saturates.
        slope = 2 * (float(np.log(2)) - raw - jax.nn.softplus(-2 * raw))
        return jnp.where(self._squashed, slope, 0) + self._log_radius

    def _total(self, entries: jax.Array) -> jax.Array:
        return jnp.where(self._free, entries, 0).sum(-1)
