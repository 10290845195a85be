"""Keeping the processes of a `jax.distributed` run in step."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxgae.core.errors import TrainingError


class MachineLost(ConnectionError):
    """Not a TrainingError, since no seed is to blame and the run can be resumed."""


def several() -> bool:
    return jax.process_count() > 1


def is_writer() -> bool:
    """Only the first process writes files and shows progress."""
    return jax.process_index() == 0


def agree(*numbers: int) -> list[int]:
    """Return the largest of each number over all processes, every one of which must call this."""
    if not several():
        return list(numbers)
    return gathered(np.array(numbers, np.int32)).max(0).tolist()


@contextlib.contextmanager
def together() -> Iterator[None]:
    """If one process fails inside, fail in all, rather than leave them waiting for it."""
    try:
        yield
    except MachineLost:
        raise
    except Exception:
        agree(1)
        raise
    if agree(0) == [1]:
        raise TrainingError("another machine stopped with an error")


def gathered(array: np.ndarray) -> np.ndarray:
    """Return every process's array [processes, ...]. They must have one shape."""
    with _in_contact():
        return multihost_utils.process_allgather(array)


def from_first(array: np.ndarray) -> np.ndarray:
    with _in_contact():
        return multihost_utils.broadcast_one_to_all(array)


@contextlib.contextmanager
def _in_contact() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises a failed send as either.
        reason = str(error).partition("\n")[0]
        raise MachineLost(f"lost contact with another machine ({reason})") from error
