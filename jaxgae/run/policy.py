"""A trained policy, for use outside training."""

import functools
from typing import Any, Literal

import jax
from gymnasium import Space

from jaxgae import masks, spaces
from jaxgae.distributions import Exploration
from jaxgae.learn.rewards import ValueUnits
from jaxgae.networks.agent import Agent, Context, Weights
from jaxgae.records import PyTree, Record, is_traced, select
from jaxgae.run.exporting import export_policy
from jaxgae.run.policy_inputs import read_context, read_mask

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
        batch, context = read_context(
            self._agent, observation, memory, previous_reward, previous_duration, present, deciding
        )
        action_mask = masks.given_or_observed(action_mask, observation)
        if action_mask is not None and self._agent.actions.num_logits:
            context = context.replace(
                action_mask=read_mask(self._agent, action_mask, batch, context)
            )
        choice = _choose(self._agent, exploration, batch, self._weights, context, key)
        return (
            choice
            if is_traced(choice)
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
        return _value(self._agent, batch, self._weights, self._units, context)

    def export(self, *, explore: Explore = False, masked: bool = False) -> jax.export.Exported:
        """Return `act` for a batch of any size, as a program that runs without this package.

        Its `serialize()` gives bytes for `jax.export.deserialize`. With `masked` it takes a flat
        `action_mask`. docs/policies.md lists its arguments.
        """
        exploration_of(explore)
        return export_policy(self, self._agent, explore, masked)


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


def _on_host(space: Space, action: PyTree) -> PyTree:
    # Gymnasium environments expect NumPy values, and some use a discrete action as a dict key.
    return spaces.map_leaves(lambda leaf, part: spaces.to_host(leaf, part)[()], space, action)
