"""The one reader of action masks: from any form that users write to one flat array.

A simulator's worker reads masks too, so JAX is imported only by the functions that trace.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from types import ModuleType

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from jaxgae.core import spaces
from jaxgae.core.errors import ConfigError
from jaxgae.core.types import Action, Flags, FlatMask, Mask, Numbers, Observation

# For each byte, whether it is positive as an int8, the dtype of Gymnasium's masks.
_IS_POSITIVE = bytes(0 < byte < 128 for byte in range(256))
_INT8, _ONLY_FLAGS = np.dtype(np.int8), {bool}


class Branches:
    """Independent choices of unequal sizes, in groups of one size so that none needs padding."""

    def __init__(self, sizes: Sequence[int] | np.ndarray) -> None:
        self.sizes = np.asarray(sizes, int)
        firsts = self.sizes.cumsum() - self.sizes
        self._groups = [np.flatnonzero(self.sizes == size) for size in np.unique(self.sizes)]
        self._columns = [
            firsts[group, None] + np.arange(self.sizes[group[0]]) for group in self._groups
        ]

    def by_choice(self, flat: Numbers) -> list[Numbers]:
        """Split [..., all choices] into [..., branches, size] for each group."""
        if len(self._groups) == 1:
            return [flat.reshape(*flat.shape[:-1], *self._columns[0].shape)]
        return [flat[..., columns] for columns in self._columns]

    def by_branch(self, array: Numbers) -> list[Numbers]:
        """Split [..., all branches] into [..., branches] for each group."""
        return [array] if len(self._groups) == 1 else [array[..., group] for group in self._groups]

    def joined(self, parts: Sequence[Numbers]) -> Numbers:
        """Undo `by_branch`."""
        import jax.numpy as jnp

        if len(parts) == 1:
            return parts[0]
        return jnp.concatenate(parts, axis=-1)[..., np.concatenate(self._groups).argsort()]

    def allow_something(self, flat: FlatMask) -> Flags:
        """Return [...] whether a flat mask leaves every branch a choice."""
        found = True
        for group in self.by_choice(flat):
            found &= group.any(-1).all(-1)
        return found


def branch_sizes(space: Space) -> list[int]:
    """Return the number of choices of every discrete entry of an action. Joint ones are one."""
    found: list[int] = []
    for (leaf,) in spaces.leaves(space):
        if isinstance(leaf, Discrete):
            found.append(int(leaf.n))
        elif not isinstance(leaf, Box):
            sizes = spaces.categories(leaf)[0].tolist()
            found += [math.prod(sizes)] if isinstance(leaf, spaces.Joint) else sizes
    return found


def to_positions(leaf: spaces.Leaf, entries: Numbers) -> Numbers:
    """Turn a discrete action's entries [..., K] into each branch's choice, counted from 0."""
    sizes, starts = spaces.categories(leaf)
    if isinstance(leaf, spaces.Joint):
        return ((entries - starts) * _strides(sizes)).sum(-1, keepdims=True)
    return entries - starts


def to_entries(leaf: spaces.Leaf, positions: Numbers) -> Numbers:
    """Undo `to_positions`."""
    sizes, starts = spaces.categories(leaf)
    if isinstance(leaf, spaces.Joint):
        return positions // _strides(sizes) % sizes + starts
    return positions + starts


def with_joints(space: Space, mask: Mask, batch: tuple[int, ...]) -> Space:
    """Mark each MultiDiscrete whose mask has an axis for every entry, as [n, m] for pairs.

    A mask for MultiDiscrete([2, 2]) that has this shape is also a row for each entry, and stays so.
    """
    if isinstance(space, Dict) and isinstance(mask, Mapping):
        parts = {key: with_joints(part, mask.get(key), batch) for key, part in space.items()}
        return space if all(parts[key] is space[key] for key in parts) else Dict([*parts.items()])
    if isinstance(space, Tuple) and _has_parts(mask, len(space), batch):
        each = [with_joints(*pair, batch) for pair in zip(space, mask, strict=True)]
        return space if all(map(operator.is_, each, space)) else Tuple(each)
    if (
        type(space) is MultiDiscrete
        and space.nvec.prod() != space.nvec.sum()
        and _shape(mask) == (*batch, *space.nvec.ravel())
    ):
        return spaces.Joint(space.nvec, space.nvec.dtype.type, start=space.start)
    return space


def given_or_observed(mask: Mask, observation: Observation) -> Mask:
    if mask is None and isinstance(observation, Mapping):
        return observation.get("action_mask")
    return mask


def flatten(space: Space, mask: Mask, batch: tuple[int, ...], xp: ModuleType) -> FlatMask:
    """Return new booleans [*batch, all choices], made by `xp`: NumPy or `jax.numpy`.

    At any level of the space, a mask may be None, one flat array, or a mask for each part.
    """
    sizes = branch_sizes(space)
    if mask is None or not sizes:
        return xp.ones((*batch, sum(sizes)), bool)
    if isinstance(space, Dict) and isinstance(mask, Mapping):
        if unknown := mask.keys() - space.keys():
            raise ConfigError(f"action_mask has {list(unknown)}, which the action space lacks")
        parts = [flatten(space[key], mask.get(key), batch, xp) for key in sorted(space.keys())]
    elif isinstance(space, Tuple) and _has_parts(mask, len(space), batch):
        parts = [flatten(*pair, batch, xp) for pair in zip(space, mask, strict=True)]
    elif len(sizes) > 1 and _has_parts(mask, len(sizes), batch):
        parts = [_array(part, batch, size, xp) for part, size in zip(mask, sizes, strict=True)]
    else:
        return _array(mask, batch, sum(sizes), xp)
    return xp.concatenate(parts, axis=-1)


def flat_bytes(mask: Mask, choices: int) -> bytes | None:
    """Return the bytes of what `flatten` would give for one mask that is flat already, or None.

    Walking the space, or even a few calls of NumPy, would show beside a quick simulator's step.
    """
    if type(mask) is list and len(mask) == choices:
        if set(map(type, mask)) == _ONLY_FLAGS:
            return bytes(mask)
        try:
            mask = np.array(mask)
        except (TypeError, ValueError):
            return None
    if type(mask) is not np.ndarray or mask.shape != (choices,):
        return None
    if mask.dtype is _INT8:
        return mask.tobytes().translate(_IS_POSITIVE)
    return (mask > 0).tobytes() if mask.dtype.kind in "biuf" else None


def allows(space: Space, mask: Mask, action: Action) -> Flags:
    """Say whether one environment's mask allows every discrete entry of an action."""
    import jax.numpy as jnp

    space = with_joints(space, mask, ())
    chosen = [
        to_positions(leaf, jnp.ravel(jnp.asarray(part, int)))
        for leaf, part in spaces.leaves(space, action)
        if not isinstance(leaf, Box)
    ]
    if mask is None or not chosen:
        return jnp.bool_(True)
    firsts = np.cumsum([0, *branch_sizes(space)[:-1]])
    return flatten(space, mask, (), jnp)[firsts + jnp.concatenate(chosen)].all()


def first_allowed(space: Space, flat: FlatMask, batch: tuple[int, ...]) -> Action:
    """Return valid actions: each branch's first allowed choice, and numbers nearest 0."""
    sizes = branch_sizes(space)
    flat = np.ones((*batch, sum(sizes)), bool) if flat is None else flat
    branches = iter(np.split(flat, np.cumsum(sizes)[:-1], axis=-1))

    def choose(leaf: spaces.Leaf) -> np.ndarray:
        if isinstance(leaf, Box):
            return np.zeros(batch + leaf.shape, leaf.dtype).clip(leaf.low, leaf.high)
        chosen = [next(branches).argmax(-1) for _ in branch_sizes(leaf)]
        return to_entries(leaf, np.stack(chosen, axis=-1)).reshape(batch + leaf.shape)

    return spaces.map_leaves(choose, space)


def _strides(sizes: np.ndarray) -> np.ndarray:
    return sizes.prod() // sizes.cumprod()


def _shape(mask: Mask) -> tuple[int, ...] | None:
    """Rows may be traced. Those of unequal lengths have no shape."""
    if not isinstance(mask, list | tuple):
        return () if isinstance(mask, int | float) else np.shape(mask)
    shapes = set(map(_shape, mask))
    row = shapes.pop() if len(shapes) == 1 else None
    return None if row is None else (len(mask), *row)


def _has_parts(mask: Mask, count: int, batch: tuple[int, ...]) -> bool:
    # In a batch, a list is a list of rows.
    sequence = isinstance(mask, tuple) or (isinstance(mask, list) and not batch)
    return sequence and len(mask) == count and not any(isinstance(x, int | float) for x in mask)


def _array(mask: Mask, batch: tuple[int, ...], size: int, xp: ModuleType) -> FlatMask:
    if mask is None:
        return xp.ones((*batch, size), bool)
    try:
        # Not a cast, which would turn an additive mask such as [0, -inf] inside out.
        array = xp.asarray(mask) > 0
        if array.shape[: len(batch)] == batch and not isinstance(mask, Mapping):
            return array.reshape(*batch, size)
    except (TypeError, ValueError):
        pass
    rows = f" after the batch shape {batch}" if batch else ""
    raise ConfigError(
        f"action_mask needs one entry for each of {size} choices{rows}, "
        f"but is {'of shape ' + str(mask.shape) if hasattr(mask, 'shape') else mask}"
    )
