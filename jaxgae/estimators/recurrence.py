"""The one recurrence behind every estimator: y_t = increment_t + trace_t * y_{t+1}.

Each decision contributes a residual and a trace, and `solve_backward` adds them up.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

from jaxgae.estimators.decay import Factor, RewardAt, reward_weight

Method: TypeAlias = Literal["auto", "scan", "associative"]
LamPer: TypeAlias = Literal["time", "decision"]
Terms: TypeAlias = tuple[jax.Array, jax.Array]
Rows = TypeVar("Rows")

# From this many columns on, a CPU is faster making each row's terms inside the loop, which saves
# writing two whole arrays and reading them back.
WIDE_BATCH = 64
# XLA may share wider rows among threads, which one kernel cannot.
_WIDEST_KERNEL = 2**13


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
    """Put NaN on rows whose duration, ratio or factor is out of range."""
    valid = _has_valid_duration(steps)
    if steps.log_ratios is not None:
        valid &= ~jnp.isnan(steps.log_ratios)
    for factor in factors:
        valid &= jnp.greater_equal(factor.rate, 0)
    return jnp.where(valid, estimates, jnp.nan)


def solve_backward(terms_of: Callable[[Rows], Terms], rows: Rows, options: Options) -> jax.Array:
    """Return y with y_t = increment_t + trace_t * y_{t+1}, and 0 after the last row.

    Args:
        terms_of: Maps `rows` to (increments, traces), element by element, so that it can be given
            one row or all of them. Nothing passes a trace of 0, not even NaN.
        rows: A pytree of [T, ...] arrays of one shape, and of scalars that every row shares.
        options: The method "auto" is "scan", which a CPU runs several times faster.
    """
    increments, traces = jnp.broadcast_arrays(*terms_of(rows))
    if increments.size == 0:
        return increments
    if options.method == "associative":
        return jax.lax.associative_scan(_compose, (increments, traces), reverse=True)[0]

    length, width = increments.shape[0], math.prod(increments.shape[1:])
    # Made from the data, so that under `shard_map` it varies over the same axes as the result.
    after_last_row = jnp.zeros_like(increments[0] * traces[0])

    def scan() -> jax.Array:
        if width < WIDE_BATCH:
            return _scan(lambda terms: terms, (increments, traces), after_last_row)
        # The whole-array terms above go unused on this path, and the compiler drops them.
        return _scan(terms_of, rows, after_last_row)

    # XLA removes the loop around a single row, and a symbolic length may be 1.
    loops = isinstance(length, int) and length > 1
    if loops and options.stop_gradient and width <= _WIDEST_KERNEL:
        return _as_one_kernel(scan)
    return scan()


@jax.custom_jvp
def weigh(weight: jax.Array, amount: jax.Array) -> jax.Array:
    """Return weight * amount, where a weight of 0 gives 0 even if the amount is NaN."""
    return jnp.where(weight == 0, 0, weight * amount)


@weigh.defjvp
def _weigh_jvp(primals: Terms, tangents: Terms) -> Terms:
    # A row that the loss leaves out still adds 0 * amount to the gradient of a shared parameter
    # such as gamma, so the slopes must be finite even where the row is not.
    weight, amount = primals
    weight_tangent, amount_tangent = tangents
    through_weight = weight_tangent * _finite_or_zero(amount)
    through_amount = jnp.where(weight == 0, 0, _finite_or_zero(weight) * amount_tangent)
    return weigh(weight, amount), through_weight + through_amount


def _scan(terms_of: Callable[[Rows], Terms], rows: Rows, after_last_row: jax.Array) -> jax.Array:
    leaves, structure = jax.tree.flatten(rows)

    def step_back(later: jax.Array, slices: list[jax.Array | None]) -> Terms:
        row = [whole if part is None else part for whole, part in zip(leaves, slices, strict=True)]
        increment, trace = terms_of(jax.tree.unflatten(structure, row))
        total = increment + weigh(trace, later)
        return total, total

    timed = [leaf if jnp.ndim(leaf) else None for leaf in leaves]
    return jax.lax.scan(step_back, after_last_row, timed, reverse=True)[1]


def _as_one_kernel(loop: Callable[[], jax.Array]) -> jax.Array:
    """Have a CPU run a loop as one kernel, where XLA would start four for each row.

    The attribute is an internal of XLA, which then fails to compile anything but a loop of
    plain arithmetic. So it is for the releases where it pays, and no gradient may pass. It also
    needs a process with one device, since a sharded array could add collectives.
    """
    gains = (0, 10) <= jax.__version_info__ < (0, 12)
    if not (gains and jax.default_backend() == "cpu" and jax.device_count() == 1):
        return loop()
    from jax.experimental.xla_metadata import set_xla_metadata

    return set_xla_metadata(jax.jit(loop)(), xla_cpu_small_call="true", inlineable="false")


def _compose(later: Terms, earlier: Terms) -> Terms:
    """Merge two neighbouring stretches of rows into one that acts like a single row."""
    (later_sum, later_trace), (earlier_sum, earlier_trace) = later, earlier
    return earlier_sum + weigh(earlier_trace, later_sum), weigh(earlier_trace, later_trace)


def _finite_or_zero(array: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(array), array, 0)


def _has_valid_duration(steps: Steps) -> jax.Array:
    return (steps.durations >= 0) & (steps.durations < jnp.inf)


def _usable_durations(steps: Steps) -> jax.Array:
    # A bad duration must not meet gamma or lam, whose gradients every row shares.
    return jnp.where(_has_valid_duration(steps), steps.durations, 0)
