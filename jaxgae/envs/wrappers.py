"""What a config can add to a JAX environment: a time limit, and a fixed duration."""

import dataclasses
import warnings
from typing import Any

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


@dataclasses.dataclass(frozen=True)
class FixedDuration:
    env: Env
    duration: float

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "env"), name)

    def step(self, key: Key, state: EnvState, action: Action) -> tuple[EnvState, TimeStep]:
        state, timestep = self.env.step(key, state, action)
        if isinstance(timestep.duration, int | float) and timestep.duration == 1:
            return state, timestep.replace(duration=self.duration)
        warnings.warn("env.duration is not used, as the environment reports its own", stacklevel=1)
        return state, timestep
