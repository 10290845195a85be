"""What a step's payments are worth at its start."""

from typing import Protocol

from jaxgae.core.records import spread
from jaxgae.core.types import Numbers, PerDecision, Scalar
from jaxgae.estimators.decay import RewardAt, decay, reward_weight


class Paid(Protocol):
    """The fields that a TimeStep and a Trajectory share."""

    @property
    def reward(self) -> Numbers: ...
    @property
    def duration(self) -> Numbers: ...
    @property
    def reward_parts(self) -> Numbers: ...
    @property
    def reward_offsets(self) -> Numbers: ...
    @property
    def reward_spans(self) -> Numbers: ...


def present_value(steps: Paid, discount_rate: Scalar, reward_at: RewardAt) -> PerDecision:
    """Return w * r: the worth of each step's payments at the moment of its decision."""
    weight = spread(reward_weight(discount_rate, steps.duration, reward_at), steps.reward)
    parts = steps.reward_parts
    if parts is None:
        return weight * steps.reward
    worth = parts * decay(discount_rate, steps.reward_offsets)
    if steps.reward_spans is not None:
        worth *= reward_weight(discount_rate, steps.reward_spans, "spread")
    # What the parts leave out, such as a transform's bonus, is paid like a plain reward.
    return worth.sum(-1) + weight * (steps.reward - parts.sum(-1))
