"""Sharing a batch of seeds among devices and threads, and batching each share."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgae.core import backend
from jaxgae.core.collectives import ENV_AXIS
from jaxgae.core.errors import ConfigError
from jaxgae.core.types import PyTree, Tree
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

    def by_seed(self, seeds: int) -> NamedSharding:
        """Spread whole seeds over this machine's devices."""
        local = self.mesh.local_devices
        mesh = Mesh(np.array(local[: largest_divisor(seeds, len(local))]), (SEED_AXIS,))
        return NamedSharding(mesh, PartitionSpec(SEED_AXIS))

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
    `least_rows` of a minibatch. Unless that is 0, the environment must be costly enough too.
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
    least_flops = backend.profile().least_step_flops
    if max(grids)[2] > 1 and least_rows and least_flops and algorithm.driver.flops() < least_flops:
        return max(each for each in grids if each[2] == 1)
    return max(grids)


def _specs(states: State) -> PyTree:
    return states.labelled(PartitionSpec(SEED_AXIS), PartitionSpec(SEED_AXIS, ENV_AXIS))


@dataclasses.dataclass(frozen=True)
class Shares:
    """Threads call one compiled program, each on `size` of the seeds.

    Copies of the last seed fill up the last share, and are dropped afterwards.
    """

    seeds: int
    size: int

    @classmethod
    def choose(cls, seeds: int, threads: int) -> "Shares":
        return cls(seeds, -(-seeds // threads))

    @property
    def threads(self) -> int:
        return -(-self.seeds // self.size)

    def one_of(self, shapes: Tree) -> Tree:
        return jax.tree.map(lambda x: x.update(shape=(self.size, *x.shape[1:])), shapes)

    def run(self, program: Callable[..., PyTree], states: Tree, *others: PyTree) -> PyTree:
        if self.threads == 1:
            return program(states, *others)
        with ThreadPoolExecutor(self.threads) as pool:
            results = pool.map(
                lambda own: jax.block_until_ready(program(own, *others)), _split(states, self)
            )
            return _joined(list(results), self)


def largest_divisor(number: int, at_most: int) -> int:
    return max((n for n in range(1, min(at_most, number) + 1) if number % n == 0), default=1)


def map_in_groups(function: Callable[[Tree], PyTree], seeds: Tree, together: int) -> PyTree:
    """Map over the leading axis, with `together` entries vmapped at a time."""
    count = len(jax.tree.leaves(seeds)[0])
    if count == 1:  # A loop of one turn would only add to the compiling.
        return jax.tree.map(lambda x: x[None], function(jax.tree.map(lambda x: x[0], seeds)))
    if together == 1:
        return jax.lax.map(function, seeds)
    if together == count:
        return jax.vmap(function)(seeds)
    # The batch_size of lax.map fails on empty arrays, which MuJoCo's states hold.
    groups = jax.tree.map(lambda x: x.reshape(count // together, together, *x.shape[1:]), seeds)
    results = jax.lax.map(jax.vmap(function), groups)
    return jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), results)


@functools.partial(jax.jit, static_argnums=1)
def _split(states: Tree, shares: Shares) -> list[Tree]:
    def share(x: jax.Array, first: int) -> jax.Array:
        own = x[first : first + shares.size]
        return jnp.concatenate([own, *[x[-1:]] * (shares.size - len(own))])

    firsts = range(0, shares.seeds, shares.size)
    return [jax.tree.map(functools.partial(share, first=first), states) for first in firsts]


@functools.partial(jax.jit, static_argnums=1)
def _joined(results: list[Tree], shares: Shares) -> Tree:
    return jax.tree.map(lambda *own: jnp.concatenate(own)[: shares.seeds], *results)
