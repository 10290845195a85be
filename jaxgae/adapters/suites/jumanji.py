"""A Jumanji environment as one of ours. One agent chooses for all, where it has several."""

import copy
import io
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces
from PIL import Image

from jaxgae.adapters.suites.registry import Theirs, check_name, checked_kwargs
from jaxgae.core.errors import ConfigError, require
from jaxgae.core.spaces import map_leaves
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Action, EnvState, Key, Numbers

_CLOCKS = {"step_count", "step"}
_NEVER = 2**31 - 1
_DOTS_PER_INCH = 48


class FromJumanji:
    def __init__(self, env: Theirs) -> None:
        self.observation_space = _observed(env.observation_spec)
        parts = _parts(env.observation_spec)
        self.action_space = _actions(env.action_spec, parts.get("action_mask"))
        # Jumanji ends most episodes for good at their limit, which is right only if it can be seen.
        if hasattr(env, "time_limit") and env is env.unwrapped and not _CLOCKS & parts.keys():
            self.max_episode_steps, env = env.time_limit, copy.copy(env)
            env.time_limit = _NEVER
        self._env = env
        # Connector's shared rewards give each agent the whole team's.
        repeats = type(getattr(env, "_rewarder", None)).__name__.startswith("Shared")
        self._total = jnp.mean if repeats else jnp.sum

    def reset(self, key: Key) -> tuple[EnvState, TimeStep]:
        state, first = self._env.reset(jax.random.key_data(key))
        return state, self._seen(first)

    def step(self, key: Key, state: EnvState, action: Action) -> tuple[EnvState, TimeStep]:
        state, step = self._env.step(state, jnp.asarray(action, self._env.action_spec.dtype))
        terminated = step.last() & jnp.all(step.discount == 0)
        return state, self._seen(step).replace(
            reward=self._total(step.reward),
            terminated=terminated,
            truncated=step.last() & ~terminated,
            info=dict(step.extras or {}),
        )

    def render(self, state: EnvState) -> Numbers:
        from matplotlib import pyplot

        with warnings.catch_warnings(action="ignore"):  # Without a screen, it cannot be shown.
            picture = self._env.render(state)
        if picture is None:  # The viewers draw into the current figure, and return nothing.
            pyplot.savefig(file := io.BytesIO(), dpi=_DOTS_PER_INCH)
            pyplot.close()
            picture = Image.open(file)
        return np.asarray(picture)[..., :3]

    def _seen(self, step: Theirs) -> TimeStep:
        observation = map_leaves(lambda _, part: part, self.observation_space, step.observation)
        mask = getattr(step.observation, "action_mask", None)
        if mask is not None:
            # With no move left, as for a trapped snake, any move ends the episode.
            rows = mask.shape[:-1] == self.action_space.shape
            mask |= ~mask.any(-1 if rows else None, keepdims=True)
        return TimeStep(observation=observation, action_mask=mask)


def adapt(env: Theirs) -> FromJumanji:
    wrappers = require("jumanji.wrappers", "jumanji")
    batching = wrappers.AutoResetWrapper, wrappers.VmapAutoResetWrapper, wrappers.VmapWrapper
    while isinstance(env, batching):
        env = env._env
    if not isinstance(layer := env, require("jumanji", "jumanji").Environment):
        raise ConfigError(f"{type(env).__name__} is no Jumanji environment: pass the bare one")
    while isinstance(layer, wrappers.Wrapper):
        if isinstance(layer := layer._env, batching):
            raise ConfigError(f"remove the {type(layer).__name__}: jaxgae does that work itself")
    return FromJumanji(env)


def make(name: str, /, **kwargs: object) -> Theirs:
    jumanji = require("jumanji", "jumanji")
    check_name("Jumanji", name, jumanji.registered_environments())
    try:
        with checked_kwargs():
            return jumanji.make(name, **kwargs)
    except AttributeError as error:
        if not any(error.obj is value for value in kwargs.values()):
            raise
        raise ConfigError(
            f"env.kwargs: {name} needs an object in place of {error.obj!r}: make the environment "
            "yourself, and pass it as env="
        ) from error


def _parts(spec: Theirs) -> dict[str, Theirs]:
    return getattr(spec, "_specs", {})


def _observed(spec: Theirs, name: str = "") -> Space:
    if parts := _parts(spec):
        return spaces.Dict({key: _observed(part, key) for key, part in parts.items()})
    if spec.shape == () and hasattr(spec, "num_values") and name not in _CLOCKS:
        return spaces.Discrete(int(spec.num_values) + 1, start=-1)  # -1 stands for none yet.
    if spec.dtype == bool:
        return spaces.Box(0, 1, spec.shape, np.int8)
    return spaces.Box(-np.inf, np.inf, spec.shape)


def _actions(spec: Theirs, mask: Theirs) -> Space:
    low, high = (np.broadcast_to(bound, spec.shape) for bound in (spec.minimum, spec.maximum))
    if jnp.issubdtype(spec.dtype, jnp.floating):
        return spaces.Box(low.astype(np.float32), high.astype(np.float32))
    sizes = high - low + 1
    if mask is not None and mask.shape[:-1] == spec.shape:
        sizes = np.minimum(sizes, mask.shape[-1])  # MultiCVRP's bound is one too high.
    if not spec.shape:
        return spaces.Discrete(int(sizes), start=int(low))
    return spaces.MultiDiscrete(sizes, start=low)
