"""Critics for teams: of a member's own view, of the team, and POCA's counterfactual baseline."""

import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxgae.core.records import select
from jaxgae.core.types import Features
from jaxgae.models.architecture import Architecture
from jaxgae.models.layers import ACTIVATIONS, dense
from jaxgae.models.model import Inputs


class TeamCritic(nn.Module):
    """From each member's features [..., A, F] to the value and any baseline."""

    architecture: Architecture
    one_baseline: bool = False

    @nn.compact
    def __call__(
        self, features: Features, inputs: Inputs, value_head: Callable
    ) -> tuple[jax.Array, jax.Array | None]:
        if self.architecture.critic == "own":
            value = value_head(features)[..., 0]
            if self.architecture.own_clocks:
                waiting = self._estimate("waiting", features, inputs.progress)
                value = jnp.where(inputs.deciding, value, waiting)
            return value, None

        present, size = inputs.present, math.prod(self.architecture.member_shape)
        state_of = self._layer("states")
        states = state_of(features, inputs.progress)
        # Sums, unlike attention's averages, can tell two alike from three.
        found = self._attention("team").total(states, present)
        pooled = (select(present, states).sum(-2) + found) / size
        share = present.sum(-1, keepdims=True, dtype=jnp.float32) / size
        value = value_head(self._layer("team")(pooled, share))[..., 0]
        if self.architecture.critic == "central":
            return value, None

        acting = self._layer("acting")(features, inputs.progress, inputs.action)
        if self.one_baseline:
            states = state_of(features[..., :1, :], inputs.progress[..., :1, :])
        others = present[..., None, :] & ~jnp.eye(states.shape[-2], present.shape[-1], dtype=bool)
        attended = states + self._attention("others")(states, acting, others)
        weights = others.astype(jnp.float32) / size
        baseline = self._estimate(
            "baseline", attended, weights @ acting, weights.sum(-1)[..., None]
        )
        return value, baseline

    def _layer(self, name: str) -> Callable[..., jax.Array]:
        layer = dense(self.architecture.attention_size, math.sqrt(2), f"{name}_dense")
        activation = ACTIVATIONS[self.architecture.activation]
        return lambda *inputs: activation(layer(jnp.concatenate(inputs, axis=-1)))

    def _estimate(self, name: str, *inputs: Features) -> jax.Array:
        return dense(1, 1.0, f"{name}_head")(self._layer(name)(*inputs))[..., 0]

    def _attention(self, name: str) -> "Attention":
        sizes = self.architecture.attention_size, self.architecture.attention_heads
        return Attention(*sizes, name=f"{name}_attention")


class Attention(nn.Module):
    """Attention among members, with the parameters of Flax's MultiHeadDotProductAttention.

    Where there is one result, the linear maps come after the sums over members, not before.
    """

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
