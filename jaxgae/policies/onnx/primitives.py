"""A rule for each of JAX's primitives, which adds the ONNX nodes that do the same."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgae.policies.onnx.graph import (
    Like,
    Rows,
    Rule,
    Shape,
    Translator,
    Unsupported,
    Value,
    in_jax,
    rows,
)

_SAME_NAME = (
    *("add", "sub", "mul", "div", "pow", "max", "min", "neg", "abs", "sign", "floor", "ceil"),
    *("exp", "log", "sqrt", "erf", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
_COMPARISONS = {
    **dict.fromkeys(("eq", "eq_to"), "Equal"),
    **dict.fromkeys(("lt", "lt_to"), "Less"),
    **dict.fromkeys(("le", "le_to"), "LessOrEqual"),
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}
_SCANS: dict[str, Callable] = {
    "max": lax.max,
    "min": lax.min,
    "prod": lax.mul,
    "logsumexp": jnp.logaddexp,
}

_UNCHANGED = "copy", "name", "sharding_constraint", "stop_gradient"


# Arithmetic: entry by entry, as products, and along axes.


def _entrywise(
    graph: Translator, operator: str, out: Like, *operands: Value, **attributes: Any
) -> Value:
    # JAX broadcasts a scalar, which here has a batch axis that must stay first.
    aligned = (graph.reshape(x, x.shape or [1] * len(out.shape)) for x in operands)
    return graph.apply(operator, out, *aligned, **attributes)


def _numeric(operator: str, **attributes: Any) -> Rule:
    def rule(graph: Translator, out: Like, *operands: Value, **_: Any) -> Value:
        like = graph.as_number(np.zeros((), out.dtype)).dtype
        numbers = (graph.cast(x, like) for x in operands)
        result = _entrywise(
            graph, operator, jax.ShapeDtypeStruct(out.shape, like), *numbers, **attributes
        )
        return graph.cast(result, out.dtype)

    return rule


def _comparison(operator: str) -> Rule:
    return lambda graph, out, *x: _entrywise(graph, operator, out, *map(graph.as_number, x))


def _logical(operator: str) -> Rule:
    def rule(graph: Translator, out: Like, *operands: Value) -> Value:
        return _entrywise(graph, "Bitwise" * (out.dtype != bool) + operator, out, *operands)

    return rule


def _convert(graph: Translator, out: Like, x: Value, **_: Any) -> Value:
    if jnp.issubdtype(x.dtype, jnp.floating) and out.dtype.kind in "iu" and out.dtype.itemsize < 8:
        # XLA saturates, where ONNX promises nothing. In float32 the upper limit may round up.
        low, high = np.iinfo(out.dtype).min, np.iinfo(out.dtype).max
        x = graph.cast(graph.call(lambda x: jnp.clip(x, low * 1.0, high * 1.0), x), np.int64)
        x = _entrywise(graph, "Min", x, x, np.array(high, np.int64))
    return graph.cast(x, out.dtype)


def _round(graph: Translator, out: Like, x: Value, *, rounding_method: int) -> Value:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return graph.apply("Round", out, x)
    return graph.call(lambda x: jnp.trunc(x) + jnp.trunc(2 * (x - jnp.trunc(x))), x)


def _power(x: jax.Array, *, y: int) -> jax.Array:
    product = functools.reduce(lax.mul, [x] * abs(y)) if y else jnp.ones_like(x)
    return 1 / product if y < 0 else product


def _log1p(x: jax.Array, **_: Any) -> jax.Array:
    # The quotient undoes the rounding of 1 + x.
    rounded = 1 + x
    corrected = jnp.log(rounded) * jnp.where(x < 1, x / (rounded - 1), 1)
    return jnp.where(rounded == 1, x, corrected)


def _expm1(x: jax.Array, **_: Any) -> jax.Array:
    return jnp.where(jnp.abs(x) < 1, 2 * jnp.sinh(x / 2) * jnp.exp(x / 2), jnp.exp(x) - 1)


def _erfc(x: jax.Array, **_: object) -> jax.Array:
    """1 - erf loses the tail, so there this takes Laplace's continued fraction."""
    far = jnp.maximum(x, 1.5)
    fraction = functools.reduce(lambda rest, k: far + k / 2 / rest, range(24, 0, -1), far)
    return jnp.where(x > 1.5, jnp.exp(-far * far) / math.sqrt(math.pi) / fraction, 1 - lax.erf(x))


def _atan2(y: jax.Array, x: jax.Array) -> jax.Array:
    angle = jnp.arctan(jnp.where(y == 0, 0, y / jnp.abs(x)))
    return jnp.where(x < 0, jnp.where(y < 0, -math.pi, math.pi) - angle, angle)


def _dot(graph: Translator, out: Like, left: Value, right: Value, **params: Any) -> Value:
    summed, paired = params["dimension_numbers"]
    if any(0 in x.shape for x in (left, right)):
        return np.zeros(out.shape, out.dtype)
    dtype = graph.as_number(np.zeros((), out.dtype)).dtype

    def as_matrices(x: Value, side: int) -> Value:
        free = [axis for axis in range(len(x.shape)) if axis not in (*summed[side], *paired[side])]
        groups = (paired[side], *((summed[side], free) if side else (free, summed[side])))
        ordered = graph.transpose(
            graph.cast(x, dtype), [axis for group in groups for axis in group]
        )
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return graph.reshape(ordered, sizes if paired[side] else sizes[1:])

    left, right = as_matrices(left, 0), as_matrices(right, 1)
    if isinstance(right, np.ndarray) and right.ndim == 2:
        # Runtimes make one product of a whole batch and a plain matrix.
        left = graph.reshape(left, left.shape[left.shape[0] == 1 :])
        name = graph.node("MatMul", graph.name(left), graph.constant(right))
    else:
        name = graph.node("MatMul", graph.name(left), graph.name(right))
    product = rows(name, (*left.shape[:-1], right.shape[-1]), dtype)
    return graph.cast(graph.reshape(product, out.shape), out.dtype)


def _convolve(graph: Translator, out: Like, x: Value, kernel: Value, **params: Any) -> Value:
    if not isinstance(kernel, np.ndarray) or params["batch_group_count"] != 1:
        raise Unsupported("conv_general_dilated with a computed kernel")
    given, kernel_order, wanted = params["dimension_numbers"]
    x, padding = graph.transpose(graph.cast(x, np.float32), given), np.array(params["padding"])
    if padding.min() < 0 or max(params["lhs_dilation"]) > 1:
        sides = zip(params["padding"], params["lhs_dilation"], strict=True)
        widths = [(0, 0, 0)] * 2 + [(*ends, dilation - 1) for ends, dilation in sides]
        x, padding = graph.call(lambda x: lax.pad(x, np.float32(0), widths), x), 0 * padding
    name = graph.node(
        "Conv",
        graph.node("Reshape", x.name, graph.integers(-1, *x.shape[1:])),
        graph.constant(kernel.transpose(kernel_order).astype(np.float32)),
        strides=tuple(map(int, params["window_strides"])),
        dilations=tuple(map(int, params["rhs_dilation"])),
        pads=tuple(padding.T.ravel().tolist()),
        group=params["feature_group_count"],
    )
    shape = [out.shape[axis] for axis in wanted]
    result = rows(graph.node("Reshape", name, graph.integers(-1, *shape)), shape, np.float32)
    return graph.cast(graph.transpose(result, np.argsort(wanted).tolist()), out.dtype)


def _reduction(operator: str, is_logical: bool) -> Rule:
    def rule(graph: Translator, out: Like, x: Value, *, axes: Shape, **_: Any) -> Value:
        if is_logical and x.dtype != bool:
            raise Unsupported("reduce_and or reduce_or of whole numbers")
        if all(x.shape[axis] == 1 for axis in axes):
            return graph.reshape(x, out.shape)
        x, shifted = graph.as_number(x), graph.integers(*(axis + 1 for axis in axes))
        name = graph.node(f"Reduce{operator}", graph.name(x), shifted, keepdims=0)
        return graph.cast(rows(name, out.shape, x.dtype), out.dtype)

    return rule


def _place_of(operator: str) -> Rule:
    def rule(graph: Translator, out: Like, x: Value, *, axes: Shape, **_: Any) -> Value:
        name = graph.node(operator, graph.name(graph.as_number(x)), axis=axes[0] + 1, keepdims=0)
        return graph.cast(rows(name, out.shape, np.int64), out.dtype)

    return rule


def _cumsum(graph: Translator, out: Like, x: Value, *, axis: int, reverse: bool) -> Value:
    return graph.apply("CumSum", out, x, graph.constant(np.int64(axis + 1)), reverse=int(reverse))


def _pool(combine: Callable, neutral: float, x: jax.Array, **params: Any) -> jax.Array:
    """Reduce windows one axis at a time, from a strided slice for each place in the window."""
    if not jnp.issubdtype(x.dtype, jnp.floating) and neutral:
        neutral = jnp.iinfo(x.dtype).max if neutral > 0 else jnp.iinfo(x.dtype).min
    sides = zip(params["padding"], params["base_dilation"], strict=True)
    x = lax.pad(x, np.array(neutral, x.dtype), [(*ends, dilation - 1) for ends, dilation in sides])
    names = "window_dimensions", "window_strides", "window_dilation"
    for axis, (size, stride, gap) in enumerate(zip(*map(params.get, names), strict=True)):
        room = x.shape[axis] - (size - 1) * gap
        shifted = [lax.slice_in_dim(x, i * gap, i * gap + room, stride, axis) for i in range(size)]
        x = functools.reduce(combine, shifted)
    return x


# Gathers and scatters. Each becomes one by places in the flattened array.


def _places(
    shape: Shape, numbers: lax.GatherDimensionNumbers, sizes: Shape, indices: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return where a clipping gather reads each of its results, and where nothing was clipped."""
    # JAX itself says where it reads when all indices are 0. Any others shift that.
    numbered = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    unshifted = lax.gather(numbered, np.zeros(indices.shape, np.int32), numbers, sizes, mode="clip")
    axes = numbers.start_index_map
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in axes], np.int32)
    most = np.array([shape[axis] - sizes[axis] for axis in axes], np.int32)
    indices = indices.astype(np.int32)
    starts = jnp.clip(indices, 0, most)
    shift = jnp.expand_dims((starts * strides).sum(-1, dtype=np.int32), numbers.offset_dims)
    return unshifted + shift, jnp.expand_dims((starts == indices).all(-1), numbers.offset_dims)


def _gather(graph: Translator, out: Like, x: Value, indices: Value, **params: Any) -> Value:
    locate = functools.partial(_places, x.shape, params["dimension_numbers"], params["slice_sizes"])
    places, inside = graph.call(locate, indices)
    flat = graph.reshape(x, [math.prod(x.shape)])
    if not isinstance(x, Rows):
        found = graph.apply("Gather", out, graph.constant(flat), places)
    elif not isinstance(places, Rows):
        found = graph.apply("Gather", out, flat, graph.constant(places), axis=1)
    else:
        places = graph.reshape(places, [math.prod(out.shape)])
        name = graph.node("GatherElements", graph.name(flat), graph.name(places), axis=1)
        found = graph.reshape(rows(name, places.shape, out.dtype), out.shape)
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return found
    return graph.call(jnp.where, inside, found, np.array(params["fill_value"], out.dtype))


def _scatter(
    reduction: str, graph: Translator, out: Like, x: Value, *given: Value, **params: Any
) -> Value:
    (indices, updates), axes, size = given, params["dimension_numbers"], math.prod(x.shape)
    if 0 in updates.shape:
        return x
    # A scatter writes where this gather reads.
    numbers = lax.GatherDimensionNumbers(
        axes.update_window_dims,
        axes.inserted_window_dims,
        axes.scatter_dims_to_operand_dims,
        axes.operand_batching_dims,
        axes.scatter_indices_batching_dims,
    )
    windows = (updates.shape[axis] for axis in axes.update_window_dims)
    single = (*axes.inserted_window_dims, *axes.operand_batching_dims)
    sizes = [1 if axis in single else next(windows) for axis in range(len(x.shape))]

    def flattened(x: jax.Array, indices: jax.Array, updates: jax.Array) -> list[jax.Array]:
        places, inside = _places(x.shape, numbers, sizes, indices)
        if params["mode"] != lax.GatherScatterMode.CLIP:
            places = jnp.where(inside, places, size)
        # One more entry takes the updates that are dropped.
        return [jnp.append(x, np.zeros(1, x.dtype)), places.ravel(), updates.ravel()]

    flat = graph.call(flattened, graph.as_number(x), indices, graph.as_number(updates))
    found = graph.apply(
        "ScatterElements", flat[0], *map(graph.full, flat), axis=1, reduction=reduction
    )
    return graph.cast(graph.call(lambda x: x[:size].reshape(out.shape), found), out.dtype)


def _dynamic_slice(x: jax.Array, *starts: jax.Array, slice_sizes: Shape) -> jax.Array:
    axes = tuple(range(x.ndim))
    numbers = lax.GatherDimensionNumbers(axes, (), axes)
    return lax.gather(x, jnp.stack(starts), numbers, slice_sizes, mode="clip")


def _dynamic_update(x: jax.Array, update: jax.Array, *starts: jax.Array) -> jax.Array:
    axes = tuple(range(x.ndim))
    numbers = lax.ScatterDimensionNumbers(axes, (), axes)
    return lax.scatter(x, jnp.stack(starts), update, numbers, mode="clip")


# Rearranging and choosing values.


def _reshape(graph: Translator, out: Like, x: Value, **params: Any) -> Value:
    order = params["dimensions"]
    return graph.reshape(x if order is None else graph.transpose(x, order), out.shape)


def _broadcast(graph: Translator, out: Like, x: Value, **params: Any) -> Value:
    sizes = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
    x = graph.reshape(x, [sizes.get(axis, 1) for axis in range(len(out.shape))])
    if x.shape == out.shape:
        return x
    if isinstance(x, Rows):
        return graph.apply("Expand", out, x, graph.integers(1, *out.shape))
    return (np if isinstance(x, np.ndarray) else jnp).broadcast_to(x, out.shape)


def _slice(graph: Translator, out: Like, x: Value, **params: Any) -> Value:
    if x.shape == out.shape:
        return x
    axes = range(1, 1 + len(x.shape))
    steps = params["strides"] or [1] * len(axes)
    numbers = params["start_indices"], params["limit_indices"], axes, steps
    return graph.apply("Slice", out, x, *(graph.integers(*each) for each in numbers))


def _concatenate(graph: Translator, out: Like, *parts: Value, dimension: int) -> Value:
    filled = [part for part in parts if 0 not in part.shape]
    if len(filled) == 1:
        return filled[0]
    return graph.apply("Concat", out, *map(graph.full, filled), axis=int(dimension) + 1)


def _split(x: jax.Array, *, sizes: Shape, axis: int) -> list[jax.Array]:
    ends = itertools.pairwise(np.cumsum([0, *sizes]).tolist())
    return [lax.slice_in_dim(x, start, stop, axis=axis) for start, stop in ends]


def _unstack(x: jax.Array, *, axis: int) -> list[jax.Array]:
    return [lax.index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]


def _stack(*parts: jax.Array, axis: int) -> jax.Array:
    return lax.concatenate([jnp.expand_dims(part, axis) for part in parts], axis)


def _take(graph: Translator, x: Value, places: np.ndarray, axis: int) -> Value:
    name = graph.node("Gather", graph.full(x), graph.constant(places), axis=int(axis) + 1)
    return rows(name, (*x.shape[:axis], len(places), *x.shape[axis + 1 :]), x.dtype)


def _reverse(graph: Translator, out: Like, x: Value, *, dimensions: Shape) -> Value:
    for axis in dimensions:
        x = _take(graph, x, np.arange(x.shape[axis])[::-1], axis)
    return x


def _tile(graph: Translator, out: Like, x: Value, *, reps: Shape) -> Value:
    return graph.apply("Tile", out, x, graph.integers(1, *reps))


def _pad(graph: Translator, out: Like, x: Value, filler: Value, *, padding_config: Any) -> Value:
    """Along each axis, append one slab of the filler, and pad the indices instead."""

    def with_slab(x: jax.Array, filler: jax.Array) -> jax.Array:
        slab = jnp.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), filler)
        return lax.concatenate([x, slab], axis)

    for axis, widths in enumerate(padding_config):
        if any(widths):
            size = np.int32(x.shape[axis])
            places = np.asarray(lax.pad(np.arange(size, dtype=np.int32), size, [widths]))
            x = _take(graph, graph.call(with_slab, x, filler), places, axis)
    return x


def _select(graph: Translator, out: Like, which: Value, *cases: Value) -> Value:
    if isinstance(which, np.ndarray) and (which == which.flat[0]).all():
        return cases[int(which.flat[0])]
    result, *others = map(graph.as_number, cases)
    for index, case in enumerate(others, 1):
        chosen = (
            which if which.dtype == bool else graph.call(lax.ge, which, which.dtype.type(index))
        )
        result = _entrywise(graph, "Where", result, chosen, case, result)
    return graph.cast(result, out.dtype)


def _cond(graph: Translator, out: Like, which: Value, *operands: Value, **params: Any) -> list:
    """Rows may differ in their branch, so all branches run."""
    results = [graph.run(branch, *operands) for branch in params["branches"]]
    return [graph.call(lax.select_n, which, *cases) for cases in zip(*results, strict=True)]


def _top(graph: Translator, key: Value, count: int, axis: int, largest: bool) -> Rows:
    """Return the places of the extremes. Among equals the first comes first, as in JAX."""
    axis, inputs = axis % len(key.shape), (graph.full(graph.as_number(key)), graph.integers(count))
    _, places = graph.nodes_of("TopK", 2, *inputs, axis=axis + 1, largest=int(largest))
    return rows(places, (*key.shape[:axis], count, *key.shape[axis + 1 :]), np.int64)


def _along(graph: Translator, x: Value, places: Rows, axis: int) -> Value:
    name = graph.node("GatherElements", graph.full(x), places.name, axis=axis % len(x.shape) + 1)
    return rows(name, places.shape, x.dtype)


def _top_k(graph: Translator, out: Like, x: Value, *, k: int, axis: int = -1, **_: Any) -> list:
    places = _top(graph, x, k, axis, largest=True)
    return [_along(graph, x, places, axis), graph.cast(places, np.int32)]


def _sort(graph: Translator, out: Like, *operands: Value, dimension: int, **params: Any) -> list:
    if params["num_keys"] > 1:
        raise Unsupported("sort by several keys")
    places = _top(graph, operands[0], out.shape[dimension], dimension, largest=False)
    return [_along(graph, x, places, dimension) for x in operands]


# What these give may need rounding to its dtype.
COMPUTATIONS: dict[str, Rule] = {
    **{name: _numeric(name.capitalize()) for name in _SAME_NAME},
    **{name: _comparison(operator) for name, operator in _COMPARISONS.items()},
    **{name: _logical(name.capitalize()) for name in ("and", "or", "xor", "not")},
    **{
        f"reduce_{x}": _reduction(operator, x in ("and", "or"))
        for x, operator in _REDUCTIONS.items()
    },
    **{f"cum{x}": in_jax(functools.partial(lax.associative_scan, f)) for x, f in _SCANS.items()},
    "add_any": _numeric("Add"),
    "argmax": _place_of("ArgMax"),
    "argmin": _place_of("ArgMin"),
    "atan2": in_jax(_atan2),
    "cbrt": in_jax(lambda x, **_: jnp.sign(x) * jnp.abs(x) ** (1 / 3)),
    "clamp": in_jax(lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high)),
    "conv_general_dilated": _convolve,
    "convert_element_type": _convert,
    "cumsum": _cumsum,
    "dot_general": _dot,
    "erfc": in_jax(_erfc),
    "exp2": in_jax(lambda x, **_: 2**x),
    "expm1": in_jax(_expm1),
    "integer_pow": in_jax(_power),
    "is_finite": in_jax(lambda x: jnp.abs(x) < np.inf),
    "log1p": in_jax(_log1p),
    "logistic": _numeric("Sigmoid"),
    "ne": in_jax(lambda x, y: ~(x == y)),
    "reduce_window_max": in_jax(functools.partial(_pool, lax.max, -np.inf)),
    "reduce_window_min": in_jax(functools.partial(_pool, lax.min, np.inf)),
    "reduce_window_sum": in_jax(functools.partial(_pool, lax.add, 0)),
    "rem": _numeric("Mod", fmod=1),
    "round": _round,
    "rsqrt": in_jax(lambda x, **_: 1 / jnp.sqrt(x)),
    "square": in_jax(lambda x: x * x),
    "dynamic_slice": in_jax(_dynamic_slice),
    "dynamic_update_slice": in_jax(_dynamic_update),
    "gather": _gather,
    "scatter": functools.partial(_scatter, "none"),
    **{f"scatter-{x}": functools.partial(_scatter, x) for x in ("add", "mul", "min", "max")},
}


# These only rearrange or choose values.
MOVES: dict[str, Rule] = {
    **dict.fromkeys(_UNCHANGED, lambda graph, out, x, **_: x),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "cond": _cond,
    "optimization_barrier": lambda graph, out, *operands: operands,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "select_n": _select,
    "slice": _slice,
    "sort": _sort,
    "split": in_jax(_split),
    "squeeze": lambda graph, out, x, **_: graph.reshape(x, out.shape),
    "stack": in_jax(_stack),
    "tile": _tile,
    "top_k": _top_k,
    "transpose": lambda graph, out, x, permutation: graph.transpose(x, permutation),
    "unstack": in_jax(_unstack),
}
