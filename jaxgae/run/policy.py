"""A trained policy, for use outside training."""

import functools
import math
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from jaxgae import masks, spaces
from jaxgae.distributions import Exploration
from jaxgae.learn.rewards import ValueUnits
from jaxgae.networks.agent import Agent, Context, Weights
from jaxgae.networks.modules import initial_memory
from jaxgae.records import PyTree, Record, select
from jaxgae.run.exporting import export_policy

Explore = bool | Literal["random"]


class Choice(Record):
    """An action, its log-probability under the way it was chosen (0 if greedy), and the memory."""

    action: PyTree
    log_prob: jax.Array
    memory: PyTree


def exploration_of(explore: Explore) -> Exploration:
    if explore not in (False, True, "random"):
        raise ValueError(f'explore must be False, True or "random", not {explore!r}')
    return "random" if explore == "random" else "sample" if explore else "greedy"


class Policy:
    """Acts on raw observations, one or any batch, with the normalisation that training ended on.

    The methods are pure, so they also work under `jax.jit` and `jax.vmap`. `memory` is None at the
    start of an episode, and afterwards what the last `act` returned.

    For a team the last batch axis is the members', and `present` and `deciding` have the batch's
    shape. A member that is not deciding repeats its action and keeps its memory.
    """

    def __init__(self, agent: Agent, weights: Weights, units: ValueUnits) -> None:
        self._agent, self._weights, self._units = agent, weights, units

    @property
    def observation_space(self) -> Space:
        return self._agent.observation_space

    @property
    def action_space(self) -> Space:
        return self._agent.actions.space

    def act(
        self,
        observation: PyTree,
        memory: PyTree = None,
        *,
        action_mask: PyTree = None,
        explore: Explore = False,
        key: jax.Array | None = None,
        previous_reward: Any = None,
        previous_duration: Any = None,
        present: Any = None,
        deciding: Any = None,
    ) -> tuple[PyTree, PyTree]:
        """Return `(action, memory)`: greedy, or with a key sampled (True) or uniform ("random")."""
        choice = self.choose(
            observation,
            memory,
            action_mask=action_mask,
            explore=explore,
            key=key,
            previous_reward=previous_reward,
            previous_duration=previous_duration,
            present=present,
            deciding=deciding,
        )
        return choice.action, choice.memory

    def choose(
        self,
        observation: PyTree,
        memory: PyTree = None,
        *,
        action_mask: PyTree = None,
        explore: Explore = False,
        key: jax.Array | None = None,
        previous_reward: Any = None,
        previous_duration: Any = None,
        present: Any = None,
        deciding: Any = None,
    ) -> Choice:
        """Like `act`, but return a record that also holds the log-probability."""
        exploration = exploration_of(explore)
        if exploration != "greedy" and key is None:
            raise ValueError("exploring needs a key, such as key=jax.random.key(0)")
        batch, context = self._context(
            observation, memory, previous_reward, previous_duration, present, deciding
        )
        action_mask = masks.given_or_observed(action_mask, observation)
        if action_mask is not None and self._agent.actions.num_logits:
            context = context.replace(action_mask=self._flat_mask(action_mask, batch, context))
        choice = _choose(self._agent, exploration, batch, self._weights, context, key)
        return (
            choice
            if _is_traced(choice)
            else choice.replace(action=_on_host(self.action_space, choice.action))
        )

    def value(
        self,
        observation: PyTree,
        memory: PyTree = None,
        *,
        previous_reward: Any = None,
        previous_duration: Any = None,
        present: Any = None,
        deciding: Any = None,
    ) -> jax.Array:
        """Return V(observation) in reward units; under the average objective, a relative value."""
        batch, context = self._context(
            observation, memory, previous_reward, previous_duration, present, deciding
        )
        architecture = self._agent.architecture
        if architecture.critic != "own" and not batch:
            raise ValueError("a central critic values a whole team: give observation a member axis")
        if (
            architecture.own_clocks
            and deciding is not None
            and previous_duration is None
            and memory is not None
        ):
            raise ValueError("pass previous_duration: the time since each member last decided")
        return _value(self._agent, batch, self._weights, self._units, context)

    def export(self, *, explore: Explore = False, masked: bool = False) -> jax.export.Exported:
        """Return `act` for a batch of any size, as a program that runs without this package.

        Its `serialize()` gives bytes for `jax.export.deserialize`. With `masked` it takes a flat
        `action_mask`. docs/policies.md lists its arguments.
        """
        exploration_of(explore)
        return export_policy(self, self._agent, explore, masked)

    def _context(
        self,
        observation: PyTree,
        memory: PyTree,
        reward: Any,
        duration: Any,
        present: Any,
        deciding: Any,
    ) -> tuple[tuple[int, ...], Context]:
        """Return the batch shape, and the context with it merged into [N], or a team's [N, A]."""
        agent, architecture = self._agent, self._agent.architecture
        batch, observation = _as_batch(self.observation_space, observation)
        members = (batch[-1] if batch else 1,) if architecture.members else ()
        shape = (math.prod(batch) // max(math.prod(members), 1), *members)

        def merged(array: Any) -> Any:
            return array.reshape(*shape, *array.shape[len(batch) :])

        def per_row(name: str, value: Any, default: Any) -> Any:
            xp: Any = jnp if _is_traced(value) else np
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
        _check_values(self.observation_space, observation, present)

        if memory is None:
            first = np.ones(shape, bool)
            recalled, sample = initial_memory(architecture, shape), agent.actions.zeros(shape)
        else:
            if any(leaf.shape[: len(batch)] != batch for leaf in jax.tree.leaves(memory)):
                raise ValueError(f"memory comes from a batch of another shape than {batch}")
            recalled, sample, *undecided = jax.tree.map(merged, memory)
            first = undecided[0] | ~present if members else np.zeros(shape, bool)
        return batch, Context(
            observation=spaces.map_leaves(
                lambda leaf, x: x.astype(spaces.observed_dtype(leaf)),
                self.observation_space,
                observation,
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

    def _flat_mask(self, mask: PyTree, batch: tuple[int, ...], context: Context) -> jax.Array:
        branches = self._agent.actions.branches
        flat = masks.flatten(self.action_space, mask, batch, jnp)
        flat = flat.reshape(*context.first.shape, flat.shape[-1])
        if context.deciding is not None:
            flat |= ~context.deciding[..., None]
        if not _is_traced(flat) and not np.all(branches.allowed(flat).any(-1)):
            raise ValueError("action_mask allows nothing: True marks an allowed action")
        return flat


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _choose(
    agent: Agent,
    exploration: Exploration,
    batch: tuple[int, ...],
    weights: Weights,
    context: Context,
    key: jax.Array | None,
) -> Choice:
    noise = None if key is None else agent.actions.noise(key, context.first.shape)
    decision = agent.decide(weights, context.without_absent(), noise, exploration)
    architecture, memory = agent.architecture, None
    if decision.memory or architecture.previous or architecture.own_clocks:
        undecided = (context.first & ~context.deciding,) if architecture.members else ()
        memory = (decision.memory, decision.sample, *undecided)
    choice = Choice(action=decision.action, log_prob=decision.log_prob, memory=memory)
    return jax.tree.map(lambda x: x.reshape((*batch, *x.shape[context.first.ndim :])), choice)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _value(
    agent: Agent, batch: tuple[int, ...], weights: Weights, units: ValueUnits, context: Context
) -> jax.Array:
    value = units.restore(agent.critique(weights, context.without_absent()).value)
    if agent.architecture.critic != "own":
        return value.reshape(batch[:-1])
    return (value if context.present is None else select(context.present, value)).reshape(batch)


def _as_batch(space: Space, observation: PyTree) -> tuple[tuple[int, ...], PyTree]:
    """Return the batch shape that all parts share, and the parts as arrays."""
    batches: set[tuple[int, ...]] = set()

    def as_array(leaf: Any, value: Any) -> Any:
        if isinstance(value, Mapping):
            raise ValueError(f"observation is a dict, but its space is {leaf}: stack its values")
        value = jnp.asarray(value) if _is_traced(value) else np.asarray(value)
        split = value.ndim - len(leaf.shape)
        if split < 0 or value.shape[split:] != leaf.shape:
            raise ValueError(f"observation has shape {value.shape}, but its space is {leaf}")
        batches.add(value.shape[:split])
        return value

    observation = spaces.map_leaves(as_array, space, observation)
    if len(batches) != 1:
        raise ValueError(f"the parts of observation have different batch shapes: {batches}")
    return batches.pop(), observation


def _check_values(space: Space, observation: PyTree, present: Any) -> None:
    for leaf, rows in spaces.leaves(space, observation):
        if _is_traced((rows, present)):
            continue
        rows = rows if present is None else rows[present]
        if isinstance(leaf, Box):
            if not np.isfinite(rows).all():
                raise ValueError("observation holds a value that is not finite")
            continue
        sizes, starts = spaces.categories(leaf)
        choices = rows.reshape(len(rows), len(sizes)) - starts
        if not ((choices >= 0) & (choices < sizes) & (choices % 1 == 0)).all():
            raise ValueError(f"observation holds a value outside its space, {leaf}")


def _is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _on_host(space: Space, action: PyTree) -> PyTree:
    # Gymnasium environments expect NumPy values, and some use a discrete action as a dict key.
    return spaces.map_leaves(lambda leaf, part: spaces.to_host(leaf, part)[()], space, action)
