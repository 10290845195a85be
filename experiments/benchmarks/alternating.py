"""Timing contestants in turn, because only ratios repeat well."""

import argparse
import resource
import statistics
import subprocess
import sys
import time
import venv
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

Options = argparse.Namespace

# The usual settings of PPO, which the peers have too. jaxgae's own would follow the environment.
USUAL_PPO: dict[str, Any] = {
    "time": {"gamma": 0.99, "lam": 0.95, "center_rewards": False},
    "learner": {
        "rollout_steps": 128,
        "epochs": 4,
        "minibatches": 4,
        "learning_rate": 2.5e-4,
        "learning_rate_schedule": "constant",
        "entropy_weight": 0.01,
        "entropy_schedule": "constant",
        "restarts": False,
    },
    "network": {"activation": "tanh", "compress": False},
}


def last_line(*command: str, **options: Any) -> str:
    ran = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options)
    return ran.stdout.splitlines()[-1]


def seconds_in_turn(calls: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """Time compiled calls in this process, each repeated for about 50 ms a round."""
    import jax

    def timed(call: Callable[[], Any], repeats: int) -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            jax.block_until_ready(call())
        return (time.perf_counter() - started) / repeats

    for call in calls.values():
        timed(call, 1)
    repeats = {name: 1 + int(0.05 / timed(call, 1)) for name, call in calls.items()}
    rows = [{name: timed(calls[name], repeats[name]) for name in calls} for _ in range(rounds)]
    return {name: [row[name] for row in rows] for name in calls}


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def median_and_range(values: Sequence[float], digits: int = 2) -> str:
    middle, low, high = (f"{x(values):.{digits}f}" for x in (statistics.median, min, max))
    return f"{middle} ({low} to {high})"


def peak_megabytes() -> float:
    """Return the most memory that this process has held: on its accelerator, if it has one."""
    import jax

    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 1e6
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def install(peer: str, packages: list[str]) -> str:
    python = Path(f".venv-{peer}", "bin", "python")
    if not python.exists():
        venv.create(python.parents[1], with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    return str(python)
