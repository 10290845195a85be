"""A trained policy, for use outside training."""

import functools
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
from jaxgae.records import PyTree, Record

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
    ) -> Choice:
        """Like `act`, but return a record that also holds the log-probability."""
        exploration = exploration_of(explore)
        if exploration != "greedy" and key is None:
            raise ValueError("exploring needs a key, such as key=jax.random.key(0)")
        batch, context = self._context(observation, memory, previous_reward, previous_duration)
        action_mask = masks.given_or_observed(action_mask, observation)
        if action_mask is not None and self._agent.actions.num_logits:
            context = context.replace(action_mask=self._flat_mask(action_mask, batch))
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
    ) -> jax.Array:
        """Return V(observation) in reward units; under the average objective, a relative value."""
        batch, context = self._context(observation, memory, previous_reward, previous_duration)
        return _value(self._agent, batch, self._weights, self._units, context)

    def _context(
        self, observation: PyTree, memory: PyTree, reward: Any, duration: Any
    ) -> tuple[tuple[int, ...], Context]:
        batches: set[tuple[int, ...]] = set()

        def checked(leaf: Any, value: Any) -> Any:
            value = jnp.asarray(value) if _is_traced(value) else np.asarray(value)
            split = value.ndim - len(leaf.shape)
            if split < 0 or value.shape[split:] != leaf.shape:
                raise ValueError(f"observation has shape {value.shape}, but its space is {leaf}")
            batches.add(value.shape[:split])
            value = value.reshape(-1, *leaf.shape)
            if isinstance(value, np.ndarray):
                _check_values(leaf, value)
            return value.astype(spaces.observed_dtype(leaf))

        observation = spaces.map_leaves(checked, self.observation_space, observation)
        if len(batches) != 1:
            raise ValueError(f"the parts of observation have different batch shapes: {batches}")
        (batch,) = batches
        size, architecture = int(np.prod(batch)), self._agent.architecture
        first = memory is None
        if first:
            memory = initial_memory(architecture, size), self._agent.actions.zeros((size,))
        else:
            memory = jax.tree.map(lambda x: x.reshape(size, x.shape[-1]), memory)

        def fed(name: str, value: Any) -> Any:
            if name not in architecture.previous:
                return None
            if value is None and not first:
                raise ValueError(f"this policy was trained on previous_{name}: pass it")
            value = jnp.asarray(0 if value is None else value, jnp.float32)
            return jnp.broadcast_to(value, batch).reshape(size)

        previous = self._agent.previous(memory[1], fed("reward", reward), fed("duration", duration))
        return batch, Context(
            observation=observation,
            action_mask=None,
            first=np.full(size, first),
            memory=memory[0],
            previous=previous,
        )

    def _flat_mask(self, mask: PyTree, batch: tuple[int, ...]) -> jax.Array:
        branches = self._agent.actions.branches
        flat = masks.flatten(self.action_space, mask, batch, jnp).reshape(-1, sum(branches.sizes))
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
    decision = agent.decide(weights, context, noise, exploration)
    remembers = decision.memory or agent.architecture.previous
    memory = (decision.memory, decision.sample) if remembers else None
    choice = Choice(action=decision.action, log_prob=decision.log_prob, memory=memory)
    return jax.tree.map(lambda x: x.reshape((*batch, *x.shape[1:])), choice)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _value(
    agent: Agent, batch: tuple[int, ...], weights: Weights, units: ValueUnits, context: Context
) -> jax.Array:
    return units.restore(agent.value(weights, context)).reshape(batch)


def _check_values(leaf: Any, rows: np.ndarray) -> None:
    if isinstance(leaf, Box):
        if not np.isfinite(rows).all():
            raise ValueError("observation holds a value that is not finite")
        return
    sizes, starts = spaces.categories(leaf)
    choices = rows.reshape(len(rows), -1) - starts
    if not ((choices >= 0) & (choices < sizes) & (choices % 1 == 0)).all():
        raise ValueError(f"observation holds a value outside its space, {leaf}")


def _is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _on_host(space: Space, action: PyTree) -> PyTree:
    # Gymnasium environments expect NumPy values, and some use a discrete action as a dict key.
    return spaces.map_leaves(lambda leaf, part: spaces.to_host(leaf, part)[()], space, action)
