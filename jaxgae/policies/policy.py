"""A trained policy, for use outside training."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from gymnasium import Space

from jaxgae.core import spaces
from jaxgae.core.records import is_traced, misfit, select
from jaxgae.core.types import Action, Flags, Key, Mask, Memory, Numbers, Observation, Params, PyTree
from jaxgae.models.actions import Exploration
from jaxgae.models.agent import Agent, Weights
from jaxgae.models.context import Choice, Context
from jaxgae.policies.exporting import export_policy
from jaxgae.policies.inputs import read_context, with_mask

Explore = bool | Literal["random"]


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

    >>> import jax, jaxgae
    >>> algorithm = jaxgae.make_algorithm("job_selection")
    >>> policy = algorithm.policy(jax.jit(algorithm.init)(jax.random.key(0)))
    >>> blank = policy.replace(params=jax.tree.map(lambda leaf: 0 * leaf, policy.params))
    >>> blank.probabilities(0).tolist(), float(blank.value(0))
    ([0.5, 0.5], 0.0)
    >>> int(blank.act(0, action_mask=[False, True])[0])
    1
    """

    def __init__(self, agent: Agent, weights: Weights) -> None:
        self._agent, self._weights = agent, weights

    @property
    def params(self) -> Params:
        """The model's parameters, as a Flax tree."""
        return jax.tree.map(lambda leaf: leaf, self._weights.params)

    def replace(self, *, params: Params) -> "Policy":
        """Return this policy with other parameters of the same shapes. They may be traced."""
        own = self._weights.params
        if fault := misfit(params, own):
            raise ValueError(f"params must be shaped like policy.params, but {fault}")
        leaves = map(jnp.asarray, jax.tree.leaves(params), (x.dtype for x in jax.tree.leaves(own)))
        params = jax.tree.unflatten(jax.tree.structure(own), leaves)
        return Policy(self._agent, self._weights.replace(params=params))

    @property
    def observation_space(self) -> Space:
        return self._agent.observation_space

    @property
    def action_space(self) -> Space:
        return self._agent.actions.space

    def act(
        self,
        observation: Observation,
        memory: Memory = None,
        *,
        action_mask: Mask = None,
        explore: Explore = False,
        key: Key | None = None,
        previous_reward: Numbers = None,
        previous_duration: Numbers = None,
        present: Flags = None,
        deciding: Flags = None,
    ) -> tuple[Action, Memory]:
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
        observation: Observation,
        memory: Memory = None,
        *,
        action_mask: Mask = None,
        explore: Explore = False,
        key: Key | None = None,
        previous_reward: Numbers = None,
        previous_duration: Numbers = None,
        present: Flags = None,
        deciding: Flags = None,
    ) -> Choice:
        """Like `act`, but return a record that also holds the log-probability."""
        exploration = exploration_of(explore)
        if exploration != "greedy" and key is None:
            raise ValueError("exploring needs a key, such as key=jax.random.key(0)")
        batch, context = read_context(
            self._agent, observation, memory, previous_reward, previous_duration, present, deciding
        )
        context = with_mask(self._agent, context, batch, action_mask, observation)
        choice = _choose(self._agent, exploration, batch, self._weights, context, key)
        return (
            choice
            if is_traced(choice)
            else choice.replace(action=_on_host(self.action_space, choice.action))
        )

    def probabilities(
        self,
        observation: Observation,
        memory: Memory = None,
        *,
        action_mask: Mask = None,
        previous_reward: Numbers = None,
        previous_duration: Numbers = None,
        present: Flags = None,
        deciding: Flags = None,
    ) -> PyTree:
        """Return the chance of each discrete choice when sampling, laid out as a mask is.

        That is [..., n] for a Discrete, a tuple of those for a MultiDiscrete, [..., n, 2] for a
        MultiBinary, and None for a Box among them.
        """
        if not self._agent.actions.num_choices:
            raise ValueError(f"the action space, {self.action_space}, has no discrete choices")
        batch, context = read_context(
            self._agent, observation, memory, previous_reward, previous_duration, present, deciding
        )
        context = with_mask(self._agent, context, batch, action_mask, observation)
        return _probabilities(self._agent, batch, self._weights, context)

    def value(
        self,
        observation: Observation,
        memory: Memory = None,
        *,
        previous_reward: Numbers = None,
        previous_duration: Numbers = None,
        present: Flags = None,
        deciding: Flags = None,
    ) -> jax.Array:
        """Return V(observation) in reward units; under the average objective, a relative value."""
        batch, context = read_context(
            self._agent, observation, memory, previous_reward, previous_duration, present, deciding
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
        return _value(self._agent, batch, self._weights, context)

    def export(self, *, explore: Explore = False, masked: bool = False) -> jax.export.Exported:
        """Return `act` for a batch of any size, as a program that runs without this package.

        Its `serialize()` gives bytes for `jax.export.deserialize`. With `masked` it takes a flat
        `action_mask`. docs/policies.md lists its arguments.
        """
        exploration_of(explore)
        return export_policy(self.act, self._agent, explore, masked)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _choose(
    agent: Agent,
    exploration: Exploration,
    batch: tuple[int, ...],
    weights: Weights,
    context: Context,
    key: Key | None,
) -> Choice:
    noise = None if key is None else agent.actions.noise(key, context.first.shape)
    choice = agent.decide(weights, context.blanked(), noise, exploration)
    architecture, memory = agent.architecture, None
    if agent.has_memory or architecture.previous or architecture.own_clocks:
        undecided = (context.first & ~context.deciding,) if architecture.members else ()
        memory = (choice.memory, choice.sample, *undecided)
    return _in_batch_shape(choice.replace(memory=memory, sample=()), batch, context)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _probabilities(
    agent: Agent, batch: tuple[int, ...], weights: Weights, context: Context
) -> PyTree:
    policy = agent.outputs(weights, context.blanked(), with_critic=False).policy
    return _in_batch_shape(agent.actions.probabilities(policy), batch, context)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _value(agent: Agent, batch: tuple[int, ...], weights: Weights, context: Context) -> jax.Array:
    value = weights.units.restore(agent.outputs(weights, context.blanked()).value)
    if agent.architecture.critic != "own":
        return value.reshape(batch[:-1])
    return select(context.present, value).reshape(batch)


def _in_batch_shape(tree: PyTree, batch: tuple[int, ...], context: Context) -> PyTree:
    return jax.tree.map(lambda x: x.reshape((*batch, *x.shape[context.first.ndim :])), tree)


def _on_host(space: Space, action: Action) -> Action:
    # Gymnasium environments expect NumPy values, and some use a discrete action as a dict key.
    return spaces.map_leaves(lambda leaf, part: spaces.to_host(leaf, part)[()], space, action)
