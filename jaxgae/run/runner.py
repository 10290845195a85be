"""Running many iterations of several seeds as one compiled program."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxgae.learn.algorithm import Algorithm, TrainState
from jaxgae.learn.metrics import Metrics
from jaxgae.learn.placement import Placement
from jaxgae.records import PyTree
from jaxgae.run.compiling import effort


class Runner:
    """Advances states with a leading seed axis by up to `chunk` iterations at a time."""

    def __init__(
        self, algorithm: Algorithm, seeds: Sequence[int], chunk: int, devices: Sequence[jax.Device]
    ) -> None:
        self.algorithm, self.seeds, self.chunk = algorithm, seeds, chunk
        self._placement = Placement.choose(algorithm, len(seeds), devices)
        self._everywhere = NamedSharding(self._placement.mesh, PartitionSpec())
        self._step = jax.jit(algorithm.step)
        self.program: Any = None

    def start(self) -> TrainState:
        """Compile the program, and return the first states."""
        seeds = np.array(self.seeds, np.uint32)
        init = jax.jit(self._init).trace(seeds)
        shardings = self._placement.shardings(init.out_info)
        with ThreadPoolExecutor(1) as pool:  # The two programs compile side by side.
            compiling = pool.submit(init.lower().compile, effort(0))
            program = jax.jit(
                self._placement.distribute(self._iterate),
                in_shardings=(shardings, self._everywhere),
                out_shardings=(shardings, None),
            )
            self.program = program.lower(init.out_info, np.int32(0)).compile(effort(1))
        return jax.device_put(compiling.result()(seeds), shardings)

    def advance(self, states: TrainState, iterations: int) -> tuple[TrainState, PyTree]:
        """Return the new states, and NumPy metrics [seeds, iterations]."""
        count = jax.device_put(np.int32(iterations), self._everywhere)
        states, metrics = self.program(states, count)
        return states, {name: log[:, :iterations] for name, log in jax.device_get(metrics).items()}

    def _init(self, seeds: jax.Array) -> TrainState:
        return jax.lax.map(lambda seed: self.algorithm.init(jax.random.key(seed)), seeds)

    def _iterate(self, states: TrainState, iterations: jax.Array) -> tuple[TrainState, Metrics]:
        def run_seed(state: TrainState) -> tuple[TrainState, Metrics]:
            def iterate(index: jax.Array, carry: PyTree) -> PyTree:
                state, row = self._step(carry[0])
                return state, jax.tree.map(lambda log, x: log.at[index].set(x), carry[1], row)

            shapes = self._step.eval_shape(state)[1]
            log = jax.tree.map(lambda row: jnp.zeros((self.chunk, *row.shape), row.dtype), shapes)
            # A traced count lets the last, shorter chunk reuse the program.
            return jax.lax.fori_loop(0, iterations, iterate, (state, log))

        # One seed at a time stays in a CPU's cache; an accelerator wants them all at once.
        if jax.default_backend() == "cpu":
            return jax.lax.map(run_seed, states)
        return jax.vmap(run_seed)(states)


def seed_state(states: TrainState, seed_index: int) -> TrainState:
    """Pick one seed out of states with a leading seed axis, as arrays on the default device."""
    count = len(states.iteration)
    if not -count <= seed_index < count:
        raise IndexError(f"seed_index is {seed_index}, but the run has {count} seed(s)")

    def pick(leaf: jax.Array) -> jax.Array:
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(pick(jax.random.key_data(leaf)))
        return jax.device_put(np.asarray(leaf)[seed_index])

    return jax.tree.map(pick, states)
