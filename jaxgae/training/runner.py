"""Advancing several seeds by many iterations."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxgae.core import backend
from jaxgae.core.errors import ConfigError, TrainingError
from jaxgae.core.garbage import uncollected
from jaxgae.core.programs import Program
from jaxgae.core.records import as_keys, is_key, select
from jaxgae.core.types import Flags, Metrics, Numbers, PyTree, Tree
from jaxgae.learners.algorithm import Algorithm
from jaxgae.learners.metrics import Stacked
from jaxgae.learners.state import Start, State
from jaxgae.models.agent import Weights
from jaxgae.training import machines, resources
from jaxgae.training.placement import Placement, Shares, largest_divisor, map_in_groups

# The rest is for the new state, evaluation and fragments.
_USABLE_MEMORY = 0.8
# The rows of the log that the program fills. Enough that the calls cost nothing beside them.
_ITERATIONS_A_CALL = 32

# One seed's metrics [iterations], or the error of its simulators.
Log = dict[str, np.ndarray] | TrainingError
# Work to do while XLA compiles, given the shapes of one seed's weights.
Chore = Callable[[Weights], None]


class Restore(NamedTuple):
    """`fill` puts what was stored into states. Without `episodes`, those must be real new ones."""

    fill: Callable[[State], State]
    episodes: bool


class Runner:
    """Advances states that have a leading seed axis. A slot is a place on that axis.

    Here the seeds take turns in Python, each with its own environments, as simulators need.
    """

    def __init__(self, algorithm: Algorithm, seeds: Sequence[int]) -> None:
        self.algorithm, self._seeds, self._driver = algorithm, seeds, algorithm.driver

    @property
    def devices(self) -> list[jax.Device]:
        """Those that train."""
        return jax.local_devices()[:1]

    @property
    def rows_to_evaluate(self) -> int:
        """How many rows there is room for, in evaluating seeds together. 0 is one by one."""
        return 0

    def start(self, starts: Sequence[Start], restore: Restore | None, meanwhile: Chore) -> State:
        """Compile, and return the first states: new ones, or those restored to their shapes."""
        slots, algorithm = range(len(self._seeds)), self.algorithm
        keys = [jax.random.key(seed) for seed in self._seeds]
        states = _stack([algorithm.init(keys[slot], starts[slot]) for slot in self.turns(slots)])
        meanwhile(_weight_shapes(states))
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

    def advance(
        self, states: State, iterations: int, slots: Sequence[int]
    ) -> tuple[State, dict[int, Log]]:
        """Return the new states, and the logs of some slots. The old states may be used up."""
        each = [_pick(states, slot) for slot in range(len(self._seeds))]
        logs: dict[int, Log] = {}
        for slot in self.turns(slots):
            try:
                if self._driver.has_lost_episodes():
                    each[slot] = self.algorithm.restart_episodes(each[slot])
                each[slot], logs[slot] = self._steps(each[slot], iterations)
            except TrainingError as error:
                logs[slot] = error
        return _stack(each), logs

    def merge(self, chosen: Flags, states: State, otherwise: State) -> State:
        """`otherwise` are readable states."""
        return _select(chosen, states, otherwise)

    def readable(self, states: State) -> State:
        """Return states that this process can read whole, alone, and after the next chunk too."""
        return states

    def turns(self, slots: Sequence[int]) -> Iterator[int]:
        """Yield each slot while the driver is that slot's."""
        for slot in slots:
            self._driver.use(slot)
            yield slot

    def step_aside(self) -> None:
        """Until the next turn, point the driver at environments that no seed trains on."""
        self._driver.use(len(self._seeds))

    def _step(self, state: State) -> tuple[State, Metrics]:
        with self._driver.sharing.together():
            learned = jax.block_until_ready(self.algorithm.step(state))
        return self._driver.sharing.as_on_first(learned)

    def _steps(self, state: State, iterations: int) -> tuple[State, Log]:
        log = []
        for _ in range(iterations):
            state, metrics = self._step(state)
            log.append(jax.tree.map(np.asarray, metrics))
            # Stop before NaN actions reach a simulator; the caller names the cause.
            if log[-1]["fault"][0] >= 0 or not np.isfinite(log[-1]["parameter_norm"]):
                break
        return state, jax.tree.map(lambda *rows: np.array(rows), *log)


class CompiledRunner(Runner):
    """With a JAX environment, many iterations of all seeds are one call, on devices or threads."""

    def __init__(
        self,
        algorithm: Algorithm,
        seeds: Sequence[int],
        devices: Sequence[jax.Device],
        least_rows: int = 0,
        threads: int = 1,
    ) -> None:
        super().__init__(algorithm, seeds)
        self._placement = Placement.choose(algorithm, len(seeds), devices, least_rows)
        self._shares = Shares.choose(len(seeds), threads if self._placement.mesh.size == 1 else 1)
        self._everywhere = NamedSharding(self._placement.mesh, PartitionSpec())
        self._profile = backend.profile()
        self._own_seeds = self._shares.size // len(self._placement.mesh.devices)
        fitting = self._profile.rows_at_once // algorithm.rows_per_iteration
        self.together = largest_divisor(
            self._own_seeds, fitting if algorithm.learner.vmappable else 1
        )

    @uncollected()
    def start(
        self,
        starts: Sequence[Start] = (),
        restore: Restore | None = None,
        meanwhile: Chore = lambda weights: None,
    ) -> State:
        seeds = np.array(self._seeds, np.uint32)
        start = stacked(starts or [self.algorithm.starts[0]] * len(seeds))
        init = self.traced_init(seeds, start)
        states = restore.fill(init.out_info) if restore and restore.episodes else None
        while not (programs := self._compiled(init, not states, meanwhile)):
            init, meanwhile = self.traced_init(seeds, start), lambda weights: None
        self.program = programs[-1]
        if not states:
            states = programs[0](seeds, start)
            states = restore.fill(states) if restore else states
        return jax.tree.map(_place, restarted(states, start), self._placement.shardings(states))

    def advance(
        self, states: State, iterations: int, slots: Sequence[int]
    ) -> tuple[State, dict[int, Log]]:
        states, log = self.iterate(states, iterations)
        return states, {slot: {name: rows[slot] for name, rows in log.items()} for slot in slots}

    def iterate(self, states: State, iterations: int) -> tuple[State, dict[str, np.ndarray]]:
        """Return the new states, and metrics [seeds, iterations]."""
        logs = []
        for done in range(0, iterations, _ITERATIONS_A_CALL):
            count = np.array(min(iterations - done, _ITERATIONS_A_CALL), np.int32)
            states, log = self._shares.run(self.program, states, _place(count, self._everywhere))
            logs.append(log)
        log = jax.tree.map(lambda *x: np.hstack(x)[:, :iterations], *jax.device_get(logs))
        return states, log.by_name()

    def merge(self, chosen: Flags, states: State, otherwise: State) -> State:
        shardings = self._placement.shardings(otherwise)
        placed = jax.tree.map(_place, otherwise, shardings)
        return jax.jit(select, out_shardings=shardings)(chosen, states, placed)

    def readable(self, states: State) -> State:
        if machines.several():
            states = jax.jit(_unchanged, out_shardings=self._everywhere)(states)
        return jax.tree.map(_copy_on_host, states) if self._profile.donates else states

    def traced_init(self, seeds: Numbers, starts: Start) -> jax.stages.Traced:
        """Trace the program that makes the first states."""
        batched, sharding = self._profile.batches_extras, self._placement.by_seed(len(seeds))
        mesh, spec = sharding.mesh, sharding.spec
        together = largest_divisor(len(seeds) // mesh.size, self.together if batched else 1)
        spread = batched and mesh.size > 1

        def init_seed(seed: tuple[jax.Array, Start]) -> State:
            return self.algorithm.init(jax.random.key(seed[0]), seed[1])

        def init(*seeds: PyTree) -> State:
            each = functools.partial(map_in_groups, init_seed, together=together)
            if spread:
                each = jax.shard_map(
                    each, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
                )
            return each(seeds)

        reads = self.algorithm.init_identity, together, spread and mesh
        return Program(init, *reads).trace(seeds, starts)

    def traced(self, states: State) -> jax.stages.Traced:
        """Trace the program for one thread's share of states, which need have only shapes."""
        shardings = self._placement.shardings(states), self._everywhere
        return Program(
            self._placement.distribute(self._iterations),
            self.algorithm.identity,
            self.together,
            in_shardings=shardings,
            out_shardings=shardings,
            donate_argnums=(0,) if self._profile.donates else (),
        ).trace(self._shares.one_of(states), np.int32(0))

    @property
    def devices(self) -> list[jax.Device]:
        return list(self._placement.mesh.devices.flat)

    @property
    def rows_to_evaluate(self) -> int:
        batched = self._profile.batches_extras and self.together > 1
        trained = self.together * self.algorithm.rows_per_iteration
        return batched * max(trained, self._profile.critic_rows)

    def _compiled(
        self, init: jax.stages.Traced, with_init: bool, meanwhile: Chore
    ) -> list[jax.stages.Compiled] | None:
        """Compile both programs. If they overfill the memory, put fewer seeds together instead."""
        options, devices = backend.compiler_options, self._placement.mesh.size
        with ThreadPoolExecutor(2) as pool:  # They compile side by side.
            jobs = [pool.submit(init.lower().compile, options(0))] if with_init else []
            lowered = self.traced(init.out_info).lower()
            jobs.append(pool.submit(lowered.compile, options(self._driver.compiler_effort)))
            meanwhile(_weight_shapes(init.out_info))
            wait(jobs)  # A signal in the pool's own wait would end the process while XLA compiles.
        try:
            programs = [job.result() for job in jobs]
        except jax.errors.JaxRuntimeError as error:
            # A TPU's compiler refuses what does not fit, and a GPU's tries out kernels.
            if not re.search("RESOURCE_EXHAUSTED|(out of|enough) memory", str(error), re.I):
                raise
            if self.together == 1:
                keys = resources.TRAINING_KEYS
                raise ConfigError(f"compiling ran out of memory: lower {keys}") from error
            fitting = self.together // 2
        else:
            usage = programs[-1].memory_analysis()
            each = usage.temp_size_in_bytes + usage.argument_size_in_bytes if usage else 0
            needed = each * devices * self._shares.threads
            room = _USABLE_MEMORY * resources.capacity(devices)
            if needed <= room or self.together == 1:
                resources.check_fits(needed, devices)
                return programs
            fitting = int(self.together * room / needed)
        self.together = largest_divisor(self._own_seeds, fitting)
        return None

    def _iterations(self, states: State, count: jax.Array) -> tuple[State, Stacked]:
        """`count` is traced, so that runs and chunks of any length have one program."""

        @jax.jit
        def step(state: State) -> tuple[State, Stacked]:
            state, metrics = self.algorithm.step(state)
            return state, Stacked.of(metrics)

        def iterate(index: jax.Array, carry: PyTree) -> PyTree:
            state, row = step(carry[0])
            write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
            return state, jax.tree.map(write, carry[1], row)

        def run_seed(state: State) -> tuple[State, Stacked]:
            row = step.eval_shape(state)[1]
            log = jax.tree.map(lambda x: jnp.zeros((_ITERATIONS_A_CALL, *x.shape), x.dtype), row)
            return jax.lax.fori_loop(0, count, iterate, (state, log))

        return map_in_groups(run_seed, states, self.together)


def stacked(starts: Sequence[Start]) -> Start:
    return jax.tree.map(lambda *leaves: np.array(leaves), *starts)


def restarted(states: State, start: Start) -> State:
    """A resumed run takes its scalars from the config and environment that it is given now."""
    scalars = {"hyperparameters": start.hyperparameters, "env_parameters": start.env_parameters}
    return states.replace(**scalars)


def seed_state(states: Tree, slot: int) -> Tree:
    """Pick one seed out of states with a leading seed axis, as arrays on the default device."""
    return jax.tree.map(
        lambda leaf: _through_host(leaf, lambda array: jax.device_put(array[slot])), states
    )


def _weight_shapes(states: State) -> Weights:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), states.weights)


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


def _unchanged(states: State) -> State:
    return states


_stack = jax.jit(lambda states: jax.tree.map(lambda *x: jnp.stack(x), *states))
_pick = jax.jit(lambda states, index: jax.tree.map(lambda x: x[index], states))
_select = jax.jit(select)
