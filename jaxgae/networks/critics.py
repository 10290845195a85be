"""Critics for teams: of a member's own view, of the team, and POCA's counterfactual baseline."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxgae.networks.architecture import ACTIVATIONS, Architecture, dense
from jaxgae.records import Record, select


class Critique(Record):
    """`value` is [..., A] from own views, else [...]. Only POCA has a baseline [..., A]."""

    value: jax.Array
    baseline: Any = None


class Members(Record):
    """What a critic knows of a team beyond its observations. The features are [..., A, F].

    `progress` encodes the action that a waiting member is busy with and how long it has run.
    `actions` encodes what each does in this step, and is None where no baseline is wanted.
    """

    present: jax.Array
    deciding: jax.Array
    progress: list[jax.Array]
    actions: list[jax.Array] | None


class TeamCritic(nn.Module):
    """From each member's features [..., A, F] to a Critique. Members' order never matters."""

    architecture: Architecture

    @nn.compact
    def __call__(self, features: jax.Array, members: Members, value_head: Callable) -> Critique:
        if self.architecture.critic == "own":
            value = value_head(features)[..., 0]
            if self.architecture.own_clocks:
                waiting = self._estimate("waiting", features, *members.progress)
                value = jnp.where(members.deciding, value, waiting)
            return Critique(value=value)

        present, size = members.present, math.prod(self.architecture.member_shape)
        states = self._layer("states", features, *members.progress)
        attended = self._attend("team", states, states, present[..., None, :])
        # Sums, unlike attention's averages, can tell two alike from three.
        pooled = select(present, attended).sum(-2) / size
        share = present.sum(-1, keepdims=True, dtype=jnp.float32) / size
        value = value_head(self._layer("team", pooled, share))[..., 0]
        if members.actions is None:
            return Critique(value=value)

        others = present[..., None, :] & ~jnp.eye(present.shape[-1], dtype=bool)
        acting = self._layer("acting", features, *members.progress, *members.actions)
        attended = self._attend("others", states, acting, others)
        weights = others.astype(jnp.float32) / size
        baseline = self._estimate(
            "baseline", attended, weights @ acting, weights.sum(-1)[..., None]
        )
        return Critique(value=value, baseline=baseline)

    def _layer(self, name: str, *inputs: jax.Array) -> jax.Array:
        layer = dense(self.architecture.attention_size, math.sqrt(2), f"{name}_dense")
        return ACTIVATIONS[self.architecture.activation](layer(jnp.concatenate(inputs, axis=-1)))

    def _estimate(self, name: str, *inputs: jax.Array) -> jax.Array:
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
