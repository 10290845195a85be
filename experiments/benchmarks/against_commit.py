"""The speed, compile time and first wait of this checkout beside a commit, on any shipped config.

In each round the two are new processes with no compilation cache, which take turns at chunks.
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
from experiments.benchmarks.turns import started, turn

# It prints the seconds of each chunk and waits for its next turn, and at last those of
# compiling and those until the first chunk was done.
RUN = """
import sys, time, jax, jaxgae
started, waits = time.perf_counter(), []
def take_turns(report):
    global started
    waits.append(time.perf_counter() - started)
    print("figure", waits[-1], flush=True)
    input()
    started = time.perf_counter()
config = jaxgae.Config.load(*sys.argv[1:], "eval.episodes=1", "eval.max_steps=1")
result = jaxgae.train(config, callbacks=[take_turns], progress=False)
print("figure", result.summary["compile_seconds"], flush=True)
input()
print("figure", waits[0], flush=True)
"""


def one_round(first: Path, second: Path, options: argparse.Namespace) -> tuple[float, ...]:
    """Return the first's speed, compile time and wait, each as a multiple of the second's."""
    sizes = f"log_every={options.steps}", f"total_steps={(1 + options.chunks) * options.steps}"

    def run_in(checkout: Path) -> subprocess.Popen:
        variables = {**os.environ, "PYTHONPATH": str(checkout)}
        command = sys.executable, "-c", RUN, options.config, *options.overrides, *sizes
        return started(*command, cwd=checkout, env=variables)

    with run_in(first) as one, run_in(second) as other:
        slowness = statistics.median(turn(one) / turn(other) for _ in range(options.chunks))
        return 1 / slowness, turn(one) / turn(other), turn(one) / turn(other)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("config", nargs="?", default="cartpole_quick")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--steps", type=int, default=2**15, help="in a chunk: whole iterations")
    parser.add_argument("--chunks", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=7)
    options, rounds = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        other, archive = Path(folder, "other"), Path(folder, "other.zip")
        subprocess.run(["git", "archive", "--output", archive, options.commit], check=True)
        shutil.unpack_archive(archive, other)
        for index in range(options.rounds):
            order = (-1) ** index
            found = one_round(*[Path.cwd(), other][::order], options)
            rounds.append([ratio**order for ratio in found])
            print(rounds[-1], file=sys.stderr)
    figures = "speed", "compile time", "wait for the first chunk"
    for figure, own in zip(figures, zip(*rounds, strict=True), strict=True):
        print(f"{figure}, times {options.commit}'s:", median_and_range(own))
