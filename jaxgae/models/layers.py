"""The layers that the built-in model is made of."""

import contextlib
import functools
from collections.abc import Sequence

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


def convolution(channels: int, stride: int, name: str) -> nn.Conv:
    """Return a padded 3x3 convolution of images [N, height, width, channels]."""

    def convolve(images: jax.Array, kernel: jax.Array, *_: object, **__: object) -> jax.Array:
        return _convolve(stride, images, kernel)

    own = convolve if backend.profile().transposes_convolutions else None
    return nn.Conv(channels, (3, 3), stride, conv_general_dilated=own, name=name)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _convolve(stride: int, images: jax.Array, kernel: jax.Array) -> jax.Array:
    return _convolve_in(("NHWC", "HWIO", "NHWC"), stride, images, kernel)


@_convolve.defjvp
def _convolve_jvp(
    stride: int, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The product rule, with each term in the order whose gradient is again NHWC by HWIO.

    A rule for the reverse pass would be more direct, but would rule out `jax.jvp`.
    """
    (images, kernel), (images_tangent, kernel_tangent) = primals, tangents
    through_images = _convolve_in(("NHWC", "HWOI", "NHWC"), stride, images_tangent, kernel)
    through_kernel = _convolve_in(("CHWN", "IHWO", "HWNC"), stride, images, kernel_tangent)
    return _convolve(stride, images, kernel), through_images + through_kernel


def _convolve_in(
    orders: tuple[str, str, str], stride: int, images: jax.Array, kernel: jax.Array
) -> jax.Array:
    """Convolve NHWC by HWIO into NHWC, by way of these three orders of axes."""

    def moved(array: jax.Array, source: str, target: str) -> jax.Array:
        return array.transpose([source.index(axis) for axis in target])

    operands = moved(images, "NHWC", orders[0]), moved(kernel, "HWIO", orders[1])
    result = jax.lax.conv_general_dilated(
        *operands, (stride, stride), "SAME", dimension_numbers=orders
    )
    return moved(result, orders[2], "NHWC")
