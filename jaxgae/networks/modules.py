"""The Flax actor-critic: torso, memory core and two linear heads."""

import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from gymnasium import Space

from jaxgae import spaces
from jaxgae.errors import ConfigError
from jaxgae.networks.observations import is_image
from jaxgae.records import PyTree

ACTIVATIONS = {"tanh": nn.tanh, "relu": nn.relu, "silu": nn.silu}


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Everything besides the spaces that decides an agent's shape. Checkpoints store it."""

    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    shared: bool = False
    channels: tuple[int, ...] = (16, 32, 32)
    memory: str = "none"
    memory_size: int = 64
    previous: tuple[str, ...] = ()
    squash: bool = False
    initial_std: float = 1.0
    normalize_observations: bool = True

    @property
    def towers(self) -> tuple[str, ...]:
        return ("shared",) if self.shared else ("actor", "critic")


def _dense(width: int, gain: float, name: str) -> nn.Dense:
    product = _column_by_column if width <= 2 else None
    initializer = nn.initializers.orthogonal(gain)
    return nn.Dense(width, kernel_init=initializer, dot_general=product, name=name)


def _column_by_column(rows: jax.Array, kernel: jax.Array, *_: object, **__: object) -> jax.Array:
    """On a CPU, the gradient of a product with two columns costs as much as one with 64."""
    return jnp.stack([rows @ column for column in kernel.T], axis=-1)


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
            features = activation(_dense(width, math.sqrt(2), f"dense_{depth}")(features))
        return features


class Core(nn.Module):
    """One step of GRU or LSTM. The memory is one array; an LSTM's holds cell and output."""

    architecture: Architecture

    @nn.compact
    def __call__(
        self, memory: jax.Array, inputs: jax.Array, first: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        memory = jnp.where(first[:, None], 0, memory)
        size = self.architecture.memory_size
        if self.architecture.memory == "gru":
            return nn.GRUCell(size, name="gru")(memory, inputs)
        cell = nn.OptimizedLSTMCell(size, name="lstm")
        carry, output = cell((memory[:, :size], memory[:, size:]), inputs)
        return jnp.concatenate(carry, axis=-1), output


class ActorCritic(nn.Module):
    """Maps T steps of B sequences to policy outputs [T, B, P], values [T, B] and the last memory.

    Only the memory core is scanned over time: all else sees one batch of N = T * B rows.
    """

    torso: nn.Module
    architecture: Architecture
    num_outputs: int

    @nn.compact
    def __call__(
        self, observations: PyTree, previous: list[jax.Array], memory: PyTree, first: jax.Array
    ) -> tuple[jax.Array, jax.Array, PyTree]:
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
                    memory[name], features.reshape(*first.shape, -1), first
                )
                features = jnp.concatenate([features, recalled.reshape(first.size, -1)], axis=-1)
            towers.append(features)
        outputs = _dense(self.num_outputs, 0.01, "policy_head")(towers[0])
        values = _dense(1, 1.0, "value_head")(towers[-1])
        return outputs.reshape(*first.shape, -1), values.reshape(first.shape), last_memory


def initial_memory(architecture: Architecture, batch: int) -> dict[str, jax.Array]:
    """Return zeros [batch, size] for each tower; a feed-forward network's memory is empty."""
    size = architecture.memory_size * {"none": 0, "gru": 1, "lstm": 2}[architecture.memory]
    return {name: jnp.zeros((batch, size), jnp.float32) for name in architecture.towers if size}
