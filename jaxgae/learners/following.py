"""The one rollout, with a rule choosing the actions."""

from typing import TypeAlias

import jax.numpy as jnp

from jaxgae.core.records import select
from jaxgae.core.types import Action, Noise
from jaxgae.envs.crossing import Crossing
from jaxgae.envs.driver import Driver
from jaxgae.envs.jax_driver import JaxDriver
from jaxgae.envs.simulators.driver import SimulatorDriver
from jaxgae.envs.stepwise import Stepwise
from jaxgae.learners.collecting import Actor, Collector
from jaxgae.learners.staggering import StaggeredCollector
from jaxgae.models.actions import Exploration
from jaxgae.models.agent import Agent, Weights
from jaxgae.models.context import Choice, Context
from jaxgae.policies.rules import Rule


class RuleCollector(Collector):
    """The agent looks on, so its memory keeps up. One without a memory needs no weights."""

    def __init__(self, driver: Driver, agent: Agent, steps: int, rule: Rule) -> None:
        stepped = Stepwise(driver) if isinstance(driver, JaxDriver) else driver
        super().__init__(stepped, agent, steps, "greedy")
        remembers = agent.has_memory

        @Crossing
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

        def decide(actor: Actor, context: Context, noise: Noise) -> Choice:
            return as_choice(actor[0], context, rule(context))

        self._decide = decide


Chooser: TypeAlias = Exploration | Rule


def collector_for(driver: Driver, agent: Agent, steps: int, chooser: Chooser) -> Collector:
    if isinstance(chooser, Rule):
        return RuleCollector(driver, agent, steps, chooser)
    if isinstance(driver, SimulatorDriver):
        return StaggeredCollector(driver, agent, steps, chooser)
    return Collector(driver, agent, steps, chooser)
