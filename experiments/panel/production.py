"""Production and preventive maintenance of a machine that wears, after Das and Gosavi."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax.typing import ArrayLike
from scipy import stats

from jaxgae import TimeStep
from jaxgae.exact import Tables


class Gamma(NamedTuple):
    shape: int
    rate: float

    def draw(self, key: jax.Array) -> jax.Array:
        return jax.random.exponential(key, (self.shape,)).sum() / self.rate

    @property
    def law(self) -> stats.distributions.rv_frozen:
        return stats.gamma(self.shape, scale=1 / self.rate)


PRODUCE, MAINTAIN = range(2)
BUFFER, DEMAND_GAP = 3, 10.0
PRICE, MAINTENANCE_COST, REPAIR_COST = 1.0, 2.0, 5.0
LIFE, PRODUCTION, REPAIR = Gamma(8, 0.08), Gamma(8, 0.8), Gamma(2, 0.01)
MAINTENANCE_TIMES = 5.0, 20.0
MOST_TABULATED_PARTS = 30  # One machine in 20,000 lasts so long.


class Plant(NamedTuple):
    stock: jax.Array
    parts: jax.Array  # since the last renewal
    life: jax.Array  # the production time that is left before a failure, which no policy sees


class Progress(NamedTuple):
    """A step so far."""

    plant: Plant
    reward: ArrayLike = 0.0
    duration: ArrayLike = 0.0

    def spend(self, key: jax.Array, time: ArrayLike) -> "Progress":
        """Let time pass, while customers buy what there is."""
        arrivals = DEMAND_GAP * jax.random.exponential(key, (BUFFER,)).cumsum()
        return self.sell(jnp.minimum(self.plant.stock, jnp.sum(arrivals < time)), time)

    def sell(self, sold: ArrayLike, time: ArrayLike) -> "Progress":
        plant = self.plant._replace(stock=self.plant.stock - sold)
        return Progress(plant, self.reward + PRICE * sold, self.duration + time)

    def renew(self, key: jax.Array, time: ArrayLike, cost: float) -> "Progress":
        for_life, for_sales = jax.random.split(key)
        plant = self.plant._replace(parts=jnp.int32(0), life=LIFE.draw(for_life))
        return Progress(plant, self.reward - cost, self.duration).spend(for_sales, time)


@dataclasses.dataclass(frozen=True)
class Production:
    """After each part, the machine goes on producing or is first maintained.

    It fills a buffer of 3, rests when that is full and restarts at 2. Demand that finds the buffer
    empty is lost. The machine ages only while it produces; a failure scraps the part, and repair
    and maintenance both renew it. The observation is the stock and the parts since renewal.
    """

    observation_space = spaces.Box(0, np.array([BUFFER, np.inf], np.float32))
    action_space = spaces.Discrete(2)
    reward_at = "spread"

    def reset(self, key: jax.Array) -> tuple[Plant, TimeStep]:
        plant = Plant(jnp.int32(0), jnp.int32(0), LIFE.draw(key))
        return plant, TimeStep(observation=jnp.zeros(2, jnp.float32))

    def step(self, key: jax.Array, state: Plant, action: jax.Array) -> tuple[Plant, TimeStep]:
        key, for_time, for_renewal, for_rest, for_work, for_sales = jax.random.split(key, 6)
        low, high = MAINTENANCE_TIMES
        time, now = jax.random.uniform(for_time, minval=low, maxval=high), Progress(state)
        maintained = now.renew(for_renewal, time, MAINTENANCE_COST)
        now = jax.tree.map(lambda *both: jnp.where(action == MAINTAIN, *both), maintained, now)
        full = now.plant.stock == BUFFER
        now = now.sell(full, full * DEMAND_GAP * jax.random.exponential(for_rest))

        Attempt = tuple[jax.Array, Progress, jax.Array]  # a key, the step, and the part's work

        def fail(attempt: Attempt) -> Attempt:
            key, now, _ = attempt
            key, for_repair, for_renewal, for_work = jax.random.split(key, 4)
            time = now.plant.life + REPAIR.draw(for_repair)
            return key, now.renew(for_renewal, time, REPAIR_COST), PRODUCTION.draw(for_work)

        first = key, now, PRODUCTION.draw(for_work)
        _, now, work = jax.lax.while_loop(lambda each: each[1].plant.life < each[2], fail, first)
        (stock, parts, life), reward, duration = now.spend(for_sales, work)
        plant = Plant(stock + 1, parts + 1, life - work)
        observation = jnp.array([plant.stock, plant.parts], jnp.float32)
        return plant, TimeStep(observation=observation, reward=reward, duration=duration)

    def tables(self) -> Tables:
        """Return the problem for the exact solver, by quadrature.

        The machine's age is taken to depend on the number of parts alone. The stock tells a little
        more, as slow parts leave less of it, so these rates are close and not exact.
        """
        counts = range(MOST_TABULATED_PARTS + 1)
        made, failed = zip(*map(_attempt, counts), strict=True)
        repair = _Stage.lasting(*_nodes(REPAIR.law), cost=REPAIR_COST)
        low, high = MAINTENANCE_TIMES
        maintenance = _Stage.lasting(*_nodes(stats.uniform(low, high - low)), cost=MAINTENANCE_COST)
        stocks = np.arange(BUFFER + 1)
        full, same = stocks == BUFFER, np.eye(BUFFER + 1)
        rest = _Stage(same[stocks - full], np.outer(full, [PRICE, DEMAND_GAP]))

        # A new machine's attempts repeat until one of them makes a part.
        again = failed[0].then(repair)
        tries = np.linalg.inv(same - again.moves)
        first_part = _Stage(tries @ made[0].moves, tries @ (made[0].totals + again.totals))

        # By action, stock and parts; the part that is made adds 1 to the stock that was left.
        moves = np.zeros((2, *[len(stocks), len(counts)] * 2))
        totals = np.zeros((2, len(stocks), len(counts), 2))
        maintained = maintenance.then(rest).then(first_part)
        for parts in counts:
            success, failure = made[parts], failed[parts].then(repair).then(first_part)
            next_parts = min(parts + 1, counts[-1])
            moves[PRODUCE, :, parts, 1:, next_parts] += rest.moves @ success.moves[:, :-1]
            moves[PRODUCE, :, parts, 1:, 1] += rest.moves @ failure.moves[:, :-1]
            moves[MAINTAIN, :, parts, 1:, 1] = maintained.moves[:, :-1]
            totals[PRODUCE, :, parts] = rest.totals + rest.moves @ (success.totals + failure.totals)
            totals[MAINTAIN, :, parts] = maintained.totals
        rewards, durations = totals.reshape(2, -1, 2).transpose(2, 0, 1)
        return Tables(
            transitions=moves.reshape(*rewards.shape, -1),
            rewards=rewards,
            durations=durations,
            reward_at=self.reward_at,
        )

    def table_observations(self) -> np.ndarray:
        return np.argwhere(np.ones((BUFFER + 1, MOST_TABULATED_PARTS + 1))).astype(np.float32)


def maintain_after(observation: np.ndarray, action_mask: np.ndarray, parts: int) -> np.ndarray:
    return (observation[1] >= parts).astype(int)


# The winner of experiments/rules.py, and the solver's best threshold.
BEST_RULE = functools.partial(maintain_after, parts=5)


class _Stage(NamedTuple):
    """A part of a step. If it happens only by chance, both fields are weighted by that chance."""

    moves: np.ndarray  # [stock, next stock]
    totals: np.ndarray  # [stock, 2] the expected reward and duration

    @classmethod
    def lasting(cls, times: np.ndarray, weights: np.ndarray, cost: float = 0.0) -> "_Stage":
        stocks = np.arange(BUFFER + 1)
        sold = stocks[:, None] - stocks
        moves = stats.poisson.pmf(sold[..., None], times / DEMAND_GAP) @ weights
        moves[:, 0] = stats.poisson.sf(stocks[:, None] - 1, times / DEMAND_GAP) @ weights
        rewards = PRICE * (moves * sold).sum(1) - cost
        return cls(moves, np.column_stack([rewards, np.full(len(stocks), times @ weights)]))

    def then(self, later: "_Stage") -> "_Stage":
        """Return this stage and a later one, which must be certain to follow it."""
        return _Stage(self.moves @ later.moves, self.totals + self.moves @ later.totals)


def _nodes(law: stats.distributions.rv_frozen) -> tuple[np.ndarray, np.ndarray]:
    """Return Gauss-Legendre times and weights, for expectations under `law`."""
    low, high = law.ppf([1e-12, 1 - 1e-12])
    points, weights = np.polynomial.legendre.leggauss(64)
    times = low + (high - low) * (points + 1) / 2
    weights = weights * law.pdf(times)
    return times, weights / weights.sum()


def _attempt(parts: int) -> tuple[_Stage, _Stage]:
    """Return the production of a part that is finished, and of one that a failure cuts short."""
    worked = Gamma(parts * PRODUCTION.shape, PRODUCTION.rate)
    ages, age_weights = _nodes(worked.law) if parts else (np.zeros(1), np.ones(1))
    age_weights = age_weights / (age_weights @ LIFE.law.sf(ages))  # given that it has lasted
    points, weights = np.polynomial.legendre.leggauss(64)
    longest = PRODUCTION.law.isf(1e-12)
    times, weights = longest * (points + 1) / 2, longest * weights / 2
    later = ages[:, None] + times
    made = weights * PRODUCTION.law.pdf(times) * (age_weights @ LIFE.law.sf(later))
    failed = weights * PRODUCTION.law.sf(times) * (age_weights @ LIFE.law.pdf(later))
    return _Stage.lasting(times, made), _Stage.lasting(times, failed)
