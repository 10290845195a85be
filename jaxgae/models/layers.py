"""The layer that the built-in model is made of."""

import contextlib

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxgae.core import backend

ACTIVATIONS = {"tanh": nn.tanh, "relu": nn.relu, "silu": nn.silu}
# JAX's own "bfloat16" only names its default, which on a GPU is TensorFloat-32.
_PRECISIONS = {"float32": "float32", "bfloat16": "BF16_BF16_F32"}


def products_in(precision: str) -> contextlib.AbstractContextManager:
    """Set the precision of the factors of matrix products. Their sums are float32 either way."""
    if precision == "auto":
        return contextlib.nullcontext()
    return jax.default_matmul_precision(_PRECISIONS[precision])


def dense(width: int, gain: float, name: str) -> nn.Dense:
    product = _column_by_column if width <= backend.profile().spelled_out_columns else None
    initializer = nn.initializers.orthogonal(gain)
    return nn.Dense(width, kernel_init=initializer, dot_general=product, name=name)


def _column_by_column(rows: jax.Array, kernel: jax.Array, *_: object, **__: object) -> jax.Array:
    return jnp.stack([rows @ column for column in kernel.T], axis=-1)
