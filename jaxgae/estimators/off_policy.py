"""V-trace (Espeholt et al., 2018) for decisions that take time."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgae.estimators.checks import Numbers, as_discount, as_lam, as_scalar, estimate
from jaxgae.estimators.decay import Factor, RewardAt, rate_of
from jaxgae.estimators.multistep import Estimates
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
    weigh,
)


def vtrace(
    rewards: Numbers,
    values: Numbers,
    next_values: Numbers,
    log_ratios: Numbers,
    *,
    durations: Numbers | None = None,
    terminated: Numbers | None = None,
    truncated: Numbers | None = None,
    gamma: ArrayLike | None = None,
    discount_rate: ArrayLike | None = None,
    lam: Numbers = 1.0,
    lam_per: LamPer = "time",
    reward_at: RewardAt = "start",
    clip_rho: ArrayLike = 1.0,
    clip_c: ArrayLike = 1.0,
    clip_pg_rho: ArrayLike = 1.0,
    time_axis: int = 0,
    method: Method = "auto",
    stop_gradient: bool = True,
) -> Estimates:
    """Return V-trace advantages and value targets for data that another policy collected.

    With the residual d and the trace c of `gae`, where c is 0 at the end of an episode:

        e_t = min(clip_rho, ratio) * d_t + min(clip_c, ratio) * c * e_{t+1}
        A_t = min(clip_pg_rho, ratio) * (d_t + c * e_{t+1})

    A ratio belongs to a decision, so it counts once however long the step took. With ratios of 1
    and the default clipping this is `gae`, which describes the other arguments.

    Args:
        log_ratios: [T, ...] ln(target policy / behaviour policy) of the action taken.
        clip_rho: The largest ratio that weights a residual, in [0, inf].
        clip_c: The largest ratio that weights a trace.
        clip_pg_rho: The largest ratio that weights an advantage.

    Returns:
        `advantages` A and `targets` e + V, each [T, ...].

    The first ratio, 2, is clipped to 1. The second halves its row's residual of 5:

    >>> import math
    >>> from jaxgae import vtrace
    >>> log_ratios = [math.log(2), math.log(0.5)]
    >>> estimates = vtrace([1, 3], [1, 2], [2, 8], log_ratios, durations=[2, 1], gamma=0.5)
    >>> [round(x, 3) for x in estimates.targets.tolist()]
    [2.125, 4.5]
    """
    levels = {"clip_rho": clip_rho, "clip_c": clip_c, "clip_pg_rho": clip_pg_rho}
    log_levels = [-rate_of(as_scalar(name, level)) for name, level in levels.items()]
    return estimate(
        _vtrace_of_steps,
        (as_discount(gamma, discount_rate), as_lam(lam), *log_levels),
        Options(lam_per, reward_at, method, time_axis, stop_gradient),
        rewards=rewards,
        values=values,
        next_values=next_values,
        log_ratios=log_ratios,
        durations=durations,
        terminated=terminated,
        truncated=truncated,
    )


def _vtrace_of_steps(
    steps: Steps,
    options: Options,
    gamma: Factor,
    lam: Factor,
    log_clip_rho: jax.Array,
    log_clip_c: jax.Array,
    log_clip_pg_rho: jax.Array,
) -> Estimates:
    def terms_of(timed: tuple[Steps, Factor]) -> Terms:
        rows, lam = timed
        errors = weigh(_ratios(rows, log_clip_rho), residuals(rows, gamma, options.reward_at))
        kept = weigh(traces(rows, gamma, lam, options.lam_per), _ratios(rows, log_clip_c))
        return nan_where_invalid(errors, rows, gamma, lam), kept

    corrections = solve_backward(terms_of, (steps, lam), options)
    next_corrections = jnp.concatenate([corrections[1:], jnp.zeros_like(corrections[:1])])
    later = weigh(traces(steps, gamma, lam, options.lam_per), next_corrections)
    unweighted = residuals(steps, gamma, options.reward_at) + later
    advantages = weigh(_ratios(steps, log_clip_pg_rho), unweighted)
    estimates = Estimates(
        nan_where_invalid(advantages, steps, gamma, lam), corrections + steps.values
    )
    has_bad_level = jnp.isnan(log_clip_rho) | jnp.isnan(log_clip_c) | jnp.isnan(log_clip_pg_rho)
    return jax.tree.map(lambda array: jnp.where(has_bad_level, jnp.nan, array), estimates)


def _ratios(steps: Steps, log_level: jax.Array) -> jax.Array:
    """Return min(level, ratio), clipping first so that a huge ratio cannot overflow."""
    assert steps.log_ratios is not None
    # `nan_where_invalid` marks these rows. Their traces must stay finite: NaN * 0 would undo the
    # cut at the end of the episode when the associative method multiplies traces together.
    log_ratios = jnp.where(jnp.isnan(steps.log_ratios), 0, steps.log_ratios)
    return jnp.exp(jnp.minimum(log_ratios, log_level))
