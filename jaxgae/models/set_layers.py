"""Layers for sets and graphs. None depends on the number or the order of rows, or on padding."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from gymnasium import Space

from jaxgae.core.records import select
from jaxgae.core.types import Features, Observation
from jaxgae.models.architecture import Architecture
from jaxgae.models.distributions import FORBIDDEN
from jaxgae.models.layers import ACTIVATIONS, dense
from jaxgae.models.sets import as_tree, by_path, is_for_critic, tables_of

_GAIN = math.sqrt(2)


class Summaries(nn.Module):
    """Embeds the rows of each set, and puts one summary [B, S] in the place of its first leaf.

    It also returns the embedded rows [B, N, H] of the set that the action chooses from.
    """

    space: Space
    architecture: Architecture
    is_actor: bool

    @nn.compact
    def __call__(
        self, observation: Observation, real: tuple[jax.Array, ...]
    ) -> tuple[Observation, Features | None]:
        seen, tables = by_path(self.space, observation), tables_of(self.space, self.architecture)
        embedded: dict[int, Features] = {}
        for index, table in enumerate(tables):
            if self.is_actor and is_for_critic(table.paths[0], self.architecture):
                continue
            if table.nodes is None:
                embedded[index] = self._embed(f"set_{index}", table.joined(seen))
                continue
            edges = table.joined(seen), seen[table.links].astype(jnp.int32), real[index]
            for step in range(self.architecture.message_steps):
                name = f"set_{table.nodes}_messages_{step}"
                embedded[table.nodes] = self._pass_messages(name, embedded[table.nodes], *edges)
        for table in tables:
            seen |= dict.fromkeys(table.leaves)
        for index in embedded:
            for depth in range(self.architecture.set_attention):
                name = f"set_{index}_attention_{depth}"
                embedded[index] = self._attend(name, embedded[index], real[index])
            seen[tables[index].paths[0]] = _pooled(embedded[index], real[index])
        chosen = self.architecture.choose_from
        return as_tree(self.space, seen), None if chosen is None else embedded.get(chosen)

    def _embed(self, name: str, rows: Features) -> Features:
        for depth, width in enumerate(self.architecture.set_hidden):
            rows = self._activate(dense(width, _GAIN, f"{name}_dense_{depth}")(rows))
        return rows

    def _attend(self, name: str, rows: Features, real: jax.Array) -> Features:
        attention = nn.MultiHeadDotProductAttention(self.architecture.attention_heads, name=name)
        rows += attention(rows, mask=real[:, None, None, :])
        return rows + self._activate(dense(rows.shape[-1], 1.0, f"{name}_dense")(rows))

    def _pass_messages(
        self, name: str, nodes: Features, edges: Features, links: jax.Array, real: jax.Array
    ) -> Features:
        """Each node hears the mean message along its incoming edges, and along its outgoing."""
        width, heard = nodes.shape[-1], [nodes]
        ends = links[..., 0], links[..., 1]
        for way, (sender, receiver) in (("in", ends), ("out", ends[::-1])):
            said = jax.vmap(lambda x, at: x[at])(dense(width, 1.0, f"{name}_{way}")(nodes), sender)
            messages = self._activate(said + dense(width, 1.0, f"{name}_{way}_edge")(edges))
            counted = select(real, jnp.concatenate([messages, jnp.ones_like(said[..., :1])], -1))
            total = jax.vmap(lambda x, at: jax.ops.segment_sum(x, at, nodes.shape[1]))(
                counted, receiver
            )
            heard += [total[..., :-1] / jnp.maximum(total[..., -1:], 1), jnp.log1p(total[..., -1:])]
        return nodes + self._activate(dense(width, 1.0, name)(jnp.concatenate(heard, -1)))

    def _activate(self, features: Features) -> Features:
        return ACTIVATIONS[self.architecture.activation](features)


class Pointer(nn.Module):
    """Logits [B, N + others]: a score for each row in the light of the whole, then the others."""

    architecture: Architecture

    @nn.compact
    def __call__(self, features: Features, rows: Features, real: jax.Array) -> jax.Array:
        width, activation = rows.shape[-1], ACTIVATIONS[self.architecture.activation]
        hidden = dense(width, 1.0, "row")(rows) + dense(width, 1.0, "whole")(features)[:, None]
        scores = dense(1, 0.01, "score")(activation(hidden))[..., 0]
        # Where there is a mask it has the last word, since a real row may happen to be zeros.
        scores = scores if self.architecture.masked else jnp.where(real, scores, FORBIDDEN)
        if not (others := self.architecture.other_choices):
            return scores
        return jnp.concatenate([scores, dense(others, 0.01, "others")(features)], axis=-1)


def _pooled(rows: Features, real: jax.Array) -> Features:
    """The mean, the largest and the number of the real rows; zeros if there are none."""
    count = real.sum(1, keepdims=True, dtype=jnp.float32)
    mean = select(real, rows).sum(1) / jnp.maximum(count, 1)
    largest = jnp.where(real[..., None], rows, FORBIDDEN).max(1)
    return jnp.concatenate([mean, jnp.where(count > 0, largest, 0), jnp.log1p(count)], axis=-1)
