"""The memory and cores that a process really has, so that a run too large is refused in time."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import jax
import psutil

from jaxgae.core.errors import ConfigError

_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
TRAINING_KEYS = "env.num_envs, learner.rollout_steps, num_seeds or network.hidden"


def capacity(devices: int) -> float:
    """Return the bytes that this many devices hold together."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit * devices
    return min([psutil.virtual_memory().total, *_memory_limits()]) * jax.process_count()


def free_memory() -> float:
    """Return the bytes of the host's memory that this process can still take."""
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used for limit in _memory_limits())])


def check_fits(needed: float, devices: int = 1, keys: str = TRAINING_KEYS) -> None:
    """`needed` must be a lower bound in bytes, so that no run that would fit is refused."""
    if needed > (available := capacity(devices)):
        raise ConfigError(
            f"this run needs at least {needed / 1e9:,.1f} GB of memory, but there are "
            f"{available / 1e9:,.1f} GB: lower {keys}"
        )


def cores() -> int:
    """Return how many cores this process can keep busy. A container may see far more."""
    seen = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = _limits("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([seen or 1, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


def _memory_limits() -> list[int]:
    return [limit for limit, *_ in _limits("memory", "memory.max", "memory.limit_in_bytes")]


def _limits(controller: str, file: str, *older_files: str) -> Iterator[list[int]]:
    """Yield the numbers that Linux's control groups set, for ours and each one around it."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and controller not in controllers.split(","):
            continue
        root, names = (_GROUPS / controller, older_files) if controllers else (_GROUPS, (file,))
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # No such group, or a limit of "max".
                yield [int(x) for name in names for x in (root / group / name).read_text().split()]
