"""A policy as a function of plain arrays, and as a StableHLO program that needs only JAX to run."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import export

from jaxgae.core import masks, spaces
from jaxgae.core.records import select
from jaxgae.core.types import Action, Memory, Numbers, Observation, PyTree
from jaxgae.models.agent import Agent

Act = Callable[..., tuple[Action, Memory]]
Shapes = dict[str, jax.ShapeDtypeStruct]


def one_row(
    act: Act, agent: Agent, masked: bool | None, **randomness: PyTree
) -> tuple[Callable[..., PyTree], Observation, Shapes]:
    """Return `act` for one row, with its memory as one vector, and the shapes that it takes.

    The function returns the action, or the action and the memory if it takes one. It also takes
    what `randomness` gives the shapes of, and hands that on to `act`.
    """
    architecture, shaped = agent.architecture, jax.ShapeDtypeStruct
    observation = spaces.map_leaves(
        lambda leaf: shaped(leaf.shape, spaces.observed_dtype(leaf)), agent.actor_space
    )
    if masked is None:
        masked = agent.needs_mask and masks.given_or_observed(None, observation) is None
    inputs = {"action_mask": shaped((agent.actions.num_choices,), bool)} if masked else {}
    if architecture.own_clocks:
        inputs["deciding"] = shaped((), bool)
    for name in sorted({"reward", "duration"} & {*architecture.previous}):
        inputs[f"previous_{name}"] = shaped((), jnp.float32)
    layout = jax.eval_shape(act, observation, **inputs, **randomness)[1]
    if layout is not None:
        size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(layout))
        inputs["memory"] = shaped((1 + size,), jnp.float32)

    def act_once(observation: Observation, memory: Numbers = None, **given: PyTree) -> PyTree:
        fresh = act(observation, **given)
        if layout is None:
            return fresh[0]
        later = act(observation, _unpack(memory, layout), **given)
        action, memory = select(memory[0] == 0, fresh, later)
        return action, _pack(memory)

    return act_once, observation, inputs


def export_policy(
    act: Act, agent: Agent, explore: bool | str, masked: bool | None
) -> export.Exported:
    def act_with_bits(*arguments: PyTree, key: Numbers = None, **given: Numbers) -> PyTree:
        key = None if key is None else jax.random.wrap_key_data(key, impl="threefry2x32")
        return act(*arguments, explore=explore, key=key, **given)

    key = {"key": jax.ShapeDtypeStruct((2,), jnp.uint32)} if explore else {}
    act_once, observation, inputs = one_row(act_with_bits, agent, masked, **key)
    (batch,) = export.symbolic_shape("batch")
    observation, inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((batch, *x.shape), x.dtype), (observation, inputs | key)
    )
    return export.export(jax.jit(jax.vmap(act_once)), platforms=("cpu", "cuda", "tpu"))(
        observation, **inputs
    )


def _pack(memory: Memory) -> jax.Array:
    """The leading 1 tells a memory from the zeros that start an episode."""
    return jnp.hstack([jnp.ones(1), *map(jnp.ravel, jax.tree.leaves(memory))], dtype=jnp.float32)


def _unpack(vector: jax.Array, layout: Memory) -> Memory:
    end = 1

    def take(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        nonlocal end
        start, end = end, end + math.prod(leaf.shape)
        return vector[start:end].reshape(leaf.shape).astype(leaf.dtype)

    return jax.tree.map(take, layout)
