"""The Flax actor-critic: torso, memory core and two linear heads."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from gymnasium import Space

from jaxgae import spaces
from jaxgae.errors import ConfigError
from jaxgae.networks.architecture import ACTIVATIONS, Architecture, dense
from jaxgae.networks.critics import Critique, Members, TeamCritic
from jaxgae.networks.observations import is_image
from jaxgae.records import PyTree, select


class Torso(nn.Module):
    """Encoded observations to features [N, F]: a CNN for each image, then an MLP over all parts."""

    space: Space
    architecture: Architecture

    @nn.compact
    def __call__(self, observations: PyTree) -> jax.Array:
        parts = []
        for index, (leaf, part) in enumerate(spaces.leaves(self.space, observations)):
            for depth, channels in enumerate(self.architecture.channels if is_image(leaf) else ()):
                stride = 2 if min(part.shape[1:3]) > 8 else 1
                part = nn.relu(
                    nn.Conv(channels, (3, 3), stride, name=f"conv_{index}_{depth}")(part)
                )
            parts.append(part.reshape(len(part), -1))
        features = jnp.concatenate(parts, axis=-1)
        activation = ACTIVATIONS[self.architecture.activation]
        for depth, width in enumerate(self.architecture.hidden):
            features = activation(dense(width, math.sqrt(2), f"dense_{depth}")(features))
        return features


class Core(nn.Module):
    """One step of GRU or LSTM. The memory is one array; an LSTM's holds cell and output."""

    architecture: Architecture

    @nn.compact
    def __call__(
        self, memory: jax.Array, inputs: jax.Array, first: jax.Array, deciding: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        memory, size = select(~first, memory), self.architecture.memory_size
        if self.architecture.memory == "gru":
            updated, output = nn.GRUCell(size, name="gru")(memory, inputs)
        else:
            cell = nn.OptimizedLSTMCell(size, name="lstm")
            carry, output = cell((memory[..., :size], memory[..., size:]), inputs)
            updated = jnp.concatenate(carry, axis=-1)
        # A member remembers its own decisions, not the events of others in between.
        return updated if deciding is None else select(deciding, updated, memory), output


class ActorCritic(nn.Module):
    """Maps T steps of B sequences to policy outputs [T, B, P], values [T, B] and the last memory.

    Only the memory core is scanned over time: all else sees one batch of N = T * B rows.
    For a team, B stands for two axes [B, A].
    """

    torso: nn.Module
    architecture: Architecture
    num_outputs: int

    @nn.compact
    def __call__(
        self,
        observations: PyTree,
        previous: list[jax.Array],
        memory: PyTree,
        first: jax.Array,
        members: Members | None,
    ) -> tuple[jax.Array, Critique, PyTree]:
        towers, last_memory = [], {}
        for name in self.architecture.towers:
            features = self.torso.copy(name=f"{name}_torso")(observations)
            if getattr(features, "shape", ())[:-1] != (first.size,):
                raise ConfigError(
                    f"network must map {first.size} observations to one array of features "
                    f"[{first.size}, F], but returned {jax.tree.map(jnp.shape, features)}"
                )
            features = jnp.concatenate([features, *previous], axis=-1)
            if name in memory:
                core = nn.scan(Core, variable_broadcast="params", split_rngs={"params": False})
                last_memory[name], recalled = core(self.architecture, name=f"{name}_core")(
                    memory[name],
                    features.reshape(*first.shape, -1),
                    first,
                    members.deciding if members else None,
                )
                features = jnp.concatenate([features, recalled.reshape(first.size, -1)], axis=-1)
            towers.append(features)
        outputs = dense(self.num_outputs, 0.01, "policy_head")(towers[0])
        value_head = dense(1, 1.0, "value_head")
        if members is None:
            critique = Critique(value=value_head(towers[-1]).reshape(first.shape))
        else:
            critic = TeamCritic(self.architecture, name="team_critic")
            critique = critic(towers[-1].reshape(*first.shape, -1), members, value_head)
        return outputs.reshape(*first.shape, -1), critique, last_memory


def initial_memory(architecture: Architecture, batch: tuple[int, ...]) -> dict[str, jax.Array]:
    """Return zeros [*batch, size] for each tower; a feed-forward network's memory is empty."""
    size = architecture.memory_size * {"none": 0, "gru": 1, "lstm": 2}[architecture.memory]
    return {name: jnp.zeros((*batch, size), jnp.float32) for name in architecture.towers if size}
