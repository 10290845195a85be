"""Keeping the processes of a `jax.distributed` run in step."""

import jax
import numpy as np
from jax.experimental import multihost_utils


def several() -> bool:
    return jax.process_count() > 1


def is_writer() -> bool:
    """Only the first process writes files and shows progress."""
    return jax.process_index() == 0


def agree(*numbers: int) -> list[int]:
    """Return the largest of each number over all processes, every one of which must call this."""
    if not several():
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.int32)).max(0).tolist()
