"""Keeping track of members that come, go and decide at their own times."""

import jax
import jax.numpy as jnp

from jaxgae.envs.batched import Outcome
from jaxgae.networks.agent import Agent, Context, Decision
from jaxgae.records import TimeStep, select, spread


def follow(
    agent: Agent, context: Context, decision: Decision, outcome: Outcome
) -> tuple[TimeStep, Context]:
    """Return the step with its absent slots blanked, and the context after it."""
    timestep = _blanked(outcome.timestep, context.present)
    reward = timestep.reward
    if timestep.group_reward is not None:
        reward += timestep.group_reward[..., None]
    previous = agent.previous(decision.sample, reward, spread(timestep.duration, reward))
    for name in previous.keys() - {"action"}:
        previous[name] += select(~context.deciding, context.previous[name])
    done = spread(timestep.terminated | timestep.truncated, reward)
    return timestep, Context(
        observation=outcome.observation,
        action_mask=outcome.action_mask,
        first=done | _undecided(context, timestep),
        memory=decision.memory,
        previous=previous,
        present=outcome.present,
        deciding=outcome.deciding,
    ).without_absent()


def final_context(before: Context, timestep: TimeStep, after: Context) -> Context:
    """Return what `after` would be if no episode had ended: the context that is bootstrapped."""
    final = after.replace(observation=timestep.observation, first=jnp.zeros_like(after.first))
    if before.present is None:
        return final
    return final.replace(
        first=_undecided(before, timestep), present=timestep.present, deciding=timestep.deciding
    )


def _undecided(before: Context, timestep: TimeStep) -> jax.Array:
    """Who has made no decision since joining."""
    return ~timestep.present | (before.first & ~before.deciding)


def _blanked(timestep: TimeStep, was_present: jax.Array) -> TimeStep:
    """A leaver may give a last observation and a joiner a reward, but neither has to."""

    def kept(values: jax.Array, due: jax.Array) -> jax.Array:
        optional = select(was_present | timestep.present, select(jnp.isfinite(values), values))
        return select(due, values, optional)

    return timestep.replace(
        observation=jax.tree.map(lambda x: kept(x, timestep.present), timestep.observation),
        reward=kept(timestep.reward, was_present),
    )
