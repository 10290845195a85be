"""Processes that stay alive and take turns, as a machine's speed drifts within seconds."""

import subprocess
from typing import Any


def started(*command: str, **options: Any) -> subprocess.Popen:
    """Return a process once it has printed a figure, which is ignored, and waits for its turn."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(command, text=True, **pipes, **options)
    _figure(process)
    return process


def turn(process: subprocess.Popen) -> float:
    """Let a process go on until its next figure."""
    print(file=process.stdin, flush=True)
    return _figure(process)


def _figure(process: subprocess.Popen) -> float:
    for line in process.stdout:
        if line.startswith("figure "):
            return float(line.split()[1])
    raise SystemExit(f"a contestant ended early, with status {process.wait()}")
