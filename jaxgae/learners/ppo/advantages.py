"""From a rollout to advantages and critic targets, in the critic's units."""

import dataclasses
import math
from collections.abc import Callable
from typing import TypedDict

import jax
import jax.numpy as jnp

from jaxgae.core import backend, collectives
from jaxgae.core.records import Record, select
from jaxgae.core.types import (
    Flags,
    Numbers,
    PerDecision,
    PerEnv,
    PerStep,
    PyTree,
    Sample,
    Scalar,
    Values,
)
from jaxgae.estimators.decay import RewardAt, decay, discounted_span
from jaxgae.estimators.multistep import gae_from_rates
from jaxgae.learners.collector import next_contexts
from jaxgae.learners.credit import Credit
from jaxgae.learners.metrics import running_totals
from jaxgae.learners.state import Settings, State
from jaxgae.learners.timing import present_value
from jaxgae.learners.trajectory import Trajectory, Transform, as_trajectory, transformed
from jaxgae.learners.transition import Rollout
from jaxgae.models.actions import Actions
from jaxgae.models.agent import Agent, Context, ValueUnits
from jaxgae.models.encoder import newest_share

# With no discount, a running return would wander off for ever.
_LONGEST_MEMORY = 0.999
_ROUNDING = 4e-6
# A critic that was trained before keeps its scale as if that came from this many rollouts.
_INHERITED_BATCHES = 50
# Its rate is only to restore its offset, until the first rollout.
_INHERITED_DURATION = 1e-12


class Averages(TypedDict):
    """Checkpoints store these by name.

    The rate is recent_reward / recent_duration, and stays 0 without centring. The critic's unit is
    the root of `mean_square`: a standard deviation would be 0 where values are constant, however
    large they are.
    """

    recent_reward: Scalar
    recent_duration: Scalar
    mean_square: Scalar
    batches: jax.Array


@dataclasses.dataclass(frozen=True)
class RewardStream:
    """The critic learns (V - offset) / scale, which is about 1 in any unit of time or money."""

    settings: Settings
    reward_at: RewardAt

    def init(self, inherited: ValueUnits | None, discount_rate: Scalar) -> Averages:
        zero = jnp.float32(0)
        if inherited is None:
            return Averages(
                recent_reward=zero, recent_duration=zero, mean_square=zero, batches=jnp.int32(0)
            )
        duration = jnp.float32(_INHERITED_DURATION * self.settings.center_rewards)
        return Averages(
            recent_reward=jnp.nan_to_num(inherited.offset * discount_rate) * duration,
            recent_duration=duration,
            mean_square=inherited.scale**2,
            batches=jnp.int32(_INHERITED_BATCHES),
        )

    def units(self, averages: Averages, discount_rate: Scalar) -> ValueUnits:
        square = averages["mean_square"]
        # Undiscounted, a centred value is relative: it has no offset to restore.
        offset = jnp.where(discount_rate > 0, _rate(averages) / discount_rate, 0)
        return ValueUnits(scale=jnp.where(square > 0, jnp.sqrt(square), 1), offset=offset)

    def is_informed(self, averages: Averages) -> jax.Array:
        """Until a reward has given it a scale, the critic's outputs are noise of no known size."""
        return (averages["mean_square"] > 0) | (not self.settings.scale_rewards)

    def centred(
        self,
        averages: Averages,
        rate: Scalar,
        steps: Trajectory,
        values: Values,
        next_values: Values,
        valued: Flags,
    ) -> tuple[Averages, Values]:
        """Return the new averages, and the rewards that go with values that lack their offset.

        The rate is the one at which the mean TD error is 0. Any other would favour short actions
        or long ones, and the plain mean reward is another for as long as a backlog grows.
        """
        reward_at = self.reward_at if self.settings.use_durations else "start"
        rewards = present_value(steps, rate, reward_at)
        if not self.settings.center_rewards:
            return averages, rewards
        discounts = decay(rate, steps.duration)
        charged = discounted_span(rate, steps.duration)
        if self.settings.objective != "average":
            # A termination forgoes the whole offset, which is the rate for ever: 1 / rate of time.
            charged = jnp.where(rate > 0, charged + select(steps.terminated, discounts) / rate, 0)
        errors = rewards + discounts * select(~steps.terminated, next_values) - values
        earned, elapsed = collectives.average(
            (collectives.local_mean(errors, valued), collectives.local_mean(charged, valued))
        )
        averages, kept = averages.copy(), 1 - newest_share(averages["batches"])
        averages["recent_reward"] = kept * averages["recent_reward"] + earned
        averages["recent_duration"] = kept * averages["recent_duration"] + elapsed
        centred = rewards - _rate(averages) * charged
        # Of a constant reward only rounding is left, which normalising would blow up to a signal.
        is_constant = collectives.least(
            (abs(centred) <= _ROUNDING * abs(rewards)).all().astype(int)
        )
        return averages, select(is_constant == 0, centred)

    def fitted(
        self,
        averages: Averages,
        running: PerEnv,
        rate: Scalar,
        steps: Trajectory,
        rewards: Values,
        targets: Values,
        valued: Flags,
    ) -> tuple[Averages, PerEnv, Values]:
        """Fit the units to a rollout's targets. Return those less what the offset took over."""
        averages = averages.copy()
        share = newest_share(select(self.is_informed(averages), averages["batches"]))
        averages["batches"] += 1
        if self.settings.center_rewards:
            movable = (averages["recent_duration"] > 0) & (rate < jnp.inf)
            level = select(movable, share * collectives.mean(targets, valued))
            averages["recent_reward"] += select(movable, level * rate * averages["recent_duration"])
            targets -= level
        if self.settings.scale_rewards:
            discounts = jnp.minimum(decay(rate, steps.duration), _LONGEST_MEMORY)
            running, returns = running_totals(running, rewards, steps.group_done, discounts)
            # Targets alone could feed on the errors of a critic that does not follow them.
            square = jnp.minimum(
                collectives.mean(targets**2, valued), collectives.mean(returns**2, valued)
            )
            averages["mean_square"] += share * (square - averages["mean_square"])
        return averages, running, targets


def _rate(averages: Averages) -> Scalar:
    duration = averages["recent_duration"]
    return jnp.where(duration > 0, averages["recent_reward"] / duration, 0)


class Targets(Record):
    """What a rollout's decisions are judged by, and the critic's estimates then, in its units."""

    advantage: PerDecision
    value_target: Values
    value: Values
    valued: Flags
    baseline: Numbers


@dataclasses.dataclass(frozen=True)
class Advantages:
    actions: Actions
    credit: Credit
    stream: RewardStream
    transform: Transform | None = None

    def init(self, state: State, warm: bool) -> State:
        rate = state.hyperparameters.discount_rate
        averages = self.stream.init(state.units if warm else None, rate)
        running = jnp.zeros(self.credit.value_shape(state.position.context), jnp.float32)
        return state.replace(shared=averages, per_environment={"running_return": running})

    def endings(self, rollout: Rollout) -> PerStep:
        """Return the endings whose V' is needed. A transform may undo a termination."""
        return rollout.done if self.transform else rollout.done & ~rollout.timestep.terminated

    def __call__(
        self, state: State, rollout: Rollout, values: Values, next_values: Values, baseline: Numbers
    ) -> tuple[State, Targets]:
        hyper, stream, settings = state.hyperparameters, self.stream, self.stream.settings
        rate, valued = hyper.discount_rate, self.credit.valued(rollout.context.observed)
        units = stream.units(state.shared, rate)
        scale = select(stream.is_informed(state.shared), units.scale)
        centred = jax.tree.map(lambda x: scale * x, (values, next_values, baseline))
        now, following, scaled_baseline = centred
        steps = self._trajectory(rollout, *jax.tree.map(lambda x: x + units.offset, centred))
        averages, rewards = stream.centred(state.shared, rate, steps, now, following, valued)

        def estimate(trace_rate: Scalar) -> tuple[Values, Values]:
            return gae_from_rates(
                rewards,
                now,
                following,
                steps.duration,
                steps.terminated,
                steps.truncated,
                discount_rate=rate,
                trace_rate=trace_rate,
                lam_per=settings.lam_per,
                method=backend.profile().scan_method,
            )

        advantage, target = estimate(hyper.trace_rate)
        advantage = self.credit.share(advantage, target, scaled_baseline, rollout.log_prob)
        if settings.critic_target == "return":
            _, target = estimate(jnp.zeros_like(hyper.trace_rate))
        if steps.advantage is not None:
            advantage = steps.advantage
        running = state.per_environment["running_return"]
        averages, running, target = stream.fitted(
            averages, running, rate, steps, rewards, target, valued
        )
        new = stream.units(averages, rate)
        state = state.replace(
            shared=averages, per_environment={"running_return": running}, units=new
        )
        return state, Targets(
            advantage=advantage / new.scale,
            value_target=target / new.scale,
            value=values,
            valued=valued,
            baseline=baseline,
        )

    def _trajectory(
        self, rollout: Rollout, values: Values, next_values: Values, baseline: Numbers
    ) -> Trajectory:
        """Return the rewards and endings that the critic counts."""
        trajectory = as_trajectory(rollout, self.actions).replace(
            value=select(self.credit.valued(rollout.context.observed), values),
            next_value=select(self.credit.valued(rollout.timestep.present), next_values),
            baseline=select(rollout.context.deciding, baseline),
        )
        if self.transform is not None:
            trajectory = transformed(trajectory, self.transform)
        if not self.stream.settings.use_durations:
            ones = jnp.ones_like(trajectory.duration)
            trajectory = trajectory.replace(duration=ones, reward_parts=None)
        return self.credit.counted(trajectory)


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
