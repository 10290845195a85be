"""The base of all records, and a few operations on trees."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jaxgae.core.types import Flags, Key, Numbers, Places, PyTree, Tree


def static(**default: Any) -> Any:
    """Declare a field of a record that is not an array, and so is part of the tree's structure."""
    return dataclasses.field(metadata={"static": True}, repr=False, **default)


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Record:
    """A frozen dataclass, built by keyword, whose fields are the children of a JAX pytree."""

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, kw_only=True)(cls))  # type: ignore[arg-type]
        # The oldest JAX that the estimators support must be told the names.
        fixed = [field.name for field in fields if field.metadata.get("static")]
        arrays = [field.name for field in fields if field.name not in fixed]
        jax.tree_util.register_dataclass(cls, arrays, fixed)

    def replace(self, **changes: PyTree) -> Self:
        """Return a copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def is_key(leaf: jax.Array) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def as_keys(bits: Numbers, like: Key) -> Key:
    """Wrap bits as keys of the same generator as `like`, which need have only a dtype."""
    return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(jnp.zeros((), like.dtype)))


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def select(condition: Flags, chosen: Tree, otherwise: Tree | None = None) -> Tree:
    """`where` over trees, with the condition on the leading axes. `otherwise` defaults to 0."""
    if condition is None:
        return chosen

    def select_leaf(leaf: Numbers, other: Numbers) -> jax.Array:
        aligned = jnp.expand_dims(condition, range(jnp.ndim(condition), jnp.ndim(leaf)))
        return jnp.where(aligned, leaf, other)

    otherwise = jax.tree.map(jnp.zeros_like, chosen) if otherwise is None else otherwise
    return jax.tree.map(select_leaf, chosen, otherwise)


def spread(array: Numbers, like: Numbers) -> jax.Array:
    """Repeat a team's array for each member, to the shape of `like`."""
    return jnp.broadcast_to(jnp.expand_dims(array, range(jnp.ndim(array), like.ndim)), like.shape)


def taken(tree: Tree, places: Places, axis: int) -> Tree:
    """Keep the members at `places` of the member axis."""
    start, stop = places[0], places[0] + len(places)
    # A slice is quicker than a gather, and its gradient much more so.
    index = slice(start, stop) if places == tuple(range(start, stop)) else np.array(places)
    return jax.tree.map(lambda x: x[(slice(None),) * axis + (index,)], tree)


def placed(trees: Sequence[Tree], places: Sequence[Places], members: int, axis: int) -> Tree:
    """Undo `taken` for several sets of members, with zeros for those in none."""
    given = [place for group in places for place in group]
    others = sorted(set(range(members)) - set(given))
    order = tuple(np.argsort(given + others).tolist())

    def joined(*parts: Numbers) -> jax.Array:
        shape = (*parts[0].shape[:axis], len(others), *parts[0].shape[axis + 1 :])
        return jnp.concatenate([*parts, jnp.zeros(shape, parts[0].dtype)], axis)

    return taken(jax.tree.map(joined, *trees), order, axis)


def is_used_by(function: Callable[[Numbers], PyTree], argument: Numbers) -> bool:
    """Whether a function computes anything from an array."""
    traced = jax.make_jaxpr(function)(argument)
    return any(used is traced.jaxpr.invars[0] for step in traced.eqns for used in step.invars)


def named_leaves(tree: PyTree) -> list[tuple[str, Any]]:
    """List each leaf with its dotted path."""
    return [
        (jax.tree_util.keystr(path, simple=True, separator="."), leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def shapes_of(tree: PyTree) -> dict[str, tuple[int, ...]]:
    return {name: getattr(leaf, "shape", ()) for name, leaf in named_leaves(tree)}


def are_equal(first: PyTree, second: PyTree) -> bool:
    """Whether two trees of one structure hold the same numbers. NaN equals NaN."""
    return jax.tree.all(jax.tree.map(partial(np.array_equal, equal_nan=True), first, second))


def misfit(found: PyTree, wanted: PyTree) -> str | None:
    """Describe the first way in which two trees differ in names or shapes, if they do."""
    own, due = shapes_of(found), shapes_of(wanted)
    for name in sorted(own.keys() | due.keys()):
        if name not in own or name not in due:
            return f"{name or 'an array'} is {'missing' if name in due else 'not expected'}"
        if own[name] != due[name]:
            return f"{name or 'it'} has shape {own[name]} instead of {due[name]}"
    return None
