"""The record that every environment returns, and the base of all records."""

import dataclasses
from typing import Any, Self, TypeAlias, dataclass_transform

import jax
import jax.numpy as jnp

PyTree: TypeAlias = Any


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Record:
    """A frozen dataclass, built by keyword, whose fields are the children of a JAX pytree."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, kw_only=True)(cls))

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


class TimeStep(Record):
    """What one environment reports after `reset` or `step`.

    Attributes:
        observation: The state that the step led to, as a member of `observation_space`.
        reward: The step's plain, undiscounted total.
        duration: The time that the step took: any finite number >= 0.
        terminated: The episode is over and nothing more can be earned.
        truncated: The episode was cut short, so the value of `observation` still counts.
        action_mask: The choices allowed next (True is allowed), in the action space's tree.
        reward_parts: [K] payments that make up `reward`, where a step has several. The learner
            counts sum(gamma ** offset * part).
        reward_offsets: [K] time from the decision to each payment.
        reward_spans: [K] time over which each payment is spread evenly, starting at its offset.
            None means that each is paid at once.
        group_reward: For a team, what the step paid to all members together.
        present: [A] which members are in the team now. None means all.
        deciding: [A] which of them must choose their next action now. None means all.

    A team of A members puts a leading member axis on observation, reward and action mask. Its
    duration and its two flags are the whole team's.
    """

    observation: PyTree
    reward: Any = 0.0
    duration: Any = 1.0
    terminated: Any = False
    truncated: Any = False
    action_mask: PyTree = None
    reward_parts: Any = None
    reward_offsets: Any = None
    reward_spans: Any = None
    group_reward: Any = None
    present: Any = None
    deciding: Any = None


@dataclasses.dataclass(frozen=True)
class Team:
    """What is static about a team. With `own_clocks`, a step need not be everyone's decision."""

    members: int
    own_clocks: bool


def is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def select(condition: Any, chosen: PyTree, otherwise: PyTree = None) -> PyTree:
    """`where` over trees, with the condition on the leading axes. `otherwise` defaults to 0."""

    def select_leaf(leaf: Any, other: Any) -> jax.Array:
        aligned = jnp.expand_dims(condition, range(jnp.ndim(condition), jnp.ndim(leaf)))
        return jnp.where(aligned, leaf, other)

    otherwise = jax.tree.map(jnp.zeros_like, chosen) if otherwise is None else otherwise
    return jax.tree.map(select_leaf, chosen, otherwise)


def spread(array: Any, like: Any) -> jax.Array:
    """Repeat a team's array for each member, to the shape of `like`."""
    return jnp.broadcast_to(jnp.expand_dims(array, range(array.ndim, like.ndim)), like.shape)
