"""Truncation after a fixed number of steps."""

from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
from flax import struct

from jaxgae.envs.protocol import Env, render
from jaxgae.records import PyTree, Record, TimeStep


class LimitedState(Record):
    inner: PyTree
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
        return getattr(self.env, "reward_at", "start")

    @property
    def num_members(self) -> int | None:
        return getattr(self.env, "num_members", None)

    def reset(self, key: jax.Array) -> tuple[LimitedState, TimeStep]:
        inner, timestep = self.env.reset(key)
        return LimitedState(inner=inner, steps=jnp.int32(0)), timestep

    def step(
        self, key: jax.Array, state: LimitedState, action: PyTree
    ) -> tuple[LimitedState, TimeStep]:
        inner, timestep = self.env.step(key, state.inner, action)
        steps = state.steps + 1
        truncated = jnp.logical_or(timestep.truncated, steps >= self.steps)
        return LimitedState(inner=inner, steps=steps), timestep.replace(truncated=truncated)

    def render(self, state: LimitedState) -> Any:
        return render(self.env, state.inner)


def with_time_limit(env: Env, steps: int | None = None) -> Env:
    """Enforce `steps`, or else the environment's own `max_episode_steps` if it has one."""
    if steps is None:
        steps = getattr(env, "max_episode_steps", None)
    return env if steps is None else TimeLimit(env, steps)
