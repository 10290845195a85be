"""A SimPy inventory model, and its reorder rule.

Customers arrive at random, six times as fast in the busy season. Each buys one item if there is
stock, and is lost if not. The manager decides after every customer, delivery and change of season.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
import simpy

import jaxgae

CAPACITY = 40
ORDERS = (0, 8, 14, 20, 26)
DEMAND_A_DAY = (1.0, 6.0)  # in the quiet season and the busy one
SEASON_DAYS, DELIVERY_DAYS, EPISODE_DAYS = 20.0, (1.0, 2.0), 365.0
MARGIN, ORDER_COST, HOLDING_COST_A_DAY = 2.0, 6.0, 0.15


class Shop:
    """The manager sees stock, items on order and the season. One order may be open at a time."""

    def __init__(
        self, sim: simpy.Environment, agent: Any, rng: np.random.Generator, unit: float = 1.0
    ) -> None:
        self.sim, self.agent, self.unit = sim, agent, unit
        self.stock, self.on_order, self.busy = 10, 0, int(rng.integers(2))
        # Separate streams give every policy the same customers and seasons for one seed.
        self.arrivals, self.weather, self.carrier = rng.spawn(3)
        self.buying = sim.process(self.customers())
        sim.process(self.seasons())
        sim.process(self.manager())

    def wait(self, days: float) -> simpy.Event:
        return self.sim.timeout(days * self.unit)

    def manager(self) -> Iterator[simpy.Event]:
        while True:
            self.agent.pay_rate(-HOLDING_COST_A_DAY * self.stock / self.unit)
            self.agent.report_level(stock=self.stock)
            room = 0 if self.on_order else CAPACITY - self.stock
            observation = self.stock, self.on_order, self.busy
            action = yield self.agent.decide(observation, [size <= room for size in ORDERS])
            if ORDERS[action]:
                self.on_order = ORDERS[action]
                self.agent.pay(-ORDER_COST)
                self.sim.process(self.delivery())
            self.something_happened = self.sim.event()
            yield self.something_happened

    def customers(self) -> Iterator[simpy.Event]:
        while True:
            try:
                yield self.wait(self.arrivals.exponential(1 / DEMAND_A_DAY[self.busy]))
            except simpy.Interrupt:
                continue  # The season changed, so draw the wait again at the new rate.
            self.agent.report(lost=not self.stock)
            if self.stock:
                self.stock -= 1
                self.agent.pay(MARGIN)
            self.something_happened.succeed()

    def seasons(self) -> Iterator[simpy.Event]:
        while True:
            yield self.wait(self.weather.exponential(SEASON_DAYS))
            self.busy = 1 - self.busy
            self.buying.interrupt()
            self.something_happened.succeed()

    def delivery(self) -> Iterator[simpy.Event]:
        yield self.wait(self.carrier.uniform(*DELIVERY_DAYS))
        self.stock, self.on_order = self.stock + self.on_order, 0
        self.something_happened.succeed()


def make_env(unit: float = 1.0) -> gymnasium.Env:
    """A day lasts `unit` on the clock: 86,400 runs the same shop in seconds."""
    observations = gymnasium.spaces.Box(0, CAPACITY, (3,))
    actions = gymnasium.spaces.Discrete(len(ORDERS))
    model = functools.partial(Shop, unit=unit)
    return jaxgae.envs.from_simpy(model, observations, actions, until=EPISODE_DAYS * unit)


def reorder_rule(level: int, action: int) -> Callable[[np.ndarray, np.ndarray], int]:
    return lambda observation, mask: action if observation[0] <= level and mask[action] else 0


# experiments/rules.py cannot tell the levels 7 and 8 apart. In 500 more episodes, 8 was better.
BEST_RULE = reorder_rule(8, ORDERS.index(20))
