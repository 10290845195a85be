"""The critic's values of a rollout's states, and of the states that its steps led to."""

import jax
import jax.numpy as jnp

from jaxgae.core.records import select
from jaxgae.core.types import Numbers, PerStep, Values
from jaxgae.learners.collecting import next_contexts
from jaxgae.learners.rollout import Rollout
from jaxgae.learners.state import State
from jaxgae.models.agent import Agent


def critic_values(
    agent: Agent, state: State, rollout: Rollout, wanted: PerStep
) -> tuple[Values, Values, Numbers]:
    """Return V, V' and any baseline, in the critic's units.

    Of the rows that end an episode, V' is right only for the `wanted` ones.
    """
    (steps, num_envs), last = rollout.done.shape, state.position.context
    contexts = jax.tree.map(lambda x, end: jnp.concatenate([x, end[None]]), rollout.context, last)
    samples = jax.tree.map(lambda x: jnp.concatenate([x, x[-1:]]), rollout.sample)
    # Every row has its own memory, so the critic sees them all as one batch.
    rows = (steps + 1) * num_envs
    flat = jax.tree.map(lambda x: x.reshape(rows, *x.shape[2:]), (contexts, samples))
    outputs = agent.outputs(state.weights, *flat)
    values, baseline = jax.tree.map(
        lambda x: x.reshape(steps + 1, num_envs, *x.shape[1:]), (outputs.value, outputs.baseline)
    )
    final = next_contexts(rollout, last)

    def bootstrap_earliest(carry: tuple[Values, PerStep]) -> tuple[Values, PerStep]:
        next_values, pending = carry
        step = pending.argmax(0)
        earliest = jax.tree.map(lambda x: x[step, jnp.arange(num_envs)], final)
        value = agent.outputs(state.weights, earliest).value[None]
        chosen = pending & (jnp.arange(steps)[:, None] == step)
        return select(chosen, value, next_values), pending & ~chosen

    # One truncation per environment at a time: they are rare, and a full pass doubles the work.
    next_values, _ = jax.lax.while_loop(
        lambda carry: carry[1].any(), bootstrap_earliest, (values[1:], wanted)
    )
    return values[:-1], next_values, None if baseline is None else baseline[:-1]
