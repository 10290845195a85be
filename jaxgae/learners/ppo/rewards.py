"""A stream of rewards on its way to a critic: their timing, centring and scale."""

import dataclasses
from typing import TypedDict

import jax
import jax.numpy as jnp

from jaxgae.core import across
from jaxgae.core.records import select
from jaxgae.core.types import Flags, PerEnv, Scalar, Values
from jaxgae.estimators.decay import RewardAt, decay, discounted_span
from jaxgae.learners.metrics import running_totals
from jaxgae.learners.payments import present_value
from jaxgae.learners.ppo.trajectory import Trajectory
from jaxgae.learners.settings import Settings
from jaxgae.models.agent import ValueUnits
from jaxgae.models.moments import newest_share

# With no discount, a running return would wander off for ever.
_LONGEST_MEMORY = 0.999
_ROUNDING = 4e-6
# A critic that was trained before keeps its scale as if that came from this many rollouts.
_INHERITED_BATCHES = 50
# Its rate is only to restore its offset, until the first rollout.
_INHERITED_DURATION = 1e-12


class Averages(TypedDict):
    """Checkpoints store these by name.

    The rate is recent_reward / recent_duration, and stays 0 without centring. The critic's unit is
    the root of `mean_square`: a standard deviation would be 0 where values are constant, however
    large they are.
    """

    recent_reward: Scalar
    recent_duration: Scalar
    mean_square: Scalar
    batches: jax.Array


@dataclasses.dataclass(frozen=True)
class RewardStream:
    """The critic learns (V - offset) / scale, which is about 1 in any unit of time or money."""

    settings: Settings
    reward_at: RewardAt

    def init(self, inherited: ValueUnits | None, discount_rate: Scalar) -> Averages:
        zero = jnp.float32(0)
        if inherited is None:
            return Averages(
                recent_reward=zero, recent_duration=zero, mean_square=zero, batches=jnp.int32(0)
            )
        duration = jnp.float32(_INHERITED_DURATION * self.settings.center_rewards)
        return Averages(
            recent_reward=jnp.nan_to_num(inherited.offset * discount_rate) * duration,
            recent_duration=duration,
            mean_square=inherited.scale**2,
            batches=jnp.int32(_INHERITED_BATCHES),
        )

    def units(self, averages: Averages, discount_rate: Scalar) -> ValueUnits:
        square = averages["mean_square"]
        # Undiscounted, a centred value is relative: it has no offset to restore.
        offset = jnp.where(discount_rate > 0, _rate(averages) / discount_rate, 0)
        return ValueUnits(scale=jnp.where(square > 0, jnp.sqrt(square), 1), offset=offset)

    def is_informed(self, averages: Averages) -> jax.Array:
        """Until a reward has given it a scale, the critic's outputs are noise of no known size."""
        return (averages["mean_square"] > 0) | (not self.settings.scale_rewards)

    def centred(
        self,
        averages: Averages,
        rate: Scalar,
        steps: Trajectory,
        values: Values,
        next_values: Values,
        valued: Flags,
    ) -> tuple[Averages, Values]:
        """Return the new averages, and the rewards that go with values that lack their offset.

        The rate is the one at which the mean TD error is 0. Any other would favour short actions
        or long ones, and the plain mean reward is another for as long as a backlog grows.
        """
        reward_at = self.reward_at if self.settings.use_durations else "start"
        rewards = present_value(steps, rate, reward_at)
        if not self.settings.center_rewards:
            return averages, rewards
        discounts = decay(rate, steps.duration)
        charged = discounted_span(rate, steps.duration)
        if self.settings.objective != "average":
            # A termination forgoes the whole offset, which is the rate for ever: 1 / rate of time.
            charged = jnp.where(rate > 0, charged + select(steps.terminated, discounts) / rate, 0)
        errors = rewards + discounts * select(~steps.terminated, next_values) - values
        earned, elapsed = across.average(
            (across.local_mean(errors, valued), across.local_mean(charged, valued))
        )
        averages, kept = averages.copy(), 1 - newest_share(averages["batches"])
        averages["recent_reward"] = kept * averages["recent_reward"] + earned
        averages["recent_duration"] = kept * averages["recent_duration"] + elapsed
        centred = rewards - _rate(averages) * charged
        # Of a constant reward only rounding is left, which normalising would blow up to a signal.
        is_constant = across.least((abs(centred) <= _ROUNDING * abs(rewards)).all().astype(int))
        return averages, select(is_constant == 0, centred)

    def fitted(
        self,
        averages: Averages,
        running: PerEnv,
        rate: Scalar,
        steps: Trajectory,
        rewards: Values,
        targets: Values,
        valued: Flags,
    ) -> tuple[Averages, PerEnv, Values]:
        """Fit the units to a rollout's targets. Return those less what the offset took over."""
        averages = averages.copy()
        share = newest_share(select(self.is_informed(averages), averages["batches"]))
        averages["batches"] += 1
        if self.settings.center_rewards:
            movable = (averages["recent_duration"] > 0) & (rate < jnp.inf)
            level = select(movable, share * across.mean(targets, valued))
            averages["recent_reward"] += select(movable, level * rate * averages["recent_duration"])
            targets -= level
        if self.settings.scale_rewards:
            discounts = jnp.minimum(decay(rate, steps.duration), _LONGEST_MEMORY)
            running, returns = running_totals(running, rewards, steps.group_done, discounts)
            # Targets alone could feed on the errors of a critic that does not follow them.
            square = jnp.minimum(across.mean(targets**2, valued), across.mean(returns**2, valued))
            averages["mean_square"] += share * (square - averages["mean_square"])
        return averages, running, targets


def _rate(averages: Averages) -> Scalar:
    duration = averages["recent_duration"]
    return jnp.where(duration > 0, averages["recent_reward"] / duration, 0)
