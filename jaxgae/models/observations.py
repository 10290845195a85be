"""Turning raw observations into network inputs, with running statistics for Box leaves."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from jaxgae.core import across, spaces
from jaxgae.core.records import Record, select
from jaxgae.core.types import Flags, Observation, Statistics
from jaxgae.models.categorical import one_hot

_CLIP = 10.0


class Moments(Record):
    """The mean and variance of all rows so far, with an equal weight for each batch."""

    mean: jax.Array
    variance: jax.Array
    # Rows would overflow int32 and stall float32; batches do neither.
    batches: jax.Array

    def update(self, rows: jax.Array, where: Flags = None) -> "Moments":
        where = None if where is None else where.ravel()
        rows = rows.reshape(-1, *self.mean.shape).astype(jnp.float32)
        mean, variance = across.moments(rows, where)
        shift, share = mean - self.mean, 1 / (self.batches + 1).astype(jnp.float32)
        variance = (1 - share) * (self.variance + share * shift**2) + share * variance
        moved = Moments(mean=self.mean + share * shift, variance=variance, batches=self.batches + 1)
        return moved if where is None else select(across.total(where.sum()) > 0, moved, self)

    def normalize(self, rows: jax.Array) -> jax.Array:
        return jnp.clip((rows - self.mean) * jax.lax.rsqrt(self.variance + 1e-8), -_CLIP, _CLIP)


def is_image(leaf: Space) -> bool:
    return isinstance(leaf, Box) and leaf.dtype == np.uint8 and len(leaf.shape) == 3


def initial_statistics(space: Space) -> Statistics:
    """Return Moments for every Box leaf that is not an image, and None for the others."""

    def start(leaf: spaces.Leaf) -> Moments | None:
        if not isinstance(leaf, Box) or is_image(leaf):
            return None
        zeros = jnp.zeros(leaf.shape, jnp.float32)
        return Moments(mean=zeros, variance=zeros + 1, batches=jnp.int32(0))

    return spaces.map_leaves(start, space)


def update_statistics(
    space: Space, statistics: Statistics, observations: Observation, where: Flags = None
) -> Statistics:
    if statistics is None:
        return None
    return spaces.map_leaves(
        lambda _, moments, rows: moments and moments.update(rows, where),
        space,
        statistics,
        observations,
    )


def encode(space: Space, statistics: Statistics, observations: Observation) -> Observation:
    """Encode a batch of observations as float32, keeping the space's tree.

    Images become [N, height, width, channels] in [0, 1], other boxes are normalised and keep their
    shape, and discrete leaves become one-hot vectors [N, F]. All batch axes merge into N.
    """

    def encode_leaf(leaf: spaces.Leaf, moments: Moments | None, rows: jax.Array) -> jax.Array:
        rows = rows.reshape(-1, *leaf.shape)
        if not isinstance(leaf, Box):
            return one_hot(rows.reshape(len(rows), -1), *spaces.categories(leaf))
        rows = rows.astype(jnp.float32)
        if is_image(leaf):
            channels_first = leaf.shape[0] < min(leaf.shape[1:])
            rows = rows / max(int(leaf.high.max()), 1)
            return jnp.moveaxis(rows, 1, -1) if channels_first else rows
        return rows if moments is None else moments.normalize(rows)

    return spaces.map_leaves(encode_leaf, space, statistics, observations)
