"""A rollout as advantages see it: the rules of credit, and the view that a transform rewrites."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgae.core.errors import ConfigError, blamed
from jaxgae.core.records import Record, select, spread, static
from jaxgae.core.types import (
    Action,
    Flags,
    FlatMask,
    Info,
    Memory,
    Numbers,
    Observation,
    PerDecision,
    PerStep,
    PyTree,
    Values,
)
from jaxgae.learners.timing import Steps, Timing
from jaxgae.learners.transition import Rollout
from jaxgae.models.agent import Agent, Context
from jaxgae.models.architecture import Architecture


@dataclasses.dataclass(frozen=True)
class Credit:
    """One agent, which is credited with its own rewards."""

    def value_shape(self, context: Context) -> tuple[int, ...]:
        """Return the shape of the values of some contexts."""
        return context.first.shape

    def valued(self, present: Flags) -> Flags:
        """Return which values count, given who is present."""
        return present

    def counted(self, trajectory: Steps) -> Steps:
        """Reduce a trajectory to the rewards and endings that count, in the shape of the values."""
        reward, duration = select(trajectory.real, (trajectory.reward, trajectory.duration))
        return trajectory.replace(reward=reward, duration=duration)

    def assign(
        self, advantage: Values, target: Values, baseline: Numbers, like: PerDecision
    ) -> PerDecision:
        """Return each decision's advantage, from GAE and its lambda-return."""
        return spread(advantage, like)


class MemberCredit(Credit):
    """Each member counts its own reward and the group's, until it leaves."""

    def counted(self, trajectory: Steps) -> Steps:
        present, cut = trajectory.present, trajectory.truncated_members
        return trajectory.replace(
            reward=select(present, trajectory.reward + trajectory.group_reward[..., None]),
            duration=select(present, spread(trajectory.duration, present)),
            terminated=spread(trajectory.terminated, present)
            | ~(present & (trajectory.next_present | cut)),
            truncated=spread(trajectory.truncated, present) | cut,
        )


class TeamCredit(Credit):
    """MAPPO: all share the advantage of the whole team's reward, until the team ends."""

    def value_shape(self, context: Context) -> tuple[int, ...]:
        return context.first.shape[:-1]

    def valued(self, present: Flags) -> Flags:
        return None

    def counted(self, trajectory: Steps) -> Steps:
        earned = select(trajectory.present | trajectory.next_present, trajectory.reward)
        return trajectory.replace(
            reward=trajectory.group_reward + earned.sum(-1),
            # The steps after a member is cut short lack what it would have earned.
            truncated=trajectory.truncated | trajectory.truncated_members.any(-1),
        )


class CounterfactualCredit(TeamCredit):
    """POCA: the team's lambda-return, less a baseline that does not know the member's action."""

    def assign(
        self, advantage: Values, target: Values, baseline: Numbers, like: PerDecision
    ) -> PerDecision:
        return spread(advantage, like) if baseline is None else target[..., None] - baseline


def credit_for(architecture: Architecture) -> Credit:
    rules = {"own": MemberCredit, "central": TeamCredit, "counterfactual": CounterfactualCredit}
    return rules[architecture.critic]() if architecture.members else Credit()


class Groupmates(Record):
    """One member's view of the others: arrays [T, B, A - 1, ...], in the members' order.

    `done` is as `Trajectory.member_done`. `next_action` is 0 where `has_next_action` is False:
    once a groupmate is done, and on the rollout's last row.
    """

    present: jax.Array
    deciding: jax.Array
    observation: Observation
    action: Action
    reward: jax.Array
    done: jax.Array
    next_present: jax.Array
    next_observation: Observation
    next_action: Action
    has_next_action: jax.Array


class _Counter:
    times = 0


class Trajectory(Record):
    """One rollout, every array [T, B, ...], with rewards and values in the environment's units.

    A transform returns a changed copy: `trajectory.replace(reward=...)`. The learner reads back the
    reward fields, `duration`, `terminated`, `truncated` and `advantage`. Where `advantage` is left
    as None, it is `advantages()`; the critic's targets always come from the rewards.

    For a team, what belongs to a member is [T, B, A, ...]. `duration`, `group_reward` and the two
    flags are the team's, as are the values of a central critic. `real` is False on a vector
    environment's filler rows, and None where there can be none.

    >>> import jaxgae
    >>> def charge_for_time(trajectory):
    ...     return trajectory.replace(reward=trajectory.reward - 0.1 * trajectory.duration)
    >>> algorithm = jaxgae.make_algorithm("job_selection", transform=charge_for_time)
    """

    observation: Observation
    action: Action
    action_mask: FlatMask
    log_prob: PerDecision
    reward: PerDecision
    duration: PerStep
    terminated: PerStep
    truncated: PerStep
    next_observation: Observation
    value: Numbers
    next_value: Numbers
    reward_parts: Numbers = None
    reward_offsets: Numbers = None
    reward_spans: Numbers = None
    advantage: Numbers = None
    info: Info = dataclasses.field(default_factory=dict)
    real: Flags = None
    memory: Memory = None
    previous_action: Action = None
    group_reward: Numbers = None
    present: Flags = None
    deciding: Flags = None
    next_present: Flags = None
    truncated_members: Flags = None
    baseline: Numbers = None
    # The run's timing, and the offset in `value`. Spread to [T, B], so that a tree map suits them.
    _timing: PyTree = dataclasses.field(default=None, repr=False)
    _credit: Credit = static(default=Credit())
    _asked: _Counter = static(default_factory=_Counter)

    def advantages(
        self, reward: Numbers = None, value: Numbers = None, next_value: Numbers = None
    ) -> PerDecision:
        """Return the learner's advantages [T, B] in reward units, under the run's time settings.

            A = w r - reward_rate * dt + gamma ** dt (V' + lam ** dt A') - V

        Without arguments they are those that the learner would find for this trajectory. Other
        rewards and values, shaped as those fields are, get the reward rate that suits them.
        """
        self._asked.times += 1
        (timing, offset), credit = jax.tree.map(lambda x: x.ravel()[0], self._timing), self._credit
        given = {"reward": reward, "value": value, "next_value": next_value}
        if given := {name: x for name, x in given.items() if x is not None}:
            timing = timing.replace(earned=0.0, elapsed=0.0)
        steps = self.replace(**{name: _fitted(self, name, x) for name, x in given.items()})
        steps, valued = credit.counted(timing.counted(steps)), credit.valued(self.present)
        values = steps.value - offset, steps.next_value - offset
        advantage, target = timing.centred_on(steps, *values, valued).gae(steps, *values)
        return credit.assign(advantage, target + offset, self.baseline, self.log_prob)

    @property
    def group_done(self) -> jax.Array:
        """[T, B] the episode ended for the whole team, in either way."""
        return self.terminated | self.truncated

    @property
    def interrupted(self) -> jax.Array:
        """[T, B] the episode was cut short, so what would have followed still counts."""
        return self.truncated & ~self.terminated

    @property
    def member_done(self) -> jax.Array:
        """[T, B, A] this was the member's last step: it left, or the episode ended."""
        if self.present is None:
            return self.group_done
        return self.present & (~self.next_present | spread(self.group_done, self.present))

    def groupmates(self, member: int) -> Groupmates:
        """Return the other members' data, as the member with this index sees it."""
        if self.group_reward is None:
            raise ValueError("only a team's trajectory has groupmates")
        others = np.delete(np.arange(self.present.shape[-1]), member)
        continues = (self.present & ~self.member_done).at[-1].set(False)
        everyone = Groupmates(
            present=self.present,
            deciding=self.deciding,
            observation=self.observation,
            action=self.action,
            reward=self.reward,
            done=self.member_done,
            next_present=self.next_present,
            next_observation=self.next_observation,
            next_action=select(continues, jax.tree.map(lambda x: jnp.roll(x, -1, 0), self.action)),
            has_next_action=continues,
        )
        return jax.tree.map(lambda x: x[:, :, others], everyone)


Transform = Callable[[Trajectory], Trajectory]


def as_trajectory(
    rollout: Rollout, agent: Agent, timing: Timing, offset: Numbers = 0.0
) -> Trajectory:
    """The critic's outputs are left for the caller to fill in."""
    context, timestep = rollout.context, rollout.timestep
    previous, stays, cut = context.previous.get("action"), timestep.present, None
    if stays is not None:
        cut = timestep.truncated_members
        cut = jnp.zeros_like(stays) if cut is None else cut
        stays = stays & ~cut
    return Trajectory(
        observation=context.observation,
        action=rollout.action,
        action_mask=context.action_mask,
        log_prob=rollout.log_prob,
        reward=timestep.reward,
        duration=timestep.duration,
        terminated=timestep.terminated,
        truncated=timestep.truncated,
        next_observation=timestep.observation,
        value=None,
        next_value=None,
        reward_parts=timestep.reward_parts,
        reward_offsets=timestep.reward_offsets,
        reward_spans=timestep.reward_spans,
        info=timestep.info,
        real=context.real,
        memory=select(~context.first, context.memory),
        previous_action=previous and select(~context.first, agent.actions.to_action(previous)),
        group_reward=timestep.group_reward,
        present=context.observed,
        deciding=context.decided,
        next_present=stays if context.real is None else jnp.ones_like(context.real),
        truncated_members=cut,
        _timing=jax.tree.map(lambda x: jnp.full(rollout.done.shape, x), (timing, offset)),
        _credit=credit_for(agent.architecture),
    )


def _fitted(trajectory: Trajectory, name: str, given: Numbers) -> jax.Array:
    """One number may stand for all, but nothing else is broadcast."""
    shape = getattr(trajectory, name).shape
    if jnp.shape(given) not in (shape, ()):
        raise ConfigError(f"advantages needs {name} of shape {shape}, not {jnp.shape(given)}")
    return jnp.full(shape, given, jnp.float32)


def transformed(trajectory: Trajectory, transform: Transform) -> Trajectory:
    with blamed("transform", "transform(trajectory) -> trajectory"):
        changed = transform(trajectory)
    if not isinstance(changed, Trajectory):
        raise ConfigError(f"transform must return a Trajectory, not {type(changed).__name__}")
    if (
        changed.advantage is not None
        and trajectory._timing[0].average
        and not trajectory._asked.times
    ):
        raise ConfigError(
            "under the average objective each step is charged the reward rate for its duration, "
            "which transform's own advantages lack: make them with trajectory.advantages(...)"
        )
    fixed = "present", "next_present", "truncated_members", "real"
    arrays = {name: getattr(trajectory, name) for name in fixed}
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
