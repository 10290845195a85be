"""Training on a SimPy model, beside the same model in plain SimPy under the same actions.

    python -m experiments.benchmarks.against_simpy [KEY=VALUE ...] [--operations 4 40] [--rounds 7]

The model sends each job to one of four machines, with a mask, a cost rate and a payment. More
operations for a job make more events for a decision. Training is a call of `jaxgae.train` with the
default settings, and its time includes the updates and the log. Plain SimPy then plays the episodes
that ended in that turn again, with their random numbers and their recorded actions. Each contestant
starts and compiles once, and then they take turns.
"""

import argparse
import copy
import functools
import math
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import simpy
from gymnasium.spaces import Box, Discrete

import jaxgae
from experiments.benchmarks import turns
from experiments.benchmarks.alternating import Options, median_and_range, ratios

MACHINES, HOURS = 4, 256.0
# A job of one kind cannot go to the machine with that number.
SUITED = [[machine != kind for machine in range(MACHINES)] for kind in range(MACHINES)]

# An episode's generator as it started, and its actions.
Episode = tuple[np.random.Generator, list[int]]


def shop(
    sim: simpy.Environment,
    agent: Any,
    rng: np.random.Generator,
    operations: int,
    ended: list | None,
) -> Iterator:
    """If `ended` is a list, it gains this episode at its last decision."""
    machines, jobs = [simpy.Resource(sim) for _ in range(MACHINES)], [0] * MACHINES
    episode: Episode = copy.deepcopy(rng) if ended is not None else rng, []

    def job(machine: int, hours: float) -> Iterator:
        jobs[machine] += 1
        agent.pay_rate(-sum(jobs))
        for _ in range(operations):
            with machines[machine].request() as turn:
                yield turn
                yield sim.timeout(rng.exponential(hours / operations))
        jobs[machine] -= 1
        agent.pay_rate(-sum(jobs))
        agent.pay(5)

    while True:
        yield sim.timeout(rng.exponential(1.0))
        kind, hours = int(rng.random() * MACHINES), rng.uniform(1, 4)
        if sim.now >= HOURS and ended is not None:
            ended.append(episode)
        machine = yield agent.decide([*jobs, kind, hours], action_mask=SUITED[kind])
        episode[1].append(machine)
        sim.process(job(machine, hours))


def make_env(operations: int, ended: list[Episode] | None = None) -> Any:
    model = functools.partial(shop, operations=operations, ended=ended)
    observations = Box(0, np.inf, (MACHINES + 2,))
    return jaxgae.envs.from_simpy(model, observations, Discrete(MACHINES), HOURS)


class Replay:
    """Stands for the agent in plain SimPy. It gives recorded actions, and keeps no accounts."""

    def __init__(self, sim: simpy.Environment, actions: list[int]) -> None:
        self.sim, self.actions = sim, iter(actions)

    def decide(self, observation: list, action_mask: list) -> simpy.Event:
        return self.sim.timeout(0, next(self.actions))

    def pay(self, amount: float) -> None:
        pass

    pay_rate = pay


def plain_rate(operations: int, episodes: list[Episode]) -> float:
    """Return the decisions a second."""
    started = time.perf_counter()
    for rng, actions in episodes:
        sim = simpy.Environment()
        agent = Replay(sim, actions)
        sim.process(shop(sim, agent, rng, operations, None))
        sim.run(HOURS)
        assert next(agent.actions, None) is None, "the replay went another way"
    return sum(len(actions) for _, actions in episodes) / (time.perf_counter() - started)


def contest(options: Options, operations: int, workers: int) -> None:
    """Give a figure for warming up, and then in each round the rates of training and plain SimPy.

    Workers keep their episodes to themselves, so with them the second is NaN.
    """
    ended: list[Episode] = []
    marks: list[tuple[int, float]] = []

    def take_a_turn(report: Any) -> bool:
        if marks:
            steps, started = marks[-1]
            turns.hand_over((report.steps - steps) / (time.perf_counter() - started))
        turns.hand_over(plain_rate(operations, ended) if marks and not workers else math.nan)
        ended.clear()
        marks.append((report.steps, time.perf_counter()))
        return len(marks) > options.rounds

    sizes = f"env.workers={workers}", f"log_every={options.steps}", "eval.episodes=0"
    make = functools.partial(make_env, operations, None if workers else ended)
    config = jaxgae.Config.load({}, *sizes, *options.overrides)
    jaxgae.train(config, env=make, callbacks=[take_a_turn], progress=False)


def main(options: Options) -> None:
    command = sys.executable, "-m", __spec__.name, *sys.argv[1:], "--contestant"
    commands = {"alone": (*command, "0"), "shared": (*command, str(options.workers))}
    each = 1 + 2 * options.rounds
    figures = turns.in_turn(commands, each * len(options.operations) - 1)
    print(
        "| operations a job | plain SimPy, µs a decision | plain SimPy, decisions a second "
        f"| training | share of plain SimPy (range) | with {options.workers} workers "
        "| times one process (range) |\n" + "|---" * 7 + "|"
    )
    for index, operations in enumerate(options.operations):
        alone, shared = (own[index * each + 1 :][: each - 1] for own in figures.values())
        trained, plain, with_workers = alone[::2], alone[1::2], shared[::2]
        cells = (
            f"{operations} | {1e6 / statistics.median(plain):.0f}",
            *(f"{statistics.median(rates):,.0f}" for rates in (plain, trained)),
            median_and_range(ratios(trained, plain)),
            f"{statistics.median(with_workers):,.0f}",
            median_and_range(ratios(with_workers, trained)),
        )
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--operations", type=int, nargs="+", default=[4, 40])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=8192, help="in a turn: whole iterations")
    parser.add_argument("--contestant", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.contestant is None:
        main(given)
    else:
        for count in given.operations:
            contest(given, count, given.contestant)
