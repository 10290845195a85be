"""Truncation after a fixed number of steps."""

import gymnasium
import jax
import jax.numpy as jnp
from flax import struct

from jaxgae.core.records import Record
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Action, EnvState, Key, Numbers
from jaxgae.envs.protocol import Env, declared, render


class LimitedState(Record):
    """Checkpoints store these fields by name."""

    inner: EnvState
    steps: jax.Array


class TimeLimit(struct.PyTreeNode):
    """Truncates the episodes of `env` after `steps` steps."""

    env: Env
    steps: int

    @property
    def observation_space(self) -> gymnasium.Space:
        return self.env.observation_space

    @property
    def action_space(self) -> gymnasium.Space:
        return self.env.action_space

    @property
    def reward_at(self) -> str:
        return declared(self.env).reward_at

    @property
    def num_members(self) -> int | None:
        return declared(self.env).num_members

    def reset(self, key: Key) -> tuple[LimitedState, TimeStep]:
        inner, timestep = self.env.reset(key)
        return LimitedState(inner=inner, steps=jnp.int32(0)), timestep

    def step(self, key: Key, state: LimitedState, action: Action) -> tuple[LimitedState, TimeStep]:
        inner, timestep = self.env.step(key, state.inner, action)
        steps = state.steps + 1
        truncated = jnp.logical_or(timestep.truncated, steps >= self.steps)
        return LimitedState(inner=inner, steps=steps), timestep.replace(truncated=truncated)

    def render(self, state: LimitedState) -> Numbers:
        return render(self.env, state.inner)


def with_time_limit(env: Env, steps: int | None = None) -> Env:
    """Enforce `steps`, or else the environment's own `max_episode_steps` if it has one."""
    if steps is None:
        steps = declared(env).max_episode_steps
    return env if steps is None else TimeLimit(env, steps)
