"""Calling a compiled function from Python with one transfer each way, however many the arrays."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import make_single_device_sharding

from jaxgae.core.programs import Program, identity_of
from jaxgae.core.types import Numbers, PyTree

_POLL_SECONDS = 2e-4
# Nearly every array is of words already, so a device has little to convert.
_WORD = np.dtype(np.uint32)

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
        self._calls: dict[tuple, Callable] = {}

    def __call__(self, resident: PyTree, *arguments: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(arguments)
        leaves = list(map(np.asarray, leaves))
        kind = structure, shapes_in(leaves)
        if (call := self._calls.get(kind)) is None:
            call = self._calls[kind] = self._compiled(resident, *kind)
        return call(resident, leaves)

    def _compiled(self, resident: PyTree, structure: PyTree, shapes: Shapes) -> Callable:
        going, function = Packing(shapes), self._function

        def packed(resident: PyTree, words: jax.Array) -> tuple[jax.Array, _Layout]:
            result = function(resident, *structure.unflatten(going.unpack_traced(words)))
            leaves, returned = jax.tree.flatten(jax.tree.map(jnp.asarray, result))
            layout = _Layout(returned, shapes_in(leaves))
            return Packing(layout.shapes).pack_traced(leaves), layout

        program = Program(packed, self._identity, structure, shapes, out_shardings=self._sharding)
        example = resident, going.pack([0] * len(shapes))
        layout, fixed = program.trace(*example).out_info[1], program.at(*example)
        coming = Packing(layout.shapes)

        def call(resident: PyTree, leaves: list[Numbers]) -> PyTree:
            words = _fetched(fixed(resident, going.pack(leaves))[0])
            return layout.structure.unflatten(coming.unpack(words))

        return call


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


def _fetched(array: Numbers) -> np.ndarray:
    # Stay awake for a moment: waking a thread takes longer than a small policy does.
    deadline = time.perf_counter() + _POLL_SECONDS
    while not array.is_ready() and time.perf_counter() < deadline:
        pass
    return np.asarray(array)
