"""From a TimeStep as a JAX environment wrote it to arrays of fixed shapes, or to a clear error."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box
from jax.typing import DTypeLike

from jaxgae.core import masks, spaces
from jaxgae.core.errors import ConfigError
from jaxgae.core.records import select
from jaxgae.core.spec import Spec
from jaxgae.core.timestep import LOSSY_CAST, TimeStep
from jaxgae.core.types import Info, Numbers

_TEAM_HINTS = {
    "observation": "a team sets num_members, and gives one for each member",
    "reward": "a team sets num_members, and gives one for each member or a group_reward",
    "duration": "a team has one duration, and marks who acts next as deciding",
    "terminated": "a team ends together, and a member leaves by not being present",
    "truncated": "a team ends together, and truncated_members says who is cut short alone",
}


def conformed(timestep: TimeStep, spec: Spec) -> TimeStep:
    members, changed = spec.member_shape, []

    def leaf_array(leaf: spaces.Leaf, value: Numbers) -> jax.Array:
        dtype, array = spaces.observed_dtype(leaf), jnp.asarray(value)
        if not isinstance(leaf, Box) and jnp.issubdtype(array.dtype, jnp.floating):
            # A fraction is no choice. Cutting it off would hide that from the search for strays.
            outside = spaces.categories(leaf)[1].min() - 1
            array = jnp.where(array == jnp.round(array), array, outside)
        cast = _checked("observation", array, members + leaf.shape, dtype)
        if is_bytes(leaf) and array.dtype not in (dtype, bool):
            differs = cast.astype(jnp.float32) != array.astype(jnp.float32)
            changed.append(differs.reshape(*members, -1).any(-1))
        return cast

    mask = masks.given_or_observed(timestep.action_mask, timestep.observation)
    if (mask is not None) != spec.masked:
        raise ConfigError("reset and step must both give an action_mask, or neither")
    timestep = with_checked_payments(_with_team_fields(timestep, spec))
    observation = spaces.map_leaves(leaf_array, spec.observation_space, timestep.observation)
    duration = _checked("duration", timestep.duration, (), jnp.float32)
    if changed:
        # A terminal observation is never used.
        is_lossy = select(timestep.present, jnp.stack(changed).any(0)).any()
        duration = jnp.where(is_lossy & jnp.logical_not(timestep.terminated), LOSSY_CAST, duration)
    return timestep.replace(
        observation=observation,
        reward=_checked("reward", timestep.reward, members, jnp.float32),
        duration=duration,
        terminated=_checked("terminated", timestep.terminated, (), bool),
        truncated=_checked("truncated", timestep.truncated, (), bool),
        action_mask=masks.flatten(spec.action_space, mask, members, jnp) if spec.masked else None,
        info=info_arrays(timestep.info),
    )


def is_bytes(leaf: spaces.Leaf) -> bool:
    return isinstance(leaf, Box) and spaces.observed_dtype(leaf).itemsize == 1


def with_checked_payments(timestep: TimeStep) -> TimeStep:
    """Make arrays [K] of any parts. Where `reward` is left at its default, it is their sum."""
    parts, offsets, spans = timestep.reward_parts, timestep.reward_offsets, timestep.reward_spans
    if parts is None and offsets is None and spans is None:
        return timestep
    if parts is None or offsets is None:
        raise ConfigError("the environment must give reward_parts and reward_offsets together")
    shape = (jnp.asarray(parts).size,)
    parts = _checked("reward_parts", parts, shape, jnp.float32)
    return timestep.replace(
        reward=parts.sum() if _is_default(timestep.reward) else timestep.reward,
        reward_parts=parts,
        reward_offsets=_broadcast("reward_offsets", offsets, shape),
        reward_spans=None if spans is None else _broadcast("reward_spans", spans, shape),
    )


def info_arrays(info: Info | None) -> Info:
    if not isinstance(info, Mapping | None):
        raise ConfigError(f"the environment's info must be a dict of arrays, not {info!r}")

    def as_arrays(name: str, value: Numbers) -> Numbers:
        try:
            if isinstance(value, Mapping):
                return {key: as_arrays(name, part) for key, part in value.items()}
            return jnp.asarray(value)
        except (TypeError, ValueError):
            raise ConfigError(f"the environment's info[{name!r}] is no array: {value!r}") from None

    return {name: as_arrays(name, value) for name, value in (info or {}).items()}


def _with_team_fields(timestep: TimeStep, spec: Spec) -> TimeStep:
    shared, present, deciding = timestep.group_reward, timestep.present, timestep.deciding
    if spec.members is None:
        if any(field is not None for field in (shared, present, deciding)):
            raise ConfigError("group_reward, present and deciding are for teams: set num_members")
        return timestep
    if timestep.reward_parts is not None:
        raise ConfigError("a team cannot use reward_parts: end a step at each payment instead")
    if deciding is not None and not spec.own_clocks:
        raise ConfigError("step gives deciding, so reset must give it too")
    shape, reward = spec.member_shape, timestep.reward
    everyone = jnp.ones(shape, bool)
    present = everyone if present is None else _checked("present", present, shape, bool)
    deciding = everyone if deciding is None else _checked("deciding", deciding, shape, bool)
    if (cut := timestep.truncated_members) is not None:
        cut = _checked("truncated_members", cut, shape, bool)
    return timestep.replace(
        # Only the default may lack the member axis: another number might mean each, or all.
        reward=jnp.zeros(shape) if _is_default(reward) else reward,
        group_reward=_checked("group_reward", 0 if shared is None else shared, (), jnp.float32),
        present=present,
        deciding=deciding & (present if cut is None else present | cut),
        truncated_members=cut,
    )


def _is_default(reward: Numbers) -> bool:
    return isinstance(reward, int | float) and reward == 0


def _broadcast(name: str, times: Numbers, shape: tuple[int, ...]) -> jax.Array:
    """One time may stand for every payment's."""
    times = jnp.asarray(times)
    return _checked(
        name, jnp.full(shape, times.ravel()) if times.size == 1 else times, shape, jnp.float32
    )


def _checked(name: str, value: Numbers, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    array = jnp.asarray(value).astype(dtype)
    if array.shape != shape:
        hint = f" ({_TEAM_HINTS[name]})" if name in _TEAM_HINTS and array.ndim != len(shape) else ""
        raise ConfigError(
            f"the environment's {name} has shape {array.shape} instead of {shape}{hint}"
        )
    return array
