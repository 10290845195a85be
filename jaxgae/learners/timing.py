"""The one home of time in learning: discounts, payment times, centring and the trace."""

import math
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp

from jaxgae.core import backend, collectives
from jaxgae.core.numbers import number
from jaxgae.core.records import Record, select, spread, static
from jaxgae.core.types import Flags, Numbers, PerStep, Scalar, Values
from jaxgae.estimators.decay import RewardAt, decay, discounted_span, reward_weight
from jaxgae.estimators.multistep import gae_from_rates
from jaxgae.estimators.recurrence import LamPer
from jaxgae.learners.state import Hyperparameters, Settings

# A TimeStep or a Trajectory, which have the same fields for rewards, durations and endings.
Steps: TypeAlias = Any

_ROUNDING = 4e-6


class Timing(Record):
    """How a run counts time. With w r the present value of a step's payments, its TD error is

        delta = w r - reward_rate * charged + gamma ** dt V' - V

    The reward rate is `earned / elapsed`, and stays 0 unless the run `centres`. Taking it out of
    the rewards takes reward_rate / discount_rate out of the values, and changes no policy's rank.
    Under the average objective there is no discount, and the charge is what makes time cost.
    """

    discount_rate: Numbers
    trace_rate: Numbers
    earned: Numbers = 0.0
    elapsed: Numbers = 0.0
    reward_at: RewardAt = static(default="start")
    lam_per: LamPer = static(default="decision")
    use_durations: bool = static(default=True)
    average: bool = static(default=False)
    centres: bool = static(default=False)

    @classmethod
    def of(cls, settings: Settings, hyper: Hyperparameters, reward_at: RewardAt) -> Self:
        return cls(
            discount_rate=hyper.discount_rate,
            trace_rate=hyper.trace_rate,
            reward_at=reward_at if settings.use_durations else "start",
            lam_per=settings.lam_per,
            use_durations=settings.use_durations,
            average=settings.objective == "average",
            centres=settings.center_rewards,
        )

    @property
    def reward_rate(self) -> Scalar:
        return jnp.where(self.elapsed > 0, jnp.divide(self.earned, self.elapsed), 0)

    @property
    def offset(self) -> Scalar:
        """What centring takes out of a value. Undiscounted, values are relative and have none."""
        return jnp.where(self.discount_rate > 0, self.reward_rate / self.discount_rate, 0)

    def counted(self, steps: Steps, real: Flags = None) -> Steps:
        """Return the steps as this run sees them, which without durations is all alike."""
        if self.use_durations:
            return steps
        unpaid = dict.fromkeys(("reward_parts", "reward_offsets", "reward_spans"))
        return steps.replace(duration=select(real, jnp.ones_like(steps.duration)), **unpaid)

    def discounts(self, steps: Steps) -> Values:
        """Return gamma ** dt."""
        return spread(decay(self.discount_rate, steps.duration), steps.reward)

    def flow_weight(self, durations: PerStep) -> PerStep:
        """Return the worth, at a step's start, of 1 that accrues evenly over the step."""
        return reward_weight(self.discount_rate if self.use_durations else 0.0, durations, "spread")

    def present_value(self, steps: Steps) -> Values:
        """Return w r: the worth of each step's payments at the moment of its decision."""
        rate, parts = self.discount_rate, steps.reward_parts
        weight = spread(reward_weight(rate, steps.duration, self.reward_at), steps.reward)
        if parts is None:
            return weight * steps.reward
        worth = parts * decay(rate, steps.reward_offsets)
        if steps.reward_spans is not None:
            worth *= reward_weight(rate, steps.reward_spans, "spread")
        # What the parts leave out, such as a transform's bonus, is paid like a plain reward.
        return worth.sum(-1) + weight * (steps.reward - parts.sum(-1))

    def centred_on(self, steps: Steps, values: Values, next_values: Values, where: Flags) -> Self:
        """Add these steps to the reward rate, which is the one at which the mean TD error is 0.

        Any other would favour short actions or long ones, and the plain mean reward is another for
        as long as a backlog grows.
        """
        if not self.centres:
            return self
        errors = self._errors(self.present_value(steps), steps, values, next_values)
        amounts = jax.lax.stop_gradient([errors, self._charged(steps)])
        earned, elapsed = (collectives.precise_mean(x, where) for x in amounts)
        return self.replace(earned=self.earned + earned, elapsed=self.elapsed + elapsed)

    def rewards(self, steps: Steps) -> Values:
        """Return w r - reward_rate * charged."""
        rewards = self.present_value(steps)
        if not self.centres:
            return rewards
        centred = rewards - self.reward_rate * self._charged(steps)
        # Of a constant reward only rounding is left, which normalising would blow up to a signal.
        is_constant = (abs(centred) <= _ROUNDING * abs(rewards)).all()
        return select(collectives.least(is_constant.astype(int)) == 0, centred)

    def td_errors(self, steps: Steps, values: Values, next_values: Values) -> Values:
        return self._errors(self.rewards(steps), steps, values, next_values)

    def gae(self, steps: Steps, values: Values, next_values: Values) -> tuple[Values, Values]:
        """Return A = delta + gamma ** dt lam ** dt A' along the first axis, and A + V."""
        return gae_from_rates(
            self.rewards(steps),
            values,
            next_values,
            steps.duration,
            steps.terminated,
            steps.truncated,
            discount_rate=self.discount_rate,
            trace_rate=self.trace_rate,
            lam_per=self.lam_per,
            method=backend.profile().scan_method,
        )

    def _errors(self, rewards: Values, steps: Steps, values: Values, next_values: Values) -> Values:
        return rewards + self.discounts(steps) * select(~steps.terminated, next_values) - values

    def _charged(self, steps: Steps) -> Values:
        """Return the time for which each step pays the reward rate."""
        rate = self.discount_rate
        charged = spread(discounted_span(rate, steps.duration), steps.reward)
        if self.average:
            return charged
        # A termination forgoes the whole offset, which is the rate for ever: 1 / rate of time.
        forgone = select(steps.terminated, self.discounts(steps)) / rate
        return jnp.where(rate > 0, charged + forgone, 0)


def settings_warnings(settings: Settings, hyper: Hyperparameters, duration: float) -> list[str]:
    if not settings.use_durations:
        return []
    trace_rate = float(hyper.trace_rate) if settings.lam_per == "time" else None
    return time_unit_warnings(float(duration), float(hyper.discount_rate), trace_rate)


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
    typical = f"the mean decision lasts {number(duration, 3)} units of time"
    half_life = number(200 * duration, 3).replace(",", "_")  # As a config takes it.
    remedy = f"Leave the discount out, or try time.half_life = {half_life} (200 decisions)"
    per_decision = discount_rate * duration
    if 1 < per_decision < math.inf:
        warnings.append(
            f"{typical}, so gamma ** dt is {number(math.exp(-per_decision), 2)} and the agent "
            f"hardly sees past one decision. {remedy}"
        )
    elif 0 < per_decision < 1e-5:
        warnings.append(
            f"{typical}, so the discount's horizon is {number(1 / per_decision, 2)} decisions, "
            f"more than a critic can learn. {remedy}"
        )
    if trace_rate is not None and 1 < trace_rate * duration < math.inf:
        warnings.append(
            f"{typical}, so lam ** dt is {number(math.exp(-trace_rate * duration), 2)} and the "
            f'trace is under one decision long. Set time.lam_per = "decision", or time.lam = '
            f"{round(0.95 ** (1 / duration), 4 + max(0, int(math.log10(duration))))}"
        )
    return warnings
