"""Processes that stay alive and take turns, as a machine's speed drifts within seconds."""

import contextlib
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_PIPES: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


def started(*command: str, **options: Any) -> subprocess.Popen:
    """Return a process once it has printed a figure, which is ignored, and waits for its turn."""
    process = subprocess.Popen(command, **_PIPES, **options)
    _figure(process)
    return process


def turn(process: subprocess.Popen) -> float:
    """Let a process go on until its next figure."""
    print(file=process.stdin, flush=True)
    return _figure(process)


def in_turn(commands: Mapping[str, Sequence[str]], rounds: int) -> dict[str, list[float]]:
    """Start each command, and return its first figure and then those of that many turns."""
    with contextlib.ExitStack() as stack:
        processes, figures = {}, {}
        for name, command in commands.items():
            processes[name] = stack.enter_context(subprocess.Popen(command, **_PIPES))
            stack.callback(processes[name].kill)
            figures[name] = [_figure(processes[name])]
        for _ in range(rounds):
            for name, process in processes.items():
                figures[name].append(turn(process))
    return figures


def hand_over(figure: float) -> None:
    """In a contestant: give a figure, and wait for the next turn."""
    print("figure", figure, flush=True)
    input()


def timed_turns() -> Callable[..., None]:
    """Return a function that ends a turn, with the seconds that it took as its figure."""
    began = time.perf_counter()

    def end_turn(*_: object) -> None:
        nonlocal began
        hand_over(time.perf_counter() - began)
        began = time.perf_counter()

    return end_turn


def _figure(process: subprocess.Popen) -> float:
    for line in process.stdout:
        if line.startswith("figure "):
            return float(line.split()[1])
    raise SystemExit(f"a contestant ended early, with status {process.wait()}")
