"""The critic's values of a rollout's states, and of the states that its steps led to."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgae.core import backend
from jaxgae.core.records import select
from jaxgae.core.types import Numbers, PerStep, PyTree, Sample, Values
from jaxgae.learners.collecting import next_contexts
from jaxgae.learners.rollout import Rollout
from jaxgae.learners.state import State
from jaxgae.models.agent import Agent
from jaxgae.models.context import Context


def critic_values(
    agent: Agent, state: State, rollout: Rollout, wanted: PerStep
) -> tuple[Values, Values, Numbers]:
    """Return V, V' and any baseline, in the critic's units.

    Of the rows that end an episode, V' is right only for the `wanted` ones.
    """
    last = state.position.context
    contexts = jax.tree.map(lambda x, end: jnp.concatenate([x, end[None]]), rollout.context, last)
    samples = jax.tree.map(lambda x: jnp.concatenate([x, x[-1:]]), rollout.sample)

    def estimate(contexts: Context, samples: Sample | None = None) -> tuple[Values, Numbers]:
        outputs = agent.outputs(state.weights, contexts, samples)
        return outputs.value, outputs.baseline

    values, baseline = _over_rows(estimate, contexts, samples)
    bootstrap = _one_at_a_time if backend.profile().loops_over_truncations else _all_at_once
    next_values = bootstrap(estimate, next_contexts(rollout, last), wanted, values[1:])
    return values[:-1], next_values, None if baseline is None else baseline[:-1]


def _over_rows(estimate: Callable, contexts: Context, *others: PyTree) -> PyTree:
    """Every row [T, B] has its own memory, so the critic sees them as batches that fit."""
    batch = contexts.first.shape[:2]
    rows = math.prod(batch)
    flat = jax.tree.map(lambda x: x.reshape(rows, *x.shape[2:]), (contexts, *others))
    pieces = min(-(-contexts.first.size // backend.profile().critic_rows), rows)
    if pieces == 1:
        found = estimate(*flat)
    else:
        size = -(-rows // pieces)
        indices = jnp.arange(pieces * size).reshape(pieces, size).clip(max=rows - 1)
        found = jax.lax.map(lambda own: estimate(*jax.tree.map(lambda x: x[own], flat)), indices)
        found = jax.tree.map(lambda x: x.reshape(pieces * size, *x.shape[2:])[:rows], found)
    return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), found)


def _all_at_once(estimate: Callable, final: Context, wanted: PerStep, known: Values) -> Values:
    return jax.lax.cond(
        wanted.any(), lambda: select(wanted, _over_rows(estimate, final)[0], known), lambda: known
    )


def _one_at_a_time(estimate: Callable, final: Context, wanted: PerStep, known: Values) -> Values:
    steps, num_envs = wanted.shape

    def earliest_of_each(carry: tuple[Values, PerStep]) -> tuple[Values, PerStep]:
        next_values, pending = carry
        step = pending.argmax(0)
        value, _ = estimate(jax.tree.map(lambda x: x[step, jnp.arange(num_envs)], final))
        chosen = pending & (jnp.arange(steps)[:, None] == step)
        return select(chosen, value[None], next_values), pending & ~chosen

    return jax.lax.while_loop(lambda carry: carry[1].any(), earliest_of_each, (known, wanted))[0]
