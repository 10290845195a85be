"""Generalised advantage estimation and discounted returns, for decisions that take time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgae.estimators.checks import (
    Array,
    Numbers,
    as_array,
    as_discount,
    as_lam,
    check_durations,
    checked_time_axis,
    estimate,
)
from jaxgae.estimators.decay import Factor, RewardAt
from jaxgae.estimators.recurrence import (
    LamPer,
    Method,
    Options,
    Steps,
    Terms,
    nan_where_invalid,
    residuals,
    solve_backward,
    traces,
)


class Estimates(NamedTuple):
    """Advantages for the policy and targets for the critic, each shaped like the rewards."""

    advantages: jax.Array
    targets: jax.Array


def gae(
    rewards: Numbers,
    values: Numbers,
    next_values: Numbers,
    *,
    durations: Numbers | None = None,
    terminated: Numbers | None = None,
    truncated: Numbers | None = None,
    gamma: ArrayLike | None = None,
    discount_rate: ArrayLike | None = None,
    lam: Numbers,
    lam_per: LamPer = "time",
    reward_at: RewardAt = "start",
    time_axis: int = 0,
    method: Method = "auto",
    stop_gradient: bool = True,
) -> Estimates:
    """Return generalised advantage estimates and value targets, discounted by elapsed time.

    Row t is one decision, which earned r and took dt:

        g   = gamma ** dt
        d_t = w * r + (0 if terminated else g * V') - V
        c   = g * lam ** dt, or g * lam per decision
        A_t = d_t + (0 if terminated or truncated else c * A_{t+1})

    Args:
        rewards: [T, ...] each step's undiscounted total, r.
        values: [T, ...] V, the value of the state where the decision was taken.
        next_values: [T, ...] V', the value of the state that the step really led to. Where an
            episode was truncated, that is its final state and not the next episode's first.
        durations: [T, ...] or a scalar, finite and >= 0. None means 1.
        terminated: [T, ...] bool or 0/1: nothing can be earned after this step.
        truncated: [T, ...] bool or 0/1: the episode was cut short after this step. Termination
            wins where both are set.
        gamma: The discount per unit of time, in [0, 1].
        discount_rate: -ln(gamma), in [0, inf]. Give either this or `gamma`.
        lam: The trace decay in [0, 1]: a scalar, or [T, ...] with each row's lam for its c.
        lam_per: Whether `lam` applies once per unit of "time" or once per "decision".
        reward_at: When r is paid: at the step's "start" (w = 1), at its "end" (w = g) or "spread"
            evenly through it (w = (1 - g) / (discount_rate * dt)).
        time_axis: The axis of length T, in the arguments and in the results.
        method: "scan" is sequential, "associative" has depth log T, and "auto" is "scan".
        stop_gradient: Make the results constants for differentiation.

    Returns:
        `advantages` A and `targets` A + V, each [T, ...], in float32 or wider.

    Raises:
        ValueError: Shapes differ, an option is unknown or a concrete value is out of range.
            A traced value that is out of range gives NaN instead.

    The second row is truncated, so it bootstraps from its V' of 8 and takes nothing from the third:

    >>> from jaxgae import gae
    >>> advantages, targets = gae(
    ...     rewards=[1, 3, 3],
    ...     values=[1, 2, 4],
    ...     next_values=[2, 8, 6],
    ...     durations=[2, 1, 3],
    ...     truncated=[False, True, False],
    ...     gamma=0.5,
    ...     lam=0.5,
    ... )
    >>> [round(x, 4) for x in advantages.tolist()]
    [0.8125, 5.0, -0.25]
    >>> [round(x, 4) for x in targets.tolist()]
    [1.8125, 7.0, 3.75]
    """
    return estimate(
        _gae_of_steps,
        (as_discount(gamma, discount_rate), as_lam(lam)),
        Options(lam_per, reward_at, method, time_axis, stop_gradient),
        rewards=rewards,
        values=values,
        next_values=next_values,
        durations=durations,
        terminated=terminated,
        truncated=truncated,
    )


def td_errors(
    rewards: Numbers,
    values: Numbers,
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
    """Return the [T, ...] one-step residuals w * r + (0 if terminated else gamma ** dt * V') - V.

    The arguments are those of `gae`. No row looks at another, so `truncated` and `method` change
    nothing; they are accepted so that one set of keywords serves every estimator.

    The same step is worth less when it takes longer, 1 + 8 / 2 - 2 against 1 + 8 / 4 - 2:

    >>> from jaxgae import td_errors
    >>> errors = td_errors([1, 1], [2, 2], [8, 8], durations=[1, 2], gamma=0.5)
    >>> [round(x, 3) for x in errors.tolist()]
    [3.0, 1.0]
    """
    return estimate(
        _td_errors_of_steps,
        (as_discount(gamma, discount_rate),),
        Options("time", reward_at, method, time_axis, stop_gradient),
        rewards=rewards,
        values=values,
        next_values=next_values,
        durations=durations,
        terminated=terminated,
        truncated=truncated,
    )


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
    lam: Numbers,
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
        (as_discount(gamma, discount_rate), as_lam(lam)),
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
    amounts = as_array("x", x)
    axis = checked_time_axis(time_axis, "x", amounts)
    if durations is not None and (gaps := as_array("durations", durations)).ndim:
        durations = _one_per_amount(gaps, amounts.shape, axis)
    return estimate(
        _cumsum_of_steps,
        (as_discount(gamma, discount_rate),),
        Options(method=method, time_axis=axis),
        rewards=amounts,
        durations=durations,
    )


def gae_from_rates(
    rewards: jax.Array,
    values: jax.Array,
    next_values: jax.Array,
    durations: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    *,
    discount_rate: ArrayLike,
    trace_rate: ArrayLike,
    lam_per: LamPer,
    method: Method = "auto",
) -> Estimates:
    """Return `gae` for a learner, which holds -ln(gamma) and -ln(lam) and has checked them.

    Time is on axis 0, the flags are boolean and the rewards are already weighted. Gradients are
    not stopped. A bad duration gives NaN.
    """
    steps = Steps(rewards, values, next_values, jnp.asarray(durations), terminated, truncated)
    options = Options(lam_per, method=method)
    return _gae_of_steps(steps, options, Factor(discount_rate), Factor(trace_rate))


def _gae_of_steps(steps: Steps, options: Options, gamma: Factor, lam: Factor) -> Estimates:
    """Return `gae` for arguments that are already checked, with time on axis 0."""

    def terms_of(timed: tuple[Steps, Factor]) -> Terms:
        rows, lam = timed
        errors = nan_where_invalid(residuals(rows, gamma, options.reward_at), rows, gamma, lam)
        return errors, traces(rows, gamma, lam, options.lam_per)

    advantages = solve_backward(terms_of, (steps, lam), options)
    return Estimates(advantages, advantages + steps.values)


def _td_errors_of_steps(steps: Steps, options: Options, gamma: Factor) -> jax.Array:
    return nan_where_invalid(residuals(steps, gamma, options.reward_at), steps, gamma)


def _lambda_returns_of_steps(
    steps: Steps, options: Options, gamma: Factor, lam: Factor
) -> jax.Array:
    return _gae_of_steps(steps, options, gamma, lam).targets


def _returns_of_steps(steps: Steps, options: Options, gamma: Factor) -> jax.Array:
    time = jax.lax.broadcasted_iota(int, steps.rewards.shape, 0)
    bootstraps = steps.truncated | (time == len(steps.rewards) - 1)
    steps = steps._replace(next_values=jnp.where(bootstraps, steps.next_values, 0))
    return _cumsum_of_steps(steps, options, gamma)


def _cumsum_of_steps(steps: Steps, options: Options, gamma: Factor) -> jax.Array:
    """With lam = 1 and values of 0, which is what absent ones are, GAE is a discounted sum."""
    return _gae_of_steps(steps, options._replace(lam_per="decision"), gamma, Factor(0.0)).advantages


def _one_per_amount(durations: Array, shape: tuple[int, ...], axis: int) -> Array:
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
    check_durations("durations", durations)
    return jnp.pad(durations, widths)
