"""An ONNX graph, built by running a JAX function on its values one primitive at a time.

Every value is a constant, or `Rows`: a tensor with one more axis than JAX knows of, the batch. So
all shapes are static, and no row can depend on another.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.typing import DTypeLike

from jaxgae.core.records import is_key
from jaxgae.core.types import PyTree

Shape: TypeAlias = Sequence[int]
Like: TypeAlias = Annotated[Any, "anything with the shape and dtype of one row"]
Value: TypeAlias = Annotated[Any, "Rows, or a NumPy array that is the same for all rows"]

# A rule is called as rule(graph, out, *operands, **params), where `out` is like its first result.
Rule = Callable[..., Value | Sequence[Value]]
UNSUPPORTED = "Unsupported"

# These only wrap a function, which is in the parameter named.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
# Their rules take constants too, which saves compiling a program for each.
_IN_NUMPY = {"broadcast_in_dim", "reshape", "squeeze", "transpose"}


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
        narrow, wider = np.dtype(value.dtype), held(value.dtype)
        if not isinstance(value, Rows) or narrow.itemsize >= wider.itemsize:
            return value
        name = self.recast(self.recast(value.name, wider, narrow), narrow, wider)
        return dataclasses.replace(value, name=name)


class Translator(Graph):
    """`moves` only rearrange values. What `computations` give may need rounding to its dtype."""

    def __init__(self, moves: Mapping[str, Rule], computations: Mapping[str, Rule]) -> None:
        super().__init__()
        self._moves, self._rules = moves, {**moves, **computations}

    def call(self, function: Callable[..., PyTree], *values: PyTree) -> PyTree:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), values)
        # Without jit, a scan is a Python loop, and so arrives unrolled.
        with jax.disable_jit():
            traced = jax.jit(lambda *x: function(*x)).trace(*shapes)
            # This spells out what JAX keeps as one high-level step, such as an einsum.
            plain = traced.lojax.jaxpr
        return traced.out_tree.unflatten(self.run(plain, *jax.tree.leaves(values)))

    def run(self, closed: Any, *values: Value) -> list[Value]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        known = dict(zip(jaxpr.constvars, map(_on_host, constants), strict=True))
        known.update(zip(jaxpr.invars, values, strict=True))

        def read(atom: Any) -> Value:
            aval = atom.aval
            return np.array(atom.val, aval.dtype) if isinstance(atom, Literal) else known[atom]

        for step in jaxpr.eqns:
            if step.outvars:  # The others are for their effects, such as printing.
                results = self._step(step, list(map(read, step.invars)))
                known.update(zip(step.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _step(self, step: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
        if inner := _CALLS.get(step.primitive.name):
            return self.run(step.params[inner], *operands)
        outs: list[Like] = [variable.aval for variable in step.outvars]
        try:
            return self._translated(step, operands, outs)
        except Unsupported as what:
            # It is an error only if the action needs it, which a critic's steps are not.
            inputs = (x.name for x in operands if isinstance(x, Rows))
            names = self.nodes_of(UNSUPPORTED, len(outs), *inputs, what=str(what), outs=tuple(outs))
            return [rows(name, x.shape, x.dtype) for name, x in zip(names, outs, strict=True)]

    def _translated(self, step: JaxprEqn, operands: list[Value], outs: list) -> Sequence[Value]:
        name, several = step.primitive.name, step.primitive.multiple_results
        if all(0 in out.shape for out in outs):
            return [np.zeros(out.shape, out.dtype) for out in outs]
        if not any(isinstance(x, Rows) for x in operands):
            if name not in _IN_NUMPY:
                results = step.primitive.bind(*operands, **step.params)
                return list(map(_on_host, results if several else [results]))
        elif name not in self._rules:
            raise Unsupported(name)
        elif any(is_key(x) or x.dtype.kind == "c" for x in (*operands, *outs)):
            raise Unsupported(f"{name} of keys or complex numbers")
        results = self._rules[name](self, outs[0], *operands, **step.params)
        results = results if several else [results]
        return results if name in self._moves else list(map(self.rounded, results))


def in_jax(function: Callable[..., PyTree]) -> Rule:
    """Make a rule of a JAX function that does the same with simpler primitives."""

    def rule(graph: Translator, out: Value, *operands: Value, **params: Any) -> Value:
        return graph.call(lambda *x: function(*x, **params), *operands)

    return rule


def _on_host(array: Value) -> Value:
    return array if is_key(array) else np.asarray(array)
