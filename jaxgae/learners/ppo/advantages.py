"""From a rollout to advantages and critic targets, discounted by elapsed time."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxgae.core import backend
from jaxgae.core.records import Record, select
from jaxgae.core.types import Flags, Numbers, PerDecision, PerStep, Scalar, Values
from jaxgae.estimators.advantages import gae_from_rates
from jaxgae.learners.ppo.credit import Credit
from jaxgae.learners.ppo.rewards import RewardStream
from jaxgae.learners.ppo.trajectory import Trajectory, Transform
from jaxgae.learners.ppo.transforms import as_trajectory, transformed
from jaxgae.learners.rollout import Rollout
from jaxgae.learners.state import State
from jaxgae.models.actions import Actions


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
