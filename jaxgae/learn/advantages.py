"""From a rollout to advantages and critic targets, discounted by elapsed time."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxgae.errors import ConfigError
from jaxgae.estimators.advantages import gae_from_rates
from jaxgae.estimators.decay import RewardAt, decay, discounted_span
from jaxgae.learn.rewards import ReturnScale, RewardRate, ValueUnits, present_value
from jaxgae.learn.rollout import Rows
from jaxgae.learn.settings import Hyperparameters, Settings
from jaxgae.learn.trajectory import Trajectory, Transform
from jaxgae.records import PyTree, Record


class RewardState(Record):
    """`rate` stays 0 without centring, and the scale stays 1 without scaling."""

    rate: RewardRate
    returns: ReturnScale

    def units(self, discount_rate: jax.Array) -> ValueUnits:
        # Undiscounted, a centred value is relative: it has no offset to restore.
        offset = jnp.where(discount_rate > 0, self.rate.rate / discount_rate, 0)
        return ValueUnits(scale=self.returns.scale, offset=offset)


class Targets(Record):
    """Arrays [T, B] in the critic's units."""

    advantage: jax.Array
    value_target: jax.Array
    value: jax.Array


@dataclasses.dataclass(frozen=True)
class Advantages:
    settings: Settings
    reward_at: RewardAt
    transform: Transform | None = None

    def init(self, num_envs: int) -> RewardState:
        zero = jnp.float32(0)
        running = jnp.zeros(num_envs, jnp.float32)
        return RewardState(
            rate=RewardRate(reward=zero, duration=zero),
            returns=ReturnScale(running=running, mean_square=zero, batches=jnp.int32(0)),
        )

    def __call__(
        self,
        state: RewardState,
        hyper: Hyperparameters,
        rows: Rows,
        actions: PyTree,
        values: jax.Array,
        next_values: jax.Array,
    ) -> tuple[RewardState, Targets]:
        units = state.units(hyper.discount_rate)
        trajectory = _trajectory(rows, actions, units.restore(values), units.restore(next_values))
        if self.transform is not None:
            trajectory = _transformed(trajectory, self.transform)
        if not self.settings.use_durations:
            trajectory = trajectory.replace(duration=jnp.ones_like(values), reward_parts=None)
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
        if self.settings.critic_target == "return":
            _, targets = estimate(jnp.zeros_like(hyper.trace_rate))
        if trajectory.advantage is not None:
            advantages = trajectory.advantage
        scale = state.returns.scale
        return state, Targets(
            advantage=advantages / scale, value_target=targets / scale, value=values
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
            done = trajectory.terminated | trajectory.truncated
            state = state.replace(returns=state.returns.update(rewards, discounts, done))
        return state, rewards


def _trajectory(
    rows: Rows, actions: PyTree, values: jax.Array, next_values: jax.Array
) -> Trajectory:
    timestep = rows.timestep
    return Trajectory(
        observation=rows.context.observation,
        action=actions,
        action_mask=rows.context.action_mask,
        log_prob=rows.log_prob,
        reward=timestep.reward,
        duration=timestep.duration,
        terminated=timestep.terminated,
        truncated=timestep.truncated,
        next_observation=timestep.observation,
        value=values,
        next_value=next_values,
        reward_parts=timestep.reward_parts,
        reward_offsets=timestep.reward_offsets,
        reward_spans=timestep.reward_spans,
    )


def _transformed(trajectory: Trajectory, transform: Transform) -> Trajectory:
    changed = transform(trajectory)
    if not isinstance(changed, Trajectory):
        raise ConfigError(f"transform must return a Trajectory, not {type(changed).__name__}")
    arrays = {}
    for name in ("reward", "duration", "terminated", "truncated", "advantage"):
        if (value := getattr(changed, name)) is None:
            continue
        if jnp.shape(value) != trajectory.reward.shape:
            raise ConfigError(
                f"transform returned {name} of shape {jnp.shape(value)} "
                f"instead of {trajectory.reward.shape}"
            )
        arrays[name] = jnp.asarray(value, bool if name.endswith("ated") else jnp.float32)
    return changed.replace(**arrays)
