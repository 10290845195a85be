"""Rules for gathers and scatters. Each becomes one by places in the flattened array."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgae.policies.onnx.graph import Like, Rows, Shape, Value, rows
from jaxgae.policies.onnx.tracing import Rule, Translator, in_jax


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
    (indices, updates), own, size = given, params["dimension_numbers"], math.prod(x.shape)
    if 0 in updates.shape:
        return x
    # A scatter writes where this gather reads.
    numbers = lax.GatherDimensionNumbers(
        own.update_window_dims,
        own.inserted_window_dims,
        own.scatter_dims_to_operand_dims,
        own.operand_batching_dims,
        own.scatter_indices_batching_dims,
    )
    windows = (updates.shape[axis] for axis in own.update_window_dims)
    single = (*own.inserted_window_dims, *own.operand_batching_dims)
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


RULES: dict[str, Rule] = {
    "dynamic_slice": in_jax(_dynamic_slice),
    "dynamic_update_slice": in_jax(_dynamic_update),
    "gather": _gather,
    "scatter": functools.partial(_scatter, "none"),
    **{f"scatter-{x}": functools.partial(_scatter, x) for x in ("add", "mul", "min", "max")},
}
