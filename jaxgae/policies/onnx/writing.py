"""From a function of named arrays to the bytes of an ONNX file."""

from collections.abc import Callable, Mapping

import numpy as np

from jaxgae.core.errors import ConfigError, require
from jaxgae.core.types import Numbers
from jaxgae.policies.onnx import arithmetic, indexing, moves
from jaxgae.policies.onnx.graph import Like, Node, held
from jaxgae.policies.onnx.tracing import UNSUPPORTED, Translator

# The oldest with bitwise operators and scatters by maximum, and the file version that came with it.
_OPSET, _IR_VERSION = 18, 8

Named = dict[str, Numbers]


def serialized(
    function: Callable[[Named, Numbers], Named], inputs: Mapping[str, Like], draws: int = 0
) -> bytes:
    """`function` takes one row of the inputs, and `draws` fresh uniform numbers in [0, 1]."""
    onnx = require("onnx", "onnx")
    graph = Translator(moves.RULES, arithmetic.RULES | indexing.RULES)
    given = {name: graph.input(name, like) for name, like in inputs.items()}
    blank = np.zeros(draws, np.float32)
    uniform: Numbers = blank
    if draws:
        # One node draws them all, since a runtime may give several nodes related seeds.
        uniform = graph.apply("RandomUniformLike", blank, graph.full(blank))
    outputs, ends = graph.call(function, given, uniform), {}
    for name, value in outputs.items():
        ends[name] = graph.recast(graph.full(value), held(value.dtype), value.dtype)
    nodes, used = _needed(graph.nodes, set(ends.values()))
    nodes += [(Node("Identity", (end,), ()), (name,)) for name, end in ends.items()]
    helper, code = onnx.helper, onnx.helper.np_dtype_to_tensor_dtype

    def declared(values: Mapping[str, Like]) -> list:
        return [
            helper.make_tensor_value_info(name, code(np.dtype(x.dtype)), ["batch", *x.shape])
            for name, x in values.items()
        ]

    def made(node: Node, names: tuple[str, ...]) -> object:
        own = {key: code(x) if isinstance(x, np.dtype) else x for key, x in node.attributes}
        return helper.make_node(node.operator, node.inputs, names, **own)

    arrays = [onnx.numpy_helper.from_array(x, n) for n, x in graph.constants.items() if n in used]
    return helper.make_model(
        helper.make_graph(
            [made(*node) for node in nodes], "policy", declared(inputs), declared(outputs), arrays
        ),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="jaxgae",
    ).SerializeToString()


def _needed(
    nodes: Mapping[Node, tuple[str, ...]], ends: set[str]
) -> tuple[list[tuple[Node, tuple[str, ...]]], set[str]]:
    """Return the nodes that the ends depend on, and the names that those read."""
    kept, used = [], set(ends)
    for node, names in reversed([*nodes.items()]):
        if used.intersection(names):
            kept.append((node, names))
            used.update(node.inputs)
    if missing := {dict(x.attributes)["what"] for x, _ in kept if x.operator == UNSUPPORTED}:
        raise ConfigError(
            f"this policy uses JAX's {', '.join(sorted(missing))}, which has no ONNX translation: "
            "compute that another way, or use policy.export()"
        )
    return kept[::-1], used
