"""PPO under constraints: each is one more reward stream, with a critic and a multiplier."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import TypedDict

import jax
import jax.numpy as jnp

from jaxgae.core import collectives
from jaxgae.core.programs import identity_of
from jaxgae.core.types import Metrics, PerDecision, PerStep, PyTree, Scalar
from jaxgae.learners.metrics import Constraint
from jaxgae.learners.ppo.advantages import Advantages
from jaxgae.learners.ppo.learner import PPO
from jaxgae.learners.ppo.loss import critic_loss
from jaxgae.learners.ppo.update import Update
from jaxgae.learners.state import State
from jaxgae.learners.transition import Rollout
from jaxgae.models.agent import Discounting

# The policy adds up its advantages, so a multiplier that only added up the excess would swing it
# to and fro for ever. The part in proportion to the excess damps that.
_INTEGRAL_GAIN, _PROPORTIONAL_GAIN = 0.1, 1.0
# The advantages of a rare event are mostly luck, so in units of their size they tell far less.
_LARGEST_MULTIPLIER, _LARGEST_FOR_RATIO = 100.0, 10_000.0
_MEMORY = 0.8
# A rollout that meets a few rare events must count them all.
_MOST_EVENTS = 4.0
_CRITIC = "params", "optimizer", "units", "shared"


class Price(TypedDict):
    """Checkpoints store these by name. `recent` is [2]: the figure's amount and its weight.

    A ratio has a third entry there, the largest cost of one step so far.
    """

    integral: Scalar
    recent: jax.Array
    mean_square: Scalar


@dataclasses.dataclass
class ConstrainedPPO(PPO):
    """Climbs A - sum(multiplier * A_cost), with each advantage in units of its usual size.

    A cost's critic is the model's own, with a copy of the parameters. So it suits any model and
    any team, and the policy stays as it would be stored without constraints.
    """

    constraints: Sequence[Constraint] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        # A critic that is a copy has no memory of its own, so each row brings the policy's.
        settings = dataclasses.replace(self.setup.settings, scale_rewards=True, sequence_length=1)
        spec = dataclasses.replace(self.setup.spec, reward_at="start")
        setup = dataclasses.replace(self.setup, settings=settings, spec=spec, warm=False)
        self._costs, self._fit = Advantages(setup), Update(setup, critic_loss)

    @property
    def identity(self) -> Hashable:
        return identity_of(
            super().identity, *((each.measure, each.side) for each in self.constraints)
        )

    def learn(self, state: State, rollout: Rollout) -> tuple[State, Metrics]:
        own = state.replace(
            shared=state.shared["reward"], per_environment=state.per_environment["reward"]
        )
        own, targets = self.estimate(own, rollout)
        square = _mean_square(state.shared["mean_square"], targets.advantage, state, rollout)
        advantage, weight = _in_units(targets.advantage, square), jnp.float32(1)
        quiet, hyper = jnp.float32(1), own.hyperparameters
        critics, prices, logged = [], [], dict[str, jax.Array]()
        for index, constraint in enumerate(self.constraints):
            constraint = dataclasses.replace(constraint, limit=state.hyperparameters.limits[index])
            critic, cost_advantage = self._criticised(state, rollout, index, constraint)
            price, multiplier = _repriced(state.shared["prices"][index], constraint, state, rollout)
            price["mean_square"] = _mean_square(
                price["mean_square"], cost_advantage, state, rollout
            )
            advantage -= multiplier * _in_units(cost_advantage, price["mean_square"])
            weight += multiplier
            # Beside a cost that tells so little, the bonus would keep the policy from heeding it.
            quiet = jnp.minimum(quiet, _LARGEST_MULTIPLIER / multiplier)
            critics.append(critic)
            prices.append(price)
            name = f"multiplier.{constraint.measure.key}"
            logged[name] = logged.get(name, 0) + multiplier
        advantage *= jnp.sqrt(square) / weight
        own = own.replace(
            hyperparameters=hyper.replace(entropy_weight=quiet * hyper.entropy_weight)
        )
        own, metrics = self.update(own, rollout, targets.replace(advantage=advantage))
        return _joined(own, square, critics, prices), {**metrics, **logged}

    def init(self, state: State) -> State:
        zero, sizes = jnp.float32(0), [2 + (x.measure.kind == "ratio") for x in self.constraints]
        prices = [
            Price(integral=zero, recent=jnp.zeros(size, jnp.float32), mean_square=zero)
            for size in sizes
        ]
        return _joined(super().init(state), zero, [self._costs.init(state)] * len(sizes), prices)

    def discounting(self, state: State) -> Discounting | None:
        return super().discounting(state.replace(shared=state.shared["reward"]))

    def _criticised(
        self, state: State, rollout: Rollout, index: int, constraint: Constraint
    ) -> tuple[State, PerDecision]:
        """Return a constraint's critic after learning, and the advantages that it saw in cost."""
        critic = state.replace(
            **state.shared["critics"][index],
            per_environment=state.per_environment["critics"][index],
            hyperparameters=state.hyperparameters.replace(target_kl=None),
            key=jax.random.fold_in(state.key, index),
        )
        rollout = _paid(rollout, self._cost(constraint, state, rollout))
        critic, targets = self._costs(critic, rollout)
        return self._fit(critic, rollout, targets)[0], targets.advantage

    def _cost(self, constraint: Constraint, state: State, rollout: Rollout) -> PerStep:
        """Return what each step adds to the figure, less what the limit allows it."""
        measure, duration = constraint.measure, rollout.timestep.duration
        amount, weight = measure.shares(rollout)
        if measure.kind == "last":
            _, *values = measure.so_far(state.episode_totals[constraint.name], rollout)
            amount = jnp.nan_to_num(values[1]) - jnp.nan_to_num(values[0])
        if measure.per_episode:
            return constraint.sign * amount
        flow = self.setup.timing(state.hyperparameters).flow_weight(duration)
        if measure.kind == "rate":
            return constraint.sign * (amount - constraint.limit * weight * flow)
        cost = constraint.sign * (amount - constraint.limit * weight)
        # A level lasts for all of its step.
        return cost * flow if measure.kind == "time_mean" else cost


def _repriced(
    price: Price, constraint: Constraint, state: State, rollout: Rollout
) -> tuple[Price, Scalar]:
    """Return the new price and the multiplier, from the excess as a share of the figure's size."""
    _, totals = constraint.measure.totals(state.episode_totals.get(constraint.name), rollout)
    if constraint.measure.kind == "ratio":
        recent, news = _excess_of_ratio(price["recent"], totals, constraint, rollout)
        excess, largest = news.clip(-1, 1), _LARGEST_FOR_RATIO
    else:
        is_news = totals[1] > 0
        recent = jnp.where(is_news, _MEMORY * price["recent"] + totals, price["recent"])
        size = jnp.maximum(jnp.abs(recent[0] / recent[1]), abs(constraint.limit))
        latest = jnp.where(is_news, totals, recent)
        excess = jnp.nan_to_num(constraint.excess(latest[0] / latest[1]) / size).clip(-1, 1)
        news, largest = excess * is_news, _LARGEST_MULTIPLIER
    # Steps grow with the multiplier, so that one that must be large gets there soon.
    stride = 1 + price["integral"]
    integral = (price["integral"] + _INTEGRAL_GAIN * stride * news).clip(0, largest)
    multiplier = (integral + _PROPORTIONAL_GAIN * stride * excess).clip(0, largest)
    return {**price, "integral": integral, "recent": recent}, multiplier


def _excess_of_ratio(
    recent: jax.Array, totals: jax.Array, constraint: Constraint, rollout: Rollout
) -> tuple[jax.Array, Scalar]:
    """Return the new `recent`, and numerator - limit * denominator in units of earlier rollouts.

    The rollouts' own ratios would not do: their mean is not the ratio of the totals, and one
    may have no denominator. The unit is at least one event, so that a rare one is not clipped.
    """
    amounts, weights = constraint.measure.shares(rollout)
    event = -collectives.least(-jnp.abs(amounts - constraint.limit * weights).max())
    event = jnp.maximum(event, recent[2])
    amount, weight = usual = jnp.where(recent[2] > 0, recent[:2], totals)
    sizes = jnp.abs(jnp.stack([amount, constraint.limit * weight]) - constraint.origin * weight)
    excess = constraint.sign * (totals[0] - constraint.limit * totals[1])
    excess = jnp.nan_to_num(excess / jnp.maximum(sizes.max(), event))
    recent = jnp.append(_MEMORY * usual + (1 - _MEMORY) * totals, event)
    return recent, excess.clip(-_MOST_EVENTS, _MOST_EVENTS)


def _paid(rollout: Rollout, cost: PerStep) -> Rollout:
    """Return the rollout with a cost in place of all its rewards. A team shares it."""
    steps = rollout.timestep.replace(reward_parts=None, reward_offsets=None, reward_spans=None)
    if steps.group_reward is None:
        return rollout.replace(timestep=steps.replace(reward=cost))
    nothing = jnp.zeros_like(steps.reward)
    return rollout.replace(timestep=steps.replace(reward=nothing, group_reward=cost))


def _mean_square(before: Scalar, advantage: PerDecision, state: State, rollout: Rollout) -> Scalar:
    _, variance = collectives.flat_moments(advantage, rollout.context.decided)
    return before + (variance - before) / (state.iteration + 1)


def _in_units(advantage: PerDecision, mean_square: Scalar) -> PerDecision:
    return advantage / (jnp.sqrt(mean_square) + 1e-8)


def _joined(own: State, square: Scalar, critics: list[State], prices: list[Price]) -> State:
    shared: PyTree = {
        "reward": own.shared,
        "mean_square": square,
        "critics": [{name: getattr(critic, name) for name in _CRITIC} for critic in critics],
        "prices": prices,
    }
    running = [critic.per_environment for critic in critics]
    return own.replace(
        shared=shared, per_environment={"reward": own.per_environment, "critics": running}
    )
