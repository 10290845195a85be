"""This checkout's speed and compile time beside another commit's, on CartPole with the defaults.

A machine's speed drifts within seconds. So in each round the two stay alive, as new processes with
no compilation cache, and take turns at chunks of a fraction of a second.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from experiments.benchmarks.alternating import median_and_range

CHUNKS = 20
# It prints the seconds of each chunk and waits for its next turn, and at last those of compiling.
RUN = """
import sys, time, jaxgae
envs, chunks, started = int(sys.argv[1]), int(sys.argv[2]), 0.0
def take_turns(report):
    global started
    print(time.perf_counter() - started, flush=True)
    input()
    started = time.perf_counter()
steps = max(2**15, 2**11 * envs)
config = {"total_steps": chunks * steps, "log_every": steps, "eval": {"episodes": 1}}
config["env"] = {"id": "CartPole", "num_envs": envs}
result = jaxgae.train(config, callbacks=[take_turns], progress=False)
print(result.summary["compile_seconds"], flush=True)
"""


def started(checkout: Path, envs: int) -> subprocess.Popen:
    """Return a process that has compiled, and waits for its turn."""
    process = subprocess.Popen(
        [sys.executable, "-c", RUN, str(envs), str(1 + CHUNKS)],
        cwd=checkout,
        env={**os.environ, "PYTHONPATH": str(checkout)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    process.stdout.readline()
    return process


def turn(process: subprocess.Popen) -> float:
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def one_round(first: Path, second: Path, envs: int) -> tuple[float, float]:
    """Return the first's speed and its compile time, each as a multiple of the second's."""
    with started(first, envs) as one, started(second, envs) as other:
        slowness = statistics.median(turn(one) / turn(other) for _ in range(CHUNKS))
        return 1 / slowness, turn(one) / turn(other)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--envs", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    options, rounds = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        other, archive = Path(folder, "other"), Path(folder, "other.zip")
        subprocess.run(["git", "archive", "--output", archive, options.commit], check=True)
        shutil.unpack_archive(archive, other)
        for index in range(options.rounds):
            order = (-1) ** index
            found = one_round(*[Path.cwd(), other][::order], options.envs)
            rounds.append([ratio**order for ratio in found])
            print(rounds[-1], file=sys.stderr)
    for figure, own in zip(("speed", "compile time"), zip(*rounds, strict=True), strict=True):
        print(f"{figure}, times {options.commit}'s:", median_and_range(own))
