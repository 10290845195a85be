"""From the `info` dicts of simulators to arrays with fixed names and shapes."""

import numbers
from collections.abc import Mapping, Sequence

import numpy as np

from jaxgae.core.types import Info

# A larger array is a picture or the like, which every row of a rollout would copy.
_MOST_ENTRIES = 1000

Shapes = dict[str, tuple[int, ...]]


def numeric(info: Mapping[str, object]) -> dict[str, np.ndarray]:
    """Return copies of the entries that are numbers or arrays of them."""
    return {
        key: np.array(value, np.float32)
        for key, value in info.items()
        if isinstance(key, str)
        if isinstance(value, numbers.Real | np.bool_)
        or (
            isinstance(value, np.ndarray)
            and value.dtype.kind in "biuf"
            and value.size <= _MOST_ENTRIES
        )
    }


def stacked(infos: Sequence[Info | None], shapes: Shapes) -> dict[str, np.ndarray]:
    """Return float32 [len(infos), ...] for each key, with NaN where it is missing or misshapen."""
    arrays = {
        key: np.full((len(infos), *shape), np.nan, np.float32) for key, shape in shapes.items()
    }
    for index, info in enumerate(infos):
        for key, value in (info or {}).items():
            if value.shape == shapes.get(key):
                arrays[key][index] = value
    return arrays
