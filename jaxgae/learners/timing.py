"""Time."""

import math
from typing import Protocol

from jaxgae.core.records import spread
from jaxgae.core.types import Numbers, PerDecision, Scalar
from jaxgae.estimators.decay import RewardAt, decay, reward_weight
from jaxgae.learners.state import Hyperparameters, Settings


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


def settings_warnings(settings: Settings, hyper: Hyperparameters, duration: float) -> list[str]:
    if not settings.use_durations:
        return []
    trace_rate = hyper.trace_rate if settings.lam_per == "time" else None
    return time_unit_warnings(float(duration), hyper.discount_rate, trace_rate)


def time_unit_warnings(
    duration: float, discount_rate: float, trace_rate: float | None
) -> list[str]:
    """Explain settings that the mean duration makes degenerate.

    `trace_rate` is None unless lambda is per time. An infinite rate is a deliberate 0.
    """
    if duration == 0:
        return [
            "no decision has taken any time, so nothing is discounted. Check the environment's "
            "durations, or set time.use_durations = false"
        ]
    warnings = []
    typical = f"the mean decision lasts {duration:.3g} units of time"
    remedy = f"Leave the discount out, or try time.half_life = {200 * duration:.3g} (200 decisions)"
    per_decision = discount_rate * duration
    if 1 < per_decision < math.inf:
        warnings.append(
            f"{typical}, so gamma ** dt is {math.exp(-per_decision):.2g} and the agent hardly "
            f"sees past one decision. {remedy}"
        )
    elif 0 < per_decision < 1e-5:
        warnings.append(
            f"{typical}, so the discount's horizon is {1 / per_decision:.2g} decisions, more "
            f"than a critic can learn. {remedy}"
        )
    if trace_rate is not None and 1 < trace_rate * duration < math.inf:
        warnings.append(
            f"{typical}, so lam ** dt is {math.exp(-trace_rate * duration):.2g} and the trace is "
            f'under one decision long. Set time.lam_per = "decision", or time.lam = '
            f"{round(0.95 ** (1 / duration), 4 + max(0, int(math.log10(duration))))}"
        )
    return warnings
