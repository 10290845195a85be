"""Running many iterations of several seeds as one compiled program."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgae.learn.algorithm import Algorithm, TrainState
from jaxgae.learn.metrics import Metrics
from jaxgae.records import PyTree


class Runner:
    """Advances states with a leading seed axis by up to `chunk` iterations at a time."""

    def __init__(self, algorithm: Algorithm, chunk: int) -> None:
        self.algorithm, self.chunk = algorithm, chunk
        self._step = jax.jit(algorithm.step)
        self.program: Any = jax.jit(self._iterate)

    def init(self, seeds: Sequence[int]) -> TrainState:
        def init_all(seeds: jax.Array) -> TrainState:
            return jax.lax.map(lambda seed: self.algorithm.init(jax.random.key(seed)), seeds)

        return jax.jit(init_all)(np.array(seeds, np.uint32))

    def compile(self, states: TrainState) -> None:
        self.program = self.program.lower(states, np.int32(0)).compile()

    def advance(self, states: TrainState, iterations: int) -> tuple[TrainState, PyTree]:
        """Return the new states, and NumPy metrics [seeds, iterations]."""
        states, metrics = self.program(states, jax.device_put(np.int32(iterations)))
        return states, {
            name: rows[:, :iterations] for name, rows in jax.device_get(metrics).items()
        }

    def _iterate(self, states: TrainState, iterations: jax.Array) -> tuple[TrainState, Metrics]:
        def run_seed(state: TrainState) -> tuple[TrainState, Metrics]:
            def iterate(index: jax.Array, carry: PyTree) -> PyTree:
                state, metrics = self._step(carry[0])
                return state, jax.tree.map(
                    lambda log, row: log.at[index].set(row), carry[1], metrics
                )

            shapes = self._step.eval_shape(state)[1]
            log = jax.tree.map(lambda row: jnp.zeros((self.chunk, *row.shape), row.dtype), shapes)
            # A traced count lets the last, shorter chunk reuse the program.
            return jax.lax.fori_loop(0, iterations, iterate, (state, log))

        if jax.default_backend() == "cpu":
            return jax.lax.map(run_seed, states)
        return jax.vmap(run_seed)(states)


def seed_state(states: TrainState, seed_index: int) -> TrainState:
    """Pick one seed out of states with a leading seed axis."""
    count = len(states.iteration)
    if not -count <= seed_index < count:
        raise IndexError(f"seed_index is {seed_index}, but the run has {count} seed(s)")
    return jax.tree.map(lambda leaf: leaf[seed_index], states)
