"""A stream of rewards on its way to a critic: their timing, centring and scale."""

import dataclasses
from typing import TypedDict

import jax
import jax.numpy as jnp

from jaxgae.core import across
from jaxgae.core.types import Flags, PerEnv, Scalar, Values
from jaxgae.estimators.decay import RewardAt, decay, discounted_span
from jaxgae.learners.metrics import running_totals
from jaxgae.learners.payments import present_value
from jaxgae.learners.ppo.trajectory import Trajectory
from jaxgae.learners.settings import Hyperparameters, Settings
from jaxgae.models.agent import ValueUnits

# The reward rate follows the policy: it averages over about ten iterations.
_RATE_MEMORY = 0.9
# A critic that was trained before keeps its scale as if that came from this many rollouts.
_INHERITED_BATCHES = 10
# Its rate is only to restore its offset, until the first rollout.
_INHERITED_DURATION = 1e-12


class Averages(TypedDict):
    """Checkpoints store these by name.

    The rate is recent_reward / recent_duration, and stays 0 without centring. The critic's unit is
    the root of `mean_square`, that of a running discounted return: a standard deviation would be 0
    where the return is constant, however large it is.
    """

    recent_reward: Scalar
    recent_duration: Scalar
    mean_square: Scalar
    batches: jax.Array


@dataclasses.dataclass(frozen=True)
class RewardStream:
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

    def __call__(
        self,
        averages: Averages,
        running: PerEnv,
        hyper: Hyperparameters,
        steps: Trajectory,
        valued: Flags,
    ) -> tuple[Averages, PerEnv, Values]:
        """Return the new averages and running returns, and the rewards that GAE is to see."""
        settings, durations, rate = self.settings, steps.duration, hyper.discount_rate
        rewards = present_value(steps, rate, self.reward_at if settings.use_durations else "start")
        averages, discounts = averages.copy(), decay(rate, durations)
        if settings.center_rewards:
            reward, duration = across.average((steps.reward.mean(), durations.mean()))
            averages["recent_reward"] = _RATE_MEMORY * averages["recent_reward"] + reward
            averages["recent_duration"] = _RATE_MEMORY * averages["recent_duration"] + duration
            rewards -= _rate(averages) * discounted_span(rate, durations)
            # An undiscounted running return wanders off for ever; the trace gives it a horizon.
            traced = durations if settings.lam_per == "time" else jnp.ones_like(durations)
            discounts = jnp.where(rate > 0, discounts, decay(hyper.trace_rate, traced))
        if settings.scale_rewards:
            running, returns = running_totals(running, rewards, steps.group_done, discounts)
            averages["batches"] += 1
            change = across.mean(returns**2, valued) - averages["mean_square"]
            averages["mean_square"] += change / averages["batches"]
        return averages, running, rewards


def _rate(averages: Averages) -> Scalar:
    duration = averages["recent_duration"]
    return jnp.where(duration > 0, averages["recent_reward"] / duration, 0)
