"""Finding bad data inside a compiled program, where nothing can be raised."""

import math

import jax
import jax.numpy as jnp

from jaxgae import across
from jaxgae.learn.rollout import Rows
from jaxgae.networks.agent import Agent
from jaxgae.records import PyTree

FAULTS = (
    "an observation that is not finite",
    "an action mask that allows nothing",
    "a reward that is not finite",
    "a duration that is negative or not finite",
    "a termination (or, without a central critic, a member's leaving), but centring and the "
    "average objective are sound only for tasks that never terminate: "
    'use time.objective = "discounted" and time.center_rewards = false',
)


def first_fault(agent: Agent, rows: Rows, may_terminate: bool = True) -> jax.Array:
    """Return (index into FAULTS, step, environment) of the earliest bad row, or -1s."""
    timestep, shape = rows.timestep, rows.done.shape
    allowed = agent.actions.branches.allowed(rows.context.action_mask)
    nothing_allowed = jnp.broadcast_to(~allowed.any(-1).all(-1), rows.log_prob.shape)
    ended = timestep.terminated
    if timestep.present is not None and agent.architecture.critic == "own":
        ended = ended | _anywhere(rows.context.present & ~timestep.present, shape)
    found = (
        _not_finite(rows.context.observation, shape)
        | (_not_finite(timestep.observation, shape) & ~timestep.terminated),
        _anywhere(nothing_allowed, shape),
        _not_finite((timestep.reward, timestep.reward_parts, timestep.group_reward), shape),
        _not_finite((timestep.duration, timestep.reward_offsets), shape) | (timestep.duration < 0),
        ended & (not may_terminate),
    )
    # One number orders the faults by step, then environment, then kind.
    extent = shape[0], shape[1] * across.devices(), len(FAULTS)
    place = (jnp.arange(shape[0])[:, None] * extent[1] + across.numbering(shape[1])) * extent[2]
    none = math.prod(extent)
    codes = jnp.full(shape, none)
    for kind, bad in reversed(list(enumerate(found))):
        codes = jnp.where(bad, place + kind, codes)
    code = across.least(codes.min())
    step, env, kind = jnp.unravel_index(code, extent)
    return jnp.where(code < none, jnp.stack([kind, step, env]), -1).astype(jnp.int32)


def _not_finite(tree: PyTree, shape: tuple[int, ...]) -> jax.Array:
    bad = jnp.zeros(shape, bool)
    for leaf in jax.tree.leaves(tree):
        bad |= _anywhere(~jnp.isfinite(leaf), shape)
    return bad


def _anywhere(flags: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return flags.reshape(*shape, -1).any(-1)
