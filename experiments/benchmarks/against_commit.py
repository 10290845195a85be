"""This checkout's speed and compile time beside another commit's, in alternating runs.

Each run is a new process that trains CartPole as `against_rejax` does, without a compilation cache.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from experiments.benchmarks.alternating import Figures, last_line, median_and_range, ratios

RUN = """
import json, sys
from experiments.benchmarks.alternating import train_timed
envs, as_command = int(sys.argv[1]), sys.argv[2] == "command"
config = {"total_steps": max(2**18, 2**13 * envs), "env": {"id": "CartPole", "num_envs": envs}}
print(json.dumps(train_timed(config, as_command)[1]))
"""


def measure(checkout: Path, envs: int, way: str) -> Figures:
    variables = {**os.environ, "PYTHONPATH": str(checkout)}
    command = sys.executable, "-c", RUN, str(envs), way
    return json.loads(last_line(*command, cwd=checkout, env=variables))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--envs", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--as", dest="way", choices=["library", "command"], default="library")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        other, archive = Path(folder, "other"), Path(folder, "other.zip")
        subprocess.run(["git", "archive", "--output", archive, options.commit], check=True)
        shutil.unpack_archive(archive, other)
        runs: dict[Path, list[Figures]] = {Path.cwd(): [], other: []}
        for index in range(options.rounds):
            for checkout in list(runs)[:: (-1) ** index]:
                runs[checkout].append(measure(checkout, options.envs, options.way))
                print(checkout.name, runs[checkout][-1], file=sys.stderr)
    for figure in ("speed", "compile"):
        here, there = ([run[figure] for run in own] for own in runs.values())
        print(f"{figure}, times {options.commit}'s:", median_and_range(ratios(here, there)))
