"""The public view of a rollout, which a `transform` may rewrite."""

from collections.abc import Callable
from typing import Any

import jax

from jaxgae.records import PyTree, Record


class Trajectory(Record):
    """One rollout, every array [T, B, ...], with rewards and values in the environment's units.

    A transform returns a changed copy: `trajectory.replace(reward=...)`. The learner reads back the
    reward fields, `duration`, `terminated`, `truncated` and `advantage`. Where `advantage` is left
    as None, it is GAE of the rewards; the critic's targets always come from the rewards.
    """

    observation: PyTree
    action: PyTree
    action_mask: PyTree
    log_prob: jax.Array
    reward: jax.Array
    duration: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    next_observation: PyTree
    value: jax.Array
    next_value: jax.Array
    reward_parts: Any = None
    reward_offsets: Any = None
    reward_spans: Any = None
    advantage: Any = None


Transform = Callable[[Trajectory], Trajectory]
