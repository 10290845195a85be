"""Finding observations that lie outside their space, inside a compiled program."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from jaxgae.core import across, spaces
from jaxgae.core.records import select
from jaxgae.core.types import Flags, Observation
from jaxgae.learners.rollout import Rollout


def first_stray(space: Space, rollout: Rollout) -> jax.Array:
    """Return the index of the first leaf that lies outside its space where it counted, or -1."""
    context, timestep = rollout.context, rollout.timestep
    none = len(spaces.leaves(space))
    # A terminal observation is never used, and is often the very step over a bound.
    used = select(timestep.present, ~jnp.zeros_like(context.first))
    used = select(context.real, select(~timestep.terminated, used))
    before = _least_outside(space, context.observation, context.observed, none)
    first = across.least(
        jnp.minimum(before, _least_outside(space, timestep.observation, used, none))
    )
    return jnp.where(first < none, first, -1).astype(jnp.int32)


def describe_stray(space: Space, index: int) -> str:
    name, leaf = spaces.named_leaves(space)[index]
    effect = "" if isinstance(leaf, Box) else ", where all values look alike to the policy"
    return f"{spaces.part(name)} lies outside its space, {leaf}{effect}"


def _least_outside(space: Space, seen: Observation, where: Flags, none: int) -> jax.Array:
    """Leaves of one dtype are joined, so that the cost of compiling does not grow with them."""
    groups: dict[np.dtype, list[tuple]] = {}
    for index, (leaf, rows) in enumerate(spaces.leaves(space, seen)):
        low, high = _bounds(leaf)
        info = (
            np.finfo(np.float32)
            if rows.dtype.kind == "f"
            else np.iinfo(np.int32 if rows.dtype == bool else rows.dtype)
        )
        if (low > info.min).any() or (high < info.max).any():
            batch = rows.shape[: rows.ndim - len(leaf.shape)]
            bounds = np.clip([low, high], info.min, info.max).astype(info.dtype)
            flat = rows.reshape(*batch, math.prod(leaf.shape))
            groups.setdefault(rows.dtype, []).append((flat, *bounds, np.full(len(low), index)))
    least = jnp.int32(none)
    for group in groups.values():
        flat, *constants = zip(*group, strict=True)
        rows, (low, high, indices) = jnp.concatenate(flat, -1), map(np.concatenate, constants)
        outside = select(where, (rows < low) | (rows > high))
        least = jnp.minimum(least, jnp.where(outside, indices, none).min())
    return least


def _bounds(leaf: spaces.Leaf) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(leaf, Box):
        return leaf.low.ravel().astype(float), leaf.high.ravel().astype(float)
    sizes, starts = spaces.categories(leaf)
    return starts, starts + sizes - 1
