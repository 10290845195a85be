"""Refusing a run that cannot fit in memory, before the system has to kill it."""

import contextlib
from pathlib import Path

import jax
import psutil

from jaxgae.core.errors import ConfigError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

_TRAINING_KEYS = "env.num_envs, learner.rollout_steps, num_seeds or network.hidden"


def capacity() -> float:
    """Return the bytes that all the devices hold together."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit * jax.device_count()
    limits = [psutil.virtual_memory().total]
    for name in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(limits) * jax.process_count()


def check_fits(needed: float, keys: str = _TRAINING_KEYS) -> None:
    """`needed` must be a lower bound in bytes, so that no run that would fit is refused."""
    if needed > (available := capacity()):
        raise ConfigError(
            f"this run needs at least {needed / 1e9:,.1f} GB of memory, but there are "
            f"{available / 1e9:,.1f} GB: lower {keys}"
        )
