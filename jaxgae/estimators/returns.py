"""Discounted sums of what comes later: Monte Carlo returns, lambda-returns and plain sums."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgae.estimators import checks
from jaxgae.estimators.advantages import gae_of_steps
from jaxgae.estimators.checks import Numbers, as_discount, as_factor
from jaxgae.estimators.decay import Factor, RewardAt
from jaxgae.estimators.dispatch import estimate
from jaxgae.estimators.recurrence import Method
from jaxgae.estimators.steps import LamPer, Options, Steps


def lambda_returns(
    rewards: Numbers,
    values: Numbers,
    next_values: Numbers,
    *,
    durations: Numbers | None = None,
    terminated: Numbers | None = None,
    truncated: Numbers | None = None,
    gamma: ArrayLike | None = None,
    discount_rate: ArrayLike | None = None,
    lam: ArrayLike,
    lam_per: LamPer = "time",
    reward_at: RewardAt = "start",
    time_axis: int = 0,
    method: Method = "auto",
    stop_gradient: bool = True,
) -> jax.Array:
    """Return the [T, ...] lambda-returns G_t = A_t + V_t: the `targets` of `gae`, alone.

    The arguments are those of `gae`.

    With lam = 0 the first row trusts its V' of 2. With lam = 1 it uses the next row's return of 7:

    >>> from jaxgae import lambda_returns
    >>> for lam in (0, 1):
    ...     returns = lambda_returns([1, 3], [1, 2], [2, 8], gamma=0.5, lam=lam)
    ...     print([round(x, 3) for x in returns.tolist()])
    [2.0, 7.0]
    [4.5, 7.0]
    """
    return estimate(
        _lambda_returns_of_steps,
        (as_discount(gamma, discount_rate), as_factor("lam", lam)),
        Options(lam_per, reward_at, method, time_axis, stop_gradient),
        rewards=rewards,
        values=values,
        next_values=next_values,
        durations=durations,
        terminated=terminated,
        truncated=truncated,
    )


def discounted_returns(
    rewards: Numbers,
    next_values: Numbers,
    *,
    durations: Numbers | None = None,
    terminated: Numbers | None = None,
    truncated: Numbers | None = None,
    gamma: ArrayLike | None = None,
    discount_rate: ArrayLike | None = None,
    reward_at: RewardAt = "start",
    time_axis: int = 0,
    method: Method = "auto",
    stop_gradient: bool = True,
) -> jax.Array:
    """Return the [T, ...] Monte Carlo returns, bootstrapped where an episode's data stop early.

        G_t = w * r + gamma ** dt * (0 if terminated, V' if truncated or last, else G_{t+1})

    The arguments are those of `gae`, without `values` and `lam`. `next_values` is read only on
    truncated rows and on the last row.

    The data stop in a state of value 8, so the returns are 1 + 7 / 4 and 3 + 8 / 2:

    >>> from jaxgae import discounted_returns
    >>> returns = discounted_returns([1, 3], next_values=[0, 8], durations=[2, 1], gamma=0.5)
    >>> [round(x, 3) for x in returns.tolist()]
    [2.75, 7.0]
    """
    return estimate(
        _returns_of_steps,
        (as_discount(gamma, discount_rate),),
        Options("time", reward_at, method, time_axis, stop_gradient),
        rewards=rewards,
        next_values=next_values,
        durations=durations,
        terminated=terminated,
        truncated=truncated,
    )


def discounted_cumsum(
    x: Numbers,
    durations: Numbers | None = None,
    *,
    gamma: ArrayLike | None = None,
    discount_rate: ArrayLike | None = None,
    time_axis: int = 0,
    method: Method = "auto",
) -> jax.Array:
    """Return y, shaped like `x`, with y_t = x_t + gamma ** dt_t * y_{t+1}. Gradients pass through.

    Args:
        x: [T, ...] the amounts to add up.
        durations: [T, ...], [T - 1, ...] or a scalar: the time from each amount to the next.
            Nothing follows the last amount, so its duration may be left out. None means 1.
        gamma, discount_rate, time_axis, method: As for `gae`.

    Three payments of 8, at times 0, 1 and 3, are worth 8 + 4 + 1 at the start:

    >>> from jaxgae import discounted_cumsum
    >>> sums = discounted_cumsum([8, 8, 8], durations=[1, 2], gamma=0.5)
    >>> [round(y, 3) for y in sums.tolist()]
    [13.0, 10.0, 8.0]
    """
    amounts = checks.as_array("x", x)
    axis = checks.checked_time_axis(time_axis, "x", amounts)
    if durations is not None and (gaps := checks.as_array("durations", durations)).ndim:
        durations = _one_per_amount(gaps, amounts.shape, axis)
    return estimate(
        _cumsum_of_steps,
        (as_discount(gamma, discount_rate),),
        Options(method=method, time_axis=axis),
        rewards=amounts,
        durations=durations,
    )


def _one_per_amount(durations: checks.Array, shape: tuple[int, ...], axis: int) -> checks.Array:
    if durations.shape == shape:
        return durations
    one_fewer = (*shape[:axis], max(shape[axis] - 1, 0), *shape[axis + 1 :])
    if durations.shape != one_fewer:
        raise ValueError(
            f"durations must have shape {shape} or {one_fewer} to match x, got {durations.shape}"
        )
    widths = [(0, int(each == axis)) for each in range(len(shape))]
    if isinstance(durations, np.ndarray):
        return np.pad(durations, widths)
    # Inside a traced function the padded array is traced, so this is the last chance to check.
    checks.check_durations("durations", durations)
    return jnp.pad(durations, widths)


def _lambda_returns_of_steps(
    steps: Steps, options: Options, gamma: Factor, lam: Factor
) -> jax.Array:
    return gae_of_steps(steps, options, gamma, lam).targets


def _returns_of_steps(steps: Steps, options: Options, gamma: Factor) -> jax.Array:
    time = jax.lax.broadcasted_iota(int, steps.rewards.shape, 0)
    bootstraps = steps.truncated | (time == len(steps.rewards) - 1)
    steps = steps._replace(next_values=jnp.where(bootstraps, steps.next_values, 0))
    return _cumsum_of_steps(steps, options, gamma)


def _cumsum_of_steps(steps: Steps, options: Options, gamma: Factor) -> jax.Array:
    """With lam = 1 and values of 0, which is what absent ones are, GAE is a discounted sum."""
    return gae_of_steps(steps, options._replace(lam_per="decision"), gamma, Factor(0.0)).advantages
