"""The record of T steps of B environments, which is what a learner learns from."""

import jax
import jax.numpy as jnp

from jaxgae.core import collectives
from jaxgae.core.records import Record, select, spread
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Action, Flags, PerDecision, PerStep, Sample, Scalar
from jaxgae.models.agent import Context


class Rollout(Record):
    """Rows [T, B]: what the agent knew, what it chose, and what came of it.

    For a team, what belongs to a member is [T, B, A].

    Attributes:
        context: The `observation` and `action_mask` of each decision, among other things.
        action: As the environment received it.
        sample: The raw draw behind it.
        log_prob: Of that draw, under the policy that acted.
        timestep: What the environment reported, with the final observation where an episode ended.
    """

    context: Context
    action: Action
    sample: Sample
    log_prob: PerDecision
    timestep: TimeStep

    @property
    def done(self) -> PerStep:
        return self.timestep.terminated | self.timestep.truncated

    @property
    def total_reward(self) -> PerStep:
        """What the agent, or the whole team, earned."""
        own, shared = self.timestep.reward, self.timestep.group_reward
        return own if shared is None else shared + own.sum(-1)

    @property
    def step_counts(self) -> PerStep:
        """1 on a real row, and 0 on a filler."""
        return select(self.context.real, jnp.ones(self.done.shape, jnp.float32))

    def mean(self, x: PerDecision) -> Scalar:
        """Average an array over the decisions that were really made, on all devices."""
        return collectives.average(local_row_mean(x, self.context.decided, self.log_prob))


def local_row_mean(x: jax.Array, where: Flags, like: PerDecision) -> Scalar:
    """Return this device's term of a mean over rows, refusing an array that has other axes."""
    if jnp.shape(x) not in (like.shape, like.shape[:2], ()):
        raise ValueError(
            f"mean needs one number for each row, of shape {like.shape}, but got {jnp.shape(x)}"
        )
    return collectives.local_mean(spread(x, like), where)
