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
    PerStep,
    PyTree,
    Sample,
    Scalar,
    Values,
)
from jaxgae.learners.learner import Setup
from jaxgae.learners.metrics import running_totals
from jaxgae.learners.ppo import common_noise
from jaxgae.learners.state import State
from jaxgae.learners.timing import Timing
from jaxgae.learners.trajectory import (
    Credit,
    Trajectory,
    Transform,
    as_trajectory,
    credit_for,
    transformed,
)
from jaxgae.learners.transition import Rollout
from jaxgae.models.agent import Agent, Context, ValueUnits
from jaxgae.models.encoder import newest_share

# With no discount, a running return would wander off for ever.
_LONGEST_MEMORY = 0.999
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


class Targets(Record):
    """What a rollout's decisions are judged by, and the critic's estimates then, in its units."""

    advantage: PerDecision
    value_target: Values
    value: Values
    valued: Flags
    baseline: Numbers


@dataclasses.dataclass(frozen=True)
class Advantages:
    """The critic learns (V - offset) / scale, which is about 1 in any unit of time or money."""

    setup: Setup
    transform: Transform | None = None

    @property
    def credit(self) -> Credit:
        return credit_for(self.setup.agent.architecture)

    def init(self, state: State) -> State:
        zero, timing = jnp.float32(0), self.setup.timing(state.hyperparameters)
        averages = Averages(
            recent_reward=zero, recent_duration=zero, mean_square=zero, batches=jnp.int32(0)
        )
        if self.setup.warm:
            duration = jnp.float32(_INHERITED_DURATION * timing.centres)
            averages = Averages(
                recent_reward=jnp.nan_to_num(state.units.offset * timing.discount_rate) * duration,
                recent_duration=duration,
                mean_square=state.units.scale**2,
                batches=jnp.int32(_INHERITED_BATCHES),
            )
        running = jnp.zeros(self.credit.value_shape(state.position.context), jnp.float32)
        return state.replace(shared=averages, per_environment={"running_return": running})

    def __call__(self, state: State, rollout: Rollout) -> tuple[State, Targets]:
        # A transform may undo a termination, and then needs its V' too.
        endings = rollout.done if self.transform else rollout.done & ~rollout.timestep.terminated
        if (cut := rollout.timestep.truncated_members) is not None:
            endings |= cut.any(-1)
        return self.given(state, rollout, *critic_values(self.setup.agent, state, rollout, endings))

    def given(
        self, state: State, rollout: Rollout, values: Values, next_values: Values, baseline: Numbers
    ) -> tuple[State, Targets]:
        """Return the state with new units, and the targets for these outputs of the critic."""
        averages, credit = state.shared, self.credit
        valued, timing = credit.valued(rollout.context.observed), self._timing(state, averages)
        scale, offset = select(self._is_informed(averages), _scale(averages)), timing.offset
        now, following, others = jax.tree.map(lambda x: scale * x, (values, next_values, baseline))
        kept = 1 - newest_share(averages["batches"])
        timing = timing.replace(earned=kept * timing.earned, elapsed=kept * timing.elapsed)
        steps = as_trajectory(rollout, self.setup.agent, timing, offset).replace(
            value=select(valued, now + offset),
            next_value=select(credit.valued(rollout.timestep.present), following + offset),
            baseline=None if others is None else select(rollout.context.deciding, others + offset),
        )
        if self.transform is not None:
            steps = transformed(steps, self.transform)
        steps = credit.counted(timing.counted(steps))
        timing = timing.centred_on(steps, now, following, valued)
        advantage, target = timing.gae(steps, now, following)
        advantage = credit.assign(advantage, target, others, rollout.log_prob)
        if self.setup.settings.critic_target == "return":
            _, target = timing.replace(trace_rate=jnp.float32(0)).gae(steps, now, following)
        state, target = self._refitted(state, timing, steps, target, valued)
        if self.setup.settings.common_noise:
            advantage, target = common_noise.without_luck(advantage, target, state.iteration)
        return state, Targets(
            advantage=(advantage if steps.advantage is None else steps.advantage)
            / state.units.scale,
            value_target=target / state.units.scale,
            value=values,
            valued=valued,
            baseline=baseline,
        )

    def _timing(self, state: State, averages: Averages) -> Timing:
        timing = self.setup.timing(state.hyperparameters)
        return timing.replace(earned=averages["recent_reward"], elapsed=averages["recent_duration"])

    def _is_informed(self, averages: Averages) -> jax.Array:
        """Until a reward has given it a scale, the critic's outputs are noise of no known size."""
        return (averages["mean_square"] > 0) | (not self.setup.settings.scale_rewards)

    def _refitted(
        self, state: State, timing: Timing, steps: Trajectory, targets: Values, valued: Flags
    ) -> tuple[State, Values]:
        """Fit the units to a rollout's targets. Return those less what the offset took over."""
        averages, running = state.shared.copy(), state.per_environment["running_return"]
        weight = newest_share(select(self._is_informed(averages), averages["batches"]))
        averages["batches"] += 1
        if timing.centres:
            movable = (timing.elapsed > 0) & (timing.discount_rate < jnp.inf)
            level = select(movable, weight * collectives.mean(targets, valued))
            moved = select(movable, level * timing.discount_rate * timing.elapsed)
            averages.update(recent_reward=timing.earned + moved, recent_duration=timing.elapsed)
            targets -= level
        if self.setup.settings.scale_rewards:
            discounts = jnp.minimum(timing.discounts(steps), _LONGEST_MEMORY)
            running, returns = running_totals(
                running, timing.rewards(steps), steps.group_done, discounts
            )
            # Targets alone could feed on the errors of a critic that does not follow them.
            squares = [collectives.mean(x**2, valued) for x in (targets, returns)]
            averages["mean_square"] += weight * (jnp.minimum(*squares) - averages["mean_square"])
        units = ValueUnits(scale=_scale(averages), offset=self._timing(state, averages).offset)
        state = state.replace(shared=averages, per_environment={"running_return": running})
        return state.replace(units=units), targets


def _scale(averages: Averages) -> Scalar:
    return jnp.where(averages["mean_square"] > 0, jnp.sqrt(averages["mean_square"]), 1)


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
    next_values = bootstrap(estimate, rollout.next_context, wanted, values[1:])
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
