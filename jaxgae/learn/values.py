"""The critic's values of a rollout's states, and of the states that its steps led to."""

import jax
import jax.numpy as jnp

from jaxgae.learn.members import final_context
from jaxgae.learn.rollout import Rows
from jaxgae.networks.agent import Agent, Context, Weights
from jaxgae.networks.critics import Critique
from jaxgae.records import select


def critic_values(
    agent: Agent, weights: Weights, rows: Rows, last: Context, wanted: jax.Array
) -> tuple[Critique, jax.Array]:
    """Return V with any baseline, and V', as [T, B] in the critic's units.

    `last` is the context after the final row. Of the rows that end an episode, V' is right only
    for the `wanted` ones.
    """
    steps, num_envs = rows.done.shape
    contexts = jax.tree.map(lambda x, end: jnp.concatenate([x, end[None]]), rows.context, last)
    samples = jax.tree.map(lambda x: jnp.concatenate([x, x[-1:]]), rows.sample)
    # Every row has its own memory, so the critic sees them all as one batch.
    flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (contexts, samples))
    critique = jax.tree.map(
        lambda x: x.reshape(steps + 1, num_envs, *x.shape[1:]), agent.critique(weights, *flat)
    )

    # After a truncation the next row is a new episode. What counts is the final observation, seen
    # with the memory from before the reset.
    final = final_context(rows.context, rows.timestep, jax.tree.map(lambda x: x[1:], contexts))

    def bootstrap_earliest(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        next_values, pending = carry
        step = pending.argmax(0)
        earliest = jax.tree.map(lambda x: x[step, jnp.arange(num_envs)], final)
        value = agent.critique(weights, earliest).value[None]
        chosen = pending & (jnp.arange(steps)[:, None] == step)
        return select(chosen, value, next_values), pending & ~chosen

    # One truncation per environment at a time: they are rare, and a full pass doubles the work.
    next_values, _ = jax.lax.while_loop(
        lambda carry: carry[1].any(), bootstrap_earliest, (critique.value[1:], wanted)
    )
    return jax.tree.map(lambda x: x[:-1], critique), next_values
