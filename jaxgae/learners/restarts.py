"""When to start every episode afresh, so as not to inherit an early policy's mess.

Random actions let queues and stocks run away. There the critic cannot tell one action from another,
and a better policy might need most of the run to work off the backlog.
"""

import jax
import jax.numpy as jnp

from jaxgae.core import collectives
from jaxgae.learners.state import State
from jaxgae.learners.transition import Rollout

# An episode is too old at a share of all steps so far, and at least a number of them. So restarts
# grow rare, and long episodes are played to their end for most of a run.
_WHILE_WORSENING, _IN_ANY_CASE = (0.1, 256), (0.2, 1024)
_STANDARD_ERRORS = 3
# By then a policy keeps its queues short, and needs to see how long episodes go on.
_FREQUENT_UNTIL = 0.5


def is_restart_due(rollout: Rollout, state: State, setting: bool | int) -> jax.Array:
    """`state` has counted the rollout already, and `setting` is `learner.restarts`."""
    steps = state.iteration.astype(jnp.float32) * len(rollout.done)
    oldest = -collectives.least(-state.episode_totals["episode_steps"].max())
    soon, late = (
        oldest >= jnp.maximum(share * steps, least)
        for share, least in (_WHILE_WORSENING, _IN_ANY_CASE)
    )
    if setting is not True:
        late |= (oldest >= setting) & (state.progress < _FREQUENT_UNTIL)
    # A trap, such as a machine that stays broken, is bad without getting worse.
    return late | (soon & _is_worsening(rollout))


def _is_worsening(rollout: Rollout) -> jax.Array:
    """Whether the second half earned clearly less than its share of time would suggest."""
    rewards, durations = rollout.total_reward, rollout.timestep.duration
    earned, elapsed = collectives.total((rewards.sum(), durations.sum()))
    surplus = rewards - jnp.where(elapsed > 0, earned / elapsed, 0) * durations
    half = len(surplus) // 2
    fall, variance = collectives.total(
        (surplus[:half].sum() - surplus[half:].sum(), (surplus**2).sum())
    )
    return fall > _STANDARD_ERRORS * jnp.sqrt(variance)
