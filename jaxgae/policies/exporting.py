"""A policy as a StableHLO program that needs only JAX to run."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import export
from jax.typing import DTypeLike

from jaxgae.core import spaces
from jaxgae.core.records import select
from jaxgae.core.types import Action, Memory, Numbers, Observation, PyTree
from jaxgae.models.agent import Agent


def export_policy(
    act: Callable[..., tuple[Action, Memory]], agent: Agent, explore: bool | str, masked: bool
) -> export.Exported:
    (batch,) = export.symbolic_shape("batch")
    architecture = agent.architecture

    def rows(shape: tuple[int, ...], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((batch, *shape), dtype)

    observation = spaces.map_leaves(
        lambda leaf: rows(leaf.shape, spaces.observed_dtype(leaf)), agent.observation_space
    )
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), observation)
    mask = jnp.ones(agent.actions.num_choices, bool) if masked else None
    layout = jax.eval_shape(act, one, action_mask=mask)[1]
    inputs = {}
    if masked:
        inputs["action_mask"] = rows((agent.actions.num_choices,), bool)
    if explore:
        inputs["key"] = rows((2,), jnp.uint32)
    if architecture.own_clocks:
        inputs["deciding"] = rows((), bool)
    for name in {"reward", "duration"} & {*architecture.previous}:
        inputs[f"previous_{name}"] = rows((), jnp.float32)
    if layout is not None:
        size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(layout))
        inputs["memory"] = rows((1 + size,), jnp.float32)

    def act_once(
        observation: Observation, memory: Numbers = None, key: Numbers = None, **given: Numbers
    ) -> PyTree:
        key = None if key is None else jax.random.wrap_key_data(key, impl="threefry2x32")
        fresh = act(observation, explore=explore, key=key, **given)
        if layout is None:
            return fresh[0]
        key = None if key is None else jax.random.clone(key)
        later = act(observation, _unpack(memory, layout), explore=explore, key=key, **given)
        action, memory = select(memory[0] == 0, fresh, later)
        return action, _pack(memory)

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
