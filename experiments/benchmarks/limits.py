"""How the time and memory of a short run grow from a usual size to ten times that.

Each case is a new process that compiles, trains for four iterations, saves, plots and evaluates.
It may hold only 64 files open.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
from gymnasium import spaces

import jaxgae
from experiments.benchmarks.alternating import peak_megabytes

USUAL = {"choices": 10_000, "keys": 20, "seeds": 40, "combinations": 10}
CONFIG = {"total_steps": 2048, "eval": {"episodes": 4, "max_steps": 100}}


class Noise:
    """Observes one of `choices`, or else `keys` random numbers."""

    action_space = spaces.Discrete(2)

    def __init__(self, choices: int = 2, keys: int = 0) -> None:
        self.choices, self.names = choices, [f"part {index}" for index in range(keys)]
        parts = dict.fromkeys(self.names, spaces.Box(0, 1, ()))
        self.observation_space = spaces.Dict(parts) if keys else spaces.Discrete(choices)

    def reset(self, key):
        numbers = dict(zip(self.names, jax.random.uniform(key, (len(self.names),)), strict=True))
        return (), jaxgae.TimeStep(
            observation=numbers or jax.random.randint(key, (), 0, self.choices)
        )

    def step(self, key, state, action):
        return (), self.reset(key)[1].replace(reward=action)


def measure(kind: str, size: int) -> str:
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as out:
        if kind == "combinations":
            jaxgae.sweep(CONFIG, {"time.lam": np.linspace(0.5, 1, size)}, env=Noise(), out=out)
        elif kind == "seeds":
            jaxgae.train({**CONFIG, "num_seeds": size}, env=Noise(), out=out)
        else:
            jaxgae.train(CONFIG, env=Noise(**{kind: size}), out=out)
    return f"{size:,}: {time.perf_counter() - started:.0f} s, {peak_megabytes():,.0f} MB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(USUAL))
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for kind in parser.parse_args().kinds:
            cells = pool.map(measure, [kind] * 2, [USUAL[kind], 10 * USUAL[kind]])
            print(f"| {kind} | {' | '.join(cells)} |", flush=True)
