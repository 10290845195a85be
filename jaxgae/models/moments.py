"""Running moments of observations, which depend on no unit and shrug off an outlier."""

import jax
import jax.numpy as jnp

from jaxgae.core import collectives
from jaxgae.core.records import Record, select
from jaxgae.core.types import Features, Flags

_CLIP = 10.0
# A row is unusual beyond this many mean deviations of its batch, which at most 1 in 16 can be.
_UNUSUAL = 16
# Beyond the usual rows, one counts for at most this many standard deviations.
_FURTHEST = 30
# Squares of larger numbers would overflow.
_LARGEST = 1e17
_FORGETTING, _TOO_WIDE = 8, 2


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
