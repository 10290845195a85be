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
        states = self._layer("states", features, inputs.progress)
        attended = self._attend("team", states, states, present[..., None, :])
        # Sums, unlike attention's averages, can tell two alike from three.
        pooled = select(present, attended).sum(-2) / size
        share = present.sum(-1, keepdims=True, dtype=jnp.float32) / size
        value = value_head(self._layer("team", pooled, share))[..., 0]
        if self.architecture.critic == "central":
            return value, None

        others = present[..., None, :] & ~jnp.eye(present.shape[-1], dtype=bool)
        acting = self._layer("acting", features, inputs.progress, inputs.action)
        attended = self._attend("others", states, acting, others)
        weights = others.astype(jnp.float32) / size
        baseline = self._estimate(
            "baseline", attended, weights @ acting, weights.sum(-1)[..., None]
        )
        return value, baseline

    def _layer(self, name: str, *inputs: Features) -> jax.Array:
        layer = dense(self.architecture.attention_size, math.sqrt(2), f"{name}_dense")
        return ACTIVATIONS[self.architecture.activation](layer(jnp.concatenate(inputs, axis=-1)))

    def _estimate(self, name: str, *inputs: Features) -> jax.Array:
        return dense(1, 1.0, f"{name}_head")(self._layer(name, *inputs))[..., 0]

    def _attend(
        self, name: str, queries: jax.Array, keys: jax.Array, visible: jax.Array
    ) -> jax.Array:
        """Add to each query what it finds among the keys that `visible` [..., A or 1, A] shows."""
        attention = nn.MultiHeadDotProductAttention(
            self.architecture.attention_heads, name=f"{name}_attention"
        )
        found = attention(queries, keys, mask=visible[..., None, :, :])
        # With every key hidden, a softmax would look at them all.
        return queries + jnp.where(visible.any(-1, keepdims=True), found, 0)
