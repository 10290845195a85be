"""Running many iterations of several seeds as one compiled program."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxgae.learn.algorithm import Algorithm, TrainState
from jaxgae.learn.compiling import effort
from jaxgae.learn.metrics import Metrics
from jaxgae.learn.placement import Placement
from jaxgae.learn.settings import Hyperparameters
from jaxgae.records import PyTree, is_key, select
from jaxgae.run import hosts, memory

_CPU_ROWS_AT_ONCE = 4096


class Runner:
    """Advances states with a leading seed axis by up to `chunk` iterations at a time."""

    def __init__(
        self,
        algorithm: Algorithm,
        seeds: Sequence[int],
        chunk: int,
        devices: Sequence[jax.Device],
        least_rows: int = 0,
    ) -> None:
        self.algorithm, self._seeds, self._chunk = algorithm, seeds, chunk
        self._placement = Placement.choose(algorithm, len(seeds), devices, least_rows)
        self._everywhere = NamedSharding(self._placement.mesh, PartitionSpec())
        self._step = jax.jit(algorithm.step)
        self._gather = jax.jit(lambda states: states, out_shardings=self._everywhere)
        self.program: Any = None
        self.merge: Any = None

    def start(
        self,
        hyperparameters: Sequence[Hyperparameters] | None = None,
        restore: Callable[[TrainState], TrainState] | None = None,
    ) -> TrainState:
        """Compile the program, and return the first states: new, or restored to their shapes."""
        seeds = np.array(self._seeds, np.uint32)
        init = jax.jit(self._init).trace(seeds)
        states = restore(init.out_info) if restore else None
        shardings = self._placement.shardings(init.out_info)
        self.merge = jax.jit(select, out_shardings=shardings)
        with ThreadPoolExecutor(1) as pool:  # The two programs compile side by side.
            compiling = None if restore else pool.submit(init.lower().compile, effort(0))
            program = jax.jit(
                self._placement.distribute(self._iterate),
                in_shardings=(shardings, self._everywhere),
                out_shardings=(shardings, self._everywhere),
            )
            self.program = program.lower(init.out_info, np.int32(0)).compile(effort(1))
        if usage := self.program.memory_analysis():
            per_device = usage.temp_size_in_bytes + usage.argument_size_in_bytes
            memory.check_fits(per_device * self._placement.mesh.size)
        states = compiling.result()(seeds) if compiling else states
        if hyperparameters:
            states = with_hyperparameters(states, hyperparameters)
        return jax.tree.map(_place, states, shardings)

    def advance(self, states: TrainState, iterations: int) -> tuple[TrainState, PyTree]:
        """Return the new states, and NumPy metrics [seeds, iterations]."""
        count = _place(np.array(iterations, np.int32), self._everywhere)
        states, metrics = self.program(states, count)
        return states, {name: log[:, :iterations] for name, log in jax.device_get(metrics).items()}

    def advance_slots(
        self, states: TrainState, iterations: int, slots: Sequence[int]
    ) -> tuple[TrainState, dict[int, Any]]:
        """Advance every state, and return the metrics [iterations] of those in `slots`."""
        states, metrics = self.advance(states, iterations)
        return states, {slot: {name: log[slot] for name, log in metrics.items()} for slot in slots}

    def readable(self, states: TrainState) -> TrainState:
        """Return states that this process can read whole, without waiting for another."""
        return self._gather(states) if hosts.several() else states

    def turns(self, slots: Sequence[int]) -> Iterator[int]:
        return iter(slots)

    def _init(self, seeds: jax.Array) -> TrainState:
        return jax.lax.map(lambda seed: self.algorithm.init(jax.random.key(seed)), seeds)

    def _iterate(self, states: TrainState, iterations: jax.Array) -> tuple[TrainState, Metrics]:
        def run_seed(state: TrainState) -> tuple[TrainState, Metrics]:
            def iterate(index: jax.Array, carry: PyTree) -> PyTree:
                state, row = self._step(carry[0])
                return state, jax.tree.map(lambda log, x: log.at[index].set(x), carry[1], row)

            shapes = self._step.eval_shape(state)[1]
            log = jax.tree.map(lambda row: jnp.zeros((self._chunk, *row.shape), row.dtype), shapes)
            # A traced count lets the last, shorter chunk reuse the program.
            return jax.lax.fori_loop(0, iterations, iterate, (state, log))

        together = self._seeds_at_once(len(states.iteration))
        return jax.lax.map(run_seed, states, batch_size=together if together > 1 else None)

    def _seeds_at_once(self, seeds: int) -> int:
        """An accelerator wants all; a CPU enough to share overheads within its cache."""
        if jax.default_backend() != "cpu":
            return seeds
        if self.algorithm.transform:  # It may call the host in ways that vmap refuses.
            return 1
        most = max(_CPU_ROWS_AT_ONCE // self.algorithm.rows_per_iteration, 1)
        return max(count for count in range(1, most + 1) if seeds % count == 0)


def with_hyperparameters(states: Any, each: Sequence[Hyperparameters]) -> TrainState:
    stacked = jax.tree.map(lambda *values: np.array(values, np.float32), *each)
    return states.replace(hyperparameters=stacked)


def seed_state(states: TrainState, slot: int) -> TrainState:
    """Pick one seed out of states with a leading seed axis, as arrays on the default device."""
    return jax.tree.map(
        lambda leaf: _through_host(leaf, lambda array: jax.device_put(array[slot])), states
    )


def _place(leaf: Any, sharding: NamedSharding) -> jax.Array:
    if sharding.is_fully_addressable:
        return jax.device_put(leaf, sharding)
    return _through_host(
        leaf, lambda array: jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
    )


def _through_host(leaf: Any, to_device: Callable[[np.ndarray], jax.Array]) -> jax.Array:
    if is_key(leaf):
        return jax.random.wrap_key_data(to_device(np.asarray(jax.random.key_data(leaf))))
    return to_device(np.asarray(leaf))
