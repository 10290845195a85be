"""The one recurrence behind every estimator: y_t = increment_t + trace_t * y_{t+1}."""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

Method: TypeAlias = Literal["auto", "scan", "associative"]
Terms: TypeAlias = tuple[jax.Array, jax.Array]
Rows = TypeVar("Rows")

# From this many columns on, a CPU is faster making each row's terms inside the loop, which saves
# writing two whole arrays and reading them back.
WIDE_BATCH = 64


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


def solve_backward(terms_of: Callable[[Rows], Terms], rows: Rows, method: Method) -> jax.Array:
    """Return y with y_t = increment_t + trace_t * y_{t+1}, and 0 after the last row.

    Args:
        terms_of: Maps `rows` to (increments, traces), element by element, so that it can be given
            one row or all of them. Nothing passes a trace of 0, not even NaN.
        rows: A pytree of [T, ...] arrays of one shape, and of scalars that every row shares.
        method: "auto" is "scan", which a CPU runs several times faster.
    """
    increments, traces = jnp.broadcast_arrays(*terms_of(rows))
    if increments.size == 0:
        return increments
    if method == "associative":
        return jax.lax.associative_scan(_compose, (increments, traces), reverse=True)[0]

    # Made from the data, so that under `shard_map` it varies over the same axes as the result.
    after_last_row = jnp.zeros_like(increments[0] * traces[0])
    if math.prod(increments.shape[1:]) < WIDE_BATCH:
        return _scan(lambda terms: terms, (increments, traces), after_last_row)
    # The whole-array terms above go unused on this path, and the compiler drops them.
    return _scan(terms_of, rows, after_last_row)


def _scan(terms_of: Callable[[Rows], Terms], rows: Rows, after_last_row: jax.Array) -> jax.Array:
    leaves, structure = jax.tree.flatten(rows)

    def step_back(later: jax.Array, slices: list[jax.Array | None]) -> Terms:
        row = [whole if part is None else part for whole, part in zip(leaves, slices, strict=True)]
        increment, trace = terms_of(jax.tree.unflatten(structure, row))
        total = increment + weigh(trace, later)
        return total, total

    timed = [leaf if jnp.ndim(leaf) else None for leaf in leaves]
    return jax.lax.scan(step_back, after_last_row, timed, reverse=True)[1]


def _compose(later: Terms, earlier: Terms) -> Terms:
    """Merge two neighbouring stretches of rows into one that acts like a single row."""
    (later_sum, later_trace), (earlier_sum, earlier_trace) = later, earlier
    return earlier_sum + weigh(earlier_trace, later_sum), weigh(earlier_trace, later_trace)


def _finite_or_zero(array: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(array), array, 0)
