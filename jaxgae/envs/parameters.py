"""An environment's parameters: checked once, kept as pytree leaves, and traced through a run."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxgae.core.records import is_traced, named_leaves
from jaxgae.core.types import EnvParameters, Numbers, PyTree

Value = TypeVar("Value")

_RULES: dict[str, Callable[[np.ndarray], np.ndarray | bool]] = {
    "finite": lambda value: True,
    "positive": lambda value: value > 0,
    "non-negative": lambda value: value >= 0,
    "probabilities that sum to 1": lambda value: (value >= 0) & np.isclose(value.sum(-1), 1).all(),
}
# A larger array is data, such as a table of prices, and every seed would get a copy.
_MOST_ENTRIES = 10_000
_TOLERANCE = 1e-3


def static(*, default: Value) -> Value:
    """Declare a parameter that sets shapes, spaces or control flow, and so is not a leaf."""
    return struct.field(pytree_node=False, default=default)


@dataclass_transform(kw_only_default=True, field_specifiers=(static, dataclasses.field))
class Parameterised(struct.PyTreeNode):
    """A pytree node whose `__post_init__` runs when a user builds it, but not when JAX does.

    JAX rebuilds nodes around tracers, stacked arrays and placeholders such as `in_axes`, which
    no check could accept. Flax's own registration would send those through the constructor.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True, eq=False)(cls)
        fields = dataclasses.fields(cls)
        leaves = [field.name for field in fields if field.metadata.get("pytree_node", True)]
        statics = [field.name for field in fields if field.name not in leaves]

        def flatten(node: object) -> tuple[list[tuple[Hashable, object]], tuple[Hashable, ...]]:
            children = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in leaves]
            return children, tuple(getattr(node, name) for name in statics)

        def unflatten(
            static_values: tuple[Hashable, ...], children: Iterable[object]
        ) -> "Parameterised":
            node = object.__new__(cls)
            vars(node).update(zip(statics + leaves, (*static_values, *children), strict=True))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some parameters changed."""
        return dataclasses.replace(self, **changes)

    def _store(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _check_numbers(self, rule: str, *names: str, shape: tuple[int | None, ...] = ()) -> None:
        """Make each parameter one float leaf that obeys `rule`. None in `shape` is any length."""
        for name in names:
            given = getattr(self, name)
            traced = is_traced(given)
            try:
                value: Numbers = (
                    jax.numpy.asarray(given, float) if traced else np.array(given, float)
                )
            except (TypeError, ValueError):
                raise ValueError(f"{name} must be {_describe(shape)}, got {given!r}") from None
            if not _fits(value.shape, shape):
                raise ValueError(f"{name} must be {_describe(shape)}, got {given!r}")
            if not traced and not np.all(np.isfinite(value) & _RULES[rule](value)):
                raise ValueError(f"{name} must be {rule}, got {given!r}")
            self._store(name, value if traced or shape else float(value))

    def _check_count(self, name: str, *, optional: bool = False) -> None:
        value = getattr(self, name)
        if not (is_count(value) or (optional and value is None)):
            raise ValueError(f"{name} must be a whole number of at least 1, got {value!r}")

    def _check_flag(self, name: str) -> None:
        if not isinstance(value := getattr(self, name), bool | np.bool_):
            raise ValueError(f"{name} must be true or false, got {value!r}")


def is_count(value: object) -> bool:
    """Say whether `value` is a whole number of at least 1, and not a bool."""
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= 1)


def _fits(actual: tuple[int, ...], wanted: tuple[int | None, ...]) -> bool:
    return len(actual) == len(wanted) and all(
        length > 0 and want in (None, length) for length, want in zip(actual, wanted, strict=True)
    )


def _describe(shape: tuple[int | None, ...]) -> str:
    lengths = ", ".join("n" if length is None else str(length) for length in shape)
    return f"numbers of shape [{lengths}]" if shape else "a number"


def numeric_parameters(env: PyTree) -> EnvParameters:
    """Return the leaves by their dotted paths. An environment that is no pytree has none."""
    found = {
        name: leaf
        for name, leaf in named_leaves(env)
        if isinstance(leaf, float | np.generic | np.ndarray | jax.Array)
        if jnp.issubdtype(getattr(leaf, "dtype", float), jnp.floating)
        if np.size(leaf) <= _MOST_ENTRIES
    }
    delicate = _too_fine_for_float32(
        {k: x for k, x in found.items() if not isinstance(x, jax.Array)}
    )
    return {
        name: (jnp if is_traced(leaf) else np).array(leaf, jnp.result_type(leaf))
        for name, leaf in found.items()
        if name not in delicate
    }


def _too_fine_for_float32(numbers: EnvParameters) -> set[str]:
    """Name those whose rounding would spoil a difference, such as 1 - p or closes - opens.

    As Python constants they are combined in float64, so they stay constants.
    """
    values = {
        name: np.ravel(x).astype(float)[np.isfinite(np.ravel(x))] for name, x in numbers.items()
    }
    every = np.unique(np.concatenate([[1.0], *values.values()]))
    with np.errstate(over="ignore"):
        error = np.abs(every - every.astype(np.float32))
    spoiled = np.maximum(error[:-1], error[1:]) > _TOLERANCE * np.diff(every)
    delicate = np.concatenate([every[:-1][spoiled], every[1:][spoiled], every[error > _TOLERANCE]])
    return {name for name, own in values.items() if np.isin(own, delicate[delicate != 1]).any()}


def with_parameters(env: PyTree, parameters: EnvParameters) -> PyTree:
    if not parameters:
        return env
    leaves = [parameters.get(name, leaf) for name, leaf in named_leaves(env)]
    return jax.tree.unflatten(jax.tree.structure(env), leaves)


def traceable(parameters: EnvParameters, trial: Callable[[EnvParameters], Value]) -> Value:
    """Return a trial with all the parameters but those needed as plain numbers, as in an `if`."""

    def passes(name: str) -> bool:
        with contextlib.suppress(Exception):  # With another cause, the last trial raises it again.
            trial({name: parameters[name]})
            return True
        return False

    if parameters:
        with contextlib.suppress(Exception):
            return trial(parameters)
    return trial(
        {name: x for name, x in parameters.items() if len(parameters) > 1 and passes(name)}
    )
