"""Sharing a batch of runs among devices: by seed, or by environment."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgae.core.across import ENV_AXIS
from jaxgae.core.errors import ConfigError
from jaxgae.core.types import PyTree
from jaxgae.learners.algorithm import Algorithm
from jaxgae.learners.state import State

SEED_AXIS = "jaxgae_seeds"


@dataclasses.dataclass(frozen=True)
class Placement:
    """A grid of devices [seeds, environments] for states with a leading seed axis."""

    mesh: Mesh

    @classmethod
    def choose(
        cls, algorithm: Algorithm, seeds: int, devices: Sequence[jax.Device], least_rows: int = 0
    ) -> "Placement":
        size, rows, columns = grid(algorithm, seeds, len(devices), least_rows)
        if len({device.process_index for device in devices[:size]}) < jax.process_count():
            raise ConfigError(
                f"this run can use only {size} of {jax.device_count()} devices, which leaves a "
                "machine idle: make num_seeds or env.num_envs a multiple of that, or unset "
                "max_devices"
            )
        return cls(Mesh(np.array(devices[:size]).reshape(rows, columns), (SEED_AXIS, ENV_AXIS)))

    def shardings(self, states: State) -> PyTree:
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), _specs(states))

    def distribute(self, advance: Callable) -> Callable:
        """Run `advance(states, count) -> (states, metrics)` on each device's share."""
        if self.mesh.size == 1:
            return advance

        def distributed(states: State, count: jax.Array) -> PyTree:
            specs = _specs(states)
            # The check would refuse any loop in a user's environment, model or transform that
            # starts from a constant. So gradients stay local until the optimiser averages them.
            return jax.shard_map(
                advance,
                mesh=self.mesh,
                in_specs=(specs, PartitionSpec()),
                out_specs=(specs, PartitionSpec(SEED_AXIS)),
                check_vma=False,
            )(states, count)

        return distributed


def grid(algorithm: Algorithm, seeds: int, devices: int, least_rows: int) -> tuple[int, int, int]:
    """Return how many devices divide the work: in all, by seed and by environment.

    Seeds come first, as they never communicate. A seed is split only so far as leaves each device
    `least_rows` of a minibatch.
    """
    groups = algorithm.driver.num_envs // algorithm.learner.envs_together
    minibatch = algorithm.rows_per_iteration // algorithm.learner.updates_per_rollout
    counts = range(1, devices + 1)
    grids = [
        (rows * columns, rows, columns)
        for rows in counts
        for columns in counts[: devices // rows]
        if seeds % rows == 0 and groups % columns == 0
        if columns == 1 or minibatch >= columns * least_rows
    ]
    return max(grids)


def _specs(states: State) -> PyTree:
    return states.labelled(PartitionSpec(SEED_AXIS), PartitionSpec(SEED_AXIS, ENV_AXIS))
