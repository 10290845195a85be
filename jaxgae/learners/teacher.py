"""Keeping a sample of the decisions in some rollouts, and asking a teacher about them."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from jaxgae.core import spaces
from jaxgae.core.errors import ConfigError
from jaxgae.core.names import Columns
from jaxgae.core.programs import Program
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Action, FlatMask, Numbers, Observation, PyTree
from jaxgae.learners.collector import Actor, PolicyActor, RuleActor
from jaxgae.learners.distillation import Examples
from jaxgae.learners.transition import Rollout
from jaxgae.models.agent import Context
from jaxgae.policies.tree import Parts, inputs_of

# Questions are put in batches of one size, so that a model is compiled once.
_BATCH = 1024
# A choice that is this much less likely, as a logarithm, is as good as never taken.
_LARGEST_COST = 30.0


class Decisions(NamedTuple):
    """N decisions, of any environments and members. Those with the least `luck` are kept."""

    observation: Observation
    mask: FlatMask
    action: Action
    luck: np.ndarray


class Reservoir:
    """Gives each decision the same chance of being among the `size` that are kept."""

    def __init__(self, size: int) -> None:
        self._size, self._bar, self._rng = size, 1.0, np.random.default_rng(0)
        self._kept: list[Decisions] = []

    def add(self, rows: Rollout) -> None:
        context, luck = rows.context, self._rng.random(rows.context.first.shape)
        is_kept = (luck < self._bar) & (True if context.decided is None else context.decided)
        places = np.nonzero(is_kept)
        every = Decisions(context.observation, context.action_mask, rows.action, luck)
        self._kept.append(jax.tree.map(lambda x: np.asarray(x)[places], every))
        if sum(len(each.luck) for each in self._kept) > 2 * self._size:
            self._kept = [self.decisions()]
            self._bar = self._kept[0].luck.max()

    def decisions(self) -> Decisions:
        every = jax.tree.map(lambda *parts: np.concatenate(parts), *self._kept)
        if not len(places := every.luck.argsort()[: self._size]):
            raise ConfigError("no decision was made in these episodes, so there is none to explain")
        return jax.tree.map(lambda x: x[places], every)


class Teacher:
    """Takes each decision for the first of an episode. A policy answers greedily."""

    def __init__(self, actor: Actor, given: PyTree, inputs: Columns, parts: Parts) -> None:
        self.actor, self.inputs, self.parts, self._given = actor, inputs, parts, given
        self.knows_costs, agent = isinstance(actor, PolicyActor), actor.agent
        self._members = agent.architecture.member_shape

        def answer(given: PyTree, step: TimeStep) -> tuple[Action, Numbers]:
            policy = agent.outputs(given, agent.start(step), with_critic=False).policy
            sample, _ = agent.actions.select(policy, step.action_mask, "greedy", None)
            heads = spaces.leaves(parts.space, policy)
            logits = [x for leaf, x in heads if not isinstance(leaf, Box)]
            return agent.actions.to_action(sample), jnp.concatenate(logits, -1) if logits else None

        self._answer = Program(answer, agent.identity)

    def __call__(self, met: Decisions) -> Examples:
        count, spans = len(met.luck), self.parts.spans
        batch = -(-_BATCH // math.prod(self._members)), *self._members
        size = math.prod(batch)
        answers = [
            self._ask(met, (first + np.arange(size).reshape(batch)) % count)
            for first in range(0, count, size)
        ]

        def joined(*each: Numbers) -> np.ndarray:
            return np.concatenate([np.reshape(x, (size, -1)) for x in each])[:count]

        action, logits = jax.tree.map(joined, *jax.device_get(answers))
        choices, numbers = self.parts.of(action, count)
        costs = np.ones((count, sum(self.parts.sizes)), np.float32)
        for span, chosen in zip(spans, choices.T, strict=True):
            if logits is not None:
                costs[:, span] = logits[:, span].max(1, keepdims=True) - logits[:, span]
            costs[np.arange(count), span.start + chosen] = 0
        allowed = np.ones(costs.shape, bool) if met.mask is None else met.mask
        inputs = inputs_of(self.inputs.space, met.observation, (count,), np)
        return Examples(inputs, allowed, costs.clip(max=_LARGEST_COST), choices, numbers)

    def _ask(self, met: Decisions, rows: np.ndarray) -> tuple[Action, Numbers]:
        seen, mask = jax.tree.map(lambda x: x[rows], (met.observation, met.mask))
        everyone = np.ones(rows.shape, bool)
        if isinstance(self.actor, RuleActor):
            asked = Context(
                observation=seen, action_mask=mask, first=everyone, memory=None, previous={}
            )
            return self.actor.rule(asked), None
        flags = everyone if self._members else None
        step = TimeStep(observation=seen, action_mask=mask, present=flags, deciding=flags)
        return self._answer(self._given, step)
