"""Random variates from uniforms in [0, 1), so that a step needs only one costly random draw."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def exponential(uniform: jax.Array, rate: ArrayLike) -> jax.Array:
    """Return a waiting time of mean 1 / `rate`."""
    return -jnp.log1p(-uniform) / rate


def categorical(uniform: jax.Array, weights: ArrayLike) -> jax.Array:
    """Pick an index in proportion to `weights`. One of zero weight is never picked."""
    edges = jnp.cumsum(jnp.asarray(weights))
    # The second test holds even if rounding lifts the product to the total.
    passed = (edges <= uniform * edges[-1]) & (edges < edges[-1])
    return jnp.sum(passed, dtype=jnp.int32)
