"""Rules of credit: whose rewards a critic counts, until when, and who gets which advantage."""

import dataclasses

from jaxgae.core.records import select, spread
from jaxgae.core.types import Flags, Numbers, PerDecision, Values
from jaxgae.learners.timing import Steps
from jaxgae.models.agent import Context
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
        present = trajectory.present
        return trajectory.replace(
            reward=select(present, trajectory.reward + trajectory.group_reward[..., None]),
            duration=select(present, spread(trajectory.duration, present)),
            terminated=spread(trajectory.terminated, present)
            | ~(present & trajectory.next_present),
            truncated=spread(trajectory.truncated, present),
        )


class TeamCredit(Credit):
    """MAPPO: all share the advantage of the whole team's reward, until the team ends."""

    def value_shape(self, context: Context) -> tuple[int, ...]:
        return context.first.shape[:-1]

    def valued(self, present: Flags) -> Flags:
        return None

    def counted(self, trajectory: Steps) -> Steps:
        earned = select(trajectory.present | trajectory.next_present, trajectory.reward)
        return trajectory.replace(reward=trajectory.group_reward + earned.sum(-1))


class CounterfactualCredit(TeamCredit):
    """POCA: the team's lambda-return, less a baseline that does not know the member's action."""

    def assign(
        self, advantage: Values, target: Values, baseline: Numbers, like: PerDecision
    ) -> PerDecision:
        return spread(advantage, like) if baseline is None else target[..., None] - baseline


def credit_for(architecture: Architecture) -> Credit:
    rules = {"own": MemberCredit, "central": TeamCredit, "counterfactual": CounterfactualCredit}
    return rules[architecture.critic]() if architecture.members else Credit()
