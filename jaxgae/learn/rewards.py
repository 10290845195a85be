"""From the environment's rewards to the learner's: timing, centring and scale."""

import jax
import jax.numpy as jnp

from jaxgae import across
from jaxgae.estimators.decay import RewardAt, decay, reward_weight
from jaxgae.learn.trajectory import Trajectory
from jaxgae.records import PyTree, Record

# The reward rate follows the policy: it averages over about ten iterations.
_RATE_MEMORY = 0.9


class RewardRate(Record):
    """A running sum(r) / sum(dt)."""

    reward: jax.Array
    duration: jax.Array

    @property
    def rate(self) -> jax.Array:
        return jnp.where(self.duration > 0, self.reward / self.duration, 0)

    def update(self, rewards: jax.Array, durations: jax.Array) -> "RewardRate":
        reward, duration = across.average((rewards.mean(), durations.mean()))
        return RewardRate(
            reward=_RATE_MEMORY * self.reward + reward,
            duration=_RATE_MEMORY * self.duration + duration,
        )


class ReturnScale(Record):
    """The root mean square of a running discounted return, the critic's unit.

    A standard deviation would be 0 where the return is constant, however large it is.
    """

    running: jax.Array
    mean_square: jax.Array
    batches: jax.Array

    @property
    def scale(self) -> jax.Array:
        return jnp.where(self.mean_square > 0, jnp.sqrt(self.mean_square), 1)

    def update(
        self,
        rewards: jax.Array,
        discounts: jax.Array,
        done: jax.Array,
        counted: jax.Array | None = None,
    ) -> "ReturnScale":
        running, returns = running_totals(self.running, rewards, done, discounts)
        batches = self.batches + 1
        change = (across.mean(returns**2, counted) - self.mean_square) / batches
        return ReturnScale(running=running, mean_square=self.mean_square + change, batches=batches)


class ValueUnits(Record):
    """The critic's output v stands for `scale * v + offset` in the environment's reward units."""

    scale: jax.Array
    offset: jax.Array

    def restore(self, values: jax.Array) -> jax.Array:
        return self.scale * values + self.offset


def running_totals(
    start: PyTree, amounts: PyTree, done: jax.Array, discounts: jax.Array | None = None
) -> tuple[PyTree, PyTree]:
    """Add up amounts [T, B] within each episode. Return the carry [B] and the totals [T, B]."""

    def add(carry: PyTree, row: PyTree) -> tuple[PyTree, PyTree]:
        amount, ended, discount = row
        totals = jax.tree.map(jnp.add, carry, amount)
        kept = totals if discount is None else discount * totals
        return jax.tree.map(lambda total: jnp.where(ended, 0, total), kept), totals

    return jax.lax.scan(add, start, (amounts, done, discounts))


def present_value(
    trajectory: Trajectory, discount_rate: jax.Array, reward_at: RewardAt
) -> jax.Array:
    """Return w * r: the worth of each step's payments at the moment of its decision."""
    weight = reward_weight(discount_rate, trajectory.duration, reward_at)
    parts = trajectory.reward_parts
    if parts is None:
        return weight * trajectory.reward
    worth = parts * decay(discount_rate, trajectory.reward_offsets)
    if trajectory.reward_spans is not None:
        worth *= reward_weight(discount_rate, trajectory.reward_spans, "spread")
    # What the parts leave out, such as a transform's bonus, is paid like a plain reward.
    return worth.sum(-1) + weight * (trajectory.reward - parts.sum(-1))
