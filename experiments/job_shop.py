"""A SimPy job shop with random arrivals, due dates and set-up times, and seven dispatch rules.

Each job visits two to four of the machines, in its own order. A machine needs a set-up between jobs
of different families. When it falls free, it must choose a job from its queue, and the cost is the
total tardiness: the time by which jobs miss their due dates.

    jaxgae train experiments/configs/simpy_job_shop.toml
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import simpy

import jaxgae

MACHINES, HOURS, HOURS_BETWEEN_JOBS = 4, 2000.0, 5.75
PROCESSING = 1.0, 9.0  # hours for one operation, at least and at most
ALLOWANCE = 2.0, 5.0  # a job is due after this many times its own work
SET_UP = (0, 1, 3, 4), (2, 0, 2, 3), (4, 2, 0, 1), (3, 3, 2, 0)  # hours, from one family to another
ATCS = [2.0, 10.0, 0.7]


class Candidate(NamedTuple):
    """What a free machine knows of a job in its queue. Times are in hours from now."""

    set_up: float
    processing: float
    later_work: float  # of its other operations
    due: float
    waited: float  # in this queue
    same_family: float  # jobs in this queue, itself included
    next_queue: float  # the work that waits at its next machine
    next_set_up: float


def atcs(job: Candidate) -> float:
    """Apparent tardiness cost with set-ups, as minus its logarithm."""
    slack = max(job.due - job.processing - ATCS[0] * job.later_work, 0)
    return math.log(job.processing) + slack / ATCS[1] + job.set_up / ATCS[2]


# A rule takes the job with the least of its priority.
PRIORITIES: dict[str, Callable[[Candidate], Any]] = {
    "atcs": atcs,
    "simset": lambda job: (job.set_up, job.due),
    "sspt": lambda job: job.set_up + job.processing,
    "spt": lambda job: job.processing,
    "edd": lambda job: job.due,
    "slack": lambda job: job.due - job.processing - job.later_work,
    "fifo": lambda job: -job.waited,
}
SLOTS, FEATURES = len(PRIORITIES), len(Candidate._fields)
BLANK = (0.0,) * FEATURES


@dataclasses.dataclass(eq=False)
class Job:
    family: int
    operations: list[tuple[int, float]]  # the machines and hours that are still to come
    work: float  # the sum of those hours
    due: float
    queued: float = 0.0
    overdue: bool = False


class Shop:
    """The model: `Shop(sim, agent, rng)` starts its processes."""

    def __init__(self, sim: simpy.Environment, agent: Any, rng: np.random.Generator) -> None:
        self.sim, self.agent, self.overdue = sim, agent, 0
        self.queues: list[list[Job]] = [[] for _ in range(MACHINES)]
        self.tokens = [sim.event() for _ in range(MACHINES)]
        self.families, self.work = [0] * MACHINES, [0.0] * MACHINES
        agent.report_level(queue=0)
        sim.process(self.arrivals(*rng.spawn(2)))
        for machine in range(MACHINES):
            sim.process(self.machine(machine))

    def arrivals(self, times: np.random.Generator, orders: np.random.Generator) -> Iterator:
        """No decision touches these streams, so one seed gives every policy the same jobs."""
        while True:
            yield self.sim.timeout(times.exponential(HOURS_BETWEEN_JOBS))
            route = orders.permutation(MACHINES)[: orders.integers(2, MACHINES + 1)].tolist()
            hours = orders.uniform(*PROCESSING, len(route)).tolist()
            allowed = sum(hours) * orders.uniform(*ALLOWANCE)
            family, operations = (
                int(orders.integers(len(SET_UP))),
                list(zip(route, hours, strict=True)),
            )
            job = Job(family, operations, sum(hours), self.sim.now + allowed)
            self.sim.process(self.deadline(job))
            self.send_on(job)

    def deadline(self, job: Job) -> Iterator:
        yield self.sim.timeout(job.due - self.sim.now)
        if job.operations:
            job.overdue = True
            self.overdue += 1
            self.agent.pay_rate(-self.overdue)

    def send_on(self, job: Job) -> None:
        if job.operations:
            machine, hours = job.operations[0]
            job.queued = self.sim.now
            self.queues[machine].append(job)
            self.work[machine] += hours
            self.agent.report_level(queue=sum(map(len, self.queues)))
            if not self.tokens[machine].triggered:
                self.tokens[machine].succeed()
            return
        self.agent.report(late=job.overdue, tardiness=max(self.sim.now - job.due, 0.0))
        self.overdue -= job.overdue
        self.agent.pay_rate(-self.overdue)

    def machine(self, machine: int) -> Iterator:
        queue = self.queues[machine]
        while True:
            if not queue:
                self.tokens[machine] = self.sim.event()
                yield self.tokens[machine]
            job = queue[0] if len(queue) == 1 else (yield from self.choose(machine))
            queue.remove(job)
            self.agent.report_level(queue=sum(map(len, self.queues)))
            hours, set_up = job.operations[0][1], SET_UP[self.families[machine]][job.family]
            self.families[machine] = job.family
            yield self.sim.timeout(set_up + hours)
            del job.operations[0]
            job.work -= hours
            self.work[machine] -= hours
            self.send_on(job)

    def choose(self, machine: int) -> Iterator:
        """Each rule nominates a job for its own slot, which is masked if an earlier slot has it."""
        queue = self.queues[machine]
        rows = self.candidates(machine)
        picks = [rows.index(min(rows, key=priority)) for priority in PRIORITIES.values()]
        mask = [picks.index(pick) == slot for slot, pick in enumerate(picks)]
        if sum(mask) == 1:
            return queue[picks[0]]
        observation: list[float] = []
        for pick, shown in zip(picks, mask, strict=True):
            observation += rows[pick] if shown else BLANK
        observation += self.overview(machine)
        return queue[picks[(yield self.agent.decide(observation, action_mask=mask))]]

    def candidates(self, machine: int) -> list[Candidate]:
        now, queue, rows = self.sim.now, self.queues[machine], []
        families = [job.family for job in queue]
        for job in queue:
            hours, ahead = job.operations[0][1], (0.0, 0.0)
            if len(job.operations) > 1:
                following = job.operations[1][0]
                ahead = self.work[following], SET_UP[self.families[following]][job.family]
            set_up = SET_UP[self.families[machine]][job.family]
            times = job.work - hours, job.due - now, now - job.queued
            rows.append(Candidate(set_up, hours, *times, families.count(job.family), *ahead))
        return rows

    def overview(self, machine: int) -> list[float]:
        now = self.sim.now
        jobs = [job for queue in self.queues for job in queue]
        slacks = [job.due - now - job.work for job in jobs]
        return [
            len(self.queues[machine]),
            self.work[machine],
            sum(self.work),
            max(self.work),
            len(jobs),
            sum(job.work for job in jobs),
            self.overdue,
            *(sum(slack < hours for slack in slacks) for hours in (0, 10, 25)),
        ]


def make_env() -> gymnasium.Env:
    observations = gymnasium.spaces.Box(-np.inf, np.inf, (SLOTS * FEATURES + 10,))
    return jaxgae.envs.from_simpy(Shop, observations, gymnasium.spaces.Discrete(SLOTS), HOURS)


def _rule(priority: Callable[[Candidate], Any]) -> Callable[[np.ndarray, np.ndarray], int]:
    def rule(observation: np.ndarray, action_mask: np.ndarray) -> int:
        rows = np.reshape(observation[: SLOTS * FEATURES], (SLOTS, FEATURES)).tolist()
        allowed = np.flatnonzero(action_mask).tolist()
        return min(allowed, key=lambda slot: priority(Candidate(*rows[slot])))

    return rule


RULES = {name: _rule(priority) for name, priority in PRIORITIES.items()}
