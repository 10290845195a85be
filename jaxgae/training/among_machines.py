"""Sharing a batch of simulators among machines: each steps its own rows, and all get every row."""

import contextlib
import json
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxgae.core.errors import ConfigError, TrainingError
from jaxgae.core.records import is_key
from jaxgae.core.types import Heads, Numbers, PyTree, Tree
from jaxgae.envs.crossing import Packing, shapes_in
from jaxgae.envs.simulators.sharing import Sharing
from jaxgae.training import machines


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
        each = zip(*map(packing.unpack, machines.gathered(words)), strict=True)
        return _refilled(tree, (np.concatenate(own, axis) for own in each))

    def as_on_first(self, tree: Tree) -> Tree:
        packing, words = _packed(tree)
        return _refilled(tree, iter(jax.device_put(packing.unpack(machines.from_first(words)))))

    def told(self, news: PyTree) -> list[PyTree]:
        text = b"" if news is None else json.dumps(news).encode()
        if not (longest := machines.gathered(np.array([len(text)], np.int32)).max()):
            return [None] * self.machines
        texts = machines.gathered(np.frombuffer(text.ljust(longest), np.uint8))
        return [json.loads(own.tobytes().strip() or "null") for own in texts]

    def narrowed(self, explore: Partial | None) -> Partial | None:
        return explore and Partial(self._explore_own, explore)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except machines.MachineLost:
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
