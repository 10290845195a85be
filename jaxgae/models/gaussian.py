"""The head of a Box action: a Gaussian for each entry, mapped into its interval."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from jax.scipy.stats import norm

from jaxgae.core.types import Features, FlatMask, PyTree
from jaxgae.models.architecture import Architecture
from jaxgae.models.intervals import Intervals
from jaxgae.models.layers import dense

# Gauss-Hermite quadrature: the entropy of a squashed Gaussian has no closed form.
_NODES, _WEIGHTS = (part.astype(np.float32) for part in np.polynomial.hermite_e.hermegauss(16))

# No raw sample is squashed onto a bound.
_NEAR_ONE = 0.999
_IMITATED_SPREAD = 0.2

MeanAndLogStd = tuple[jax.Array, jax.Array]


class Deviation(nn.Module):
    """A learned log standard deviation that is the same in every state."""

    initial: float

    @nn.compact
    def __call__(self, mean: jax.Array) -> jax.Array:
        start = nn.initializers.constant(math.log(self.initial))
        return jnp.broadcast_to(
            self.param("log_std", start, mean.shape[-1:], mean.dtype), mean.shape
        )


class Gaussian:
    """Its outputs are (mean, log_std), and a sample is a raw z; all are [..., entries].

    A sample becomes an action as `Intervals` says, with tanh(z) for z where `squash` applies: to
    entries with both bounds. Densities are in the box's own units; entries of zero width do not
    count.
    """

    discrete = False
    sample_dtype = jnp.float32
    choices = 0

    def __init__(self, leaf: Box, architecture: Architecture) -> None:
        self._box = box = Intervals(leaf, architecture.conventions.inside_bounds)
        self.entries = self.columns = len(box.low)
        self._initial_std = architecture.initial_std
        self._log_radius = np.log(np.where(box.free, box.radius, 1))
        self._squashed = box.bounded & architecture.squash

    def layer(self, features: Features, suffix: str) -> MeanAndLogStd:
        mean = dense(self.entries, 0.01, f"policy_head{suffix}")(features)
        return mean, Deviation(self._initial_std, name=f"policy_deviation{suffix}")(mean)

    def shapes(self, batch: tuple[int, ...]) -> PyTree:
        return (jax.ShapeDtypeStruct((*batch, self.entries), jnp.float32),) * 2

    def masked(self, outputs: MeanAndLogStd, mask: FlatMask) -> MeanAndLogStd:
        return outputs

    def log_prob(self, outputs: MeanAndLogStd, raw: jax.Array) -> jax.Array:
        mean, log_std = outputs
        standard = (raw - mean) * jnp.exp(-log_std)
        return self._total(norm.logpdf(standard) - log_std - self._log_stretch(raw))

    def entropy(self, outputs: MeanAndLogStd) -> jax.Array:
        mean, log_std = outputs
        stretch = jnp.broadcast_to(self._log_radius, mean.shape)
        if self._squashed.any():
            points = mean[..., None, :] + jnp.exp(log_std)[..., None, :] * _NODES[:, None]
            stretch = jnp.average(self._log_stretch(points), axis=-2, weights=_WEIGHTS)
        return self._total(0.5 * float(np.log(2 * np.pi * np.e)) + log_std + stretch)

    def probabilities(self, outputs: MeanAndLogStd) -> None:
        return None

    def greedy(self, outputs: MeanAndLogStd) -> jax.Array:
        return outputs[0]

    def draw(self, outputs: MeanAndLogStd, normal: jax.Array) -> jax.Array:
        return outputs[0] + jnp.exp(outputs[1]) * normal

    def random(self, mask: FlatMask, normal: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Turn normal noise into a raw sample and its log-density, drawn as `Box.sample` draws.

        That is uniform between two bounds, exponential away from one, and normal with none.
        """
        # JAX's ndtr and log_ndtr would be shorter, but use operators that ONNX lacks.
        unit = jnp.clip(jax.lax.erf(normal / 2**0.5), -1 + 1e-6, 1 - 1e-6)
        tail = jax.lax.erfc(jnp.abs(normal) / 2**0.5) / 2
        exponential = -jnp.where(normal > 0, jnp.log1p(-tail), jnp.log(tail))
        box = self._box
        cases = [self._squashed, box.bounded, box.has_low, box.has_high]
        away = jnp.where(box.has_low, box.low + exponential, box.high - exponential)
        away = (away - box.centre) / np.exp(self._log_radius)
        raw = jnp.select(cases, [jnp.arctanh(unit), unit, away, away], normal)
        uniform = -np.log(np.float32(2)) - self._log_radius
        log_density = jnp.select(
            cases, [uniform, uniform, -exponential, -exponential], norm.logpdf(normal)
        )
        return raw, self._total(log_density)

    def to_action(self, raw: jax.Array) -> jax.Array:
        return self._box(jnp.where(self._squashed, jnp.tanh(raw), raw))

    def to_sample(self, action: jax.Array) -> jax.Array:
        unit = self._box.unit_of(action)
        return jnp.where(self._squashed, jnp.arctanh(unit.clip(-_NEAR_ONE, _NEAR_ONE)), unit)

    def mismatch(self, outputs: MeanAndLogStd, raw: jax.Array) -> jax.Array:
        """The loss of imitating a sample, which is least with some spread left to explore."""
        mean, log_std = outputs
        spread = _IMITATED_SPREAD * self._initial_std
        return self._total(((mean - raw) / spread) ** 2 / 2 + (log_std - math.log(spread)) ** 2)

    def features(self, raw: jax.Array) -> Features:
        return jnp.tanh(raw)

    def _log_stretch(self, raw: jax.Array) -> jax.Array:
        # log(1 - tanh(z) ** 2), in a form that stays finite where tanh saturates.
        slope = 2 * (float(np.log(2)) - raw - jax.nn.softplus(-2 * raw))
        return jnp.where(self._squashed, slope, 0) + self._log_radius

    def _total(self, entries: jax.Array) -> jax.Array:
        return jnp.where(self._box.free, entries, 0).sum(-1)
