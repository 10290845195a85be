"""A server that takes jobs in batches, and may wait for a batch to fill."""

import dataclasses

import jax
import jax.numpy as jnp
from gymnasium import spaces
from jax.typing import ArrayLike

from experiments.panel.events import Event, EventProblem

WAIT, SERVE = range(2)


@dataclasses.dataclass(frozen=True)
class BatchServer(EventProblem):
    """A free server waits for the next arrival, or starts on as many jobs as a batch holds.

    The observation is the queue's length. A batch has a fixed cost and an exponential service
    time, whatever its size, and each job in the queue has a holding cost. Waiting is a short and
    so a cheap decision, which makes the best policy per decision wait too long.
    """

    arrival_rate: float = 1.0
    service_time: float = 5.0
    largest_batch: int = 20
    batch_cost: float = 10.0
    holding_cost: float = 1.0
    capacity: int = 60

    action_space = spaces.Discrete(2)

    @property
    def limits(self) -> tuple[int, ...]:
        return (self.capacity,)

    def allowed(self, counts: jax.Array) -> jax.Array:
        return jnp.array([True, counts[0] > 0])

    def begin(self, counts: jax.Array, action: ArrayLike) -> tuple[jax.Array, ArrayLike]:
        serving = action == SERVE
        return counts - serving * jnp.minimum(counts, self.largest_batch), serving * self.batch_cost

    def events(self, counts: jax.Array, action: ArrayLike) -> list[Event]:
        return [
            Event(self.arrival_rate, counts + 1, action == WAIT),
            Event((action == SERVE) / self.service_time, counts, True),
        ]

    def cost_rate(self, counts: jax.Array) -> jax.Array:
        return self.holding_cost * counts[0]
