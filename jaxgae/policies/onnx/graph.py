"""An ONNX graph under construction.

Every value is a constant, or `Rows`: a tensor with one more axis than JAX knows of, the batch. So
all shapes are static, and no row can depend on another.
"""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Shape: TypeAlias = Sequence[int]
Like: TypeAlias = Annotated[Any, "anything with the shape and dtype of one row"]
Value: TypeAlias = Annotated[Any, "Rows, or a NumPy array that is the same for all rows"]


class Unsupported(Exception):
    """Says what has no translation."""


@dataclasses.dataclass(frozen=True)
class Rows:
    """The tensor `name` is [batch, *stored]. It gets `shape` only once a node needs it to."""

    name: str
    stored: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: np.dtype


class Node(NamedTuple):
    operator: str
    inputs: tuple[str, ...]
    attributes: tuple[tuple[str, Any], ...]


def held(dtype: DTypeLike) -> np.dtype:
    """Return the dtype in which the graph holds one of JAX's. Runtimes compute in few others."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.dtype(np.int32 if np.can_cast(dtype, np.int32) else np.int64)
    return np.dtype(bool if jnp.issubdtype(dtype, jnp.bool) else np.float32)


def rows(name: str, shape: Shape, dtype: DTypeLike) -> Rows:
    return Rows(name, tuple(shape), tuple(shape), dtype)  # type: ignore[arg-type]


class Graph:
    """Equal nodes and equal constants are made once. Their order is one in which they can run."""

    def __init__(self) -> None:
        self.inputs: dict[str, Like] = {}
        self.nodes: dict[Node, tuple[str, ...]] = {}
        self.constants: dict[str, np.ndarray] = {}
        self._constant_names: dict[tuple, str] = {}

    def input(self, name: str, like: Like) -> Value:
        self.inputs[name] = like
        if 0 in like.shape:
            return np.zeros(like.shape, like.dtype)
        return rows(self.recast(name, like.dtype, held(like.dtype)), like.shape, like.dtype)

    def nodes_of(self, operator: str, count: int, *inputs: str, **attributes: Any) -> tuple:
        """Add a node with `count` outputs, and return their names."""
        names = tuple(f"node_{len(self.nodes)}_{index}" for index in range(count))
        return self.nodes.setdefault(Node(operator, inputs, tuple(attributes.items())), names)

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.nodes_of(operator, 1, *inputs, **attributes)[0]

    def constant(self, array: Value) -> str:
        """Name an array as it is, without a batch axis."""
        array = np.asarray(array).astype(held(array.dtype))
        key = array.dtype, array.shape, array.tobytes()
        name = self._constant_names.setdefault(key, f"constant_{len(self.constants)}")
        self.constants[name] = array
        return name

    def integers(self, *numbers: int) -> str:
        return self.constant(np.array(numbers, np.int64))

    def name(self, value: Value) -> str:
        """Name a value with a batch axis, which for a constant has length 1."""
        if not isinstance(value, Rows):
            return self.constant(value[None])
        if value.shape == value.stored:
            return value.name
        return self.node("Reshape", value.name, self.integers(0, *value.shape))

    def full(self, value: Value) -> str:
        """Name a value with a whole batch axis, for the operators that do not broadcast."""
        if isinstance(value, Rows):
            return self.name(value)
        batch = self.node("Shape", next(iter(self.inputs)), end=1)
        shape = self.node("Concat", batch, self.integers(*value.shape), axis=0)
        return self.node("Expand", self.name(value), shape)

    def apply(self, operator: str, like: Like, *inputs: Value | str, **attributes: Any) -> Rows:
        names = (x if isinstance(x, str) else self.name(x) for x in inputs)
        return rows(self.node(operator, *names, **attributes), like.shape, like.dtype)

    def reshape(self, value: Value, shape: Shape) -> Value:
        if isinstance(value, Rows):
            return dataclasses.replace(value, shape=tuple(shape))
        return value.reshape(shape)

    def transpose(self, value: Value, order: Shape) -> Value:
        shape = [value.shape[axis] for axis in order]
        if (long := [axis for axis in order if value.shape[axis] > 1]) == sorted(long):
            return self.reshape(value, shape)
        if not isinstance(value, Rows):
            return value.transpose(order)
        name = self.node("Transpose", self.name(value), perm=(0, *(int(x) + 1 for x in order)))
        return rows(name, shape, value.dtype)

    def recast(self, name: str, old: DTypeLike, new: DTypeLike) -> str:
        return name if np.dtype(old) == np.dtype(new) else self.node("Cast", name, to=np.dtype(new))

    def cast(self, value: Value, dtype: DTypeLike) -> Value:
        if not isinstance(value, Rows):
            return value.astype(dtype)
        name = self.recast(value.name, held(value.dtype), held(dtype))
        return dataclasses.replace(value, name=name, dtype=np.dtype(dtype))

    def as_number(self, value: Value) -> Value:
        """Few operators take booleans."""
        return self.cast(value, np.int32) if value.dtype == bool else value

    def rounded(self, value: Value) -> Value:
        """Wrap or round a value that is held in a wider dtype, as its own would."""
        own, wider = np.dtype(value.dtype), held(value.dtype)
        if not isinstance(value, Rows) or own.itemsize >= wider.itemsize:
            return value
        name = self.recast(self.recast(value.name, wider, own), own, wider)
        return dataclasses.replace(value, name=name)
