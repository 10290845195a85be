"""Keeping the processes of a `jax.distributed` run in step."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from jaxgae.core import peers
from jaxgae.core.errors import TrainingError


def several() -> bool:
    return jax.process_count() > 1


def is_writer() -> bool:
    """Only the first process writes files and shows progress."""
    return jax.process_index() == 0


def agree(*numbers: int) -> list[int]:
    """Return the largest of each number over all processes, every one of which must call this."""
    if not several():
        return list(numbers)
    return peers.gathered(np.array(numbers, np.int32)).max(0).tolist()


@contextlib.contextmanager
def together() -> Iterator[None]:
    """If one process fails inside, fail in all, rather than leave them waiting for it."""
    try:
        yield
    except peers.MachineLost:
        raise
    except Exception:
        agree(1)
        raise
    if agree(0) == [1]:
        raise TrainingError("another machine stopped with an error")
