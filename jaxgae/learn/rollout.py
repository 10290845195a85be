"""The one rollout step, for training and evaluation alike."""

import functools

import jax

from jaxgae import across
from jaxgae.distributions import Exploration, Sample
from jaxgae.envs.batched import Environments
from jaxgae.networks.agent import Agent, Context, Weights
from jaxgae.records import PyTree, Record, TimeStep


class RolloutState(Record):
    env: PyTree
    context: Context


class Rows(Record):
    """Decisions [T, B]: what the agent knew, what it chose, and what came of it."""

    context: Context
    sample: Sample
    log_prob: jax.Array
    timestep: TimeStep

    @property
    def done(self) -> jax.Array:
        return self.timestep.terminated | self.timestep.truncated


class Rollout:
    """Runs an agent in a batch of environments for `steps` steps at a time."""

    def __init__(
        self, envs: Environments, agent: Agent, steps: int, exploration: Exploration
    ) -> None:
        self._envs, self._agent, self._steps = envs, agent, steps
        # A host driver calls these two from Python; under `lax.scan` the jit changes nothing.
        self._decide = jax.jit(functools.partial(agent.decide, exploration=exploration))
        self._noise = jax.jit(self._draw_noise, static_argnums=1)

    def start(self, key: jax.Array) -> RolloutState:
        env, timestep = self._envs.reset(key)
        context = self._agent.start(timestep.observation, timestep.action_mask)
        return RolloutState(env=env, context=context)

    def __call__(
        self, weights: Weights, state: RolloutState, key: jax.Array
    ) -> tuple[RolloutState, Rows]:
        noise = self._noise(key, len(state.context.first))
        return self._envs.scan(functools.partial(self._step, weights), state, noise)

    def _draw_noise(self, key: jax.Array, num_envs: int) -> tuple[Sample, PyTree]:
        """Random numbers are far cheaper in bulk than one step at a time.

        Each environment has its own stream, which is the same on whichever device it runs.
        """
        steps = self._steps

        def draw(env: jax.Array) -> tuple[Sample, PyTree]:
            keys = jax.random.split(jax.random.fold_in(key, env), 1 + 2 * steps)
            env_noise = self._envs.noise(keys[1 : 1 + steps], keys[1 + steps :])
            return self._agent.actions.noise(keys[0], (steps,)), env_noise

        return jax.vmap(draw, out_axes=1)(across.numbering(num_envs))

    def _step(
        self, weights: Weights, state: RolloutState, noise: tuple[Sample, PyTree]
    ) -> tuple[RolloutState, Rows]:
        action_noise, env_noise = noise
        decision = self._decide(weights, state.context, action_noise)
        env, outcome = self._envs.step(state.env, decision.action, env_noise)
        row = Rows(
            context=state.context,
            sample=decision.sample,
            log_prob=decision.log_prob,
            timestep=outcome.timestep,
        )
        context = Context(
            observation=outcome.observation,
            action_mask=outcome.action_mask,
            first=row.done,
            memory=decision.memory,
            previous=self._agent.previous(
                decision.sample, row.timestep.reward, row.timestep.duration
            ),
        )
        return RolloutState(env=env, context=context), row
