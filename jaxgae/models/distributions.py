"""The distribution over one leaf of an action: categorical, or Gaussian for a Box."""

import functools
import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, MultiBinary, MultiDiscrete
from jax.scipy.stats import norm

from jaxgae.core import backend, masks, spaces
from jaxgae.core.errors import ConfigError
from jaxgae.core.types import Features, FlatMask, Numbers, PyTree
from jaxgae.models.architecture import Architecture
from jaxgae.models.layers import dense

# Finite, so that a forbidden choice adds 0 * FORBIDDEN = 0 to the entropy.
FORBIDDEN = -1e30
_IMITATED_CHANCE = 0.05
# Bounds such as finfo.max are a common way to write "none".
_UNBOUNDED = 1e18
# Gauss-Hermite quadrature: the entropy of a squashed Gaussian has no closed form.
_NODES, _WEIGHTS = (part.astype(np.float32) for part in np.polynomial.hermite_e.hermegauss(16))
# No raw sample is squashed onto a bound.
_NEAR_ONE = 0.999
_IMITATED_SPREAD = 0.2

MeanAndLogStd = tuple[jax.Array, jax.Array]


class Categorical:
    """Its outputs are logits [..., choices], and a sample is [..., entries], counted from 0.

    With `padded_to`, every entry takes that many features.
    """

    discrete = True
    sample_dtype = jnp.int32

    def __init__(self, leaf: spaces.Leaf, padded_to: int | None = None) -> None:
        self._leaf = leaf
        sizes, starts = spaces.categories(leaf)
        if sizes.size and max(-starts.min(), (starts + sizes).max()) > 2**31:
            raise ConfigError(
                f"whole-number actions must fit in 32 bits, and those of {leaf} do not"
            )
        sizes = np.array(masks.branch_sizes(leaf), int)
        self._branches = masks.Branches(sizes)
        self.entries = len(sizes)
        self.choices = self.columns = int(sizes.sum())
        self._spans = np.full_like(sizes, padded_to) if padded_to else sizes

    def layer(self, features: Features, suffix: str) -> jax.Array:
        return dense(self.choices, 0.01, f"policy_head{suffix}")(features)

    def shapes(self, batch: tuple[int, ...]) -> PyTree:
        return jax.ShapeDtypeStruct((*batch, self.choices), jnp.float32)

    def masked(self, logits: jax.Array, mask: FlatMask) -> jax.Array:
        return logits if mask is None else jnp.where(mask, logits, FORBIDDEN)

    def log_prob(self, logits: jax.Array, sample: jax.Array) -> jax.Array:
        groups = zip(self._log_probs(logits), self._branches.by_branch(sample), strict=True)
        return _add(
            _sum(_sum(jnp.where(taken[..., None] == jnp.arange(each.shape[-1]), each, 0)))
            for each, taken in groups
        )

    def entropy(self, logits: jax.Array) -> jax.Array:
        return -_add(_sum(_sum(jnp.exp(each) * each)) for each in self._log_probs(logits))

    def probabilities(self, logits: jax.Array) -> PyTree:
        """Lay them out as this leaf's mask is."""
        if isinstance(self._leaf, spaces.Joint):
            return jax.nn.softmax(logits).reshape(*logits.shape[:-1], *self._leaf.nvec.ravel())
        if isinstance(self._leaf, MultiDiscrete):
            ends = self._branches.sizes.cumsum()[:-1]
            return tuple(map(jax.nn.softmax, jnp.split(logits, ends, axis=-1)))
        if isinstance(self._leaf, MultiBinary):
            logits = logits.reshape(*logits.shape[:-1], *self._leaf.shape, 2)
        return jax.nn.softmax(logits)

    def greedy(self, logits: jax.Array) -> jax.Array:
        return self._best(self._log_probs(logits))

    def draw(self, logits: jax.Array, gumbel: jax.Array) -> jax.Array:
        groups = zip(self._log_probs(logits), self._branches.by_choice(gumbel), strict=True)
        return self._best([each + noise for each, noise in groups])

    def random(self, mask: FlatMask, gumbel: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return a uniform draw from what the mask allows, and its log-probability."""
        logits = self.masked(jnp.zeros((*gumbel.shape[:-1], self.choices), jnp.float32), mask)
        sample = self.draw(logits, gumbel)
        return sample, self.log_prob(logits, sample)

    def to_action(self, sample: jax.Array) -> jax.Array:
        return masks.to_entries(self._leaf, sample)

    def to_sample(self, action: jax.Array) -> jax.Array:
        return masks.to_positions(self._leaf, action.astype(jnp.int32))

    def mismatch(self, logits: jax.Array, sample: jax.Array) -> jax.Array:
        """The loss of imitating a sample, which is least with some chance left to explore."""
        anything = _add(
            _sum(each.mean(-1, where=each > FORBIDDEN / 2)) for each in self._log_probs(logits)
        )
        return -(1 - _IMITATED_CHANCE) * self.log_prob(logits, sample) - _IMITATED_CHANCE * anything

    def features(self, sample: jax.Array) -> Features:
        return one_hot(sample, self._spans)

    def _log_probs(self, logits: jax.Array) -> list[jax.Array]:
        def normalized(group: jax.Array) -> jax.Array:
            group -= jax.lax.stop_gradient(_max(group))[..., None]
            return _less(group, jnp.log(_sum(jnp.exp(group))))

        return list(map(normalized, self._branches.by_choice(logits)))

    def _best(self, groups: list[jax.Array]) -> jax.Array:
        return self._branches.joined([group.argmax(-1).astype(jnp.int32) for group in groups])


class RowChoice(Categorical):
    """A Discrete whose first choices are a set's rows. As a feature, all of those look alike."""

    def __init__(self, leaf: spaces.Leaf, others: int) -> None:
        super().__init__(leaf)
        self._others = others

    def features(self, sample: jax.Array) -> Features:
        rows = self.choices - self._others
        return one_hot(jnp.maximum(sample - rows + 1, 0), np.array([1 + self._others]))

    def remembered(self, sample: jax.Array) -> jax.Array:
        """Count the other choices from the end, since the next decision may have other rows."""
        return jnp.where(sample < self.choices - self._others, sample, sample - self.choices)

    def recalled(self, kept: jax.Array) -> jax.Array:
        """Undo `remembered`. The last row stands in for one that is gone."""
        last_row = self.choices - self._others - 1
        return jnp.where(kept < 0, kept + self.choices, jnp.minimum(kept, last_row))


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


class Deviation(nn.Module):
    """A learned log standard deviation that is the same in every state."""

    initial: float

    @nn.compact
    def __call__(self, mean: jax.Array) -> jax.Array:
        start = nn.initializers.constant(math.log(self.initial))
        return jnp.broadcast_to(
            self.param("log_std", start, mean.shape[-1:], mean.dtype), mean.shape
        )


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


def one_hot(values: Numbers, sizes: np.ndarray, starts: Numbers = 0) -> Features:
    """Turn entries [..., K] into their one-hot vectors, end to end."""
    entries = np.repeat(np.arange(len(sizes)), sizes)
    choices = np.arange(sizes.sum()) - (sizes.cumsum() - sizes - starts)[entries]
    return ((values if len(sizes) == 1 else values[..., entries]) == choices).astype(jnp.float32)


def _float32_inside(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Round bounds towards each other, unless no float32 lies between them."""
    least, most = np.array([low, high], np.float32)
    inner_low = np.where(least < low, np.nextafter(least, np.float32(np.inf)), least)
    inner_high = np.where(most > high, np.nextafter(most, np.float32(-np.inf)), most)
    fits = inner_low <= inner_high
    return np.where(fits, inner_low, least), np.where(fits, inner_high, most)


def _over_last_axis(reduce: Callable, combine: Callable, array: jax.Array) -> jax.Array:
    if array.shape[-1] > backend.profile().spelled_out_terms:
        return reduce(array, axis=-1)
    return functools.reduce(combine, jnp.unstack(array, axis=-1))


def _less(array: jax.Array, amount: jax.Array) -> jax.Array:
    """Subtract along the last axis. The gradient of that is a reduction too."""
    if array.shape[-1] > backend.profile().spelled_out_terms:
        return array - amount[..., None]
    return jnp.stack([column - amount for column in jnp.unstack(array, axis=-1)], axis=-1)


_add = functools.partial(functools.reduce, jnp.add)
_sum = functools.partial(_over_last_axis, jnp.sum, jnp.add)
_max = functools.partial(_over_last_axis, jnp.max, jnp.maximum)
