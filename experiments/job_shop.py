"""A SimPy job shop with random arrivals, due dates and set-up times, and its dispatch rules.

Each job belongs to one of three families, and visits two or three machines in its own order. To
change family a machine needs a set-up, which takes time and costs money, and a job costs money for
each hour that it is overdue. So a free machine must choose: keep to its family, even if that means
waiting for a job, or change to another.

    jaxgae train experiments/configs/simpy_job_shop.toml
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import simpy
from numpy.typing import ArrayLike

import jaxgae

MACHINES, FAMILIES, HOURS, HOURS_BETWEEN_JOBS = 3, 3, 400.0, 2.4
PROCESSING = 0.5, 2.5  # hours for one operation, at least and at most
ALLOWANCE = 4.0, 12.0  # a job is due after this many times its own work
SET_UP = (0, 1, 3), (2, 0, 1), (3, 2, 0)  # hours, from one family to another
SET_UP_COST, COST_AN_OVERDUE_HOUR = 5.0, 1.0
LONGEST_WAIT = 2.0  # hours, after which a waiting machine chooses again
# The shop orders jobs and families by ATCS, with this lead time for an hour of later work, and
# these scales of slack and of set-up time.
LEAD, SLACK_SCALE, SET_UP_SCALE = 2.0, 8.0, 0.5

Rule = Callable[[np.ndarray, np.ndarray], int]


class Batch(NamedTuple):
    """One family in a machine's queue, and its first job. Times are in hours from now."""

    jobs: float
    coming: float  # jobs that come here next, and are being processed elsewhere
    expected: float  # all jobs in the shop that have yet to come here
    set_up: float
    processing: float = 0.0
    slack: float = 30.0  # until the job must start here, if it is to be on time
    due: float = 30.0
    waited: float = 0.0
    pressure: float = 0.0  # the jobs, each weighted by how little slack it has


TIMES = "set_up", "processing", "slack", "due", "waited"
IS_TIME = np.array([name in TIMES for name in Batch._fields] * FAMILIES + [False] * 4)
OBSERVATION_NAMES = [
    *(f"{family}.{name}" for family in ("own", "first", "second") for name in Batch._fields),
    *("jobs_elsewhere", "pressure_elsewhere", "set_ups_elsewhere", "overdue"),
]
ACTION_NAMES = ["stay", "change to first", "change to second"]


@dataclasses.dataclass(eq=False)
class Job:
    family: int
    operations: list[tuple[int, float]]  # the machines and hours that are still to come
    due: float
    queued: float = 0.0
    latest_start: float = 0.0
    overdue: bool = False


def urgency(processing: float, slack: float, slack_scale: float = SLACK_SCALE) -> float:
    """The apparent tardiness cost of a job, as its logarithm."""
    return -math.log(processing) - max(slack, 0) / slack_scale


def atcs(
    batch: Batch, slack_scale: float = SLACK_SCALE, set_up_scale: float = SET_UP_SCALE
) -> float:
    return urgency(batch.processing, batch.slack, slack_scale) - batch.set_up / set_up_scale


class Shop:
    """The model: `Shop(sim, agent, rng)` starts its processes."""

    def __init__(
        self,
        sim: simpy.Environment,
        agent: Any,
        rng: np.random.Generator,
        unit: float = 1.0,
        demand: float = 1.0,
    ) -> None:
        self.sim, self.agent, self.unit, self.overdue = sim, agent, unit, 0
        self.queues: list[list[Job]] = [[] for _ in range(MACHINES)]
        self.running: list[Job | None] = [None] * MACHINES
        self.families = [0] * MACHINES
        self.expected = [[0] * FAMILIES for _ in range(MACHINES)]
        self.wakers = [sim.event() for _ in range(MACHINES)]
        sim.process(self.arrivals(rng, HOURS_BETWEEN_JOBS / demand))
        for machine in range(MACHINES):
            sim.process(self.machine(machine))

    @property
    def now(self) -> float:
        return self.sim.now / self.unit

    def wait(self, hours: float) -> simpy.Event:
        return self.sim.timeout(hours * self.unit)

    def arrivals(self, rng: np.random.Generator, mean_gap: float) -> Iterator:
        """No decision touches `rng`, so one seed gives every policy the same jobs."""
        while True:
            yield self.wait(rng.exponential(mean_gap))
            route = rng.permutation(MACHINES)[: rng.integers(2, MACHINES + 1)].tolist()
            operations = [(machine, rng.uniform(*PROCESSING)) for machine in route]
            allowed = sum(hours for _, hours in operations) * rng.uniform(*ALLOWANCE)
            job = Job(int(rng.integers(FAMILIES)), operations, self.now + allowed)
            for machine in route:
                self.expected[machine][job.family] += 1
            self.sim.process(self.deadline(job))
            self.send_on(job)

    def deadline(self, job: Job) -> Iterator:
        yield self.wait(job.due - self.now)
        if job.operations:
            job.overdue = True
            self.count_overdue(+1)

    def count_overdue(self, change: int) -> None:
        self.overdue += change
        self.agent.pay_rate(-COST_AN_OVERDUE_HOUR * self.overdue / self.unit)

    def send_on(self, job: Job) -> None:
        if not job.operations:
            self.agent.report(late=job.overdue)
            self.count_overdue(-job.overdue)
            return
        (machine, hours), *later = job.operations
        job.queued = self.now
        job.latest_start = job.due - hours - LEAD * sum(hours for _, hours in later)
        self.queues[machine].append(job)
        self.expected[machine][job.family] -= 1
        if not self.wakers[machine].triggered:
            self.wakers[machine].succeed()

    def machine(self, machine: int) -> Iterator:
        while True:
            job = yield from self.choose(machine)
            if job is None:
                self.wakers[machine] = self.sim.event()
                yield self.wakers[machine] | self.wait(LONGEST_WAIT)
                continue
            self.queues[machine].remove(job)
            set_up = SET_UP[self.families[machine]][job.family]
            self.families[machine], self.running[machine] = job.family, job
            if set_up:
                self.agent.pay(-SET_UP_COST)
                self.agent.report(set_ups=1)
            yield self.wait(set_up + job.operations[0][1])
            self.running[machine] = None
            del job.operations[0]
            self.send_on(job)

    def choose(self, machine: int) -> Iterator:
        """Action 0 keeps the machine's family. The others change it, the more urgent one first."""
        options = [self.batch(machine, family) for family in range(FAMILIES)]
        own = options.pop(self.families[machine])
        options = [own, *sorted(options, key=lambda each: -atcs(each[0]) if each[1] else math.inf)]
        batches, jobs = zip(*options, strict=True)
        mask = [True, *(job is not None for job in jobs[1:])]
        if not any(mask[1:]):
            return jobs[0]
        observation = [value for batch in batches for value in batch] + self.elsewhere(machine)
        observation = rescaled(observation, self.unit)
        return jobs[(yield self.agent.decide(observation, action_mask=mask))]

    def batch(self, machine: int, family: int) -> tuple[Batch, Job | None]:
        now, set_up = self.now, SET_UP[self.families[machine]][family]
        coming = sum(
            job.family == family and len(job.operations) > 1 and job.operations[1][0] == machine
            for job in self.running
            if job
        )
        jobs = [job for job in self.queues[machine] if job.family == family]
        known = len(jobs), coming, self.expected[machine][family], set_up
        if not jobs:
            return Batch(*known), None
        first = max(jobs, key=lambda job: urgency(job.operations[0][1], job.latest_start - now))
        times = first.operations[0][1], first.latest_start - now, first.due - now
        return Batch(*known, *times, now - first.queued, self.pressure(jobs)), first

    def pressure(self, jobs: list[Job]) -> float:
        now = self.now
        return sum(math.exp(-max(job.latest_start - now, 0) / SLACK_SCALE) for job in jobs)

    def elsewhere(self, machine: int) -> list[float]:
        others = [other for other in range(MACHINES) if other != machine]
        jobs = [job for other in others for job in self.queues[other]]
        set_ups = sum(
            len({job.family for job in self.queues[other]} - {self.families[other]})
            for other in others
        )
        return [len(jobs), self.pressure(jobs), set_ups, self.overdue]


def make_env(unit: float = 1.0) -> gymnasium.Env:
    """An hour lasts `unit` on the clock and in observations: 3,600 runs the shop in seconds."""
    observations = gymnasium.spaces.Box(-np.inf, np.inf, (FAMILIES * len(Batch._fields) + 4,))
    model, actions = functools.partial(Shop, unit=unit), gymnasium.spaces.Discrete(FAMILIES)
    return jaxgae.envs.from_simpy(model, observations, actions, HOURS * unit)


def rescaled(observation: ArrayLike, factor: float) -> np.ndarray:
    """Multiply the times in an observation by `factor`."""
    return np.where(IS_TIME, factor, 1.0) * observation


def in_unit(rule: Rule, unit: float) -> Rule:
    """Adapt a rule, which thinks in hours, to `make_env(unit)`."""
    return lambda observation, action_mask: rule(rescaled(observation, 1 / unit), action_mask)


def batches_in(observation: np.ndarray) -> list[Batch]:
    return [Batch(*row) for row in np.reshape(observation[:-4], (FAMILIES, -1)).tolist()]


def highest(priority: Callable[[Batch], Any]) -> Rule:
    """Return the rule that runs the batch with the highest priority, and never waits."""

    def rule(observation: np.ndarray, action_mask: np.ndarray) -> int:
        batches = batches_in(observation)
        ready = [action for action, batch in enumerate(batches) if batch.jobs]
        return max(ready, key=lambda action: priority(batches[action]))

    return rule


def plain_atcs(
    observation: np.ndarray,
    action_mask: np.ndarray,
    slack_scale: float = SLACK_SCALE,
    set_up_scale: float = SET_UP_SCALE,
) -> int:
    return highest(lambda batch: atcs(batch, slack_scale, set_up_scale))(observation, action_mask)


def patient_atcs(
    observation: np.ndarray,
    action_mask: np.ndarray,
    spare_slack: float = 8.0,
    full_batch: int = 3,
    slack_scale: float = SLACK_SCALE,
    set_up_scale: float = SET_UP_SCALE,
) -> int:
    """ATCS, but it puts off a set-up while the other batches are small and have time to spare."""
    others = [batch for batch in batches_in(observation)[1:] if batch.jobs]
    if all(batch.slack > spare_slack and batch.jobs < full_batch for batch in others):
        return 0
    return plain_atcs(observation, action_mask, slack_scale, set_up_scale)


RULES: dict[str, Rule] = {
    "patient atcs": patient_atcs,
    # The winner of experiments/rules.py.
    "atcs": functools.partial(plain_atcs, slack_scale=1.087, set_up_scale=0.0464),
    "largest batch": highest(lambda batch: (not batch.set_up, batch.jobs, -batch.set_up)),
    "spt": highest(lambda batch: -batch.set_up - batch.processing),
    "edd": highest(lambda batch: -batch.due),
    "fifo": highest(lambda batch: batch.waited),
}
