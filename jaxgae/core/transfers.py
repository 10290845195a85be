"""Calling a compiled function from Python with one transfer each way, however many the arrays."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import make_single_device_sharding

from jaxgae.core.programs import Program, identity_of
from jaxgae.core.types import Numbers, PyTree

# Nearly every array is of words already, so a device has little to convert.
_WORD = np.dtype(np.uint32)
_NEVER = np.zeros((), _WORD)

Shapes = tuple[tuple[tuple[int, ...], np.dtype], ...]


class Packing:
    """Where some arrays lie in one vector of words."""

    def __init__(self, shapes: Shapes) -> None:
        self._places, start = [], 0
        for shape, given in shapes:
            dtype = np.dtype(jax.dtypes.canonicalize_dtype(given))
            end = start + -(-math.prod(shape) * dtype.itemsize // _WORD.itemsize)
            self._places.append(_Place(shape, dtype, start, end))
            start = end
        self._words = start

    def pack(self, leaves: Sequence[Numbers]) -> np.ndarray:
        words = np.zeros(self._words, _WORD)
        for view, leaf in zip(self.unpack(words), leaves, strict=True):
            view[...] = leaf
        return words

    def unpack(self, words: np.ndarray) -> list[np.ndarray]:
        """Return views."""
        size = _WORD.itemsize
        return [np.ndarray(shape, dtype, words, size * at) for shape, dtype, at, _ in self._places]

    def pack_traced(self, leaves: Sequence[jax.Array]) -> jax.Array:
        def as_words(leaf: jax.Array) -> jax.Array:
            spare = -leaf.nbytes % _WORD.itemsize // leaf.dtype.itemsize
            return jnp.pad(leaf.ravel(), (0, spare)).view(_WORD)

        return jnp.concatenate([as_words(leaf) for leaf in leaves if leaf.size])

    def unpack_traced(self, words: jax.Array) -> list[jax.Array]:
        return [
            words[start:end].view(dtype)[: math.prod(shape)].reshape(shape)
            for shape, dtype, start, end in self._places
        ]


class _Place(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    start: int
    end: int


def shapes_in(leaves: Sequence[Numbers]) -> Shapes:
    return tuple([(leaf.shape, leaf.dtype) for leaf in leaves])


class PackedProgram:
    """A `Program` of `function(resident, *arguments)` that takes and returns NumPy arrays.

    `resident` is what stays on the device from call to call. The arguments' shapes must decide
    those of the result.
    """

    def __init__(
        self, function: Callable, *reads: Hashable, device: jax.Device | None = None
    ) -> None:
        self._function = function
        self._identity = identity_of(function.__code__, *reads)
        self._sharding = device and make_single_device_sharding(device)
        self._calls: dict[tuple, _Call] = {}
        on_cpu = (device.platform if device else jax.default_backend()) == "cpu"
        self._would_hand_over = on_cpu and jax.config.values["jax_cpu_enable_async_dispatch"]

    def __call__(self, resident: PyTree, *arguments: PyTree) -> PyTree:
        call, words = self._packed(resident, arguments)
        return call.returned.unflatten(call.run(resident, words))

    def by_rows(self, resident: PyTree, *arguments: PyTree) -> Callable[[list[tuple]], list]:
        """Return a function that replaces rows of these arguments [B], and runs the whole batch.

        It takes a list of `(slice, *new rows of the arguments)`, and gives each one's results.
        """
        call, words = self._packed(resident, arguments)
        views = call.going.unpack(words)[1:]

        def run(changes: list[tuple]) -> list[PyTree]:
            for rows, *given in changes:
                for view, leaf in zip(views, jax.tree.leaves(given), strict=True):
                    view[rows] = leaf
            results = call.run(resident, words) if changes else []
            return [call.returned.unflatten([x[rows] for x in results]) for rows, *_ in changes]

        return run

    def _packed(self, resident: PyTree, arguments: tuple) -> tuple["_Call", np.ndarray]:
        leaves, structure = jax.tree.flatten((_NEVER, *arguments))
        leaves = list(map(np.asarray, leaves))
        kind = structure, shapes_in(leaves)
        if (call := self._calls.get(kind)) is None:
            call = self._calls[kind] = self._compiled(resident, *kind)
        return call, call.going.pack(leaves)

    def _compiled(self, resident: PyTree, structure: PyTree, shapes: Shapes) -> "_Call":
        going, function, stays = Packing(shapes), self._function, self._would_hand_over

        def packed(resident: PyTree, words: jax.Array) -> tuple[jax.Array, _Layout]:
            never, *arguments = structure.unflatten(going.unpack_traced(words))
            result = function(resident, *arguments)
            leaves, returned = jax.tree.flatten(jax.tree.map(jnp.asarray, result))
            layout = _Layout(returned, shapes_in(leaves))
            words = Packing(layout.shapes).pack_traced(leaves)
            return _in_calling_thread(words, never) if stays else words, layout

        reads = self._identity, structure, shapes, stays
        program = Program(packed, *reads, out_shardings=self._sharding)
        example = resident, going.pack([0] * len(shapes))
        layout, fixed = program.trace(*example).out_info[1], program.at(*example)
        coming = Packing(layout.shapes)

        def run(resident: PyTree, words: np.ndarray) -> list[np.ndarray]:
            return coming.unpack(np.asarray(fixed(resident, words)[0]))

        return _Call(going, run, layout.structure)


class _Call(NamedTuple):
    """A program for arguments of one structure and shapes."""

    going: Packing
    run: Callable[[PyTree, np.ndarray], list[np.ndarray]]
    returned: PyTree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Layout:
    """Part of a result's tree, since a program that is reused does not run its Python again."""

    structure: PyTree
    shapes: Shapes


def on_device(tree: PyTree) -> PyTree:
    """Move what is still in NumPy, such as a stored policy's weights."""
    return jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, tree)


def host() -> jax.Device | None:
    """Return this machine's CPU, unless JAX was started without it."""
    with contextlib.suppress(RuntimeError):
        return jax.local_devices(backend="cpu")[0]
    return None


def _in_calling_thread(words: jax.Array, never: jax.Array) -> jax.Array:
    """Return `words` from a program that has a callback, although it never makes the call.

    JAX runs such a program on a CPU at once. It hands any other to a thread, and on a busy machine
    waking that takes several times as long as a small policy does.
    """
    return jax.lax.cond(never, lambda: jax.pure_callback(np.asarray, words, words), lambda: words)
