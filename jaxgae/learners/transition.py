"""One step that stands alone, which is what a learner learns from."""

from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxgae.core import collectives
from jaxgae.core.records import Record, select, spread
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Action, Flags, Memory, PerDecision, PerStep, PyTree, Sample, Scalar
from jaxgae.models.agent import Context


class Transition(Record):
    """A batch of steps: what the agent knew, what it chose, and what came of it.

    No row depends on another, so rows can be stored, shuffled and replayed. All arrays start with
    the batch's axes, and for a team what belongs to a member has the member axis after those.

    Attributes:
        context: The `observation` and `action_mask` of the decision, with the agent's memory.
        action: As the environment received it.
        sample: The raw draw behind it.
        log_prob: Of that draw, under the policy that acted.
        timestep: What the environment reported, with the final observation where an episode ended.
        next_memory, next_previous: What the agent carried away, before any reset cleared it.
    """

    context: Context
    action: Action
    sample: Sample
    log_prob: PerDecision
    timestep: TimeStep
    next_memory: Memory = None
    next_previous: PyTree = None

    @property
    def next_context(self) -> Context:
        """What the agent would know in the state that the step led to, had the episode gone on."""
        step = self.timestep
        alone = step.present is None
        return Context(
            observation=step.observation,
            action_mask=step.action_mask,
            first=jnp.zeros_like(self.done) if alone else undecided(self.context, step),
            memory=self.next_memory,
            previous=self.next_previous,
            present=step.present,
            deciding=step.deciding,
        )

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
        return collectives.average(
            local_row_mean(x, self.context.decided, self.log_prob, self.done.ndim)
        )


# Transitions [T, B]: T steps in order, of each of B environments.
Rollout: TypeAlias = Transition


def undecided(before: Context, timestep: TimeStep) -> jax.Array:
    """Return which members have made no decision since they joined."""
    return ~timestep.present | (before.first & ~before.deciding)


def local_row_mean(x: jax.Array, where: Flags, like: PerDecision, axes: int = 2) -> Scalar:
    """Return this device's term of a mean over rows, refusing an array that has other axes."""
    if jnp.shape(x) not in (like.shape, like.shape[:axes], ()):
        raise ValueError(
            f"mean needs one number for each row, of shape {like.shape}, but got {jnp.shape(x)}"
        )
    return collectives.local_mean(spread(x, like), where)
