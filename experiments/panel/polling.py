"""One server and two queues, with a switch-over time between them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax.typing import ArrayLike

from experiments.panel.events import Event, EventProblem

SERVE, SWITCH, WAIT = range(3)


@dataclasses.dataclass(frozen=True)
class Polling(EventProblem):
    """After each service, switch or awaited arrival, the server serves, switches or waits.

    The observation is the two queue lengths and the queue that the server is at. All times are
    exponential, nothing is preempted, and arrivals to a full queue are lost. The least cost rate
    is 4.4659.
    """

    arrival_rates: tuple[float, float] = (0.3, 0.3)
    holding_costs: tuple[float, float] = (4.0, 1.0)
    service_time: float = 1.0
    switch_time: float = 0.5
    capacity: int = 40

    action_space = spaces.Discrete(3)

    @property
    def limits(self) -> tuple[int, ...]:
        return self.capacity, self.capacity, 1

    def allowed(self, counts: jax.Array) -> jax.Array:
        return jnp.array([counts[counts[2]] > 0, True, True])

    def events(self, counts: jax.Array, action: ArrayLike) -> list[Event]:
        here = counts[2]
        return [
            Event(self.arrival_rates[0], counts.at[0].add(1), action == WAIT),
            Event(self.arrival_rates[1], counts.at[1].add(1), action == WAIT),
            Event((action == SERVE) / self.service_time, counts.at[here].add(-1), True),
            Event((action == SWITCH) / self.switch_time, counts.at[2].set(1 - here), True),
        ]

    def cost_rate(self, counts: jax.Array) -> jax.Array:
        return self.holding_costs[0] * counts[0] + self.holding_costs[1] * counts[1]


def exhaustive(observations: np.ndarray) -> np.ndarray:
    """Empty this queue, then switch if the other has work, and else wait."""
    first, second, position = observations.T
    here = jnp.where(position == 0, first, second)
    return jnp.select([here > 0, first + second > 0], [SERVE, SWITCH], WAIT)
