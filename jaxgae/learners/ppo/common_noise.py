"""Common random numbers: environments that meet the same luck serve as each other's baseline."""

import jax
import jax.numpy as jnp

from jaxgae.core import collectives
from jaxgae.core.types import PerStep

_GROUP_SIZE = 4
# One group has no other to be measured from, and one environment would cancel its own advantage.
FEWEST_ENVS = 2 * _GROUP_SIZE


def groups(count: int, iteration: jax.Array) -> jax.Array:
    """Return the group [count] of each of this device's environments, for one rollout.

    Partners change with each rollout. Lasting ones would come to hold the same state, and the
    critic would meet a quarter as many.
    """
    number = _number_of_groups(count)
    row, column = jnp.divmod(collectives.numbering(count), number)
    return (column + row * (iteration % number)) % number


def without_luck(
    advantage: PerStep, target: PerStep, iteration: jax.Array
) -> tuple[PerStep, PerStep]:
    """Return A - m - b (P - m) and target - b (P - m), each [T, B].

    m is the mean advantage at a step, P that of an environment's partners, and b a least-squares
    fit. No other environment knows this one's action, so the policy's gradient keeps its direction.
    The target keeps m, which may be an error of the critic's that all environments share.
    """
    count = advantage.shape[1]
    group, number = groups(count, iteration), _number_of_groups(count)
    own = advantage.T - collectives.mean(advantage, axis=1)
    totals, sizes = collectives.total(
        [jax.ops.segment_sum(x, group, number) for x in (own, jnp.ones((count, 1)))]
    )
    others = (totals[group] - own) / jnp.maximum(sizes[group] - 1, 1)
    together, spread = collectives.total(((own * others).sum(), (others**2).sum()))
    luck = jnp.clip(together / jnp.where(spread > 0, spread, 1), 0, 1) * others
    return (own - luck).T, target - luck.T


def _number_of_groups(count: int) -> int:
    return -(-count * collectives.devices() // _GROUP_SIZE)
