"""Timing contestants in turn, because only ratios repeat well."""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
import venv
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

Figures = dict[str, float]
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


def main(
    module: str,
    description: str,
    contestants: dict[str, Callable[[Options], Figures]],
    peer_packages: Callable[[], list[str]],
    takes_seeds: bool = False,
) -> None:
    """Run each contestant in a new process. The first is the peer, in an environment of its own."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--envs", type=int, default=64)
    if takes_seeds:
        parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer-python", help="a Python that already has the peer installed")
    parser.add_argument("--contestant", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contestant:
        print(json.dumps(contestants[options.contestant](options)))
        return

    peer = next(iter(contestants))
    peer_python = options.peer_python or install(peer, peer_packages())
    runs: dict[str, list[Figures]] = {name: [] for name in contestants}
    for _ in range(options.rounds):
        for name, own in runs.items():
            python = peer_python if name == peer else sys.executable
            own.append(
                json.loads(last_line(python, "-m", module, *sys.argv[1:], "--contestant", name))
            )
            print(name, own[-1], file=sys.stderr)
            if own[-1]["accelerated"] != runs[peer][0]["accelerated"]:
                sys.exit(f"only one of {peer} and {name} found the accelerator")
    _print_table(runs, peer)


def train_timed(config: dict[str, Any], as_command: bool = False) -> tuple[Any, Figures]:
    """Time jaxgae from the end of its first chunk to that of its last, the host's work included."""
    import jax

    import jaxgae
    from jaxgae.cli import process

    if as_command:
        process.tune_cpu_backend()
    marks = []
    result = jaxgae.train(
        {**config, "eval": {"episodes": 1}},
        callbacks=[lambda report: marks.append((report.steps, time.perf_counter()))],
        progress=False,
    )
    (first, started), (last, ended) = marks[0], marks[-1]
    return result, {
        "speed": (last - first) * len(result.summary["seeds"]) / (ended - started),
        "compile": result.summary["compile_seconds"],
        "accelerated": jax.default_backend() != "cpu",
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


def _print_table(runs: dict[str, list[Figures]], peer: str) -> None:
    print(f"| | steps a second | times {peer} (range) | compile, s | return |\n" + "|---" * 5 + "|")
    for name, own in runs.items():
        speedups = ratios(*([run["speed"] for run in each] for each in (own, runs[peer])))
        median = {key: statistics.median(run[key] for run in own) for key in own[0]}
        print(
            f"| {name} | {median['speed']:,.0f} | {median_and_range(speedups)} "
            f"| {median['compile']:.1f} | {median['return']:.0f} |"
        )
