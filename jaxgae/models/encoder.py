"""Turning raw observations into a model's inputs, with running moments to normalise them."""

import abc
import math
import warnings
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from jaxgae.core import collectives, spaces
from jaxgae.core.errors import ConfigError
from jaxgae.core.records import Record, select
from jaxgae.core.types import Features, Flags, Observation, Statistics
from jaxgae.models.architecture import Architecture
from jaxgae.models.distributions import one_hot

_CLIP = 10.0
# A row is unusual beyond this many mean deviations of its batch, which at most 1 in 16 can be.
_UNUSUAL = 16
# Beyond the usual rows, one counts for at most this many standard deviations.
_FURTHEST = 30
# Squares of larger numbers would overflow.
_LARGEST = 1e17
_FORGETTING, _TOO_WIDE = 8, 2
_COUNT_UNIT, _LARGEST_COUNT = 10, 300
_LEAST_IMAGE_SIDE = 8
_FEWEST_VALUES = 4


def newest_share(batches: jax.Array) -> jax.Array:
    """Return the weight of a new batch in an average of that many, which forgets its early ones.

    The first n of N batches keep about (n / N) ** 8 of the weight. So what a random policy brought
    about is soon gone, however far it ran away, and yet the average settles as a run goes on.
    """
    return _FORGETTING / (batches.astype(jnp.float32) + _FORGETTING)


class Moments(Record):
    """The mean and variance [F] of all rows so far, with an equal weight for each batch.

    A feature forgets its early batches only while they make it look much wider than it now is.
    Moments that always followed the latest rows would shift a controller's inputs under it.
    """

    mean: jax.Array
    variance: jax.Array
    # Rows would overflow int32 and stall float32; batches do neither.
    batches: jax.Array

    def update(self, rows: Features, where: Flags = None) -> "Moments":
        """Add the rows [N, F] that `where` [N] chooses."""
        mean, variance = collectives.moments(rows, where)
        shift = mean - self.mean
        outgrown = (variance > 0) & (_TOO_WIDE**2 * (variance + shift**2) < self.variance)
        equal = 1 / (self.batches + 1).astype(jnp.float32)
        share = jnp.where(outgrown, newest_share(self.batches), equal)
        variance = (1 - share) * (self.variance + share * shift**2) + share * variance
        # The first mean must be exact, or a constant would seem to have varied.
        mean = jnp.where(self.batches > 0, self.mean + share * shift, mean)
        moved = Moments(mean=mean, variance=variance, batches=self.batches + 1)
        return moved if where is None else select(collectives.total(where.sum()) > 0, moved, self)

    def without_outliers(self, rows: Features, where: Flags = None) -> Features:
        """Pull in rows that lie far from both their batch and all before it.

        A feature that is otherwise constant keeps them: they are all that it has to say.
        """
        rows = jnp.clip(rows, -_LARGEST, _LARGEST)
        distance = jnp.abs(rows - collectives.mean(rows, where, 0))
        usual = select(where, distance <= _UNUSUAL * collectives.mean(distance, where, 0))
        low, high = collectives.least(jnp.stack([rows, -rows]).min(1, where=usual, initial=jnp.inf))
        known = jnp.where(self.batches > 0, _FURTHEST * jnp.sqrt(self.variance), 0)
        margin = jnp.maximum(-high - low, known)
        # Rounding can leave a constant feature with no usual row, and so with infinite bounds.
        bounded = (margin > 0) & jnp.isfinite(low)
        return jnp.where(bounded, jnp.clip(rows, low - margin, margin - high), rows)

    def normalize(self, rows: Features, unit_free: bool = True) -> Features:
        """Return standard scores, and 0 for a feature that has varied by no more than rounding."""
        if unit_free:
            varied = jnp.sqrt(self.variance) > jnp.finfo(jnp.float32).eps * jnp.abs(self.mean)
            factor = jnp.where(varied, jax.lax.rsqrt(self.variance), 0)
        else:
            factor = jax.lax.rsqrt(self.variance + 1e-8)
        return jnp.clip((rows - self.mean) * factor, -_CLIP, _CLIP)


class Encoder:
    """All boxes but images of bytes share one vector of statistics, however many they are."""

    def __init__(self, space: Space, architecture: Architecture) -> None:
        self._space, self._unit_free = space, architecture.conventions.unit_free
        self._compress = architecture.compress
        leaves = [leaf for (leaf,) in spaces.leaves(space)]
        self.layouts = architecture.images or tuple(map(_usual_layout, leaves))
        self._counted = [name in architecture.counts for name, _ in spaces.named_leaves(space)]
        self._measured = [
            architecture.normalize_observations
            and not counted
            and isinstance(leaf, Box)
            and (layout == "flat" or leaf.dtype != np.uint8)
            for leaf, layout, counted in zip(leaves, self.layouts, self._counted, strict=True)
        ]
        pairs = zip(leaves, self._measured, strict=True)
        self._sizes = [math.prod(leaf.shape) for leaf, measured in pairs if measured]

    def initial_statistics(self) -> Moments | None:
        zeros = jnp.zeros(sum(self._sizes), jnp.float32)
        return Moments(mean=zeros, variance=zeros + 1, batches=jnp.int32(0)) if zeros.size else None

    def provisional(
        self, statistics: Moments | None, seen: Observation, where: Flags
    ) -> Moments | None:
        """Return statistics for the first rollout alone, so that even that one has no unit."""
        if statistics is None or not self._unit_free:
            return statistics
        first = statistics.update(self._joined(seen), None if where is None else where.ravel())
        return first.replace(batches=statistics.batches)

    def updated(
        self, statistics: Moments | None, seen: Observation, where: Flags
    ) -> Moments | None:
        if statistics is None:
            return None
        rows, where = self._joined(seen), None if where is None else where.ravel()
        if self._unit_free:
            rows = statistics.without_outliers(rows, where)
        return statistics.update(rows, where)

    def coarse_parts(self, statistics: Moments | None) -> list[str]:
        """Name the parts that float32 rounds, and that are large and have hardly varied."""
        if statistics is None:
            return []
        size, spread = np.abs(statistics.mean), np.sqrt(np.asarray(statistics.variance))
        coarse = (size > 2**24) & (spread < _FEWEST_VALUES * np.spacing(size))
        leaves = compress(spaces.named_leaves(self._space), self._measured)
        each = zip(leaves, np.split(coarse, np.cumsum(self._sizes)[:-1]), strict=True)
        return [name for (name, leaf), flags in each if flags.any() and leaf.dtype != np.float32]

    def real_rows(self, seen: Observation) -> tuple[Flags, ...]:
        """There are no sets here, and so no rows."""
        return ()

    def chosen_row(self, encoded: Observation, choice: Features) -> list[Features]:
        return []

    def __call__(self, statistics: Moments | None, seen: Observation) -> Observation:
        """Encode a batch as float32, keeping the space's tree. All batch axes merge into N.

        Images become [N, height, width, channels], in [0, 1] if they are bytes. Other boxes are
        normalised and keep their shape, and discrete leaves become one-hot vectors [N, F].
        """
        normalized = []
        if statistics is not None:
            scores = statistics.normalize(self._joined(seen), self._unit_free)
            if self._compress:
                # Finer near the mean, and tame in the rare states where a policy can only guess.
                scores = jnp.arcsinh(scores)
            normalized = jnp.split(scores, np.cumsum(self._sizes)[:-1], axis=-1)
        parts, kinds = (
            iter(normalized),
            zip(self.layouts, self._measured, self._counted, strict=True),
        )

        def encode(leaf: spaces.Leaf, rows: Features) -> Features:
            layout, measured, counted = next(kinds)
            if not isinstance(leaf, Box):
                return one_hot(rows.reshape(-1, math.prod(leaf.shape)), *spaces.categories(leaf))
            rows = next(parts, rows) if measured else rows
            rows = rows.reshape(-1, *leaf.shape).astype(jnp.float32)
            if counted:
                return encode_counts(rows)
            if layout != "flat" and leaf.dtype == np.uint8:
                rows = rows / max(int(leaf.high.max()), 1)
            return jnp.moveaxis(rows, 1, -1) if layout == "channels_first" else rows

        return spaces.map_leaves(encode, self._space, seen)

    def _joined(self, seen: Observation) -> Features:
        parts = zip(spaces.leaves(self._space, seen), self._measured, strict=True)
        columns = [rows.reshape(-1, math.prod(leaf.shape)) for (leaf, rows), kept in parts if kept]
        return jnp.concatenate(columns, axis=-1, dtype=jnp.float32)


class Encoders(abc.ABC):
    """Several encoders that each measure a part of what is seen. The statistics are by name."""

    _encoders: Mapping[str, Any]

    def initial_statistics(self) -> Statistics:
        return {name: encoder.initial_statistics() for name, encoder in self._encoders.items()}

    def provisional(self, statistics: Statistics, seen: Observation, where: Flags) -> Statistics:
        return {
            name: encoder.provisional(statistics[name], *self._part(name, seen, where))
            for name, encoder in self._encoders.items()
        }

    def updated(self, statistics: Statistics, seen: Observation, where: Flags) -> Statistics:
        return {
            name: encoder.updated(statistics[name], *self._part(name, seen, where))
            for name, encoder in self._encoders.items()
        }

    def coarse_parts(self, statistics: Statistics) -> list[str]:
        each = self._encoders.items()
        return [part for name, encoder in each for part in encoder.coarse_parts(statistics[name])]

    @abc.abstractmethod
    def _part(self, name: str, seen: Observation, where: Flags) -> tuple[Observation, Flags]:
        """Return what one encoder sees, and where that counts."""


def encode_counts(x: jax.Array) -> Features:
    """Add an axis of 3: whether there is any, the logarithm, and the number itself."""
    sign = jnp.sign(x)
    linear = jnp.clip(x, -_LARGEST_COUNT, _LARGEST_COUNT) / _COUNT_UNIT
    return jnp.stack([sign, sign * jnp.log1p(jnp.abs(x)), linear], axis=-1)


def counted_leaves(
    space: Space, setting: bool | Sequence[str], layouts: Sequence[str]
) -> tuple[str, ...]:
    """Name the boxes that `network.counts` means: all but images, or those under some keys."""
    pairs = zip(spaces.named_leaves(space), layouts, strict=True)
    boxes = [name for (name, leaf), layout in pairs if isinstance(leaf, Box) and layout == "flat"]
    if setting is True and not boxes:
        raise ConfigError(f"network.counts is for boxes, but the observation is {space}")
    if isinstance(setting, bool):
        return tuple(boxes) * setting
    for key in setting:
        if not spaces.under(key, boxes):
            raise ConfigError(f"network.counts names {key!r}, but the boxes are {boxes}")
    return tuple(name for name in boxes if any(name in spaces.under(key, boxes) for key in setting))


def image_layouts(
    space: Space, setting: str | Mapping[str, str] | None, warn: bool
) -> tuple[str, ...]:
    """Return each leaf's layout. `setting` is for all boxes of three axes, or for some by name."""
    leaves = spaces.named_leaves(space)
    possible = [name for name, leaf in leaves if isinstance(leaf, Box) and len(leaf.shape) == 3]
    chosen = dict.fromkeys(possible, setting) if isinstance(setting, str) else dict(setting or {})
    if unknown := chosen.keys() - set(possible):
        raise ConfigError(
            f"network.images names {min(unknown)!r}, but the observation's boxes with three axes "
            f"are {possible}"
        )
    for name, leaf in leaves:
        looks_like_one = name in possible and sorted(leaf.shape)[1] >= _LEAST_IMAGE_SIDE
        if (
            warn
            and looks_like_one
            and name not in {*chosen, "action_mask"}
            and leaf.dtype != np.uint8
        ):
            warnings.warn(
                f"{spaces.part(name)} has the shape of an image, {leaf.shape}, but is flattened as "
                'it is not uint8. Set network.images to "channels_last", "channels_first" or '
                '"flat"',
                stacklevel=2,
            )
    return tuple(chosen.get(name) or _usual_layout(leaf) for name, leaf in leaves)


def _usual_layout(leaf: spaces.Leaf) -> str:
    if not (isinstance(leaf, Box) and leaf.dtype == np.uint8 and len(leaf.shape) == 3):
        return "flat"
    return "channels_first" if leaf.shape[0] < min(leaf.shape[1:]) else "channels_last"
