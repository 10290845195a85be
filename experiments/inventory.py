"""A SimPy inventory model as a Gymnasium environment, and PPO against the best reorder rule.

Customers arrive at random, six times as fast in the busy season. Each buys one item if there is
stock, and is lost if not. The manager decides after every customer, delivery and change of season.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
import simpy

CAPACITY = 40
ORDERS = (0, 8, 14, 20, 26)
DEMAND_A_DAY = (1.0, 6.0)  # in the quiet season and the busy one
SEASON_DAYS, DELIVERY_DAYS, EPISODE_DAYS = 20.0, (1.0, 2.0), 365.0
MARGIN, ORDER_COST, HOLDING_COST_A_DAY = 2.0, 6.0, 0.15
TEST_YEARS = range(1000, 1200)


def allowed_orders(stock: float, on_order: float) -> np.ndarray:
    return np.array([not size or (not on_order and stock + size <= CAPACITY) for size in ORDERS])


class Shop(gymnasium.Env):
    """Observes stock, items on order and the season. One order may be open at a time."""

    observation_space = gymnasium.spaces.Box(0, CAPACITY, (3,))
    action_space = gymnasium.spaces.Discrete(len(ORDERS))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.simulation = simpy.Environment()
        self.stock, self.on_order, self.busy = 10, 0, int(self.np_random.integers(2))
        # Separate streams give every policy the same customers and seasons for one seed.
        self.arrivals, self.weather, self.carrier = self.np_random.spawn(3)
        self.customers = self.simulation.process(self._customers())
        self.simulation.process(self._seasons())
        return self._observe()

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        started, held = self.simulation.now, self.stock
        self.profit, self.something_happened = 0.0, self.simulation.event()
        if ORDERS[action]:
            self.profit, self.on_order = -ORDER_COST, ORDERS[action]
            self.simulation.process(self._delivery())
        self.simulation.run(until=self.something_happened)
        self.profit -= HOLDING_COST_A_DAY * held * (self.simulation.now - started)
        observation, info = self._observe()
        return observation, self.profit, False, self.simulation.now >= EPISODE_DAYS, info

    def _observe(self) -> tuple[np.ndarray, dict]:
        observation = np.array([self.stock, self.on_order, self.busy], np.float32)
        mask = allowed_orders(self.stock, self.on_order)
        return observation, {"day": self.simulation.now, "action_mask": mask}

    def _customers(self) -> Iterator[simpy.Event]:
        while True:
            try:
                yield self.simulation.timeout(
                    self.arrivals.exponential(1 / DEMAND_A_DAY[self.busy])
                )
            except simpy.Interrupt:
                continue  # The season changed, so draw the wait again at the new rate.
            if self.stock:
                self.stock -= 1
                self.profit += MARGIN
            self.something_happened.succeed()

    def _seasons(self) -> Iterator[simpy.Event]:
        while True:
            yield self.simulation.timeout(self.weather.exponential(SEASON_DAYS))
            self.busy = 1 - self.busy
            self.customers.interrupt()
            self.something_happened.succeed()

    def _delivery(self) -> Iterator[simpy.Event]:
        yield self.simulation.timeout(self.carrier.uniform(*DELIVERY_DAYS))
        self.stock, self.on_order = self.stock + self.on_order, 0
        self.something_happened.succeed()


def profit_a_day(rule: Callable[[np.ndarray], int], years: range) -> np.ndarray:
    """Simulate a year for each seed in `years`. An order is placed only if it is allowed."""
    shop, rates = Shop(), []
    for year in years:
        (observation, info), total, over = shop.reset(seed=year), 0.0, False
        while not over:
            action = rule(observation)
            observation, reward, _, over, info = shop.step(action * info["action_mask"][action])
            total += reward
        rates.append(total / info["day"])
    return np.array(rates)


def reorder_rule(level: int, action: int) -> Callable[[np.ndarray], int]:
    return lambda observation: action if observation[0] <= level else 0


def policy_rule(policy: Any) -> Callable[[np.ndarray], int]:
    """A greedy policy has one action for each of the few states, so ask it only once."""

    @functools.cache
    def action(*state: float) -> int:
        return policy.act(state, action_mask=allowed_orders(*state[:2]))[0]

    return lambda observation: action(*observation)


def main() -> None:
    from experiments.common import print_table, run_all, with_interval
    from jaxgae import Config

    grid = itertools.product(range(2, 15, 2), range(1, len(ORDERS)))
    level, action = max(grid, key=lambda rule: profit_a_day(reorder_rule(*rule), range(30)).mean())
    fixed = profit_a_day(reorder_rule(level, action), TEST_YEARS)
    (run,) = run_all({0: Config.load("experiments/configs/inventory.toml", "num_seeds=3")}).values()
    rows = [(f"order {ORDERS[action]} at a stock of {level} or less", with_interval(fixed, 2), "")]
    for seed, policy in enumerate(run.policies()):
        profit = profit_a_day(policy_rule(policy), TEST_YEARS)
        rows.append(
            (f"PPO, seed {seed}", with_interval(profit, 2), with_interval(profit - fixed, 2))
        )
    print_table(("policy", "profit a day", "gain in the same years"), rows)


if __name__ == "__main__":
    main()
