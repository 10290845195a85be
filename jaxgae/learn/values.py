"""The critic's values of a rollout's states, and of the states that its steps led to."""

import jax
import jax.numpy as jnp

from jaxgae.learn.rollout import Rows
from jaxgae.networks.agent import Agent, Context, Weights


def critic_values(
    agent: Agent, weights: Weights, rows: Rows, last: Context, wanted: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return V and V' [T, B] in the critic's units.

    `last` is the context after the final row. Of the rows that end an episode, V' is right only
    for the `wanted` ones.
    """
    steps, num_envs = rows.log_prob.shape
    contexts = jax.tree.map(lambda x, end: jnp.concatenate([x, end[None]]), rows.context, last)
    # Every row has its own memory, so the critic sees them all as one batch.
    flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), contexts)
    values = agent.value(weights, flat).reshape(steps + 1, num_envs)

    # After a truncation the next row is a new episode. What counts is the final observation, seen
    # with the memory from before the reset.
    final = jax.tree.map(lambda x: x[1:], contexts).replace(
        observation=rows.timestep.observation, first=jnp.zeros_like(rows.done)
    )

    def bootstrap_earliest(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        next_values, pending = carry
        step = pending.argmax(0)
        value = agent.value(weights, jax.tree.map(lambda x: x[step, jnp.arange(num_envs)], final))
        chosen = pending & (jnp.arange(steps)[:, None] == step)
        return jnp.where(chosen, value, next_values), pending & ~chosen

    # One truncation per environment at a time: they are rare, and a full pass doubles the work.
    next_values, _ = jax.lax.while_loop(
        lambda carry: carry[1].any(), bootstrap_earliest, (values[1:], wanted)
    )
    return values[:-1], next_values
