"""The discrete part of an action: K independent categorical branches, padded to one width."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from jaxgae import spaces
from jaxgae.errors import ConfigError
from jaxgae.records import PyTree

# Finite, so that a forbidden choice adds 0 * FORBIDDEN = 0 to the entropy.
FORBIDDEN = -1e30


class Branches:
    """Every entry of every Discrete, MultiDiscrete and MultiBinary leaf of an action space."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self.sizes = [size for (leaf,) in spaces.leaves(space) for size in _sizes(leaf)]
        self.shape = (len(self.sizes), max(self.sizes, default=0))
        self._exists = np.arange(self.shape[1]) < np.array(self.sizes)[:, None]

    def flatten(self, mask: PyTree, batch: tuple[int, ...]) -> jax.Array:
        """Join a mask in the action space's tree, or pass on a flat one: [*batch, all choices]."""
        if not isinstance(mask, dict | tuple):
            return _flat_mask(mask, batch, sum(self.sizes))
        parts = [
            _flat_mask(part, batch, sum(_sizes(leaf)))
            for leaf, part in spaces.leaves(self._space, mask)
            if not isinstance(leaf, Box)
        ]
        return jnp.concatenate(parts, axis=-1)

    def allowed(self, mask: PyTree, batch: tuple[int, ...]) -> jax.Array | np.ndarray:
        """Turn an environment's mask into booleans that broadcast against [*batch, K, width]."""
        if mask is None or not self.sizes:
            return self._exists
        flat = self.flatten(mask, batch)
        if self._exists.all():
            return flat.reshape(*batch, *self.shape)
        position = np.cumsum(self._exists).reshape(self.shape) - 1
        return flat[..., position] & self._exists

    def log_probs(self, logits: jax.Array, mask: PyTree) -> jax.Array:
        """Normalise logits [..., K, width] over the allowed choices."""
        allowed = self.allowed(mask, logits.shape[:-2])
        logits = jnp.where(allowed, logits, FORBIDDEN)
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


def _sizes(leaf: Space) -> list[int]:
    return [] if isinstance(leaf, Box) else spaces.categories(leaf)[0].tolist()  # type: ignore[arg-type]


def _flat_mask(mask: PyTree, batch: tuple[int, ...], size: int) -> jax.Array:
    if mask is None:
        return jnp.ones((*batch, size), bool)
    parts = [jnp.asarray(part, bool) for part in (mask if isinstance(mask, tuple) else [mask])]
    if all(part.shape[: len(batch)] == batch for part in parts):
        flat = jnp.concatenate([part.reshape(*batch, -1) for part in parts], axis=-1)
        if flat.shape[-1] == size:
            return flat
    raise ConfigError(
        f"action_mask needs one entry for each of {size} choices, after the batch shape {batch}, "
        f"but has shape {' + '.join(str(part.shape) for part in parts)}"
    )
