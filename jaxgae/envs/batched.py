"""A batch of JAX environments with time limits and automatic resets."""

from collections.abc import Callable
from typing import Any, Protocol, get_args

import jax
import jax.numpy as jnp
from gymnasium import Space

from jaxgae import masks, spaces
from jaxgae.envs.parameters import is_count
from jaxgae.envs.protocol import Env, render
from jaxgae.envs.time_limit import TimeLimit, with_time_limit
from jaxgae.errors import ConfigError
from jaxgae.estimators.decay import RewardAt
from jaxgae.records import PyTree, Record, Team, TimeStep

# Resets are drawn for a whole rollout at once, which is faster, unless they would fill memory.
_LARGEST_BULK_RESET_BYTES = 512
_TEAM_HINTS = {
    "observation": "a team sets num_members, and gives one for each member",
    "reward": "a team sets num_members, and gives one for each member or a group_reward",
    "duration": "a team has one duration, and marks who acts next as deciding",
    "terminated": "a team ends together, and a member leaves by not being present",
}


class Outcome(Record):
    """One step of B environments.

    `timestep` describes the step, with the final observation where an episode ended. The other
    fields are what the next decision sees: there, the start of a new episode.
    """

    timestep: TimeStep
    observation: PyTree
    action_mask: PyTree
    present: Any = None
    deciding: Any = None


class Environments(Protocol):
    """What a rollout needs from a batch of environments."""

    observation_space: Space
    action_space: Space
    num_envs: int
    reward_at: RewardAt
    max_episode_steps: int | None
    team: Team | None
    on_host: bool

    def reset(self, key: jax.Array) -> tuple[PyTree, TimeStep]: ...

    def noise(self, step_keys: jax.Array, reset_keys: jax.Array) -> PyTree:
        """Turn keys [T] into all the randomness that one environment needs for T steps."""
        ...

    def step(self, state: PyTree, action: PyTree, noise: PyTree) -> tuple[PyTree, Outcome]: ...

    def scan(self, step: Callable, carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        """Drive a function that calls `step`, with the meaning of `jax.lax.scan`."""
        ...

    def render(self, state: PyTree) -> Any:
        """Return the first environment's picture [height, width, 3], or None."""
        ...

    def close(self) -> None: ...


class BatchedEnv:
    """`num_envs` copies of one JAX environment under `vmap`."""

    on_host = False

    def __init__(self, env: Env, num_envs: int, reward_at: RewardAt | None = None) -> None:
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self.num_envs = num_envs
        self.reward_at = reward_timing(env, reward_at)
        self._env = with_time_limit(env)
        self.max_episode_steps = self._env.steps if isinstance(self._env, TimeLimit) else None
        self.team = _team_of(self._env)
        self._members = (self.team.members,) if self.team else ()
        self._state_types = jax.eval_shape(self._settled_state, jax.random.key(0))
        start = jax.tree.leaves(jax.eval_shape(self._reset_one, jax.random.key(0)))
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in start)
        self._bulk_resets = size <= _LARGEST_BULK_RESET_BYTES

    def reset(self, key: jax.Array) -> tuple[PyTree, TimeStep]:
        return jax.vmap(self._reset_one)(jax.random.split(key, self.num_envs))

    def noise(self, step_keys: jax.Array, reset_keys: jax.Array) -> PyTree:
        # Keys travel as plain bits: JAX's key reuse check takes a transposed key for a used one.
        bits = jax.random.key_data
        resets = jax.vmap(self._reset_one)(reset_keys) if self._bulk_resets else bits(reset_keys)
        return bits(step_keys), resets

    def step(self, state: PyTree, action: PyTree, noise: PyTree) -> tuple[PyTree, Outcome]:
        keys, resets = jax.random.wrap_key_data(noise[0]), noise[1]
        if not self._bulk_resets:
            resets = jax.vmap(self._reset_one)(jax.random.wrap_key_data(resets))
        return jax.vmap(self._step_one)(keys, state, action, *resets)

    def scan(self, step: Callable, carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        return jax.lax.scan(step, carry, inputs)

    def render(self, state: PyTree) -> Any:
        return render(self._env, jax.tree.map(lambda leaf: leaf[0], state))

    def close(self) -> None:
        """Pure environments hold nothing."""

    def resized(self, num_envs: int) -> "BatchedEnv":
        return BatchedEnv(self._env, num_envs, self.reward_at)

    def _reset_one(self, key: jax.Array) -> tuple[PyTree, TimeStep]:
        state, timestep = self._env.reset(key)
        state = jax.tree.map(
            lambda x, like: jnp.asarray(x).astype(like.dtype), state, self._state_types
        )
        return state, self._as_arrays(timestep)

    def _settled_state(self, key: jax.Array) -> PyTree:
        """Return a state in the dtypes that steps keep: `reset` may give 0 for a later float."""
        state, _ = self._env.reset(key)
        actions = spaces.map_leaves(
            lambda leaf: jnp.zeros(
                self._members + leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)
            ),
            self.action_space,
        )
        stepped, _ = self._env.step(jax.random.clone(key), state, actions)
        return jax.tree.map(lambda first, later: jnp.where(True, first, later), state, stepped)

    def _step_one(
        self, key: jax.Array, state: PyTree, action: PyTree, fresh: PyTree, start: TimeStep
    ) -> tuple[PyTree, Outcome]:
        state, timestep = self._env.step(key, state, action)
        timestep = self._as_arrays(timestep)
        if (timestep.action_mask is None) != (start.action_mask is None):
            raise ConfigError("reset and step must both give an action_mask, or neither")
        done = timestep.terminated | timestep.truncated
        state, following = jax.tree.map(
            lambda new, old: jnp.where(done, new, old),
            (fresh, _for_next_decision(start)),
            (state, _for_next_decision(timestep)),
        )
        return state, Outcome(timestep=timestep, **following)

    def _as_arrays(self, timestep: TimeStep) -> TimeStep:
        if not isinstance(timestep, TimeStep):
            raise ConfigError(f"reset and step must return (state, TimeStep), not {timestep!r}")

        members = self._members

        def leaf_array(leaf: Any, value: Any) -> jax.Array:
            return _checked("observation", value, members + leaf.shape, spaces.observed_dtype(leaf))

        mask = masks.given_or_observed(timestep.action_mask, timestep.observation)
        if mask is not None:
            mask = masks.flatten(self.action_space, mask, members, jnp)
        timestep = _with_team_fields(timestep, self.team)
        return timestep.replace(
            observation=spaces.map_leaves(leaf_array, self.observation_space, timestep.observation),
            reward=_checked("reward", timestep.reward, members, jnp.float32),
            duration=_checked("duration", timestep.duration, (), jnp.float32),
            terminated=_checked("terminated", timestep.terminated, (), bool),
            truncated=_checked("truncated", timestep.truncated, (), bool),
            action_mask=mask,
        )


def _for_next_decision(timestep: TimeStep) -> dict[str, PyTree]:
    names = "observation", "action_mask", "present", "deciding"
    return {name: getattr(timestep, name) for name in names}


def _team_of(env: Env) -> Team | None:
    if (members := getattr(env, "num_members", None)) is None:
        return None
    if not is_count(members):
        raise ConfigError(f"num_members must be a whole number of at least 1, not {members!r}")
    start = jax.eval_shape(env.reset, jax.random.key(0))[1]
    return Team(int(members), own_clocks=getattr(start, "deciding", None) is not None)


def _with_team_fields(timestep: TimeStep, team: Team | None) -> TimeStep:
    shared, present, deciding = timestep.group_reward, timestep.present, timestep.deciding
    if team is None:
        if any(field is not None for field in (shared, present, deciding)):
            raise ConfigError("group_reward, present and deciding are for teams: set num_members")
        return timestep
    if timestep.reward_parts is not None:
        raise ConfigError("a team cannot use reward_parts: end a step at each payment instead")
    if deciding is not None and not team.own_clocks:
        raise ConfigError("step gives deciding, so reset must give it too")
    shape, reward = (team.members,), timestep.reward
    everyone = jnp.ones(shape, bool)
    present = everyone if present is None else _checked("present", present, shape, bool)
    deciding = everyone if deciding is None else _checked("deciding", deciding, shape, bool)
    return timestep.replace(
        # Only the default may lack the member axis: another number might mean each, or all.
        reward=jnp.zeros(shape) if isinstance(reward, int | float) and reward == 0 else reward,
        group_reward=_checked("group_reward", 0 if shared is None else shared, (), jnp.float32),
        present=present,
        deciding=deciding & present,
    )


def reward_timing(env: Any, override: RewardAt | None) -> RewardAt:
    timing: Any = override or getattr(env, "reward_at", "start")
    if timing not in get_args(RewardAt):
        raise ConfigError(f"reward_at must be one of {get_args(RewardAt)}, not {timing!r}")
    return timing


def _checked(name: str, value: Any, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    array = jnp.asarray(value).astype(dtype)
    if array.shape != shape:
        hint = f" ({_TEAM_HINTS[name]})" if name in _TEAM_HINTS and array.ndim != len(shape) else ""
        raise ConfigError(
            f"the environment's {name} has shape {array.shape} instead of {shape}{hint}"
        )
    return array
