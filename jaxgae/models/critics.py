"""Critics for teams: of a member's own view, of the team, and POCA's counterfactual baseline."""

import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxgae.core.records import select
from jaxgae.core.types import Features
from jaxgae.models.architecture import Architecture
from jaxgae.models.attention import Attention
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

    def _attention(self, name: str) -> Attention:
        sizes = self.architecture.attention_size, self.architecture.attention_heads
        return Attention(*sizes, name=f"{name}_attention")
