"""A head start: the actor learns to act as a rule does, and the critic what that is worth."""

import functools
from collections.abc import Callable

import jax.numpy as jnp

from jaxgae.core.backend import compiler_options
from jaxgae.core.programs import Program
from jaxgae.core.types import Metrics, Scalar
from jaxgae.envs.driver import Driver
from jaxgae.learners.collector import Position, RuleActor
from jaxgae.learners.learner import Setup
from jaxgae.learners.ppo.learner import PPO
from jaxgae.learners.ppo.loss import Minibatch, critic_loss
from jaxgae.learners.ppo.update import Update
from jaxgae.learners.rule_collector import collector_for
from jaxgae.learners.state import State
from jaxgae.learners.trajectory import Transform
from jaxgae.learners.transition import Rollout
from jaxgae.models.actions import Actions
from jaxgae.policies.rules import Rule

_LESSON = "the rule's sample"
_LED_SHARE = 0.25


class Imitation(PPO):
    """The rule acts at first. Then the policy does, and the rule says what it would have done.

    So the policy also learns the way back from its own mistakes, and the critic values the policy
    that training will start from. `collect` runs in Python.
    """

    def __init__(
        self, setup: Setup, driver: Driver, rule: Rule, transform: Transform | None
    ) -> None:
        super().__init__(setup, transform=transform)
        agent, collector = setup.agent, setup.collector
        self.update = Update(setup, functools.partial(imitation_loss, agent.actions))
        self._rule = rule
        self._led = collector_for(driver, RuleActor(agent, rule), setup.settings.rollout_steps)
        self._alone: Callable = collector
        if collector.compiled:
            options = compiler_options(driver.compiler_effort)
            self._alone = Program(collector.__call__, collector.identity, compiler_options=options)
        self._to_sample = Program(
            lambda action, like: agent.actions.to_sample(action, like.shape), agent.identity
        )

    def collect(self, state: State) -> tuple[Position, Rollout]:
        arguments = state.weights, state.env_parameters, state.position, state.key
        if int(state.iteration) < _LED_SHARE * float(state.hyperparameters.iterations):
            position, rollout = self._led(*arguments)
            lesson = rollout.sample
        else:
            position, rollout = self._alone(*arguments)
            action = self._rule(rollout.context, len(rollout.log_prob))
            lesson = self._to_sample(action, rollout.log_prob)
        info = {**rollout.timestep.info, _LESSON: lesson}
        return position, rollout.replace(timestep=rollout.timestep.replace(info=info))


def imitation_loss(actions: Actions, minibatch: Minibatch) -> tuple[Scalar, Metrics]:
    lesson = minibatch.info[_LESSON]
    total, terms = critic_loss(minibatch)
    greedy, _ = actions.select(minibatch.policy, None, "greedy", None)
    agrees = jnp.ones(minibatch.log_ratio.shape, bool)
    for head, own, due in zip(actions.heads, greedy, lesson, strict=True):
        agrees &= (own == due).all(-1) | (not head.discrete)
    terms |= minibatch.mean(
        {"policy_loss": actions.mismatch(minibatch.policy, lesson), "agreement": agrees}
    )
    return total + terms["policy_loss"], terms
