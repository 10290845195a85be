"""The discrete part of an action: K independent categorical branches, padded to one width."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space

from jaxgae import masks

# Finite, so that a forbidden choice adds 0 * FORBIDDEN = 0 to the entropy.
FORBIDDEN = -1e30


class Branches:
    """Every entry of every Discrete, MultiDiscrete and MultiBinary leaf of an action space."""

    def __init__(self, space: Space) -> None:
        self.sizes = masks.branch_sizes(space)
        self.shape = (len(self.sizes), max(self.sizes, default=0))
        self._exists = np.arange(self.shape[1]) < np.array(self.sizes)[:, None]

    def allowed(self, flat: jax.Array | None) -> jax.Array | np.ndarray:
        """Turn a flat mask [..., all choices] into one that broadcasts against [..., K, width]."""
        if flat is None or not self.sizes:
            return self._exists
        if self._exists.all():
            return flat.reshape(*flat.shape[:-1], *self.shape)
        position = np.cumsum(self._exists).reshape(self.shape) - 1
        return flat[..., position] & self._exists

    def log_probs(self, logits: jax.Array, mask: jax.Array | None) -> jax.Array:
        """Normalise logits [..., K, width] over the allowed choices."""
        logits = jnp.where(self.allowed(mask), logits, FORBIDDEN)
        logits -= jax.lax.stop_gradient(_max(logits))[..., None]
        return logits - jnp.log(_sum(jnp.exp(logits)))[..., None]

    def log_prob(self, log_probs: jax.Array, choices: jax.Array) -> jax.Array:
        chosen = choices[..., None] == jnp.arange(self.shape[1])
        return _sum(_sum(jnp.where(chosen, log_probs, 0)))

    def entropy(self, log_probs: jax.Array) -> jax.Array:
        return -_sum(_sum(jnp.exp(log_probs) * log_probs))


def _over_last_axis(reduce: Callable, combine: Callable, array: jax.Array) -> jax.Array:
    """XLA's CPU reductions are slow along a short axis, so spell those out."""
    if array.shape[-1] > 4:
        return reduce(array, axis=-1)
    return functools.reduce(combine, jnp.unstack(array, axis=-1))


_sum = functools.partial(_over_last_axis, jnp.sum, jnp.add)
_max = functools.partial(_over_last_axis, jnp.max, jnp.maximum)
