"""Keeping the processes of a `jax.distributed` run in step, and sharing simulators among them."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jaxgae.core.errors import ConfigError, TrainingError
from jaxgae.core.records import is_key
from jaxgae.core.transfers import Packing, shapes_in
from jaxgae.core.types import Heads, Numbers, PyTree, Tree
from jaxgae.envs.driver import Sharing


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


class AmongMachines(Sharing):
    """All the processes of `jax.distributed` must make the same calls."""

    def __init__(self) -> None:
        self.machines, self._index = jax.process_count(), jax.process_index()

    def own(self, tree: Tree, axis: int = 0) -> Tree:
        return jax.tree.map(
            lambda x: np.split(np.asarray(x), self.machines, axis)[self._index], tree
        )

    def joined(self, tree: Tree, axis: int = 0) -> Tree:
        packing, words = _packed(tree)
        each = zip(*map(packing.unpack, gathered(words)), strict=True)
        return _refilled(tree, (np.concatenate(own, axis) for own in each))

    def as_on_first(self, tree: Tree) -> Tree:
        packing, words = _packed(tree)
        return _refilled(tree, iter(jax.device_put(packing.unpack(from_first(words)))))

    def told(self, news: PyTree) -> list[PyTree]:
        text = b"" if news is None else json.dumps(news).encode()
        if not (longest := gathered(np.array([len(text)], np.int32)).max()):
            return [None] * self.machines
        texts = gathered(np.frombuffer(text.ljust(longest), np.uint8))
        return [json.loads(own.tobytes().strip() or "null") for own in texts]

    def narrowed(self, explore: Callable[[Heads], Heads]) -> Callable[[Heads], Heads]:
        return functools.partial(self._explore_own, explore)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except MachineLost:
            raise
        except (Exception, SystemExit) as error:
            ours = isinstance(error, ConfigError | TrainingError)
            self._compare([isinstance(error, ConfigError), str(error) if ours else repr(error)])
            raise
        self._compare(None)

    def _compare(self, failure: list | None) -> None:
        """Raise the first machine's failure, unless all have fared alike."""
        failures = self.told(failure)
        if any(other != failure for other in failures):
            index, (refused, reason) = next((i, own) for i, own in enumerate(failures) if own)
            raise (ConfigError if refused else TrainingError)(f"on machine {index}, {reason}")

    def _explore_own(self, explore: Callable[[Heads], Heads], policy: Heads) -> Heads:
        whole = explore(jax.tree.map(lambda x: jnp.concatenate([x] * self.machines), policy))
        return jax.tree.map(lambda x: jnp.split(x, self.machines)[self._index], whole)


def _travels(leaf: Numbers) -> bool:
    """Keys, and a record's defaults, are the same everywhere."""
    return hasattr(leaf, "dtype") and not is_key(leaf)


def _packed(tree: PyTree) -> tuple[Packing, np.ndarray]:
    leaves = [*filter(_travels, jax.tree.leaves(tree))]
    packing = Packing(shapes_in(leaves))
    return packing, packing.pack(leaves)


def _refilled(tree: Tree, arrays: Iterator[Numbers]) -> Tree:
    return jax.tree.map(lambda leaf: next(arrays) if _travels(leaf) else leaf, tree)
