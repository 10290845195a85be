"""Showing a rollout to a user's transform, and checking what comes back."""

import jax
import jax.numpy as jnp

from jaxgae.distributions import Actions
from jaxgae.errors import ConfigError
from jaxgae.learn.rollout import Rows
from jaxgae.learn.trajectory import Trajectory, Transform
from jaxgae.networks.critics import Critique
from jaxgae.records import select


def as_trajectory(
    rows: Rows, actions: Actions, critique: Critique, next_values: jax.Array
) -> Trajectory:
    context, timestep = rows.context, rows.timestep
    previous = context.previous.get("action")
    if context.present is not None and next_values.shape == context.present.shape:
        critique, next_values = (
            select(context.present, critique),
            select(timestep.present, next_values),
        )
    return Trajectory(
        observation=context.observation,
        action=actions.to_action(rows.sample),
        action_mask=context.action_mask,
        log_prob=rows.log_prob,
        reward=timestep.reward,
        duration=timestep.duration,
        terminated=timestep.terminated,
        truncated=timestep.truncated,
        next_observation=timestep.observation,
        value=critique.value,
        next_value=next_values,
        reward_parts=timestep.reward_parts,
        reward_offsets=timestep.reward_offsets,
        reward_spans=timestep.reward_spans,
        memory=select(~context.first, context.memory),
        previous_action=previous and select(~context.first, actions.to_action(previous)),
        group_reward=timestep.group_reward,
        present=context.present,
        deciding=context.deciding,
        next_present=timestep.present,
        baseline=select(context.deciding, critique.baseline),
    )


def transformed(trajectory: Trajectory, transform: Transform) -> Trajectory:
    changed = transform(trajectory)
    if not isinstance(changed, Trajectory):
        raise ConfigError(f"transform must return a Trajectory, not {type(changed).__name__}")
    arrays = {"present": trajectory.present, "next_present": trajectory.next_present}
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
