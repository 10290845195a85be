"""Attention among a team's members, with the parameters of Flax's MultiHeadDotProductAttention."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxgae.core.records import select
from jaxgae.core.types import Features


class Attention(nn.Module):
    """Where there is one result, the linear maps come after the sums over members, not before."""

    size: int
    heads: int

    def setup(self) -> None:
        split = self.heads, self.size // self.heads
        self.query, self.key, self.value = (nn.DenseGeneral(split) for _ in range(3))
        self.out = nn.DenseGeneral(self.size, axis=(-2, -1))

    def __call__(self, queries: Features, keys: Features, visible: jax.Array) -> Features:
        """Return what queries [..., Q, F] find among the keys that `visible` [..., Q, A] shows."""
        if queries.shape[-2] == 1:
            found = self._found(self._weights_of_one(queries[..., 0, :], keys, visible), keys)
            found = found[..., None, :]
        else:
            weights = self._weights(queries, keys, visible)
            found = self.out(jnp.einsum("...hqk,...khd->...qhd", weights, self.value(keys)))
        # With every key hidden, a softmax would look at them all.
        return select(visible.any(-1), found)

    def total(self, members: Features, present: jax.Array) -> Features:
        """Return the sum [..., F] of what the present members [..., A, F] find in each other."""
        weights = self._weights(members, members, present[..., None, :])
        count = present.sum(-1, keepdims=True, dtype=jnp.float32)
        mean = jnp.einsum("...hqk,...q->...hk", weights, present / jnp.maximum(count, 1))
        return count * self._found(mean, members)

    def _weights(self, queries: Features, keys: Features, visible: jax.Array) -> jax.Array:
        scores = jnp.einsum("...qhd,...khd->...hqk", self._scaled(queries), self.key(keys))
        return _softmax(scores, visible[..., None, :, :])

    def _weights_of_one(self, query: Features, keys: Features, visible: jax.Array) -> jax.Array:
        # The keys' bias adds the same to every score, so only their kernel matters.
        kernel = self.key(jnp.eye(keys.shape[-1], dtype=jnp.float32))
        kernel -= self.key(jnp.zeros(keys.shape[-1], jnp.float32))
        sought = jnp.einsum("...hd,fhd->...hf", self._scaled(query), kernel)
        return _softmax(jnp.einsum("...hf,...kf->...hk", sought, keys), visible)

    def _scaled(self, queries: Features) -> Features:
        return self.query(queries) / math.sqrt(self.size // self.heads)

    def _found(self, weights: jax.Array, keys: Features) -> Features:
        """Each head's weights [..., H, A] sum to 1."""
        values = self.value(jnp.einsum("...hk,...kf->...hf", weights, keys))
        return self.out(jnp.einsum("...hhd->...hd", values))


def _softmax(scores: jax.Array, visible: jax.Array) -> jax.Array:
    return jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(scores.dtype).min))
