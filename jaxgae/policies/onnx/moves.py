"""Rules for the primitives that only rearrange or choose values."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgae.policies.onnx.arithmetic import entrywise
from jaxgae.policies.onnx.graph import Like, Rows, Shape, Unsupported, Value, rows
from jaxgae.policies.onnx.tracing import Rule, Translator, in_jax

_UNCHANGED = "copy", "name", "sharding_constraint", "stop_gradient"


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
    return graph.apply("Slice", out, x, *(graph.integers(*own) for own in numbers))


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
        result = entrywise(graph, "Where", result, chosen, case, result)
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


RULES: dict[str, Rule] = {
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
