"""Inventory with lost sales and a lead time: the test bed of Zipkin (2008)."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from scipy import sparse, stats

from jaxgae import TimeStep
from jaxgae.exact import Tables

MEAN_DEMAND, HOLDING_COST, ORDER_SIZES = 5.0, 1.0, 16
DEMANDS = np.arange(28)  # A larger one has a chance below 1e-12.
CHANCES = stats.poisson.pmf(DEMANDS, MEAN_DEMAND) / stats.poisson.cdf(DEMANDS[-1], MEAN_DEMAND)
# Without a cap, stock is followed this far. A policy that is there more often has let it run away.
RUNAWAY_STOCK, RUNAWAY_CHANCE = 120, 1e-6
TOLERANCE, MOST_SWEEPS = 1e-9, 2000


@dataclasses.dataclass(frozen=True)
class LostSales:
    """Order 0 to 15 units a period. Each unit left over costs 1, and each lost sale `penalty`.

    The observation is the stock on hand, with today's delivery, and the `lead_time - 1` orders on
    their way, oldest first. What is delivered beyond `cap` is thrown away; None means no cap. The
    least cost a period is 6.836 with the defaults, which is more states than `tables` can hold in
    comfort, so `optimal_rate` and `rate_of` use the problem's structure instead.
    """

    penalty: float = 9.0
    lead_time: int = 4
    cap: int | None = 35

    action_space = spaces.Discrete(ORDER_SIZES)

    @property
    def observation_space(self) -> spaces.Box:
        most = [np.inf if self.cap is None else self.cap] + [ORDER_SIZES - 1] * (self.lead_time - 1)
        return spaces.Box(0, np.array(most, np.float32))

    def reset(self, key: jax.Array) -> tuple[jax.Array, TimeStep]:
        state = jnp.zeros(self.lead_time, jnp.int32)
        return state, TimeStep(observation=state.astype(jnp.float32))

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array
    ) -> tuple[jax.Array, TimeStep]:
        # Inverting the distribution is far cheaper than jax.random.poisson's loops.
        demand = jnp.sum(jax.random.uniform(key) > CHANCES.cumsum()[:-1])
        left, lost = jnp.maximum(state[0] - demand, 0), jnp.maximum(demand - state[0], 0)
        orders = jnp.append(state[1:], action)
        state = orders.at[0].set(jnp.clip(left + orders[0], max=self.cap)).astype(jnp.int32)
        cost = HOLDING_COST * left + self.penalty * lost
        return state, TimeStep(observation=state.astype(jnp.float32), reward=-cost)

    def tables(self) -> Tables:
        """Return the problem for the exact solver. It takes gigabytes at a lead time of 4."""
        states = np.arange(np.prod(self._shape))
        transitions = [self._moves(states, np.full_like(states, a)) for a in range(ORDER_SIZES)]
        return Tables(transitions=transitions, rewards=[-self._costs(states)] * ORDER_SIZES)

    def table_observations(self) -> np.ndarray:
        return np.argwhere(np.ones(self._shape)).astype(np.float32)

    def optimal_rate(self) -> float:
        """Return the best reward a period, by relative value iteration."""
        if self.cap is None:  # The best policy never holds so much.
            return dataclasses.replace(self, cap=50).optimal_rate()
        stock, delivery, demand = np.ix_(range(self._shape[0]), range(ORDER_SIZES), DEMANDS)
        reached = np.minimum(np.maximum(stock - demand, 0) + delivery, stock.max())
        # [stock, delivery, next stock] is all the chance there is: the orders just move up.
        chances = np.zeros((stock.size, ORDER_SIZES, stock.size))
        np.add.at(chances, (stock, delivery, reached), CHANCES)
        costs, values = self._costs(np.arange(np.prod(self._shape))), np.zeros(self._shape)
        while True:
            best = np.tensordot(chances, values, 1).min(-1)
            change = costs.reshape(self._shape) + best - values
            if np.ptp(change) < 1e-6:
                return -float(change.mean())
            values += change - change.flat[0]

    def rate_of(self, act: Callable[[np.ndarray], np.ndarray]) -> float:
        """Return the reward a period, from an empty start, of `act`: observations to orders."""
        seen = np.zeros(np.prod(self._shape), bool)
        found, moves, new = [], [], np.array([0])
        while new.size:  # A policy reaches few of the states, so it is asked about those alone.
            seen[new] = True
            observations = np.column_stack(np.unravel_index(new, self._shape)).astype(np.float32)
            found.append(new)
            moves.append(self._moves(new, np.asarray(act(observations))))
            new = np.unique(moves[-1].indices[~seen[moves[-1].indices]])
        states = np.concatenate(found)
        forward = sparse.vstack(moves, format="csr")[:, states].T.tocsr()

        shares = (states == 0).astype(float)
        for _ in range(MOST_SWEEPS):
            change = forward @ shares - shares
            shares += 0.9 * change  # Less than a whole step, so that a periodic chain settles too.
            if np.abs(change).sum() < TOLERANCE:
                break
        if self.cap is None and shares[self._stock(states) == RUNAWAY_STOCK].sum() > RUNAWAY_CHANCE:
            return -np.inf
        return -float(shares @ self._costs(states))

    @property
    def _shape(self) -> tuple[int, ...]:
        most = RUNAWAY_STOCK if self.cap is None else self.cap
        return most + 1, *[ORDER_SIZES] * (self.lead_time - 1)

    def _stock(self, states: np.ndarray) -> np.ndarray:
        return np.unravel_index(states, self._shape)[0]

    def _costs(self, states: np.ndarray) -> np.ndarray:
        surplus = np.arange(self._shape[0])[:, None] - DEMANDS
        costs = np.maximum(HOLDING_COST * surplus, -self.penalty * surplus) @ CHANCES
        return costs[self._stock(states)]

    def _moves(self, states: np.ndarray, orders: np.ndarray) -> sparse.csr_array:
        """Return the chances [these states, all states] of the next state."""
        # NumPy 2.4.6 unravels a column wrongly beyond 8,193 rows, so the axis is added afterwards.
        counts = *np.unravel_index(states, self._shape), orders
        stock, delivery, *later = (each[:, None] for each in counts)
        stock = np.minimum(np.maximum(stock - DEMANDS, 0) + delivery, self._shape[0] - 1)
        reached = np.ravel_multi_index((stock, *later), self._shape)
        rows = np.arange(len(states)).repeat(len(DEMANDS))
        entries = np.tile(CHANCES, len(states)), (rows, reached.ravel())
        return sparse.csr_array(entries, (len(states), np.prod(self._shape)))
