"""Advancing several seeds by many iterations."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxgae.adapters.simulators.driver import SimulatorDriver
from jaxgae.core import backend
from jaxgae.core.errors import TrainingError
from jaxgae.core.records import as_keys, is_key, select
from jaxgae.core.types import Flags, Metrics, Numbers, PyTree, Tree
from jaxgae.learners.algorithm import Algorithm
from jaxgae.learners.state import Start, State
from jaxgae.training import machines, resources
from jaxgae.training.placement import Placement, Shares, largest_divisor, map_in_groups

# The rest is for the new state, evaluation and fragments.
_USABLE_MEMORY = 0.8

# One seed's metrics [iterations], or the error of its simulators.
Log = dict[str, np.ndarray] | TrainingError
# Work for Python to do while XLA compiles.
Chore = Callable[[], None]


class Restore(NamedTuple):
    """`fill` puts what was stored into states. Without `episodes`, those must be real new ones."""

    fill: Callable[[State], State]
    episodes: bool


class Runner(Protocol):
    """Advances states that have a leading seed axis. A slot is a place on that axis."""

    algorithm: Algorithm

    @property
    def rows_to_evaluate(self) -> int:
        """How many rows there is room for, in evaluating seeds together. 0 is one by one."""
        ...

    def start(self, starts: Sequence[Start], restore: Restore | None, meanwhile: Chore) -> State:
        """Compile, and return the first states: new ones, or those restored to their shapes."""
        ...

    def advance_slots(
        self, states: State, iterations: int, slots: Sequence[int]
    ) -> tuple[State, dict[int, Log]]: ...

    def merge(self, chosen: Flags, states: State, otherwise: State) -> State:
        """`otherwise` are readable states."""
        ...

    def readable(self, states: State) -> State:
        """Return states that this process can read whole, alone, and after the next chunk too."""
        ...

    def turns(self, slots: Sequence[int]) -> Iterator[int]:
        """Yield each slot while the driver is that slot's."""
        ...

    def step_aside(self) -> None:
        """Until the next turn, point the driver at environments that no seed trains on."""
        ...


class CompiledRunner:
    """Runs up to `chunk` iterations of all seeds in one call, on devices or on `threads`."""

    def __init__(
        self,
        algorithm: Algorithm,
        seeds: Sequence[int],
        chunk: int,
        devices: Sequence[jax.Device],
        least_rows: int = 0,
        threads: int = 1,
        effort: int = 1,
    ) -> None:
        self.algorithm, self._seeds, self._chunk = algorithm, seeds, chunk
        self._options = backend.compiler_options(effort)
        self._placement = Placement.choose(algorithm, len(seeds), devices, least_rows)
        self._shares = Shares.choose(len(seeds), threads if self._placement.mesh.size == 1 else 1)
        self._everywhere = NamedSharding(self._placement.mesh, PartitionSpec())
        self._step, self._profile = jax.jit(algorithm.step), backend.profile()
        self._gather = jax.jit(lambda states: states, out_shardings=self._everywhere)
        self._own_seeds = len(seeds) // self._shares.count // len(self._placement.mesh.devices)
        fitting = self._profile.rows_at_once // algorithm.rows_per_iteration
        self.together = largest_divisor(self._own_seeds, fitting if algorithm.vmappable else 1)

    @property
    def rows_to_evaluate(self) -> int:
        batched = self._profile.batches_extras and self.together > 1
        trained = self.together * self.algorithm.rows_per_iteration
        return batched * max(trained, self._profile.critic_rows)

    def start(
        self,
        starts: Sequence[Start] = (),
        restore: Restore | None = None,
        meanwhile: Chore = lambda: None,
    ) -> State:
        seeds = np.array(self._seeds, np.uint32)
        start = stacked(starts or [self.algorithm.starts[0]] * len(seeds))
        init = jax.jit(self.init).trace(seeds, start)
        states = restore.fill(init.out_info) if restore and restore.episodes else None
        shardings = self._placement.shardings(init.out_info)
        self._merge = jax.jit(select, out_shardings=shardings)
        with ThreadPoolExecutor(2) as pool:  # The two programs compile side by side.
            compiling = (
                None if states else pool.submit(init.lower().compile, backend.compiler_options(0))
            )
            chunk = self.traced(init.out_info).lower()
            program = pool.submit(chunk.compile, self._options)
            meanwhile()
        self.program = self._fitted(program.result(), init.out_info)
        if compiling:
            states = compiling.result()(seeds, start)
            states = restore.fill(states) if restore else states
        assert states
        return jax.tree.map(_place, restarted(states, start), shardings)

    def advance(self, states: State, iterations: int) -> tuple[State, PyTree]:
        """Return the new states, and NumPy metrics [seeds, iterations]. The old may be used up."""
        count = _place(np.array(iterations, np.int32), self._everywhere)
        states, metrics = self._shares.run(lambda own: self.program(own, count), states)
        return states, {name: log[:, :iterations] for name, log in jax.device_get(metrics).items()}

    def advance_slots(
        self, states: State, iterations: int, slots: Sequence[int]
    ) -> tuple[State, dict[int, Log]]:
        states, metrics = self.advance(states, iterations)
        return states, {slot: {name: log[slot] for name, log in metrics.items()} for slot in slots}

    def merge(self, chosen: Flags, states: State, otherwise: State) -> State:
        placed = jax.tree.map(_place, otherwise, self._placement.shardings(otherwise))
        return self._merge(chosen, states, placed)

    def readable(self, states: State) -> State:
        states = self._gather(states) if machines.several() else states
        return jax.tree.map(_copy_on_host, states) if self._profile.donates else states

    def turns(self, slots: Sequence[int]) -> Iterator[int]:
        return iter(slots)

    def step_aside(self) -> None:
        """Pure environments have no state to disturb."""

    def init(self, seeds: jax.Array, starts: Start) -> State:
        def init_seed(own: tuple[jax.Array, Start]) -> State:
            return self.algorithm.init(jax.random.key(own[0]), own[1])

        together = self.together if self._profile.batches_extras else 1
        return map_in_groups(init_seed, (seeds, starts), together)

    def traced(self, states: State) -> jax.stages.Traced:
        """Trace a chunk for one thread's share of states, which need have only shapes."""
        shardings = self._placement.shardings(states), self._everywhere
        return jax.jit(
            self._placement.distribute(functools.partial(self._iterate, self.together)),
            in_shardings=shardings,
            out_shardings=shardings,
            donate_argnums=(0,) if self._profile.donates else (),
        ).trace(self._shares.one_of(states), np.int32(0))

    def _fitted(self, program: jax.stages.Compiled, states: State) -> jax.stages.Compiled:
        """Compile again, with fewer seeds together for as long as they overfill the memory."""
        devices = self._placement.mesh.size
        while True:
            usage = program.memory_analysis()
            each = usage.temp_size_in_bytes + usage.argument_size_in_bytes if usage else 0
            needed = each * devices * self._shares.threads
            room = _USABLE_MEMORY * resources.capacity(devices)
            if needed <= room or self.together == 1:
                resources.check_fits(needed, devices)
                return program
            self.together = largest_divisor(self._own_seeds, int(self.together * room / needed))
            program = self.traced(states).lower().compile(self._options)

    def _iterate(
        self, together: int, states: State, iterations: jax.Array
    ) -> tuple[State, Metrics]:
        def run_seed(state: State) -> tuple[State, Metrics]:
            def iterate(index: jax.Array, carry: PyTree) -> PyTree:
                state, row = self._step(carry[0])
                return state, jax.tree.map(lambda log, x: log.at[index].set(x), carry[1], row)

            shapes = self._step.eval_shape(state)[1]
            log = jax.tree.map(lambda row: jnp.zeros((self._chunk, *row.shape), row.dtype), shapes)
            # A traced count lets the last, shorter chunk reuse the program.
            return jax.lax.fori_loop(0, iterations, iterate, (state, log))

        return map_in_groups(run_seed, states, together)


def stacked(starts: Sequence[Start]) -> Start:
    start = jax.tree.map(lambda *leaves: np.array(leaves), *starts)
    return start.replace(hyperparameters=jax.tree.map(np.float32, start.hyperparameters))


def restarted(states: State, start: Start) -> State:
    """A resumed run takes its scalars from the config and environment that it is given now."""
    scalars = {"hyperparameters": start.hyperparameters, "env_parameters": start.env_parameters}
    return states.replace(**scalars)


def seed_state(states: Tree, slot: int) -> Tree:
    """Pick one seed out of states with a leading seed axis, as arrays on the default device."""
    return jax.tree.map(
        lambda leaf: _through_host(leaf, lambda array: jax.device_put(array[slot])), states
    )


def _copy_on_host(leaf: jax.Array) -> Numbers:
    # NumPy has no type for keys, and they are small.
    return _through_host(leaf, jnp.array) if is_key(leaf) else np.array(leaf)


def _place(leaf: Numbers, sharding: NamedSharding) -> jax.Array:
    if sharding.is_fully_addressable:
        return jax.device_put(leaf, sharding)
    return _through_host(
        leaf, lambda array: jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
    )


def _through_host(leaf: Numbers, to_device: Callable[[np.ndarray], jax.Array]) -> jax.Array:
    if is_key(leaf):
        return as_keys(to_device(np.asarray(jax.random.key_data(leaf))), leaf)
    return to_device(np.asarray(leaf))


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
