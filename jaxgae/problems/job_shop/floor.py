"""The shop floor part-way through dispatching, and what a policy sees of it."""

import jax
import jax.numpy as jnp

from jaxgae.core.records import Record
from jaxgae.core.types import Features, Numbers

COLUMNS = (
    *("time", "work_left", "operations_left", "waited", "delay", "allowed", "idle_caused"),
    *("job_slack", "machine_slack", "machine_load", "rivals", "lead_on_rivals"),
    *("next_time", "next_load", "next_wait", "next_queue", "bottleneck_share", "horizon"),
)
_NEVER = 2**30


class Floor(Record):
    """Whole numbers, for J jobs of O operations on M machines. Checkpoints store them by name.

    Attributes:
        machines, times, starts: [J, O]. An operation that has no start yet has -1.
        done, job_free: [J] the operations that have a start, and when the last of them ends.
        machine_free, load: [M] when its last operation ends, and its work that has no start.
    """

    machines: jax.Array
    times: jax.Array
    starts: jax.Array
    done: jax.Array
    job_free: jax.Array
    machine_free: jax.Array
    load: jax.Array

    @classmethod
    def of(cls, machines: jax.Array, times: jax.Array, count: int) -> "Floor":
        zeros, load = jnp.zeros(len(times), jnp.int32), jnp.zeros(count, jnp.int32)
        return cls(
            machines=machines,
            times=times,
            starts=jnp.full_like(times, -1),
            done=zeros,
            job_free=zeros,
            machine_free=load,
            load=load.at[machines].add(times),
        )

    @property
    def active(self) -> jax.Array:
        return self.done < self.times.shape[1]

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
        finish = (self.earliest + self.coming(self.times)).min(where=self.active, initial=_NEVER)
        return self.active & (self.earliest - self.now <= delay * (finish - self.now))

    def dispatched(self, job: jax.Array) -> "Floor":
        """Start a job's next operation as early as it can. A finished job changes nothing."""
        own = (jnp.arange(len(self.done)) == job) & self.active
        start, time = self.earliest[job], self.coming(self.times)[job]
        used = (jnp.arange(len(self.load)) == self.coming(self.machines)[job]) & own.any()
        operation = own[:, None] & (jnp.arange(self.times.shape[1]) == self.done[:, None])
        return self.replace(
            starts=jnp.where(operation, start, self.starts),
            done=self.done + own,
            job_free=jnp.where(own, start + time, self.job_free),
            machine_free=jnp.where(used, start + time, self.machine_free),
            load=self.load - used * time,
        )


def features(floor: Floor, allowed: jax.Array) -> Features:
    """Return [J, COLUMNS], free of the shop's size and unit of time. A finished job has zeros."""
    now, earliest, work, active = floor.now, floor.earliest, floor.work_left, floor.active
    machine, later = floor.coming(floor.machines), floor.coming(floor.machines, 1)
    time, left = floor.coming(floor.times), floor.times.shape[1] - floor.done
    job_ends, machine_ends = floor.finishes()
    bound, load = floor.bound(), floor.load / jnp.maximum(floor.load.max(), 1)
    horizon = jnp.maximum(bound - now, 1)
    rivals = (machine[:, None] == machine) & active & ~jnp.eye(len(work), dtype=bool)
    queued = jnp.where((later[:, None] == machine) & active, time, 0).sum(1)
    critical = jnp.where(floor.starts < 0, floor.times * (load**4)[floor.machines], 0).sum(1)

    def span(duration: jax.Array) -> jax.Array:
        return jnp.arcsinh(duration / floor.times.mean())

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
    table = jnp.stack([columns[name].astype(jnp.float32) for name in COLUMNS], axis=1)
    return jnp.where(active[:, None], table, 0)
