"""Running iterations on simulators: compiled pieces, with Python between them."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxgae.core.errors import TrainingError
from jaxgae.core.records import select
from jaxgae.core.types import Flags, Metrics
from jaxgae.envs.simulators.driver import SimulatorDriver
from jaxgae.learners.algorithm import Algorithm
from jaxgae.learners.state import Start, State
from jaxgae.training.runner import Chore, Log, Restore

_stack = jax.jit(lambda states: jax.tree.map(lambda *x: jnp.stack(x), *states))
_pick = jax.jit(lambda states, index: jax.tree.map(lambda x: x[index], states))
_select = jax.jit(select)


class SimulatorRunner:
    """Seeds take turns, each with its own simulators."""

    rows_to_evaluate = 0

    def __init__(self, algorithm: Algorithm, seeds: Sequence[int], driver: SimulatorDriver) -> None:
        self.algorithm, self._seeds, self._driver = algorithm, seeds, driver

    def start(self, starts: Sequence[Start], restore: Restore | None, meanwhile: Chore) -> State:
        meanwhile()
        slots, algorithm = range(len(self._seeds)), self.algorithm
        keys = [jax.random.key(seed) for seed in self._seeds]
        states = _stack([algorithm.init(keys[slot], starts[slot]) for slot in self.turns(slots)])
        if restore:
            # A simulator's state is not in a checkpoint.
            stored = restore.fill(states)
            states = _stack(
                [algorithm.restart_episodes(_pick(stored, slot)) for slot in self.turns(slots)]
            )
        states = self._driver.sharing.as_on_first(states)
        with self._driver.rehearsal():
            self._step(_pick(states, 0))
        return states

    def advance_slots(
        self, states: State, iterations: int, slots: Sequence[int]
    ) -> tuple[State, dict[int, Log]]:
        each = [_pick(states, slot) for slot in range(len(self._seeds))]
        logs: dict[int, Log] = {}
        for slot in self.turns(slots):
            try:
                each[slot], logs[slot] = self._iterate(each[slot], iterations)
            except TrainingError as error:
                logs[slot] = error
        return _stack(each), logs

    def merge(self, chosen: Flags, states: State, otherwise: State) -> State:
        return _select(chosen, states, otherwise)

    def readable(self, states: State) -> State:
        return states

    def turns(self, slots: Sequence[int]) -> Iterator[int]:
        for slot in slots:
            self._driver.use(slot)
            yield slot

    def step_aside(self) -> None:
        self._driver.use(len(self._seeds))

    def _step(self, state: State) -> tuple[State, Metrics]:
        with self._driver.sharing.together():
            learned = jax.block_until_ready(self.algorithm.step(state))
        return self._driver.sharing.as_on_first(learned)

    def _iterate(self, state: State, iterations: int) -> tuple[State, Log]:
        log = []
        for _ in range(iterations):
            state, metrics = self._step(state)
            log.append(jax.tree.map(np.asarray, metrics))
            # Stop before NaN actions reach a simulator; the caller names the cause.
            if log[-1]["fault"][0] >= 0 or not np.isfinite(log[-1]["parameter_norm"]):
                break
        return state, jax.tree.map(lambda *rows: np.array(rows), *log)
