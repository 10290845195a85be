"""A policy's inputs and outputs in an ONNX file, by name. docs/policies.md lists them."""

import collections
import json
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space

from jaxgae.core import spaces
from jaxgae.core.errors import ConfigError, require
from jaxgae.core.types import Noise, Numbers, PyTree
from jaxgae.models.agent import Agent
from jaxgae.policies.export import Act, one_row
from jaxgae.policies.onnx.graph import UNSUPPORTED, Like, Node, Translator, held
from jaxgae.policies.onnx.primitives import COMPUTATIONS, MOVES

# A uniform number of exactly 0 or 1 would make infinite noise.
_MARGIN = 2.0**-24
# The oldest with bitwise operators and scatters by maximum, and the file version that came with it.
_OPSET, _IR_VERSION = 18, 8

Named = dict[str, Numbers]


def as_onnx(act: Act, agent: Agent, explores: bool, masked: bool | None) -> bytes:
    """`act` takes the keyword `noise` in place of a key."""
    space, actions = agent.actor_space, agent.actions
    draws = 2 * sum(head.columns for head in actions.heads) if explores else 0

    def act_with(*arguments: PyTree, uniform: Numbers, **given: Numbers) -> PyTree:
        return act(*arguments, noise=_noise(agent, uniform) if explores else None, **given)

    uniform = jax.ShapeDtypeStruct((draws,), jnp.float32)
    act_once, shapes, others = one_row(act_with, agent, masked, uniform=uniform)
    observed_parts = _named("observation", space, shapes)

    def function(inputs: Named, uniform: Numbers) -> Named:
        parts = map(inputs.get, observed_parts)
        observation = spaces.map_leaves(lambda _: next(parts), space)
        found = act_once(observation, uniform=uniform, **{name: inputs[name] for name in others})
        if "memory" not in others:
            return collections.OrderedDict(_named("action", actions.space, found))
        action, memory = found
        return collections.OrderedDict(_named("action", actions.space, action), next_memory=memory)

    return serialized(function, observed_parts | others, draws, _metadata(agent))


def _metadata(agent: Agent) -> dict[str, str]:
    """Give the names in JSON: one list, or a list for each input or output that has names."""
    found, used = {}, {"observation": agent.actor_space, "action": agent.actions.space}
    for whole, named in vars(agent.names).items():
        paths = (path for path, _ in spaces.named_leaves(used[whole]) if path in named)
        if names := named.get("") or {f"{whole}.{path}": named[path] for path in paths}:
            found[f"{whole}_names"] = json.dumps(names, ensure_ascii=False)
    return found


def _named(whole: str, space: Space, tree: PyTree) -> Named:
    found = {}
    pairs = zip(spaces.named_leaves(space, whole), spaces.leaves(space, tree), strict=True)
    for (name, _), (_, part) in pairs:
        if name in found:
            raise ConfigError(f"two parts of the {whole} would be named {name!r}: rename a key")
        found[name] = part
    return found


def _noise(agent: Agent, uniform: jax.Array) -> Noise:
    """Make what `Actions.noise` draws for one row: Gumbel for choices, and normal for a Box."""
    heads, batch = agent.actions.heads, (1, 1) if agent.architecture.members else (1,)
    uniform = jnp.clip(uniform, _MARGIN, 1 - _MARGIN).reshape(2, *batch, -1)
    parts = jnp.split(uniform, np.cumsum([head.columns for head in heads])[:-1], axis=-1)
    return tuple(
        -jnp.log(-jnp.log(first)) if head.discrete else _normal(first, second)
        for head, (first, second) in zip(heads, parts, strict=True)
    )


def _normal(first: jax.Array, second: jax.Array) -> jax.Array:
    """The Box-Muller transform. JAX's inverse normal needs operators that ONNX lacks."""
    return jnp.sqrt(-2 * jnp.log(first)) * jnp.cos(2 * np.pi * second)


def serialized(
    function: Callable[[Named, Numbers], Named],
    inputs: Mapping[str, Like],
    draws: int = 0,
    metadata: dict[str, str] | None = None,
) -> bytes:
    """`function` takes one row of the inputs, and `draws` fresh uniform numbers in [0, 1]."""
    onnx = require("onnx", "onnx")
    graph = Translator(MOVES, COMPUTATIONS)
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
        attributes = {key: code(x) if isinstance(x, np.dtype) else x for key, x in node.attributes}
        return helper.make_node(node.operator, node.inputs, names, **attributes)

    arrays = [onnx.numpy_helper.from_array(x, n) for n, x in graph.constants.items() if n in used]
    model = helper.make_model(
        helper.make_graph(
            [made(*node) for node in nodes], "policy", declared(inputs), declared(outputs), arrays
        ),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="jaxgae",
    )
    helper.set_model_props(model, metadata or {})
    return model.SerializeToString()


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
