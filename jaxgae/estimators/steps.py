"""What one decision contributes to an estimate: its residual and its trace."""

from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxgae.estimators.decay import Factor, RewardAt, reward_weight
from jaxgae.estimators.recurrence import Method, weigh

LamPer: TypeAlias = Literal["time", "decision"]


class Steps(NamedTuple):
    """[T, ...] arrays with a decision in each row. Any but `rewards` may be a scalar."""

    rewards: jax.Array
    values: jax.Array
    next_values: jax.Array
    durations: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    log_ratios: jax.Array | None = None


class Options(NamedTuple):
    """The choices that are fixed when an estimator is compiled."""

    lam_per: LamPer = "time"
    reward_at: RewardAt = "start"
    method: Method = "auto"
    time_axis: int = 0
    stop_gradient: bool = False


def residuals(steps: Steps, gamma: Factor, reward_at: RewardAt) -> jax.Array:
    """Return d = w * r + (0 if terminated else gamma ** dt * V') - V."""
    durations = _usable_durations(steps)
    discounts = gamma.power(durations)
    earned = steps.rewards
    if reward_at == "end":
        earned = weigh(discounts, earned)
    elif reward_at == "spread":
        earned = weigh(reward_weight(gamma.rate, durations, reward_at), earned)
    future = weigh(jnp.where(steps.terminated, 0, discounts), steps.next_values)
    return earned + future - steps.values


def traces(steps: Steps, gamma: Factor, lam: Factor, lam_per: LamPer) -> jax.Array:
    """Return c = gamma ** dt * lam ** (dt or 1), and 0 where an episode ends."""
    durations = _usable_durations(steps)
    kept = lam.power(durations if lam_per == "time" else jnp.ones((), durations.dtype))
    return jnp.where(steps.terminated | steps.truncated, 0, gamma.power(durations) * kept)


def nan_where_invalid(estimates: jax.Array, steps: Steps, *factors: Factor) -> jax.Array:
    """Put NaN on rows with a bad duration or ratio, and on all if a factor is out of range."""
    valid = _has_valid_duration(steps)
    if steps.log_ratios is not None:
        valid &= ~jnp.isnan(steps.log_ratios)
    for factor in factors:
        valid &= jnp.greater_equal(factor.rate, 0)
    return jnp.where(valid, estimates, jnp.nan)


def _has_valid_duration(steps: Steps) -> jax.Array:
    return (steps.durations >= 0) & (steps.durations < jnp.inf)


def _usable_durations(steps: Steps) -> jax.Array:
    # A bad duration must not meet gamma or lam, whose gradients every row shares.
    return jnp.where(_has_valid_duration(steps), steps.durations, 0)
