"""Rules under which each station serves the waiting class with the highest index."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxgae.core.types import FlatMask, Numbers
from jaxgae.problems.queueing.layout import Layout

IndexRule: TypeAlias = Callable[[jax.Array, FlatMask], jax.Array]


def by_index(name: str, layout: Layout, index: Callable[[jax.Array], Numbers]) -> IndexRule:
    """`index` maps queues [K] to a number for each activity. The first wins a tie."""
    firsts = layout.sizes.cumsum() - layout.sizes
    # [S, most classes] each station's activities, with its last one repeated to fill the row.
    own = firsts[:, None] + np.minimum(np.arange(layout.sizes.max()), layout.sizes[:, None] - 1)

    def rule(queues: jax.Array, action_mask: FlatMask = None) -> jax.Array:
        queues = jnp.asarray(queues)
        if queues.shape != (len(layout.stations),):
            raise ValueError(f"a rule takes {len(layout.stations)} queues, not {queues.shape}")

        def best(left: jax.Array) -> jax.Array:
            return jnp.where(layout.available(left), index(queues), -jnp.inf)[own].argmax(-1)

        action, left = best(queues), queues
        # In the order of their claims, each takes a job from those that the others have left.
        for station in layout.rivals:
            has_work = layout.available(left)[own[station]].any()
            action = action.at[station].set(jnp.where(has_work, best(left), action)[station])
            served = jnp.asarray(layout.served[own[station]])[action[station]]
            left = left.at[served].add(-1)
        return action

    rule.__name__ = name
    return jax.jit(rule)


def standard_rules(
    layout: Layout, service_rates: Numbers, routing: Numbers, holding_costs: Numbers
) -> dict[str, IndexRule]:
    rates, served = layout.rates(service_rates), layout.served

    def pressure(queues: jax.Array) -> jax.Array:
        weights = holding_costs * queues
        return rates * (weights - routing @ weights)[served]

    indices: dict[str, Callable[[jax.Array], Numbers]] = {
        "c_mu": lambda queues: rates * holding_costs[served],
        "max_weight": lambda queues: rates * (holding_costs * queues)[served],
        "max_pressure": pressure,
    }
    return {name: by_index(name, layout, index) for name, index in indices.items()}
