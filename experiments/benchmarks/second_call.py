"""Seconds for a short `train` in a new process, and for a second one with other numbers."""

import argparse
import json
import statistics
import sys
import time

from experiments.benchmarks.alternating import last_line, median_and_range, ratios

CASES = {
    "a JAX environment": {"env.id": "CartPole"},
    "a Gymnasium environment": {"env.id": "gymnasium:CartPole-v1", "eval.episodes": 4},
    "a loss of one's own": {
        "env.id": "CartPole",
        "learner.loss": "python:experiments.recipes.surrogate:quadratic_loss",
    },
}


def two_calls(case: str) -> list[float]:
    from jaxgae import Config, train

    seconds = []
    for numbers in ({}, {"seed": 1, "learner.learning_rate": 1e-3, "total_steps": 4096}):
        started = time.perf_counter()
        train(Config.load({"total_steps": 2048}, CASES[case], numbers), progress=False)
        seconds.append(time.perf_counter() - started)
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cases", type=int, default=len(CASES), help="how many of them")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        sys.exit(print(json.dumps(two_calls(options.case))))
    print("| | first, s | second, s | second / first (range) |\n" + "|---" * 4 + "|")
    for case in list(CASES)[: options.cases]:
        command = sys.executable, "-m", __spec__.name, "--case", case
        first, second = zip(
            *(json.loads(last_line(*command)) for _ in range(options.rounds)), strict=True
        )
        times = (f"{statistics.median(each):.2f}" for each in (first, second))
        print("|", " | ".join((case, *times, median_and_range(ratios(second, first), 3))), "|")
