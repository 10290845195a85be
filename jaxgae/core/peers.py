"""Passing arrays among the processes of a `jax.distributed` run, all of which must take part."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils


class MachineLost(ConnectionError):
    """Not a TrainingError, since no seed is to blame and the run can be resumed."""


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
