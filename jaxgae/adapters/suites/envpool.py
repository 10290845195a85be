"""An EnvPool as a Gymnasium vector environment that can be seeded, and reset by hand."""

import warnings
from typing import Any

import jax
import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict, MultiDiscrete
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from jaxgae.adapters.suites.registry import Theirs, check_name, checked_kwargs
from jaxgae.core.errors import ConfigError, require
from jaxgae.core.types import Action, EnvSource, Numbers, Observation, PyTree

_NO_LIMIT = 2**31 - 1
# The last would be taken for a duration that the user has overlooked.
_BOOKKEEPING = "env_id", "players", "elapsed_step"
# What a pool keeps outside its spec. It would warn of its own bounds if it made its space again.
_CARRIED_OVER = "_render_mode", "_render_width", "_render_height", "_render_camera_id", "_gym_"


class Pool(VectorEnv):
    """A pool takes its seed only when it is built, so each seeded reset builds one like `model`.

    These are synchronous whatever `model` is, and `model` itself is never stepped or closed.
    """

    def __init__(self, model: Theirs, num_envs: int, max_episode_steps: int | None) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        self.num_envs, self.render_mode = num_envs, model.render_mode
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # Of EnvPool's own bounds.
            self.single_observation_space = _repaired(model.observation_space)
            self.single_action_space = _with_choices(_repaired(model.action_space))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        usual = model.config["max_episode_steps"]
        limit = max_episode_steps or (None if usual == _NO_LIMIT else usual)
        self.spec = EnvSpec(type(model).__name__, max_episode_steps=limit)
        # A shorter limit is counted here: the pool's own enters some rewards, and it hides a
        # termination on the last step.
        self._limit = max_episode_steps or _NO_LIMIT
        self._steps = np.zeros(num_envs, int)
        self._config = model.spec.config._replace(
            num_envs=num_envs, batch_size=num_envs, max_episode_steps=max(usual, limit or 0)
        )
        self._model = model
        self._pool: Theirs = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """With a `reset_mask`, only the rows of those that were reset mean anything."""
        if seed is not None or self._pool is None:
            self._pool = self._built(seed)
        chosen = options["reset_mask"] if options else np.ones(self.num_envs, bool)
        self._steps[chosen] = 0
        observation, info = self._pool.reset(np.flatnonzero(chosen).astype(np.int32))
        return self._in_order(observation, info)

    def step(self, actions: Action) -> tuple[Observation, Numbers, Numbers, Numbers, dict]:
        observation, reward, terminated, truncated, info = self._pool.step(actions)
        self._steps += 1
        truncated = truncated | (self._steps >= self._limit)
        return observation, reward, terminated, truncated, _figures(info)

    def render(self) -> Numbers:
        try:
            return tuple(self._pool.render())
        except (OSError, RuntimeError) as error:
            raise ConfigError(f"EnvPool cannot render this task: {error}") from error

    def close_extras(self, **kwargs: object) -> None:
        self._pool = None  # Its threads end when it is freed.

    def _built(self, seed: int | None) -> Theirs:
        self._pool, model = None, self._model
        seeds = (np.random.SeedSequence(seed).generate_state(self.num_envs) >> 1).tolist()
        pool = type(model)(type(model.spec)(self._config._replace(env_seed=seeds)))
        vars(pool).update({k: x for k, x in vars(model).items() if k.startswith(_CARRIED_OVER)})
        return pool

    def _in_order(self, observation: Observation, info: dict[str, Any]) -> PyTree:
        def spread(rows: np.ndarray) -> np.ndarray:
            every = np.zeros((self.num_envs, *rows.shape[1:]), rows.dtype)
            every[info["env_id"]] = rows
            return every

        return jax.tree.map(spread, (observation, _figures(info)))


def is_pool(env: EnvSource) -> bool:
    """Whether this is one of EnvPool's, or a wrapper around one."""
    kinds = type(getattr(env, "unwrapped", env)).__mro__
    return any(kind.__module__.partition(".")[0] == "envpool" for kind in kinds)


def adapt(pool: Theirs, num_envs: int | None = None, max_episode_steps: int | None = None) -> Pool:
    if not hasattr(pool, "unwrapped"):
        raise ConfigError(
            'this pool has the interface of dm_env: make it with env_type="gymnasium"'
        )
    if pool is not pool.unwrapped:
        raise ConfigError(
            f"remove {type(pool).__name__} and pass the pool itself: it must be built anew for "
            "each seed, which would lose its wrappers"
        )
    if (players := pool.config["max_num_players"]) > 1:
        raise ConfigError(
            f"this pool has {players} players in each game, and only one is supported"
        )
    return Pool(pool, num_envs or pool.num_envs, max_episode_steps)


def make(name: str, /, **kwargs: object) -> Theirs:
    envpool = require("envpool", "envpool")
    check_name("EnvPool", name, envpool.list_all_envs())
    if fixed := sorted(kwargs.keys() & {"batch_size", "env_seed", "num_envs", "seed"}):
        raise ConfigError(f"env.kwargs: remove {fixed[0]}, as a pool follows seed and env.num_envs")
    try:
        with checked_kwargs():
            return envpool.make_gymnasium(name, **kwargs)
    except (ImportError, RuntimeError) as error:  # A library of the system, or data, is missing.
        raise ConfigError(f"EnvPool cannot make {name}: {error}") from error


def _figures(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in info.items() if key not in _BOOKKEEPING}


def _repaired(space: Theirs) -> Space:
    """Where it means no bounds, EnvPool gives the smallest and the largest positive float."""
    if isinstance(space, Dict):
        return Dict({key: _repaired(part) for key, part in space.items()})
    if _kind_of_box(space) != "f":
        return space
    floats = np.finfo(space.dtype)
    low = np.where(space.low == floats.tiny, -np.inf, space.low)
    high = np.where(space.high == floats.max, np.inf, space.high)
    return Box(low, high, dtype=space.dtype.type)


def _with_choices(space: Theirs) -> Space:
    """EnvPool describes several choices as a box of whole numbers."""
    if _kind_of_box(space) in ("i", "u"):
        return MultiDiscrete(space.high - space.low + 1, space.dtype.type, start=space.low)
    return space


def _kind_of_box(space: Space) -> str | None:
    return np.dtype(space.dtype).kind if isinstance(space, Box) else None
