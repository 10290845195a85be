"""From the `info` dicts of simulators to arrays with fixed names and shapes."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence

import numpy as np

from jaxgae.core.types import Info

# A larger array is a picture or the like, which every row of a rollout would copy.
_MOST_ENTRIES = 1000

Shapes = dict[str, tuple[int, ...]]


# Not None, which an `info` may hold.
MISSING = object()


@dataclasses.dataclass(frozen=True)
class Kept:
    """What to pass on of each `info`: the `named` keys, and perhaps all its other numbers.

    Those that are `summed` will be added up over steps.
    """

    named: tuple[str, ...] = ()
    everything: bool = False
    summed: frozenset[str] = frozenset()

    def including(self, keys: Sequence[str], summed: Sequence[str] = ()) -> "Kept":
        """No keys stand for all."""
        named = tuple(dict.fromkeys((*self.named, *keys)))
        return Kept(named, self.everything or not keys, self.summed.union(summed))


def look_up(info: object, key: str) -> object:
    """Return an entry, or MISSING. A dotted key that is not there reaches into nested dicts."""
    if type(info) is not dict and not isinstance(info, Mapping):
        return MISSING
    if key in info:
        return info[key]
    outer, dot, inner = key.partition(".")
    return look_up(info.get(outer), inner) if dot else MISSING


def one_number(value: object) -> float | None:
    """Return a number, a flag or an array of one entry as a float, and anything else as None."""
    if isinstance(value, float | int | numbers.Real):
        return float(value)
    if not hasattr(value, "dtype"):
        return None
    array = np.asarray(value)
    return float(array.item()) if array.size == 1 and np.can_cast(array.dtype, float) else None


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
            if getattr(value, "shape", ()) == shapes.get(key):
                arrays[key][index] = value
    return arrays
