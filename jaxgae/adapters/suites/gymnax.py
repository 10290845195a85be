"""A gymnax 1.0 environment as one of ours."""

import dataclasses
import functools

from flax import struct
from gymnasium import Space

from jaxgae.adapters.suites.registry import Theirs, check_name, checked_kwargs, gymnax_space
from jaxgae.core.errors import ConfigError, require
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Action, EnvState, Key, Observation


class FromGymnax(struct.PyTreeNode):
    """A pytree, so that the real numbers among `params` live in a run's state."""

    params: Theirs
    env: Theirs = struct.field(pytree_node=False)
    observation_space: Space = struct.field(pytree_node=False)
    action_space: Space = struct.field(pytree_node=False)

    def reset(self, key: Key) -> tuple[EnvState, TimeStep]:
        observation, state = self.env.reset(key, self.params)
        return state, TimeStep(observation=self._fitted(observation))

    def step(self, key: Key, state: EnvState, action: Action) -> tuple[EnvState, TimeStep]:
        result = self.env.step(key, state, action, self.params)
        if len(result) != 6:
            raise ConfigError(_too_few_values(self.env))
        _, state, reward, terminated, truncated, info = result
        return state, TimeStep(
            observation=self._fitted(info["final_observation"]),
            reward=reward.reshape(()),
            terminated=terminated,
            truncated=truncated,
            info={name: value for name, value in info.items() if name != "final_observation"},
        )

    def _fitted(self, observation: Observation) -> Observation:
        shape = self.observation_space.shape
        return observation if shape is None else observation.reshape(shape)


def adapt(env: Theirs, params: Theirs = None) -> FromGymnax:
    params = env.default_params if params is None else params
    seen, taken = env.observation_space(params), env.action_space(params)
    return FromGymnax(params, env, gymnax_space(seen), gymnax_space(taken))


def make(name: str, /, **kwargs: object) -> Theirs:
    gymnax = require("gymnax", "gymnax")
    check_name("gymnax", name, gymnax.registered_envs)
    env, params = _plain(name)
    fields = {field.name for field in dataclasses.fields(params)}
    if others := {key: value for key, value in kwargs.items() if key not in fields}:
        with checked_kwargs():
            env, params = gymnax.make(name, **others)
    return env, params.replace(**{k: v for k, v in kwargs.items() if k in fields})


def _too_few_values(env: Theirs) -> str:
    if any(kind.__module__.startswith("gymnax.environments") for kind in type(env).__mro__):
        return "this gymnax loses truncations: pip install 'gymnax>=1.0.1'"
    return (
        f"{type(env).__name__} looks like a gymnax environment, but its step gives one flag for "
        "both a termination and a time limit, and no final observation. If it is a wrapper, pass "
        "the bare environment; otherwise adapt it as docs/suites.md shows"
    )


@functools.cache
def _plain(name: str) -> Theirs:
    """Always the same object, so that a sweep over its parameters is seen to be one program."""
    return require("gymnax", "gymnax").make(name)
