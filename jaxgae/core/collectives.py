"""Reductions over all environments, whether one device holds them or several share them.

Inside a `shard_map` over ENV_AXIS these combine the devices. Anywhere else they cost nothing extra.
"""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxgae.core.records import select
from jaxgae.core.types import Flags, Tree

ENV_AXIS = "jaxgae_envs"


def _axes() -> tuple[str, ...]:
    return (ENV_AXIS,) if ENV_AXIS in jax.sharding.get_abstract_mesh().manual_axes else ()


def average(tree: Tree) -> Tree:
    """Average each leaf over the devices, which hold equal shares."""
    if devices() == 1:
        return tree
    # As one vector, so that the devices wait for each other once.
    flat, unravel = ravel_pytree(tree)
    return unravel(jax.lax.pmean(flat, ENV_AXIS))


def total(tree: Tree) -> Tree:
    return jax.lax.psum(tree, _axes())


def least(array: jax.Array) -> jax.Array:
    return jax.lax.pmin(array, _axes()) if _axes() else array


def devices() -> int:
    return jax.lax.axis_size(ENV_AXIS) if _axes() else 1


def numbering(count: int) -> jax.Array:
    """Number this device's `count` items as they would be numbered on one device."""
    first = jax.lax.axis_index(ENV_AXIS) * count if _axes() else 0
    return first + jnp.arange(count, dtype=jnp.int32)


def local_mean(rows: jax.Array, where: Flags, axis: int | None = None) -> jax.Array:
    """Return this device's term of a mean over the chosen rows: `average` completes it.

    Devices may hold unequal numbers of chosen rows, so the count is already over them all.
    """
    if where is None:
        return rows.mean(axis, dtype=jnp.float32)
    count = average(where.sum(dtype=jnp.float32))
    return select(where, rows).sum(axis, dtype=jnp.float32) / jnp.where(count > 0, count, 1)


def mean(rows: jax.Array, where: Flags = None, axis: int | None = None) -> jax.Array:
    """Return the mean of the chosen rows, or 0 if there are none."""
    return average(local_mean(rows, where, axis))


def precise_mean(rows: jax.Array, where: Flags = None) -> jax.Array:
    """A second pass takes out the rounding of the first, which adds up where rows are alike."""
    rough = mean(rows, where)
    return rough + mean(rows - rough, where)


def moments(rows: jax.Array, where: Flags = None) -> tuple[jax.Array, jax.Array]:
    """Return the mean and variance along axis 0, of the rows chosen by `where` [N]."""
    # Measured from a typical row, a constant column has exactly no variance.
    origin = least(rows[0 if where is None else where.argmax()])
    offset = mean(rows - origin, where, 0)
    return origin + offset, mean((rows - origin - offset) ** 2, where, 0)


def flat_moments(array: jax.Array, where: Flags) -> tuple[jax.Array, jax.Array]:
    return moments(array.ravel(), None if where is None else where.ravel())
