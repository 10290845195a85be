"""Showing a rollout to a user's transform, and checking what comes back."""

import jax.numpy as jnp

from jaxgae.core.errors import ConfigError, blamed
from jaxgae.core.records import select
from jaxgae.learners.ppo.trajectory import Trajectory, Transform
from jaxgae.learners.rollout import Rollout
from jaxgae.models.actions import Actions


def as_trajectory(rollout: Rollout, actions: Actions) -> Trajectory:
    """The critic's outputs are left for the caller to fill in."""
    context, timestep = rollout.context, rollout.timestep
    previous = context.previous.get("action")
    return Trajectory(
        observation=context.observation,
        action=rollout.action,
        action_mask=context.action_mask,
        log_prob=rollout.log_prob,
        reward=timestep.reward,
        duration=timestep.duration,
        terminated=timestep.terminated,
        truncated=timestep.truncated,
        next_observation=timestep.observation,
        value=None,
        next_value=None,
        reward_parts=timestep.reward_parts,
        reward_offsets=timestep.reward_offsets,
        reward_spans=timestep.reward_spans,
        info=timestep.info,
        real=context.real,
        memory=select(~context.first, context.memory),
        previous_action=previous and select(~context.first, actions.to_action(previous)),
        group_reward=timestep.group_reward,
        present=context.observed,
        deciding=context.decided,
        next_present=timestep.present if context.real is None else jnp.ones_like(context.real),
    )


def transformed(trajectory: Trajectory, transform: Transform) -> Trajectory:
    with blamed("transform", "transform(trajectory) -> trajectory"):
        changed = transform(trajectory)
    if not isinstance(changed, Trajectory):
        raise ConfigError(f"transform must return a Trajectory, not {type(changed).__name__}")
    arrays = {name: getattr(trajectory, name) for name in ("present", "next_present", "real")}
    for name in ("reward", "group_reward", "duration", "terminated", "truncated", "advantage"):
        like = getattr(trajectory, "log_prob" if name == "advantage" else name)
        if (value := getattr(changed, name)) is None or like is None:
            arrays[name] = getattr(trajectory, name)
        elif jnp.shape(value) == like.shape:
            arrays[name] = jnp.asarray(value, like.dtype)
        else:
            raise ConfigError(
                f"transform returned {name} of shape {jnp.shape(value)} instead of {like.shape}"
            )
    return changed.replace(**arrays)
