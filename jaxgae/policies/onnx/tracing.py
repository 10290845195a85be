"""Running a JAX function on a graph's values, one primitive at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxgae.core.records import is_key
from jaxgae.core.types import PyTree
from jaxgae.policies.onnx.graph import Graph, Like, Rows, Unsupported, Value, rows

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
            return [rows(own, x.shape, x.dtype) for own, x in zip(names, outs, strict=True)]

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
