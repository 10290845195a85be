"""Dispatch the operations of a job shop, to finish them all as early as possible."""

import os
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import FlatMask, Key, Numbers, Observation
from jaxgae.envs.parameters import Parameterised, static
from jaxgae.problems.job_shop.floor import COLUMNS, Floor, features
from jaxgae.problems.job_shop.instances import read_instance
from jaxgae.problems.job_shop.schedule import Schedule

# The column that each rule looks at, and whether it wants the most.
_RULES = {
    "fcfs": ("waited", True),
    "spt": ("time", False),
    "mwkr": ("work_left", True),
    "mopnr": ("operations_left", True),
}
# Rewards are float32, which holds whole numbers up to here.
_MOST_WORK = 2**24
_DEFAULT_SIZE, _POOL = 10, 64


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
        machines, times: Or the instance itself: whole numbers [jobs, operations], machines from 0.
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
        most = sum(map(sum, self.times)) if self.times else np.prod(self._shape) * self.max_time
        if most > _MOST_WORK:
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
        return self._shape[0] * self._shape[1]

    @property
    def reset_pool(self) -> int:
        """Drawing an instance costs more than a step."""
        return 1 if self.times else _POOL

    def reset(self, key: Key) -> tuple[Floor, TimeStep]:
        """Start with no operation scheduled."""
        if self.times:
            machines, times = jnp.array([self.machines, self.times], jnp.int32)
        else:
            order, length = jax.random.uniform(key, (2, *self._shape))
            machines, times = order.argsort(1), 1 + jnp.floor(length * self.max_time)
        count = np.max(self.machines) + 1 if self.times else self._shape[1]
        floor = Floor.of(machines.astype(jnp.int32), times.astype(jnp.int32), count)
        return floor, self._seen(floor)

    def step(self, key: Key, state: Floor, action: jax.Array) -> tuple[Floor, TimeStep]:
        """Start the next operation of the job `action`."""
        floor = state.dispatched(action)
        paid = jnp.where(state.done.any(), state.bound(), 0)
        return floor, self._seen(floor).replace(
            reward=(paid - floor.bound()).astype(jnp.float32),
            duration=(floor.now - state.now).astype(jnp.float32),
            terminated=~floor.active.any(),
            info={"makespan": floor.job_free.max()},
        )

    def rules(self) -> dict[str, Callable[[Observation, FlatMask], jax.Array]]:
        """Return the standard rules, for `compare`. Each picks among the jobs that can start now.

        "fcfs" takes the job that has waited longest, "spt" the shortest operation, "mwkr" the job
        with most work remaining, and "mopnr" that with most operations. The first wins a tie.
        """
        return {name: _rule(name, *looks) for name, looks in _RULES.items()}

    def schedule(self, policy: Any, seed: int = 0) -> Schedule:
        """Let a policy or a rule dispatch one instance, which `seed` draws if they are random.

        The result has `machines`, `times` and `starts` [jobs, operations], `makespan`, `plot()`
        for a Gantt chart, and `check()`, which it has passed.
        """
        if not (callable(policy) or hasattr(policy, "act")):
            raise ValueError(f"expected a policy or a rule, such as rules()['spt'], not {policy!r}")
        key, memory, step = jax.random.key(seed), None, jax.jit(JobShop.step)
        floor, seen = jax.device_get(jax.jit(JobShop.reset)(self, key))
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
            floor, seen = jax.device_get(step(self, key, floor, int(job)))
        schedule = Schedule(*map(np.array, (floor.machines, floor.times, floor.starts)))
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
            return len(self.times), len(self.times[0])
        return self.num_jobs or _DEFAULT_SIZE, self.num_machines or _DEFAULT_SIZE

    def _keep(self, machines: Numbers, times: Numbers) -> None:
        for name, table in (("machines", machines), ("times", times)):
            self._store(name, table)
            self._check_numbers("non-negative", name, shape=(None, None))
        if self.machines.shape != self.times.shape:
            raise ValueError(f"machines has shape {self.machines.shape}, times {self.times.shape}")
        if (self.machines % 1).any() or (self.times % 1).any() or not self.times.any():
            raise ValueError("machines and times must be whole numbers, and some time above 0")
        for name in ("machines", "times"):
            self._store(name, tuple(tuple(map(int, row)) for row in getattr(self, name)))

    def _seen(self, floor: Floor) -> TimeStep:
        allowed = floor.allowed(self.delay)
        return TimeStep(observation={"jobs": features(floor, allowed)}, action_mask=allowed)


def _rule(name: str, column: str, most: bool) -> Callable[[Observation, FlatMask], jax.Array]:
    def rule(observation: Observation, action_mask: FlatMask) -> jax.Array:
        seen = dict(zip(COLUMNS, observation["jobs"].T, strict=True))
        at_once = action_mask & (seen["delay"] == 0)
        return jnp.where(at_once, seen[column] if most else -seen[column], -jnp.inf).argmax()

    rule.__name__ = name
    return jax.jit(rule)
