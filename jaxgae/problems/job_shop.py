"""The job shop: dispatch operations to finish them all as early as possible."""

import dataclasses
import itertools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxgae.core import records
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Features, FlatMask, Key, Numbers, Observation
from jaxgae.envs.parameters import Parameterised, static
from jaxgae.problems.job_shop_files import read_instance
from jaxgae.problems.job_shop_sampling import agent_for, best_starts

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLUMNS = (
    *("time", "work_left", "operations_left", "waited", "delay", "allowed", "idle_caused"),
    *("job_slack", "machine_slack", "machine_load", "rivals", "lead_on_rivals"),
    *("next_time", "next_load", "next_wait", "next_queue", "bottleneck_share", "horizon"),
)

# The column that each rule looks at, and whether it wants the most.
_RULES = {
    "fcfs": ("waited", True),
    "spt": ("time", False),
    "mwkr": ("work_left", True),
    "mopnr": ("operations_left", True),
}
_MOST_WORK = 2**31 - 1
# float32 holds whole numbers of this many bits. A feature tells them apart up to fewer.
_REWARD_BITS, _FEATURE_BITS = 24, 17
_DEFAULT_SIZE, _POOL = 10, 64
_MOST_LABELS = 300


class Floor(records.Record):
    """Whole numbers, for J jobs of O operations on M machines. Checkpoints store them by name.

    Attributes:
        machines, times, starts: [J, O]. An operation that has no start yet has -1. A shorter job
            is padded with a machine of -1 and a time of 0.
        done, job_free: [J] the operations that have a start, and when the last of them ends.
        machine_free, load: [M] when its last operation ends, and its work that has no start.
        padded: Whether any job is shorter than O. Other shops are spared looking for padding.
    """

    machines: jax.Array
    times: jax.Array
    starts: jax.Array
    done: jax.Array
    job_free: jax.Array
    machine_free: jax.Array
    load: jax.Array
    padded: bool = records.static(default=False)

    @classmethod
    def of(cls, machines: jax.Array, times: jax.Array, count: int, padded: bool) -> "Floor":
        zeros, load = jnp.zeros(len(times), jnp.int32), jnp.zeros(count, jnp.int32)
        return cls(
            machines=machines,
            times=times,
            starts=jnp.full_like(times, -1),
            done=zeros,
            job_free=zeros,
            machine_free=load,
            load=load.at[machines].add(times),
            padded=padded,
        )

    @property
    def lengths(self) -> Numbers:
        """[J] the jobs' numbers of operations."""
        jobs, operations = self.times.shape
        return (self.machines >= 0).sum(1) if self.padded else np.full(jobs, operations)

    @property
    def active(self) -> jax.Array:
        in_table = self.done < self.times.shape[1]
        return in_table & (self.coming(self.machines) >= 0) if self.padded else in_table

    @property
    def earliest(self) -> jax.Array:
        """[J] when each job's next operation could start."""
        return jnp.maximum(self.job_free, self.machine_free[self.coming(self.machines)])

    @property
    def now(self) -> jax.Array:
        """The first time at which anything can start, or at the end the makespan."""
        return self.earliest.min(where=self.active, initial=self.job_free.max())

    @property
    def work_left(self) -> jax.Array:
        return jnp.where(self.starts < 0, self.times, 0).sum(1)

    def coming(self, table: jax.Array, ahead: int = 0) -> jax.Array:
        """[J] the entry of each job's next operation, or a later one, and 0 past its last."""
        return jnp.where(jnp.arange(table.shape[1]) == self.done[:, None] + ahead, table, 0).sum(1)

    def finishes(self) -> tuple[jax.Array, jax.Array]:
        """The earliest that each job [J] and each machine [M] could be through."""
        jobs = jnp.where(self.active, self.earliest + self.work_left, self.job_free)
        return jobs, jnp.maximum(self.machine_free, self.now) + self.load

    def bound(self) -> jax.Array:
        """A lower bound on the makespan, which at the end is the makespan."""
        return jnp.concatenate(self.finishes()).max()

    def allowed(self, delay: Numbers) -> jax.Array:
        """[J] which can start within a share `delay` of the way to the earliest finish."""
        ends = self.earliest + self.coming(self.times)
        finish = ends.min(where=self.active, initial=_MOST_WORK)
        return self.active & (self.earliest - self.now <= delay * (finish - self.now))

    def dispatched(self, job: jax.Array) -> "Floor":
        """Start a job's next operation as early as it can. A finished job changes nothing."""
        chosen = (jnp.arange(len(self.done)) == job) & self.active
        start, time = self.earliest[job], self.coming(self.times)[job]
        used = (jnp.arange(len(self.load)) == self.coming(self.machines)[job]) & chosen.any()
        operation = chosen[:, None] & (jnp.arange(self.times.shape[1]) == self.done[:, None])
        return self.replace(
            starts=jnp.where(operation, start, self.starts),
            done=self.done + chosen,
            job_free=jnp.where(chosen, start + time, self.job_free),
            machine_free=jnp.where(used, start + time, self.machine_free),
            load=self.load - used * time,
        )


class Dispatcher(records.Record):
    """A shop's steps without its jobs, which the floor has. So shops of a size share programs.

    Attributes:
        delay: As in `JobShop`.
        fine: Whether float32 may blur two of the times.
        unit: Rewards are multiples of this until the last step, so that each is exact in float32.
    """

    delay: Numbers
    fine: bool = records.static()
    unit: int = records.static()

    def seen(self, floor: Floor) -> TimeStep:
        allowed = floor.allowed(self.delay)
        features = _features(floor, allowed, self.fine)
        return TimeStep(observation={"jobs": features}, action_mask=allowed)

    def step(self, before: Floor, job: jax.Array) -> tuple[Floor, TimeStep]:
        floor = before.dispatched(job)
        paid = jnp.where(before.done.any(), self._owed(before), 0)
        return floor, self.seen(floor).replace(
            reward=(paid - self._owed(floor)).astype(jnp.float32),
            duration=(floor.now - before.now).astype(jnp.float32),
            terminated=~floor.active.any(),
            info={"makespan": floor.job_free.max()},
        )

    def _owed(self, floor: Floor) -> jax.Array:
        bound = floor.bound()
        return bound if self.unit == 1 else bound - floor.active.any() * (bound % self.unit)


@dataclasses.dataclass(frozen=True, eq=False)
class Schedule:
    """Arrays [jobs, operations]: where each operation runs, for how long, and from when.

    After the last operation of a shorter job, the machine and the start are -1 and the time is 0.
    """

    machines: np.ndarray
    times: np.ndarray
    starts: np.ndarray

    @property
    def makespan(self) -> int:
        return int((self.starts + self.times).max())

    def check(self) -> None:
        """Raise a ValueError that names the fault, unless the schedule is feasible."""
        booked: dict[int, list[tuple[int, int, int]]] = {}
        for job, rows in enumerate(zip(self.machines, self.starts, self.times, strict=True)):
            free = 0
            for index, (machine, start, time) in enumerate(zip(*rows, strict=True)):
                if machine < 0:
                    break
                if not start >= free:
                    raise ValueError(
                        f"operation {index} of job {job} starts at {start}, before {free}"
                    )
                free = start + time
                booked.setdefault(machine, []).append((start, free, job))
        for machine, spans in booked.items():
            for (_, end, first), (start, _, second) in itertools.pairwise(sorted(spans)):
                if start < end:
                    raise ValueError(
                        f"machine {machine} has jobs {first} and {second} at once, at time {start}"
                    )

    def plot(self) -> "Figure":
        """Return a Gantt chart, with a row for each machine and a colour for each job."""
        from matplotlib import colormaps
        from matplotlib.figure import Figure

        count, placed = int(self.machines.max()) + 1, self.starts >= 0
        figure = Figure(figsize=(9, 1.2 + 0.3 * count), dpi=80, layout="constrained")
        axes, jobs = figure.subplots(), np.nonzero(placed)[0]
        rows, starts, times = self.machines[placed], self.starts[placed], self.times[placed]
        colours = colormaps["tab20"](jobs % 20)
        bars = axes.barh(rows, times, left=starts, color=colours, edgecolor="white")
        if (self.machines >= 0).sum() <= _MOST_LABELS:
            axes.bar_label(bars, jobs, label_type="center", fontsize=7)
        axes.set(xlabel="time", ylabel="machine", yticks=range(count), ylim=(count - 0.5, -0.5))
        if placed[self.machines >= 0].all():
            axes.set_title(f"makespan {self.makespan}")
        return figure


class JobShop(Parameterised):
    """Each job visits the machines in its own order. The action starts a job's next operation.

    The observation is {"jobs": [J, F]}, with the columns that `columns` names. An operation starts
    as soon as its job and its machine are free. A step lasts until anything can start again, and
    pays the fall in a lower bound on the makespan, so that an episode's return is -makespan.

    Attributes:
        num_jobs, num_machines: The size of random instances, 10 by 10 unless given. Every episode
            has a new one, with whole times uniform on 1 to `max_time`.
        file: In place of those, a file in the OR-Library's or Taillard's format.
        instance: Its name or its number from 1, where that file has several.
        machines, times: Or the instance itself: a list of whole numbers for each job, with
            machines from 0. Jobs may differ in length, and may return to a machine.
        delay: The mask allows a job that can start within this share of the time from now to the
            earliest finish. At 0 no machine waits while it has work; at 1 the optimum is in reach.

    >>> from jaxgae.envs import JobShop
    >>> shop = JobShop(machines=[[0, 1], [0, 1]], times=[[1, 5], [4, 1]])
    >>> schedule = shop.schedule(shop.rules()["spt"])
    >>> schedule.starts.tolist(), schedule.makespan
    ([[0, 1], [1, 6]], 7)
    """

    num_jobs: int | None = static(default=None)
    num_machines: int | None = static(default=None)
    max_time: int = static(default=99)
    file: str | os.PathLike[str] | None = static(default=None)
    instance: str | int | None = static(default=None)
    machines: Any = static(default=None)
    times: Any = static(default=None)
    delay: float = 0.3

    columns: ClassVar[tuple[str, ...]] = COLUMNS
    info_kinds: ClassVar[dict[str, str]] = {"makespan": "last"}
    observation_names: ClassVar = COLUMNS

    def __post_init__(self) -> None:
        self._check_count("num_jobs", optional=True)
        self._check_count("num_machines", optional=True)
        self._check_count("max_time")
        self._check_numbers("non-negative", "delay")
        listed = self.machines is not None or self.times is not None
        sized = self.num_jobs is not None or self.num_machines is not None
        if listed + sized + (self.file is not None) > 1:
            raise ValueError(
                "give one of: num_jobs and num_machines, file, or machines and times. Set the "
                "others to null or None"
            )
        if self.file is None and self.instance is not None:
            raise ValueError("instance chooses among those of a file: give file too")
        if self.file is not None:
            self._keep(*read_instance(self.file, self.instance))
        elif listed:
            self._keep(self.machines, self.times)
        if self._work > _MOST_WORK:
            raise ValueError(f"times may add up to at most {_MOST_WORK:,}: use a coarser unit")

    def replace(self, **changes: Any) -> "JobShop":
        """Return a copy with some parameters changed. A new size or file brings its own jobs."""
        sized = bool(changes.keys() & {"num_jobs", "num_machines"})
        if sized or "file" in changes or (self.file and not changes.keys() & {"machines", "times"}):
            changes = {"machines": None, "times": None} | changes
        if changes.keys() & {"file", "machines", "times"} and not sized:
            changes = {"num_jobs": None, "num_machines": None} | changes
        if sized or changes.get("machines") is not None or changes.get("times") is not None:
            changes = {"file": None, "instance": None} | changes
        return super().replace(**changes)

    @property
    def observation_space(self) -> spaces.Dict:
        """Under "jobs", a row for each job, which is all zeros once the job is through."""
        return spaces.Dict(jobs=spaces.Box(-np.inf, np.inf, (self._shape[0], len(COLUMNS))))

    @property
    def action_space(self) -> spaces.Discrete:
        """The job whose next operation starts."""
        return spaces.Discrete(self._shape[0])

    @property
    def max_episode_steps(self) -> int:
        """The number of operations, which is the length of every episode."""
        return sum(map(len, self.times)) if self.times else self._shape[0] * self._shape[1]

    @property
    def reset_pool(self) -> int:
        """Drawing an instance costs more than a step."""
        return 1 if self.times else _POOL

    def reset(self, key: Key) -> tuple[Floor, TimeStep]:
        """Start with no operation scheduled."""
        floor = self._empty_floor(key)
        return floor, self._dispatcher.seen(floor)

    def step(self, key: Key, state: Floor, action: jax.Array) -> tuple[Floor, TimeStep]:
        """Start the next operation of the job `action`."""
        return self._dispatcher.step(state, action)

    def rules(self) -> dict[str, Callable[[Observation, FlatMask], jax.Array]]:
        """Return the standard rules, for `compare`. Each picks among the jobs that can start now.

        "fcfs" takes the job that has waited longest, "spt" the shortest operation, "mwkr" the job
        with most work remaining, and "mopnr" that with most operations. The first wins a tie.
        """
        return {name: _rule(name, *looks) for name, looks in _RULES.items()}

    def schedule(self, policy: Any, seed: int = 0, *, samples: int | None = None) -> Schedule:
        """Let a policy or a rule dispatch one instance, which `seed` draws if they are random.

        With `samples`, a policy makes that many schedules side by side, and the shortest is
        returned. The first is its greedy one, and `seed` draws the others. Half of them are made
        from the last operations backwards.

        The result has `machines`, `times` and `starts` [jobs, operations], `makespan`, `plot()`
        for a Gantt chart, and `check()`, which it has passed.
        """
        if not (callable(policy) or hasattr(policy, "act")):
            raise ValueError(f"expected a policy or a rule, such as rules()['spt'], not {policy!r}")
        if np.asarray(seed).dtype.kind not in "iu":
            raise ValueError(f"seed must be a whole number, not {seed!r}")
        key = jax.random.key(seed)
        # A listed shop's jobs are static, so compiling this would serve no other.
        floor = self._empty_floor(key) if self.times else jax.jit(JobShop._empty_floor)(self, key)
        if samples is None:
            starts = self._one_pass(policy, floor)
        else:
            agent = agent_for(policy, self, samples)
            starts = best_starts(agent, policy._weights, self._dispatcher, floor, key, samples)
        schedule = Schedule(*map(np.array, (floor.machines, floor.times, starts)))
        schedule.check()
        return schedule

    def render(self, state: Floor) -> np.ndarray:
        """Draw the Gantt chart so far."""
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        arrays = map(np.asarray, (state.machines, state.times, state.starts))
        canvas = FigureCanvasAgg(Schedule(*arrays).plot())
        canvas.figure.axes[0].set_xlim(0, max(int(state.bound()), 1))
        canvas.draw()
        return np.asarray(canvas.buffer_rgba())[..., :3]

    @property
    def _shape(self) -> tuple[int, int]:
        if self.times:
            return len(self.times), max(map(len, self.times))
        return self.num_jobs or _DEFAULT_SIZE, self.num_machines or _DEFAULT_SIZE

    @property
    def _work(self) -> int:
        """The most that all times add up to."""
        return sum(map(sum, self.times)) if self.times else self.max_episode_steps * self.max_time

    @property
    def _dispatcher(self) -> Dispatcher:
        longest = max(map(max, self.times)) if self.times else self.max_time
        return Dispatcher(
            delay=self.delay,
            fine=bool(longest * max(self._shape) > 2**_FEATURE_BITS),
            unit=1 << (int(self._work - 1) >> _REWARD_BITS).bit_length(),
        )

    def _keep(self, machines: Numbers, times: Numbers) -> None:
        for name, table in (("machines", machines), ("times", times)):
            try:
                rows = [[float(number) for number in row] for row in table]
            except (TypeError, ValueError):
                rows = []
            if not rows or not all(row and all(x >= 0 and x % 1 == 0 for x in row) for row in rows):
                raise ValueError(f"{name} must list whole numbers of at least 0 for each job")
            self._store(name, tuple(tuple(map(int, row)) for row in rows))
        lengths = [list(map(len, table)) for table in (self.machines, self.times)]
        if lengths[0] != lengths[1]:
            raise ValueError(f"the jobs have {lengths[0]} machines, but {lengths[1]} times")
        if not self._work:
            raise ValueError("some time must be above 0")

    def _empty_floor(self, key: Key) -> Floor:
        if self.times:
            machines, times = _padded(self.machines, -1), _padded(self.times, 0)
        else:
            order, length = jax.random.uniform(key, (2, *self._shape))
            machines, times = order.argsort(1), 1 + jnp.floor(length * self.max_time)
        count = max(map(max, self.machines)) + 1 if self.times else self._shape[1]
        padded = self.max_episode_steps < times.size
        return Floor.of(machines.astype(jnp.int32), times.astype(jnp.int32), count, padded)

    def _one_pass(self, policy: Any, floor: Floor) -> Numbers:
        """Return the starts [J, O]. Python asks for each job, since a rule need not be JAX."""
        dispatcher, memory, step = self._dispatcher, None, jax.jit(Dispatcher.step)
        floor, seen = jax.device_get((floor, jax.jit(Dispatcher.seen)(dispatcher, floor)))
        for _ in range(self.max_episode_steps):
            if hasattr(policy, "act"):
                last = {"previous_reward": seen.reward, "previous_duration": seen.duration}
                job, memory = policy.act(
                    seen.observation, memory, action_mask=seen.action_mask, **last
                )
            else:
                job = policy(seen.observation, seen.action_mask)
            if job not in np.flatnonzero(seen.action_mask):
                raise ValueError(f"job {job} was chosen, but the mask is {seen.action_mask}")
            floor, seen = jax.device_get(step(dispatcher, floor, int(job)))
        return floor.starts


def _padded(rows: tuple[tuple[int, ...], ...], filler: int) -> jax.Array:
    return jnp.asarray(np.array([*itertools.zip_longest(*rows, fillvalue=filler)], np.int32).T)


def _features(floor: Floor, allowed: jax.Array, fine: bool) -> Features:
    """Return [J, COLUMNS], free of the shop's size and unit of time. A finished job has zeros.

    `fine` says that float32 may blur two times.
    """
    now, earliest, work, active = floor.now, floor.earliest, floor.work_left, floor.active
    machine, later = floor.coming(floor.machines), floor.coming(floor.machines, 1)
    time, left = floor.coming(floor.times), floor.lengths - floor.done
    job_ends, machine_ends = floor.finishes()
    bound, load = floor.bound(), floor.load / jnp.maximum(floor.load.max(), 1)
    horizon = jnp.maximum(bound - now, 1)
    rivals = (machine[:, None] == machine) & active & ~jnp.eye(len(work), dtype=bool)
    queued = jnp.where((later[:, None] == machine) & active, time, 0).sum(1)
    critical = jnp.where(floor.starts < 0, floor.times * (load**4)[floor.machines], 0).sum(1)
    mean_time = floor.times.mean() * jnp.float32(floor.times.size / floor.lengths.sum())

    def span(duration: jax.Array) -> jax.Array:
        return jnp.arcsinh(duration / mean_time)

    columns = {
        "time": span(time),
        "work_left": work / jnp.maximum(work.max(), 1),
        "operations_left": left / floor.times.shape[1],
        "waited": span(now - floor.job_free),
        "delay": 4 * span(earliest - now),
        "allowed": allowed,
        "idle_caused": span(earliest - floor.machine_free[machine]),
        "job_slack": (bound - job_ends) / horizon,
        "machine_slack": (bound - machine_ends[machine]) / horizon,
        "machine_load": load[machine],
        "rivals": jnp.log1p(rivals.sum(1)),
        "lead_on_rivals": span(work - jnp.where(rivals, work, 0).max(1)) * rivals.any(1),
        "next_time": span(floor.coming(floor.times, 1)),
        "next_load": load[later] * (left > 1),
        "next_wait": span(floor.machine_free[later] - earliest - time) * (left > 1),
        "next_queue": span(queued) * (left > 1),
        "bottleneck_share": critical / jnp.maximum(work, 1),
        "horizon": jnp.broadcast_to(horizon / jnp.maximum(bound, 1), work.shape),
    }
    if fine:
        # The rules rank by these, so a larger number must stay larger after rounding.
        for name, exact in ("time", time), ("work_left", work), ("waited", now - floor.job_free):
            columns[name] *= 1 + 2.0**-21 * (exact[:, None] > exact).sum(1)
    table = jnp.stack([columns[name].astype(jnp.float32) for name in COLUMNS], axis=1)
    return jnp.where(active[:, None], table, 0)


def _rule(name: str, column: str, most: bool) -> Callable[[Observation, FlatMask], jax.Array]:
    def rule(observation: Observation, action_mask: FlatMask) -> jax.Array:
        seen = dict(zip(COLUMNS, observation["jobs"].T, strict=True))
        at_once = action_mask & (seen["delay"] == 0)
        return jnp.where(at_once, seen[column] if most else -seen[column], -jnp.inf).argmax()

    rule.__name__ = name
    return jax.jit(rule)
