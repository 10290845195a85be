"""Training on a simulator with random step times, beside stepping that simulator alone.

    python -m experiments.benchmarks.slow_simulator [--envs 4 16] [--rounds 7] [--sleep]

A step burns the CPU for an exponential time with a mean of 2 ms. Alone, as many processes as there
are workers step it without a policy and without waiting for each other. Training has the default
network and learner, includes the updates, and is set up as the command sets it up, unless
`--library` is given. The two take turns, and in a round each takes the same number of steps.
"""

import argparse
import functools
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import gymnasium

from experiments.benchmarks.alternating import USUAL_PPO, Options, median_and_range, ratios


class Slow(gymnasium.Wrapper):
    """CartPole with a delay. One that sleeps needs no core, which suits a busy machine."""

    def __init__(self, mean_seconds: float, sleep: bool) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self.mean_seconds, self.sleep = mean_seconds, sleep

    def step(self, action):
        seconds = self.np_random.exponential(self.mean_seconds)
        if self.sleep:
            time.sleep(seconds)
        else:
            # By this thread's own clock, so that time spent waiting for a core is not work done.
            end = time.thread_time() + seconds
            while time.thread_time() < end:
                pass
        return super().step(action)


def rate_alone(make, steps: int, seed: int) -> float:
    env = make()
    env.reset(seed=seed)
    started = time.perf_counter()
    for step in range(steps):
        if any(env.step(step % 2)[2:4]):
            env.reset()
    return steps / (time.perf_counter() - started)


def measure(options: Options, num_envs: int, pool: ProcessPoolExecutor) -> str:
    import jaxgae

    make = functools.partial(Slow, options.milliseconds / 1000, options.sleep)
    each = num_envs * options.rollout_steps
    steps, workers = each * -(-options.steps // each), options.workers
    alone, trained, resumed = [], [], []

    def take_a_turn(report) -> None:
        if resumed:  # The first chunk is left out, since it is the one that warms up.
            trained.append(steps / (time.perf_counter() - resumed[-1]))
        if len(alone) < options.rounds:
            step_alone = functools.partial(rate_alone, make, steps // workers)
            alone.append(sum(pool.map(step_alone, range(report.steps, report.steps + workers))))
        resumed.append(time.perf_counter())

    config = {
        "total_steps": steps * (options.rounds + 1),
        "log_every": steps,
        "env": {"num_envs": num_envs, "workers": workers},
        **USUAL_PPO,
        "learner": {**USUAL_PPO["learner"], "rollout_steps": options.rollout_steps},
        "eval": {"episodes": 0},
    }
    jaxgae.train(config, env=make, callbacks=[take_a_turn], progress=False)
    rates = " | ".join(f"{statistics.median(own):,.0f}" for own in (alone, trained))
    return f"| {num_envs} | {rates} | {median_and_range(ratios(trained, alone))} |"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=2048, help="in a round, at least")
    parser.add_argument("--rollout-steps", type=int, default=128)
    parser.add_argument("--milliseconds", type=float, default=2, help="a step's mean time")
    parser.add_argument("--sleep", action="store_true", help="sleep, and leave the CPU alone")
    parser.add_argument("--library", action="store_true", help="leave JAX's settings alone")
    options = parser.parse_args(arguments)
    if not options.library:
        from jaxgae.cli import process

        process.tune_cpu_backend()
    print("| environments | alone, steps a second | training | share (range) |\n|---|---|---|---|")
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        for num_envs in options.envs:
            print(measure(options, num_envs, pool), flush=True)


if __name__ == "__main__":
    main()
