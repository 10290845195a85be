"""A Craftax environment as one of ours."""

import dataclasses
import functools
from collections.abc import Callable
from numbers import Real
from typing import ClassVar

import jax
import numpy as np
from flax import struct
from gymnasium import Space

from jaxgae.adapters.suites.registry import Theirs, check_name, gymnax_space
from jaxgae.core.errors import ConfigError, nearest, require
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Action, EnvState, Key, Numbers

_NAMES = [
    f"Craftax-{game}{view}-v1" for game in ("", "Classic-") for view in ("Symbolic", "Pixels")
]
_PIXELS_PER_BLOCK = 16


class FromCraftax(struct.PyTreeNode):
    """A pytree, so that the real numbers among `params` live in a run's state."""

    params: Theirs
    env: Theirs = struct.field(pytree_node=False)
    observation_space: Space = struct.field(pytree_node=False)
    action_space: Space = struct.field(pytree_node=False)

    # A reset generates a whole world.
    reset_pool: ClassVar[int] = 16

    @property
    def max_episode_steps(self) -> int:
        return self.params.max_timesteps

    def reset(self, key: Key) -> tuple[EnvState, TimeStep]:
        observation, state = self.env.reset_env(key, self.params)
        return state, TimeStep(observation=observation)

    def step(self, key: Key, state: EnvState, action: Action) -> tuple[EnvState, TimeStep]:
        observation, state, reward, done, info = self.env.step_env(key, state, action, self.params)
        # `done` includes the time limit, so ask again with the clock put back.
        terminated = self.env.is_terminal(state.replace(timestep=0), self.params)
        return state, TimeStep(
            observation=observation,
            reward=reward,
            terminated=terminated,
            truncated=done & ~terminated,
            info={name: value for name, value in info.items() if name != "discount"},
        )

    def render(self, state: EnvState) -> Numbers:
        game = type(state).__module__.partition(".envs.")[0]
        return np.asarray(_renderer(game)(state), np.uint8)


def adapt(env: Theirs, params: Theirs = None) -> FromCraftax:
    params = env.default_params if params is None else params
    seen, taken = env.observation_space(params), env.action_space(params)
    return FromCraftax(params, env, gymnax_space(seen), gymnax_space(taken))


def make(name: str, /, **kwargs: object) -> Theirs:
    check_name("Craftax", name := name.replace("-AutoReset", ""), _NAMES)
    env = _plain(name)
    known = [field.name for field in dataclasses.fields(env.default_params)]
    if unknown := [key for key in kwargs if key not in known]:
        raise ConfigError(
            f"env.kwargs: {name} has no {unknown[0]!r}{nearest(unknown[0], known)}; "
            f"its parameters: {', '.join(known)}"
        )
    for key, value in kwargs.items():
        if isinstance(getattr(env.default_params, key), Real) and not isinstance(value, Real):
            raise ConfigError(f"env.kwargs: {key} must be a number or a boolean, not {value!r}")
    return env, env.default_params.replace(**kwargs)


@functools.cache
def _plain(name: str) -> Theirs:
    """Always the same object, so that a sweep over its parameters is seen to be one program."""
    return require("craftax.craftax_env", "craftax").make_craftax_env_from_name(name, False)


@functools.cache
def _renderer(game: str) -> Callable[[EnvState], jax.Array]:
    renderers = require(f"{game}.renderer", "craftax")
    return jax.jit(renderers.make_craftax_pixel_renderer(_PIXELS_PER_BLOCK))
