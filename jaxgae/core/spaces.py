"""Walking Gymnasium spaces as trees, checking values against them, and storing them as JSON."""

from collections.abc import Callable, Hashable, Iterable
from typing import Annotated, Any, TypeAlias

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, Sequence, Tuple

from jaxgae.core.errors import ConfigError
from jaxgae.core.types import Action, Flags, Numbers, PyTree

Leaf: TypeAlias = Annotated[Any, "a Box, Discrete, MultiDiscrete or MultiBinary"]

# Test for these first: Dict and Tuple are abstract collections, which `isinstance` is slow on.
_LEAF_SPACES = Box, Discrete, MultiDiscrete, MultiBinary
_FEWEST_ACTIONS = 64


class Joint(MultiDiscrete):
    """An action whose entries are chosen together, as its mask has a flag for each combination."""

    def __repr__(self) -> str:
        return f"{super().__repr__()} under a joint mask"


class PaddedSequence(Dict):
    """A Sequence that comes as a tuple, as the rows of "items" and the flags "present"."""


class PaddedStack(PaddedSequence):
    """The same for a Sequence that comes stacked."""


class PaddedGraph(Dict):
    """A Graph as "nodes" and "present", and for its edges "links", "linked" and any "edges"."""


_DICTS = {kind.__name__: kind for kind in (Dict, PaddedSequence, PaddedStack, PaddedGraph)}


def map_leaves(function: Callable[..., Any], space: Space, *trees: PyTree) -> PyTree:
    """Apply `function(leaf_space, *leaf_values)` through Dict and Tuple spaces.

    Dict keys are visited in sorted order, so the order in which they were written never matters.
    A tree that is None is None at every leaf.
    """
    if isinstance(space, _LEAF_SPACES):
        return function(space, *trees)

    def child(subspace: Space, key: Any) -> PyTree:
        return map_leaves(function, subspace, *(_child(tree, key) for tree in trees))

    if isinstance(space, Dict):
        return {key: child(space[key], key) for key in sorted(space.spaces)}
    if isinstance(space, Tuple):
        return tuple(child(subspace, index) for index, subspace in enumerate(space.spaces))
    if isinstance(space, Sequence | Graph):
        raise ConfigError(
            f"a {type(space).__name__} can only be observed, outside any other Sequence, and from "
            "a Gymnasium, PettingZoo or SimPy environment that is not a ready-made vector"
        )
    raise ConfigError(
        f"{type(space).__name__} spaces are not supported: use Box, Discrete, MultiDiscrete, "
        "MultiBinary, or a Dict or Tuple of those"
    )


def _child(tree: PyTree, key: Any) -> PyTree:
    try:
        return None if tree is None else tree[key]
    except (KeyError, IndexError, TypeError):
        if isinstance(key, str) and key in getattr(tree, "_fields", getattr(tree, "__dict__", ())):
            return getattr(tree, key)  # A named tuple or a record stands for a dict.
        raise ConfigError(f"the space has a part {key!r}, which the given value lacks") from None


def leaves(space: Space, *trees: PyTree) -> list[tuple[Any, ...]]:
    """List `(leaf_space, *leaf_values)` in the order of `map_leaves`."""
    found: list[tuple[Any, ...]] = []
    map_leaves(lambda *leaf: found.append(leaf), space, *trees)
    return found


def named_leaves(space: Space, name: str = "") -> list[tuple[str, Leaf]]:
    """List each leaf with its dotted path, in the order of `map_leaves`."""
    if not isinstance(space, Dict | Tuple):
        return [(name, space)]
    parts: dict = space.spaces if isinstance(space, Dict) else dict(enumerate(space.spaces))
    return [leaf for key in sorted(parts) for leaf in named_leaves(parts[key], inside(name, key))]


def inside(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def under(key: str, names: Iterable[str]) -> list[str]:
    """Return the dotted paths that are `key` or lie inside it. "observation" may be the whole."""
    names = list(names)
    found = [name for name in names if name == key or name.startswith(f"{key}.")]
    return found or (names if key == "observation" else [])


def part(name: str, whole: str = "observation") -> str:
    """Refer to a leaf in a message."""
    return f"the {whole}'s part {name!r}" if name else f"the {whole}"


def categories(space: Discrete | MultiDiscrete | MultiBinary) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of choices and the first choice of each entry, both flat."""
    if isinstance(space, MultiBinary):
        return np.full(space.shape, 2).ravel(), np.zeros(space.shape, int).ravel()
    sizes = space.n if isinstance(space, Discrete) else space.nvec
    return np.ravel(sizes).astype(int), np.ravel(space.start).astype(int)


def bounds(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """Return the least and the greatest value of each entry, in the leaf's shape."""
    if isinstance(leaf, Box):
        return leaf.low, leaf.high
    sizes, starts = (each.reshape(leaf.shape) for each in categories(leaf))
    return starts, np.asarray(starts + sizes - 1)


def outside(values: Numbers, low: Numbers, high: Numbers, whole: bool = False) -> Flags:
    """Flag the values that pass their `bounds` or, with `whole`, are not whole numbers.

    They may be Python numbers, NumPy arrays or traced. NaN passes no bound, and is not whole.
    """
    beyond = (values < low) | (values > high)
    return beyond | (values % 1 != 0) if whole else beyond


def batch_of(leaf: Leaf, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the axes that an array has in front of its space's."""
    split = len(shape) - len(leaf.shape)
    if split < 0 or shape[split:] != leaf.shape:
        raise ConfigError(f"an array has shape {shape}, but its space is {leaf}")
    return shape[:split]


def observed_dtype(leaf: Leaf) -> np.dtype:
    """Return the dtype in which a rollout keeps an observation: bytes stay, the rest is 32 bits."""
    if leaf.dtype.itemsize == 1:
        return leaf.dtype
    return np.dtype(np.float32 if isinstance(leaf, Box) else np.int32)


def to_host(leaf: Leaf, action: Numbers) -> np.ndarray:
    """Return an action in its space's dtype. A float32 bound may lie outside a float64 one."""
    action = np.array(action, leaf.dtype)
    return action.clip(leaf.low, leaf.high) if leaf.dtype == np.float64 else action


def unstack(space: Space, action: Action) -> list[Action]:
    """Split a batched action along its first axis, in the space's own dtypes."""
    if isinstance(space, _LEAF_SPACES):
        return list(to_host(space, action))
    if isinstance(space, Dict):
        parts = [unstack(part, action[key]) for key, part in space.items()]
        return [dict(zip(space.keys(), row, strict=True)) for row in zip(*parts, strict=True)]
    assert isinstance(space, Tuple)
    return list(zip(*map(unstack, space.spaces, action), strict=True))


def identity(space: Space) -> Hashable:
    """Return a value that is equal only for equal spaces. Gymnasium's own `==` has a tolerance."""
    if isinstance(space, Dict):
        return type(space), *((key, identity(space[key])) for key in sorted(space.spaces))
    if isinstance(space, Tuple):
        return type(space), *map(identity, space.spaces)
    if isinstance(space, Box):
        arrays: Iterable = space.low, space.high, space.bounded_below, space.bounded_above
    else:
        assert isinstance(space, Discrete | MultiDiscrete | MultiBinary)
        arrays = categories(space)
    return (
        type(space).__name__,
        space.shape,
        str(space.dtype),
        *(array.tobytes() for array in arrays),
    )


def interchangeable(first: Space, second: Space) -> bool:
    """Whether two spaces have the same tree, shapes and choices. Bounds may differ."""

    def layout(leaf: Leaf) -> tuple:
        choices = None if isinstance(leaf, Box) else np.array(categories(leaf)).tolist()
        return leaf.shape, choices, isinstance(leaf, Joint)

    return bool(map_leaves(layout, first) == map_leaves(layout, second))


def first_difference(old: Space, new: Space, whole: str, may_widen: bool = False) -> str | None:
    """Say where two interchangeable spaces differ in bounds or in being whole, if they do."""
    for (name, first), (_, second) in zip(named_leaves(old), named_leaves(new), strict=True):
        if not isinstance(first, Box):
            continue
        before, now = (np.array(bounds(box), float) for box in (first, second))
        fits = np.allclose(before, before.clip(*now) if may_widen else now, rtol=1e-6, atol=0)
        is_whole, stays_whole = (box.low.dtype.kind != "f" for box in (first, second))
        if not (fits and (is_whole == stays_whole or (may_widen and is_whole))):
            return f"{part(name, whole)} had the space {first}, and now has {second}"
    return None


def is_coarse(low: np.ndarray, high: np.ndarray, values: int) -> np.ndarray:
    """Flag the intervals that have a width, but hold fewer than that many values of float32."""
    with np.errstate(over="ignore", invalid="ignore"):
        return (low < high) & (high - low < values * np.spacing(np.float32(abs(high))))


def check_resolution(actions: Space) -> None:
    for name, leaf in named_leaves(actions):
        if leaf.dtype == np.float64 and is_coarse(leaf.low, leaf.high, _FEWEST_ACTIONS).any():
            raise ConfigError(
                f"{part(name, 'action')} is computed in float32, which has few values inside "
                f"{leaf}: start the space at 0, and let the environment add the offset"
            )


def to_json(space: Space) -> dict[str, Any]:
    """Describe a space in plain data. Bounds are text, because JSON has no infinity."""
    if isinstance(space, Dict):
        name = type(space).__name__ if type(space) in _DICTS.values() else "Dict"
        return {"type": name, "items": [[key, to_json(item)] for key, item in space.items()]}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "items": [to_json(item) for item in space.spaces]}
    common = {"shape": list(space.shape or ()), "dtype": str(space.dtype)}
    if isinstance(space, Box):
        low = _bound(np.where(space.bounded_below, space.low, -np.inf))
        high = _bound(np.where(space.bounded_above, space.high, np.inf))
        return {"type": "Box", "low": low, "high": high, **common}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", **common}
    assert isinstance(space, Discrete | MultiDiscrete)
    sizes, starts = categories(space)
    kind = "Discrete" if isinstance(space, Discrete) else "MultiDiscrete"
    kind = "Joint" if isinstance(space, Joint) else kind
    return {"type": kind, "sizes": sizes.tolist(), "starts": starts.tolist(), **common}


def _bound(bound: np.ndarray) -> list[str]:
    flat = bound.ravel().astype(np.float64)
    return [repr(value) for value in (flat[:1] if (flat == flat[:1]).all() else flat).tolist()]


def from_json(data: dict[str, Any]) -> Space:
    """Rebuild the space that `to_json` described."""
    kind = data["type"]
    if kind in _DICTS:
        parts: Any = {
            tuple(k) if isinstance(k, list) else k: from_json(v) for k, v in data["items"]
        }
        return _DICTS[kind](parts)
    if kind == "Tuple":
        return Tuple([from_json(item) for item in data["items"]])
    if kind == "Discrete":
        space: Space = Discrete(data["sizes"][0], start=data["starts"][0])
        space.dtype = np.dtype(data["dtype"])  # Only later versions of Gymnasium take an argument.
        return space
    shape, dtype = tuple(data["shape"]), np.dtype(data["dtype"]).type
    if kind == "MultiBinary":
        return MultiBinary(shape[0] if len(shape) == 1 else shape)
    if kind in ("MultiDiscrete", "Joint"):
        sizes, starts = (np.reshape(data[name], shape) for name in ("sizes", "starts"))
        return (Joint if kind == "Joint" else MultiDiscrete)(sizes, dtype=dtype, start=starts)
    low, high = (np.resize(np.array(data[name], float), shape) for name in ("low", "high"))
    box = Box(_cast(low, dtype), _cast(high, dtype), shape, dtype)
    # Gymnasium cannot take infinities in an array for int64.
    box.bounded_below, box.bounded_above = np.asarray(low > -np.inf), np.asarray(high < np.inf)
    return box


def _cast(bound: np.ndarray, dtype: type) -> np.ndarray:
    if np.issubdtype(dtype, np.integer):
        # The largest int64 rounds up on its way through float64.
        limits = np.iinfo(dtype)
        bound = np.clip(bound, limits.min, min(limits.max, np.nextafter(2.0**63, 0)))
    return np.asarray(bound).astype(dtype)
