"""The one rollout step, for training and evaluation alike."""

import functools

import jax
import jax.numpy as jnp

from jaxgae import across
from jaxgae.distributions import Exploration, Sample
from jaxgae.envs.batched import Environments, Outcome
from jaxgae.learn import members
from jaxgae.networks.agent import Agent, Context, Decision, Weights
from jaxgae.records import PyTree, Record, TimeStep


class RolloutState(Record):
    env: PyTree
    context: Context


class Rows(Record):
    """Decisions [T, B]: what the agent knew, what it chose, and what came of it.

    For a team, what belongs to a member is [T, B, A].
    """

    context: Context
    sample: Sample
    log_prob: jax.Array
    timestep: TimeStep

    @property
    def done(self) -> jax.Array:
        return self.timestep.terminated | self.timestep.truncated

    @property
    def total_reward(self) -> jax.Array:
        """What the agent, or the whole team, earned."""
        own, shared = self.timestep.reward, self.timestep.group_reward
        return own if shared is None else shared + own.sum(-1)

    @property
    def real(self) -> jax.Array | None:
        """False on a vector environment's filler rows, or None where there are none."""
        return self.context.present if self.timestep.group_reward is None else None

    @property
    def step_counts(self) -> jax.Array:
        return jnp.ones(self.done.shape, jnp.float32) * (1 if self.real is None else self.real)


class Rollout:
    """Runs an agent in a batch of environments for `steps` steps at a time."""

    def __init__(
        self, envs: Environments, agent: Agent, steps: int, exploration: Exploration
    ) -> None:
        self._envs, self._agent, self._steps = envs, agent, steps
        # A host driver calls these from Python; under `lax.scan` the jit changes nothing.
        self._decide = jax.jit(functools.partial(agent.decide, exploration=exploration))
        self._noise = jax.jit(self._draw_noise, static_argnums=1)
        self._follow_members = jax.jit(functools.partial(members.follow, agent))

    def start(self, key: jax.Array) -> RolloutState:
        env, timestep = self._envs.reset(key)
        return RolloutState(env=env, context=self._agent.start(timestep))

    def __call__(
        self, weights: Weights, state: RolloutState, key: jax.Array
    ) -> tuple[RolloutState, Rows]:
        noise = self._noise(key, len(state.context.first))
        return self._envs.scan(functools.partial(self._step, weights), state, noise)

    def _draw_noise(self, key: jax.Array, num_envs: int) -> tuple[Sample, PyTree]:
        """Random numbers are far cheaper in bulk than one step at a time.

        Each environment has its own stream, which is the same on whichever device it runs.
        """
        steps, member_shape = self._steps, self._agent.architecture.member_shape

        def draw(env: jax.Array) -> tuple[Sample, PyTree]:
            keys = jax.random.split(jax.random.fold_in(key, env), 1 + 2 * steps)
            env_noise = self._envs.noise(keys[1 : 1 + steps], keys[1 + steps :])
            return self._agent.actions.noise(keys[0], (steps, *member_shape)), env_noise

        return jax.vmap(draw, out_axes=1)(across.numbering(num_envs))

    def _step(
        self, weights: Weights, state: RolloutState, noise: tuple[Sample, PyTree]
    ) -> tuple[RolloutState, Rows]:
        action_noise, env_noise = noise
        decision = self._decide(weights, state.context, action_noise)
        env, outcome = self._envs.step(state.env, decision.action, env_noise)
        follow = self._follow if outcome.present is None else self._follow_members
        timestep, following = follow(state.context, decision, outcome)
        row = Rows(
            context=state.context,
            sample=decision.sample,
            log_prob=decision.log_prob,
            timestep=timestep,
        )
        return RolloutState(env=env, context=following), row

    def _follow(self, _: Context, decision: Decision, outcome: Outcome) -> tuple[TimeStep, Context]:
        timestep = outcome.timestep
        return timestep, Context(
            observation=outcome.observation,
            action_mask=outcome.action_mask,
            first=timestep.terminated | timestep.truncated,
            memory=decision.memory,
            previous=self._agent.previous(decision.sample, timestep.reward, timestep.duration),
        )
