"""Running iterations on host environments: compiled pieces, with Python between them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgae.envs.host.batch import HostEnvs
from jaxgae.errors import TrainingError
from jaxgae.learn.algorithm import Algorithm, TrainState
from jaxgae.learn.settings import Hyperparameters
from jaxgae.records import PyTree, select
from jaxgae.run.runner import with_hyperparameters


class HostRunner:
    """Has the methods of `Runner`. Seeds take turns, each with its own environments."""

    def __init__(self, algorithm: Algorithm, seeds: Sequence[int], envs: HostEnvs) -> None:
        self.algorithm, self._seeds, self._envs = algorithm, seeds, envs
        self._stack = jax.jit(lambda states: jax.tree.map(lambda *x: jnp.stack(x), *states))
        self._pick = jax.jit(lambda states, index: jax.tree.map(lambda x: x[index], states))
        self.merge = jax.jit(select)

    def start(
        self,
        hyperparameters: Sequence[Hyperparameters],
        restore: Callable[[TrainState], TrainState] | None = None,
    ) -> TrainState:
        """Compile the pieces, and return the first states."""
        slots, algorithm = range(len(self._seeds)), self.algorithm
        keys = [jax.random.key(seed) for seed in self._seeds]
        states = self._stack([algorithm.init(keys[slot]) for slot in self.turns(slots)])
        if restore:
            # A simulator's state is not in a checkpoint.
            stored = restore(states)
            states = self._stack(
                [algorithm.restart_episodes(self._pick(stored, slot)) for slot in self.turns(slots)]
            )
        states = with_hyperparameters(states, hyperparameters)
        with self._envs.rehearsal():
            jax.block_until_ready(algorithm.step(self._pick(states, 0)))
        return states

    def advance_slots(
        self, states: TrainState, iterations: int, slots: Sequence[int]
    ) -> tuple[TrainState, dict[int, Any]]:
        """Return the new states, and each slot's metrics or its environments' error."""
        each = [self._pick(states, slot) for slot in range(len(self._seeds))]
        logs: dict[int, Any] = {}
        for slot in self.turns(slots):
            try:
                each[slot], logs[slot] = self._iterate(each[slot], iterations)
            except TrainingError as error:
                logs[slot] = error
        return self._stack(each), logs

    def readable(self, states: TrainState) -> TrainState:
        return states

    def turns(self, slots: Sequence[int]) -> Iterator[int]:
        for slot in slots:
            self._envs.use(slot)
            yield slot

    def _iterate(self, state: TrainState, iterations: int) -> tuple[TrainState, PyTree]:
        log = []
        for _ in range(iterations):
            state, metrics = self.algorithm.step(state)
            log.append(jax.tree.map(np.asarray, metrics))
            # Stop before NaN actions reach a simulator; the caller names the cause.
            if log[-1]["fault"][0] >= 0 or not np.isfinite(log[-1]["parameter_norm"]):
                break
        return state, jax.tree.map(lambda *rows: np.array(rows), *log)
