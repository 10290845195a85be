"""Turn a list of a problem's exponential events into both its environment and its tables."""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax.typing import ArrayLike
from scipy import sparse

from jaxgae import TimeStep
from jaxgae.exact import Tables

# Less likely runs of events are dropped, which keeps the tables sparse.
NEGLIGIBLE = 1e-13


class Event(NamedTuple):
    rate: ArrayLike  # 0 where it cannot happen
    counts: jax.Array  # the state after it
    ends_step: ArrayLike  # whether a decision follows


class EventProblem(abc.ABC):
    """State and observation are counts that start at 0. An action holds until its step ends."""

    reward_at = "spread"
    action_space: spaces.Discrete

    @property
    @abc.abstractmethod
    def limits(self) -> tuple[int, ...]:
        """The largest value of each count. What an event adds beyond it is lost."""

    @abc.abstractmethod
    def allowed(self, counts: jax.Array) -> jax.Array:
        """Return the action mask."""

    @abc.abstractmethod
    def events(self, counts: jax.Array, action: ArrayLike) -> list[Event]:
        """Return everything that may happen next."""

    @abc.abstractmethod
    def cost_rate(self, counts: jax.Array) -> jax.Array:
        """Return the cost per unit of time."""

    def begin(self, counts: jax.Array, action: ArrayLike) -> tuple[jax.Array, ArrayLike]:
        """Return the counts just after the decision, and what it costs at once."""
        return counts, 0.0

    @property
    def observation_space(self) -> spaces.Box:
        return spaces.Box(0, np.array(self.limits, np.float32))

    def reset(self, key: jax.Array) -> tuple[jax.Array, TimeStep]:
        counts = jnp.zeros(len(self.limits), jnp.int32)
        return counts, self._observe(counts)

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array
    ) -> tuple[jax.Array, TimeStep]:
        def next_event(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            key, counts, cost, duration, _ = carry
            key, for_event = jax.random.split(key)
            rates, reached, ends_step = self._stacked_events(counts, action)
            clocks = jax.random.exponential(for_event, rates.shape)
            waits = jnp.where(rates > 0, clocks / rates, jnp.inf)
            first, wait = waits.argmin(), waits.min()
            cost += self.cost_rate(counts) * wait
            return key, reached[first], cost, duration + wait, ends_step[first]

        counts, cost = self.begin(state, action)
        start = key, counts, jnp.asarray(cost, float), jnp.zeros(()), jnp.array(False)
        _, counts, cost, duration, _ = jax.lax.while_loop(lambda c: ~c[-1], next_event, start)
        return counts, self._observe(counts).replace(reward=-cost, duration=duration)

    def tables(self) -> Tables:
        """Return the problem for the exact solver, with the states of `table_observations`."""
        states = self.table_observations().astype(np.int32)
        steps = [self._tabulate(states, action) for action in range(self.action_space.n)]
        transitions, costs, durations = zip(*steps, strict=True)
        return Tables(
            transitions=transitions,
            rewards=-np.array(costs),
            durations=durations,
            reward_at=self.reward_at,
            allowed=np.asarray(jax.vmap(self.allowed)(states)).T,
        )

    def table_observations(self) -> np.ndarray:
        return np.argwhere(np.ones(np.add(self.limits, 1))).astype(np.float32)

    def _observe(self, counts: jax.Array) -> TimeStep:
        return TimeStep(observation=counts.astype(jnp.float32), action_mask=self.allowed(counts))

    def _stacked_events(self, counts: jax.Array, action: ArrayLike) -> Event:
        rates, reached, ends_step = map(jnp.array, zip(*self.events(counts, action), strict=True))
        return Event(rates, jnp.clip(reached, 0, jnp.array(self.limits)), ends_step)

    def _tabulate(
        self, states: np.ndarray, action: int
    ) -> tuple[sparse.csr_array, np.ndarray, np.ndarray]:
        """Return the transitions, expected costs and expected durations of one action."""

        def describe(counts: jax.Array) -> tuple:
            events = self._stacked_events(counts, action)
            return *events, self.cost_rate(counts), *self.begin(counts, action)

        def moves(chances: np.ndarray, reached: np.ndarray) -> sparse.csr_array:
            rows, events = np.nonzero(chances)
            columns = np.ravel_multi_index(reached[rows, events].T, np.add(self.limits, 1))
            return sparse.csr_array((chances[rows, events], (rows, columns)), (len(states),) * 2)

        described = jax.jit(jax.vmap(describe))(states)
        rates, reached, ends_step, cost_rates, begun, costs = map(np.asarray, described)
        waits = 1 / rates.sum(1, dtype=float)
        chances = rates * waits[:, None]
        ending, going_on = moves(chances * ends_step, reached), moves(chances * ~ends_step, reached)

        # Follow the steps that are still under way, event by event, until all have ended.
        under_way = moves(np.ones((len(states), 1)), begun[:, None])
        visits = 0 * under_way
        while under_way.nnz:
            visits, under_way = visits + under_way, under_way @ going_on
            under_way.data[under_way.data < NEGLIGIBLE] = 0
            under_way.eliminate_zeros()
        return visits @ ending, costs + visits @ (cost_rates * waits), visits @ waits
