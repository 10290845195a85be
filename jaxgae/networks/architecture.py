"""What decides a network's shape, and the layer that all its parts are made of."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp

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
    members: int | None = None
    own_clocks: bool = False
    # "own" values each member's view; "central" the team; "counterfactual" adds POCA's baseline.
    critic: str = "own"
    attention_size: int = 64
    attention_heads: int = 4

    @property
    def member_shape(self) -> tuple[int, ...]:
        return () if self.members is None else (self.members,)

    @property
    def towers(self) -> tuple[str, ...]:
        return ("shared",) if self.shared else ("actor", "critic")


def dense(width: int, gain: float, name: str) -> nn.Dense:
    product = _column_by_column if width <= 2 else None
    initializer = nn.initializers.orthogonal(gain)
    return nn.Dense(width, kernel_init=initializer, dot_general=product, name=name)


def _column_by_column(rows: jax.Array, kernel: jax.Array, *_: object, **__: object) -> jax.Array:
    """On a CPU, the gradient of a product with two columns costs as much as one with 64."""
    return jnp.stack([rows @ column for column in kernel.T], axis=-1)
