"""The head of a Discrete, MultiDiscrete or MultiBinary action: a categorical for each entry."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import MultiBinary, MultiDiscrete

from jaxgae.core import backend, masks, spaces
from jaxgae.core.errors import ConfigError
from jaxgae.core.types import Features, FlatMask, Numbers, PyTree
from jaxgae.models.layers import dense

# Finite, so that a forbidden choice adds 0 * FORBIDDEN = 0 to the entropy.
FORBIDDEN = -1e30
_IMITATED_CHANCE = 0.05


class Categorical:
    """Its outputs are logits [..., choices], and a sample is [..., entries], counted from 0.

    With `padded_to`, every entry takes that many columns of noise and of features.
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
        self.entries, self.choices = len(sizes), int(sizes.sum())
        self._spans = np.full_like(sizes, padded_to) if padded_to else sizes
        self.columns = int(self._spans.sum())
        # Where each choice lies among the columns.
        self.places = np.arange(self.choices) + np.repeat(
            (self._spans - sizes).cumsum() - (self._spans - sizes), sizes
        )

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
        gumbel = gumbel if self.columns == self.choices else gumbel[..., self.places]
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


def one_hot(values: Numbers, sizes: np.ndarray, starts: Numbers = 0) -> Features:
    """Turn entries [..., K] into their one-hot vectors, end to end."""
    entries = np.repeat(np.arange(len(sizes)), sizes)
    choices = np.arange(sizes.sum()) - (sizes.cumsum() - sizes - starts)[entries]
    return ((values if len(sizes) == 1 else values[..., entries]) == choices).astype(jnp.float32)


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
