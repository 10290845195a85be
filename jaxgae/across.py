"""Reductions over all environments, whether one device holds them or several share them.

Inside a `shard_map` over ENV_AXIS these combine the devices. Anywhere else they cost nothing extra.
"""

import jax
import jax.numpy as jnp

from jaxgae.records import PyTree

ENV_AXIS = "jaxgae_envs"


def _axes() -> tuple[str, ...]:
    return (ENV_AXIS,) if ENV_AXIS in jax.sharding.get_abstract_mesh().manual_axes else ()


def average(tree: PyTree) -> PyTree:
    """Average each leaf over the devices, which hold equal shares."""
    return jax.lax.pmean(tree, _axes())


def total(tree: PyTree) -> PyTree:
    return jax.lax.psum(tree, _axes())


def least(array: jax.Array) -> jax.Array:
    return jax.lax.pmin(array, _axes()) if _axes() else array


def devices() -> int:
    return jax.lax.axis_size(ENV_AXIS) if _axes() else 1


def numbering(count: int) -> jax.Array:
    """Number this device's `count` items as they would be numbered on one device."""
    first = jax.lax.axis_index(ENV_AXIS) * count if _axes() else 0
    return first + jnp.arange(count, dtype=jnp.int32)


def moments(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the mean and variance along axis 0."""
    # Measured from a typical row, a constant column has exactly no variance.
    origin = least(rows[0])
    mean = average((rows - origin).mean(0))
    return origin + mean, average(((rows - origin - mean) ** 2).mean(0))
