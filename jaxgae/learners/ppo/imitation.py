"""A head start: the actor learns to act as a rule or a log does, and the critic its worth."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgae.core.backend import compiler_options
from jaxgae.core.programs import Program
from jaxgae.core.records import spread
from jaxgae.core.types import Flags, Memory, Metrics, PyTree, Scalar
from jaxgae.envs.driver import Driver
from jaxgae.learners.collector import Position, RuleActor
from jaxgae.learners.demonstrations import Demonstrations, Logged
from jaxgae.learners.learner import Setup
from jaxgae.learners.ppo.learner import PPO
from jaxgae.learners.ppo.loss import Minibatch, critic_loss
from jaxgae.learners.ppo.update import Update
from jaxgae.learners.rule_collector import collector_for
from jaxgae.learners.state import State
from jaxgae.learners.trajectory import Transform
from jaxgae.learners.transition import Rollout
from jaxgae.models.actions import Actions
from jaxgae.models.agent import Context, Weights
from jaxgae.policies.rules import Rule

_LESSON, _LOGGED, _IS_LOGGED = "the sample to imitate", "the logged context", "is logged"
_LED_SHARE = 0.25


class _Pupil(PPO):
    """Its `collect` runs in Python, and adds what is to be imitated to the rollout's `info`."""

    def __init__(self, setup: Setup, driver: Driver, transform: Transform | None) -> None:
        super().__init__(setup, transform=transform)
        collector = setup.collector
        self.update = Update(setup, functools.partial(imitation_loss, setup.agent.actions))
        self._alone: Callable = collector
        if collector.compiled:
            options = compiler_options(driver.compiler_effort)
            self._alone = Program(collector.__call__, collector.identity, compiler_options=options)


class Imitation(_Pupil):
    """The rule acts at first. Then the policy does, and the rule says what it would have done.

    So the policy also learns the way back from its own mistakes, and the critic values the policy
    that training will start from.
    """

    def __init__(
        self, setup: Setup, driver: Driver, rule: Rule, transform: Transform | None
    ) -> None:
        super().__init__(setup, driver, transform)
        agent, self._rule = setup.agent, rule
        self._led = collector_for(driver, RuleActor(agent, rule), setup.settings.rollout_steps)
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
        return position, _with_info(rollout, {**rollout.timestep.info, _LESSON: lesson})


class Cloning(_Pupil):
    """The actor learns from logged decisions, and the critic from the policy's own play.

    So a log needs no rewards, and the critic values the policy that training will start from.
    Both kinds of row go through one update, side by side.
    """

    def __init__(
        self, setup: Setup, driver: Driver, log: Demonstrations, transform: Transform | None
    ) -> None:
        super().__init__(setup, driver, transform)
        agent, self._log, remembers = setup.agent, log, setup.agent.has_memory
        self._memory: Memory = None

        def replayed(
            weights: Weights, memory: Memory, played: Context, rows: Logged, before: Logged
        ) -> PyTree:
            def remember(memory: Memory, context: Context) -> tuple[Memory, Memory]:
                context = context.replace(memory=memory)
                return agent.outputs(weights, context, with_critic=False).memory, memory

            sample, last = (
                agent.actions.to_sample(x.action, x.first.shape) for x in (rows, before)
            )
            # A log need not have what only the critic sees, whose statistics must still be real.
            unlogged = {
                k: played.observation[k]
                for k in agent.architecture.critic_only
                if k in played.observation
            }
            context = jax.tree.map(jnp.ones_like, played).replace(
                observation=rows.observation | unlogged if unlogged else rows.observation,
                action_mask=rows.action_mask,
                first=rows.first,
                previous=agent.previous(last, before.reward, before.duration),
            )
            if remembers:
                memory, each = jax.lax.scan(remember, memory, context.replace(memory=None))
                context = context.replace(memory=each)
            return memory, {_LOGGED: context, _LESSON: sample}

        self._replayed = Program(replayed, agent.identity, compiler_options=compiler_options(0))

    def collect(self, state: State) -> tuple[Position, Rollout]:
        weights, iteration = state.weights, int(state.iteration)
        position, rollout = self._alone(weights, state.env_parameters, state.position, state.key)
        memory = self._memory if iteration else state.position.context.memory
        batch = self._log.batch(iteration, rollout.log_prob.shape)
        self._memory, lesson = self._replayed(weights, memory, rollout.context, *batch)
        return position, _with_info(rollout, {**rollout.timestep.info, **lesson})

    def learn(self, state: State, rollout: Rollout) -> tuple[State, Metrics]:
        info = dict(rollout.timestep.info)
        context, lesson = info.pop(_LOGGED), info.pop(_LESSON)
        state, targets = self.estimate(state, _with_info(rollout, info))
        halves = [
            (
                _with_info(own, {_LESSON: lesson, _IS_LOGGED: jnp.full(own.done.shape, flag)}),
                targets,
            )
            for own, flag in (
                (rollout, False),
                (rollout.replace(context=context, sample=lesson), True),
            )
        ]
        return self.update(state, *jax.tree.map(lambda *x: jnp.concatenate(x, 1), *halves))

    def measured(self, rollout: Rollout) -> Context:
        """The first policies play badly, and their backlogs would set the scale of every input."""
        return rollout.timestep.info[_LOGGED]


def _with_info(rollout: Rollout, info: dict[str, PyTree]) -> Rollout:
    return rollout.replace(timestep=rollout.timestep.replace(info=info))


def imitation_loss(actions: Actions, minibatch: Minibatch) -> tuple[Scalar, Metrics]:
    lesson, played = minibatch.info[_LESSON], minibatch
    if _IS_LOGGED in minibatch.info:
        logged = spread(minibatch.info[_IS_LOGGED], minibatch.log_ratio)

        def of_play(flags: Flags) -> jax.Array:
            return ~logged if flags is None else flags & ~logged

        played = played.replace(decided=of_play(played.decided), valued=of_play(played.valued))
        minibatch = minibatch.replace(decided=logged)
    total, terms = critic_loss(played)
    greedy, _ = actions.select(minibatch.policy, None, "greedy", None)
    agrees = jnp.ones(minibatch.log_ratio.shape, bool)
    for head, own, due in zip(actions.heads, greedy, lesson, strict=True):
        agrees &= (own == due).all(-1) | (not head.discrete)
    terms |= minibatch.mean(
        {"policy_loss": actions.mismatch(minibatch.policy, lesson), "agreement": agrees}
    )
    return total + terms["policy_loss"], terms
