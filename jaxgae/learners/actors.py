"""Whatever chooses actions in a rollout: a policy or a rule, with or without a memory."""

import dataclasses
from collections.abc import Hashable
from typing import Protocol

import jax.numpy as jnp

from jaxgae.core.programs import identity_of
from jaxgae.core.records import select
from jaxgae.core.transfers import PackedProgram
from jaxgae.core.types import Action, Noise, PyTree
from jaxgae.models.actions import Exploration
from jaxgae.models.agent import Agent, Choice, Context, Weights
from jaxgae.policies.rules import Rule


class Actor(Protocol):
    """`agent` says what a context holds. An actor that is `compiled` is pure JAX."""

    agent: Agent
    compiled: bool

    @property
    def identity(self) -> Hashable:
        """Equal for two actors that give the same programs, or None if that is unknown."""
        ...

    def __call__(self, given: PyTree, context: Context, noise: Noise, /) -> Choice:
        """Choose in each context [B]. `given` is the same for a whole rollout, as weights are."""
        ...


@dataclasses.dataclass
class PolicyActor:
    agent: Agent
    exploration: Exploration
    compiled = True

    @property
    def identity(self) -> Hashable:
        return identity_of(self.agent.identity, self.exploration)

    def __call__(self, weights: Weights, context: Context, noise: Noise) -> Choice:
        return self.agent.decide(weights, context, noise, self.exploration)


class RuleActor:
    """The agent looks on, so its memory keeps up. One without a memory needs no weights."""

    compiled = False

    def __init__(self, agent: Agent, rule: Rule) -> None:
        self.agent, self.rule, remembers = agent, rule, agent.has_memory

        def as_choice(weights: Weights, context: Context, action: Action) -> Choice:
            sample, memory = agent.actions.to_sample(action, context.first.shape), context.memory
            if remembers:
                memory = agent.outputs(weights, context, with_critic=False).memory
            if agent.architecture.members:
                in_progress = select(~context.first, context.previous["action"])
                sample = select(context.deciding, sample, in_progress)
                action = select(context.deciding, action, agent.actions.to_action(sample))
            certain = jnp.zeros(context.first.shape, jnp.float32)
            return Choice(action=action, sample=sample, log_prob=certain, memory=memory)

        self._as_choice = PackedProgram(as_choice, agent.identity)

    @property
    def identity(self) -> Hashable:
        """The rule runs outside every program."""
        return identity_of(self.agent.identity, "rule")

    def __call__(self, weights: Weights, context: Context, noise: Noise) -> Choice:
        return self._as_choice(weights, context, self.rule(context))
