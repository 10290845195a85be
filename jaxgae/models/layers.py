"""The layer that the built-in model is made of."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxgae.core import backend

ACTIVATIONS = {"tanh": nn.tanh, "relu": nn.relu, "silu": nn.silu}


def dense(width: int, gain: float, name: str) -> nn.Dense:
    product = _column_by_column if width <= backend.profile().spelled_out_columns else None
    initializer = nn.initializers.orthogonal(gain)
    return nn.Dense(width, kernel_init=initializer, dot_general=product, name=name)


def _column_by_column(rows: jax.Array, kernel: jax.Array, *_: object, **__: object) -> jax.Array:
    return jnp.stack([rows @ column for column in kernel.T], axis=-1)
