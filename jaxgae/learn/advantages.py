"""From a rollout to advantages and critic targets, discounted by elapsed time."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxgae.distributions import Actions
from jaxgae.estimators.advantages import gae_from_rates
from jaxgae.estimators.decay import RewardAt, decay, discounted_span
from jaxgae.learn.rewards import ReturnScale, RewardRate, ValueUnits, present_value
from jaxgae.learn.rollout import Rows
from jaxgae.learn.settings import Hyperparameters, Settings
from jaxgae.learn.trajectory import Trajectory, Transform
from jaxgae.learn.transforms import as_trajectory, transformed
from jaxgae.networks.critics import Critique
from jaxgae.records import Record, select, spread


class RewardState(Record):
    """`rate` stays 0 without centring, and the scale stays 1 without scaling."""

    rate: RewardRate
    returns: ReturnScale

    def units(self, discount_rate: jax.Array) -> ValueUnits:
        # Undiscounted, a centred value is relative: it has no offset to restore.
        offset = jnp.where(discount_rate > 0, self.rate.rate / discount_rate, 0)
        return ValueUnits(scale=self.returns.scale, offset=offset)


class Targets(Record):
    """Arrays [T, B] in the critic's units. A team's advantages and baselines are [T, B, A]."""

    advantage: jax.Array
    value_target: jax.Array
    value: jax.Array
    baseline: Any = None

    def counted(self, present: jax.Array | None) -> jax.Array | None:
        """Return which values count: a central critic's all do, whoever is present."""
        return present if self.value.shape == self.advantage.shape else None


@dataclasses.dataclass(frozen=True)
class Advantages:
    settings: Settings
    reward_at: RewardAt
    transform: Transform | None = None

    def init(self, shape: tuple[int, ...]) -> RewardState:
        """`shape` is that of one step's values."""
        zero = jnp.float32(0)
        running = jnp.zeros(shape, jnp.float32)
        return RewardState(
            rate=RewardRate(reward=zero, duration=zero),
            returns=ReturnScale(running=running, mean_square=zero, batches=jnp.int32(0)),
        )

    def __call__(
        self,
        state: RewardState,
        hyper: Hyperparameters,
        rows: Rows,
        actions: Actions,
        critique: Critique,
        next_values: jax.Array,
    ) -> tuple[RewardState, Targets]:
        units, values = state.units(hyper.discount_rate), critique.value
        trajectory = as_trajectory(
            rows, actions, *jax.tree.map(units.restore, (critique, next_values))
        )
        if self.transform is not None:
            trajectory = transformed(trajectory, self.transform)
        if not self.settings.use_durations:
            ones = jnp.ones_like(trajectory.duration)
            trajectory = trajectory.replace(duration=ones, reward_parts=None)
        trajectory = _as_counted(trajectory, by_member=values.shape == rows.log_prob.shape)
        state, rewards = self._rewards(state, hyper, trajectory)

        def estimate(trace_rate: jax.Array) -> tuple[jax.Array, jax.Array]:
            return gae_from_rates(
                rewards,
                units.scale * values,
                units.scale * next_values,
                trajectory.duration,
                trajectory.terminated,
                trajectory.truncated,
                discount_rate=hyper.discount_rate,
                trace_rate=trace_rate,
                lam_per=self.settings.lam_per,
            )

        advantages, targets = estimate(hyper.trace_rate)
        advantages = spread(advantages, rows.log_prob)
        if critique.baseline is not None:
            advantages = targets[..., None] - units.scale * critique.baseline
        if self.settings.critic_target == "return":
            _, targets = estimate(jnp.zeros_like(hyper.trace_rate))
        if trajectory.advantage is not None:
            advantages = trajectory.advantage
        scale = state.returns.scale
        return state, Targets(
            advantage=advantages / scale,
            value_target=targets / scale,
            value=values,
            baseline=critique.baseline,
        )

    def _rewards(
        self, state: RewardState, hyper: Hyperparameters, trajectory: Trajectory
    ) -> tuple[RewardState, jax.Array]:
        settings, durations, rate = self.settings, trajectory.duration, hyper.discount_rate
        reward_at = self.reward_at if settings.use_durations else "start"
        rewards = present_value(trajectory, rate, reward_at)
        discounts = decay(rate, durations)
        if settings.center_rewards:
            state = state.replace(rate=state.rate.update(trajectory.reward, durations))
            rewards -= state.rate.rate * discounted_span(rate, durations)
            # An undiscounted running return wanders off for ever; the trace gives it a horizon.
            traced = durations if settings.lam_per == "time" else jnp.ones_like(durations)
            discounts = jnp.where(rate > 0, discounts, decay(hyper.trace_rate, traced))
        if settings.scale_rewards:
            returns = state.returns.update(
                rewards, discounts, trajectory.group_done, trajectory.present
            )
            state = state.replace(returns=returns)
        return state, rewards


def _as_counted(trajectory: Trajectory, by_member: bool) -> Trajectory:
    """Reduce a team's trajectory to the rewards and endings that its critic counts.

    The result has the shape of the values, and `present` marks its real rows.
    """
    present, shared = trajectory.present, trajectory.group_reward
    if present is None:
        return trajectory
    if not by_member:
        earned = select(present | trajectory.next_present, trajectory.reward)
        return trajectory.replace(reward=shared + earned.sum(-1), present=None)
    reward = trajectory.reward if shared is None else trajectory.reward + shared[..., None]
    return trajectory.replace(
        reward=select(present, reward),
        duration=select(present, spread(trajectory.duration, present)),
        terminated=spread(trajectory.terminated, present) | ~(present & trajectory.next_present),
        truncated=spread(trajectory.truncated, present),
    )
