"""Timing contestants in turn, each run in a new process, because only ratios repeat well."""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import venv
from collections.abc import Callable
from pathlib import Path

Figures = dict[str, float]


def main(
    module: str,
    description: str,
    contestants: dict[str, Callable[[int], Figures]],
    peer_packages: Callable[[], list[str]],
) -> None:
    """The first contestant is the peer, which runs in a virtual environment of its own."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--envs", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer-python", help="a Python that already has the peer installed")
    parser.add_argument("--contestant", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contestant:
        print(json.dumps(contestants[options.contestant](options.envs)))
        return

    peer = next(iter(contestants))
    peer_python = options.peer_python or _install(peer, peer_packages())
    runs: dict[str, list[Figures]] = {name: [] for name in contestants}
    for _ in range(options.rounds):
        for name, own in runs.items():
            python = peer_python if name == peer else sys.executable
            command = [python, "-m", module, "--envs", str(options.envs), "--contestant", name]
            output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
            own.append(json.loads(output.splitlines()[-1]))
            print(name, own[-1], file=sys.stderr)
    _print_table(runs, peer)


def peak_megabytes() -> float:
    """Return the most memory that this process has held: on its accelerator, if it has one."""
    import jax

    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 1e6
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def _install(peer: str, packages: list[str]) -> str:
    python = Path(f".venv-{peer}", "bin", "python")
    if not python.exists():
        venv.create(python.parents[1], with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    return str(python)


def _print_table(runs: dict[str, list[Figures]], peer: str) -> None:
    print(f"| | steps a second | times {peer} (range) | compile, s |\n|---|---|---|---|")
    for name, own in runs.items():
        ratios = [a["speed"] / b["speed"] for a, b in zip(own, runs[peer], strict=True)]
        median = {key: statistics.median(run[key] for run in own) for key in own[0]}
        print(
            f"| {name} | {median['speed']:,.0f} | {statistics.median(ratios):.2f} "
            f"({min(ratios):.2f} to {max(ratios):.2f}) | {median['compile']:.1f} |"
        )
