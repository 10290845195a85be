"""Action masks, from any of the forms that users write to one flat array."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple

from jaxgae import spaces
from jaxgae.errors import ConfigError
from jaxgae.records import PyTree


def branch_sizes(space: Space) -> list[int]:
    """Return the number of choices of every discrete entry of an action."""
    discrete = [leaf for (leaf,) in spaces.leaves(space) if not isinstance(leaf, Box)]
    return [size for leaf in discrete for size in spaces.categories(leaf)[0].tolist()]


def given_or_observed(mask: PyTree, observation: PyTree) -> PyTree:
    if mask is None and isinstance(observation, Mapping):
        return observation.get("action_mask")
    return mask


def flatten(space: Space, mask: PyTree, batch: tuple[int, ...], xp: ModuleType) -> Any:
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


def _has_parts(mask: PyTree, count: int, batch: tuple[int, ...]) -> bool:
    # In a batch, a list is a list of rows.
    sequence = isinstance(mask, tuple) or (isinstance(mask, list) and not batch)
    return sequence and len(mask) == count and not any(isinstance(x, int | float) for x in mask)


def _array(mask: PyTree, batch: tuple[int, ...], size: int, xp: ModuleType) -> Any:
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
