"""Running iterations on host environments: compiled pieces, with Python between them."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxgae.envs.host.batch import HostEnvs
from jaxgae.learn.algorithm import Algorithm, TrainState
from jaxgae.records import PyTree


class HostRunner:
    """Has the methods of `Runner`. Seeds take turns, each with its own environments."""

    def __init__(
        self, algorithm: Algorithm, seeds: Sequence[int], chunk: int, envs: HostEnvs
    ) -> None:
        self.algorithm, self.seeds, self.chunk = algorithm, seeds, chunk
        self._envs = envs
        self._stack = jax.jit(lambda states: jax.tree.map(lambda *x: jnp.stack(x), *states))
        self._pick = jax.jit(lambda states, index: jax.tree.map(lambda x: x[index], states))

    def start(self) -> TrainState:
        """Compile the pieces, and return the first states."""
        states = [self.algorithm.init(jax.random.key(self.seeds[i])) for i in self._turns()]
        stacked = self._stack(states)
        with self._envs.rehearsal():
            jax.block_until_ready(self.algorithm.step(self._pick(stacked, 0)))
        return stacked

    def advance(self, states: TrainState, iterations: int) -> tuple[TrainState, PyTree]:
        advanced, logs = [], []
        for index in self._turns():
            state, log = self._pick(states, index), []
            for _ in range(iterations):
                state, metrics = self.algorithm.step(state)
                log.append(jax.device_get(metrics))
                # Stop before NaN actions reach a simulator; the caller names the cause.
                if log[-1]["fault"][0] >= 0 or not np.isfinite(log[-1]["parameter_norm"]):
                    log += log[-1:] * (iterations - len(log))
                    break
            advanced.append(state)
            logs.append(log)
        table = {name: np.array([[row[name] for row in log] for log in logs]) for name in metrics}
        return self._stack(advanced), table

    def _turns(self) -> Iterator[int]:
        for index in range(len(self.seeds)):
            self._envs.use(index)
            yield index
