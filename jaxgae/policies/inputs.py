"""From the raw arguments of a policy's methods to an agent's context, or to a clear error."""

import math
import warnings
from collections.abc import Mapping
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from jaxgae.core import masks, spaces
from jaxgae.core.records import is_traced
from jaxgae.core.types import Flags, Mask, Memory, Numbers, Observation
from jaxgae.models.agent import Agent
from jaxgae.models.context import Context


def read_context(
    agent: Agent,
    observation: Observation,
    memory: Memory,
    reward: Numbers,
    duration: Numbers,
    present: Flags,
    deciding: Flags,
) -> tuple[tuple[int, ...], Context]:
    """Return the batch shape, and the context with it merged into [N], or a team's [N, A]."""
    space, architecture = agent.observation_space, agent.architecture
    batch, observation = _as_batch(space, observation)
    members = (batch[-1] if batch else 1,) if architecture.members else ()
    shape = (math.prod(batch) // max(math.prod(members), 1), *members)

    def merged(array: Numbers) -> Numbers:
        return array.reshape(*shape, *array.shape[len(batch) :])

    def per_row(name: str, value: Numbers, default: Numbers) -> Numbers:
        xp: ModuleType = jnp if is_traced(value) else np
        value = xp.asarray(default if value is None else value, default.dtype)
        try:
            return merged(xp.broadcast_to(value, batch))
        except ValueError:
            raise ValueError(f"{name} has shape {value.shape}, but the batch {batch}") from None

    for name, value in (("reward", reward), ("duration", duration)):
        if value is None and memory is not None and name in architecture.previous:
            raise ValueError(f"this policy was trained on previous_{name}: pass it")
    if architecture.members:
        present = per_row("present", present, np.True_)
        deciding = present & per_row("deciding", deciding, np.True_)
    elif present is not None or deciding is not None:
        raise ValueError("present and deciding are for a team's policy")
    observation = jax.tree.map(merged, observation)
    _check_values(space, observation, present)

    if memory is None:
        first = np.ones(shape, bool)
        recalled, sample = agent.model.initial_memory(shape), agent.actions.zeros(shape)
    else:
        if any(leaf.shape[: len(batch)] != batch for leaf in jax.tree.leaves(memory)):
            raise ValueError(f"memory comes from a batch of another shape than {batch}")
        recalled, sample, *undecided = jax.tree.map(merged, memory)
        first = undecided[0] | ~present if members else np.zeros(shape, bool)
    return batch, Context(
        observation=spaces.map_leaves(
            lambda leaf, x: x.astype(spaces.observed_dtype(leaf)), space, observation
        ),
        action_mask=None,
        first=first,
        memory=recalled,
        previous=agent.previous(
            sample,
            per_row("previous_reward", reward, np.float32(0)),
            per_row("previous_duration", duration, np.float32(0)),
        ),
        present=present,
        deciding=deciding,
    )


def with_mask(
    agent: Agent, context: Context, batch: tuple[int, ...], mask: Mask, observation: Observation
) -> Context:
    mask = masks.given_or_observed(mask, observation)
    if mask is None and agent.architecture.masked:
        warnings.warn(
            "this policy was trained with action masks, so without action_mask= it may choose "
            "what is forbidden. Export it with masked=True",
            stacklevel=4,
        )
    if mask is None or not agent.actions.num_choices:
        return context
    flat = masks.flatten(agent.actions.space, mask, batch, jnp)
    flat = flat.reshape(*context.first.shape, flat.shape[-1])
    if context.deciding is not None:
        flat |= ~context.deciding[..., None]
    if not is_traced(flat) and not np.all(agent.actions.branches.allow_something(flat)):
        raise ValueError("action_mask allows nothing: True marks an allowed action")
    return context.replace(action_mask=flat)


def _as_batch(space: Space, observation: Observation) -> tuple[tuple[int, ...], Observation]:
    """Return the batch shape that all parts share, and the parts as arrays."""
    batches: set[tuple[int, ...]] = set()

    def as_array(leaf: spaces.Leaf, value: Numbers) -> Numbers:
        if isinstance(value, Mapping):
            raise ValueError(f"observation is a dict, but its space is {leaf}: stack its values")
        value = jnp.asarray(value) if is_traced(value) else np.asarray(value)
        split = value.ndim - len(leaf.shape)
        if split < 0 or value.shape[split:] != leaf.shape:
            raise ValueError(f"observation has shape {value.shape}, but its space is {leaf}")
        batches.add(value.shape[:split])
        return value

    observation = spaces.map_leaves(as_array, space, observation)
    if len(batches) != 1:
        raise ValueError(f"the parts of observation have different batch shapes: {batches}")
    return batches.pop(), observation


def _check_values(space: Space, observation: Observation, present: Flags) -> None:
    for (name, leaf), (_, rows) in zip(
        spaces.named_leaves(space), spaces.leaves(space, observation), strict=True
    ):
        if is_traced((rows, present)):
            continue
        rows = rows if present is None else rows[present]
        if isinstance(leaf, Box):
            if not np.isfinite(rows).all():
                raise ValueError(f"{spaces.part(name)} holds a value that is not finite")
            if leaf.low.itemsize == 1 and not np.array_equal(rows, rows.astype(leaf.dtype)):
                warnings.warn(
                    f"{spaces.part(name)} is changed by the cast to its space's {leaf.dtype}: "
                    f"give it as the environment does, inside {leaf}",
                    stacklevel=5,
                )
            continue
        sizes, starts = spaces.categories(leaf)
        choices = rows.reshape(len(rows), len(sizes)) - starts
        if not ((choices >= 0) & (choices < sizes) & (choices % 1 == 0)).all():
            raise ValueError(f"{spaces.part(name)} holds a value outside its space, {leaf}")
