"""Finding bad data inside a compiled program, where nothing can be raised."""

import math
from typing import Annotated, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from jaxgae.core import collectives, spaces
from jaxgae.core.errors import TrainingError
from jaxgae.core.records import select
from jaxgae.core.timestep import LOSSY_CAST, TimeStep
from jaxgae.core.types import Flags, Observation, PerStep, PyTree
from jaxgae.learners.transition import Rollout
from jaxgae.models.agent import Agent

Fault: TypeAlias = Annotated[jax.Array, "int32 [3]: the kind, step and environment, or -1s"]

FAULTS = (
    "an observation that is not finite",
    "an action mask that allows nothing",
    "a reward that is not finite",
    "a duration that is negative or not finite",
    "a termination (or, without a central critic, a member's leaving), but the average objective "
    "is for tasks that never terminate: leave time.objective out",
    "reward_parts that do not add up to its reward",
    "reward_offsets or reward_spans that are negative or not finite",
    "an observation with a fraction, or too large a number, for its space's dtype of one byte: "
    "scale and cast it in the environment, or give the space a float dtype",
)
# No row is to blame for this one.
DRIFT = 100
_ROUNDING = 1e-4


def first_fault(agent: Agent, rollout: Rollout, may_terminate: bool = True) -> Fault:
    """Return the earliest bad row, with its kind as an index into FAULTS."""
    context, timestep, shape = rollout.context, rollout.timestep, rollout.done.shape
    nothing_allowed = ended = None
    if context.action_mask is not None and agent.actions.num_choices:
        allowed = agent.actions.branches.allow_something(context.action_mask)
        nothing_allowed = _anywhere(~allowed, shape)
    if not may_terminate:
        ended = timestep.terminated
        if agent.architecture.members and agent.architecture.critic == "own":
            ended = ended | _anywhere(context.present & ~timestep.present, shape)
    lossy = timestep.duration == LOSSY_CAST
    found = (
        _not_finite(context.observation, shape)
        | (_not_finite(timestep.observation, shape) & ~timestep.terminated),
        nothing_allowed,
        _not_finite((timestep.reward, timestep.reward_parts, timestep.group_reward), shape),
        _not_finite(timestep.duration, shape) | ((timestep.duration < 0) & ~lossy),
        ended,
        *jax.tree.map(lambda bad: bad & ~lossy, _bad_payments(timestep)),
        lossy,
    )
    # One number orders the faults by step, then environment, then kind.
    extent = shape[0], shape[1] * collectives.devices(), len(FAULTS)
    none, strides = math.prod(extent), np.array([1, extent[1] * extent[2], extent[2]], np.int32)
    steps = jnp.arange(shape[0], dtype=jnp.int32)[:, None]
    places = steps * strides[1] + collectives.numbering(shape[1]) * strides[2]
    codes = jnp.full(shape, none, jnp.int32)
    for kind, bad in reversed(list(enumerate(found))):
        codes = codes if bad is None else jnp.where(bad, places + kind, codes)
    code = collectives.least(codes.min())
    digits = jax.lax.rem(jax.lax.div(code, strides), np.array(np.roll(extent, 1), np.int32))
    return jnp.where(code < none, digits, -1)


def unless(good: jax.Array, kind: int) -> Fault:
    return jnp.where(good, -1, jnp.array([kind, 0, 0], jnp.int32))


def raise_fault(fault: np.ndarray, steps_before: int, place: str) -> None:
    """Raise if there is a fault. Each environment had taken `steps_before` steps."""
    kind, step, env = fault.tolist()
    if kind == DRIFT:
        raise TrainingError(
            f"{place}, learner's params or shared state came to differ between devices: use "
            "self.descend, self.average and rollout.mean, or set max_devices = 1"
        )
    if kind >= 0:
        raise TrainingError(
            f"{place}, environment {env} at its step {steps_before + step + 1} gave {FAULTS[kind]}"
        )


def _bad_payments(timestep: TimeStep) -> tuple[Flags, Flags]:
    if (parts := timestep.reward_parts) is None:
        return None, None
    gap = jnp.abs(parts.sum(-1) - timestep.reward)
    times = jnp.stack(jax.tree.leaves((timestep.reward_offsets, timestep.reward_spans)))
    # A slot that pays nothing may be padding.
    negative = (times < -_ROUNDING * timestep.duration[..., None]) & (parts != 0)
    return gap > _ROUNDING * jnp.abs(parts).sum(-1), (negative | ~jnp.isfinite(times)).any((0, -1))


def _not_finite(tree: PyTree, shape: tuple[int, ...]) -> PerStep:
    floats = [
        x.reshape(*shape, -1) for x in jax.tree.leaves(tree) if x.size and x.dtype.kind == "f"
    ]
    return ~jnp.isfinite(jnp.concatenate(floats, -1)).all(-1) if floats else jnp.zeros(shape, bool)


def _anywhere(flags: jax.Array, shape: tuple[int, ...]) -> PerStep:
    return flags.reshape(*shape, -1).any(-1)


def first_stray(space: Space, rollout: Rollout) -> jax.Array:
    """Return the index of a leaf that lies outside its space where it counted, or -1.

    That is the first discrete one if there is any, and otherwise the first Box.
    """
    context, timestep = rollout.context, rollout.timestep
    count = len(spaces.leaves(space))
    none = 2 * count
    # A terminal observation is never used, and is often the very step over a bound.
    used = select(timestep.present, ~jnp.zeros_like(context.first))
    used = select(context.real, select(~timestep.terminated, used))
    before = _least_outside(space, context.observation, context.observed, none)
    first = collectives.least(
        jnp.minimum(before, _least_outside(space, timestep.observation, used, none))
    )
    return jnp.where(first < none, first % count, -1).astype(jnp.int32)


def describe_stray(space: Space, index: int) -> str:
    """A Box is encoded as well outside its bounds as inside. Any other leaf is refused."""
    name, leaf = spaces.named_leaves(space)[index]
    text = f"{spaces.part(name)} lies outside its space, {leaf}"
    if isinstance(leaf, Box):
        return text
    raise TrainingError(f"{text}, where all values look alike: widen the space, or make it a Box")


def _least_outside(space: Space, seen: Observation, where: Flags, none: int) -> jax.Array:
    """Leaves of one dtype are joined, so that the cost of compiling does not grow with them."""
    groups: dict[np.dtype, list[tuple]] = {}
    for index, (leaf, rows) in enumerate(spaces.leaves(space, seen)):
        low, high = (bound.ravel().astype(float) for bound in spaces.bounds(leaf))
        info = (
            np.finfo(np.float32)
            if rows.dtype.kind == "f"
            else np.iinfo(np.int32 if rows.dtype == bool else rows.dtype)
        )
        if (low > info.min).any() or (high < info.max).any():
            batch = rows.shape[: rows.ndim - len(leaf.shape)]
            bounds = np.clip([low, high], info.min, info.max).astype(info.dtype)
            flat = rows.reshape(*batch, math.prod(leaf.shape))
            rank = index + none // 2 * isinstance(leaf, Box)
            groups.setdefault(rows.dtype, []).append((flat, *bounds, np.full(len(low), rank)))
    least = jnp.int32(none)
    for group in groups.values():
        flat, *constants = zip(*group, strict=True)
        rows, (low, high, indices) = jnp.concatenate(flat, -1), map(np.concatenate, constants)
        outside = select(where, spaces.outside(rows, low, high))
        least = jnp.minimum(least, jnp.where(outside, indices, none).min())
    return least
