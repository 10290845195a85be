"""Gymnasium's Sequence and Graph, as a Dict of arrays with a fixed number of rows."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Graph, MultiBinary, MultiDiscrete, Sequence, Tuple

from jaxgae.core import spaces
from jaxgae.core.errors import ConfigError
from jaxgae.core.spaces import PaddedGraph, PaddedSequence, PaddedStack
from jaxgae.core.types import Numbers, Observation

Limit = int | Mapping[str, int] | None


class Limits(NamedTuple):
    """The most items or nodes, and edges: one number for all parts, or one by dotted path."""

    max_items: Limit = None
    max_edges: Limit = None


class TooLarge(ValueError):
    """A sequence or a graph has more rows than its padded space."""


def parts(space: Space, kinds: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the outermost parts of these classes, each with its dotted path."""
    if isinstance(space, kinds):
        yield path, space
    elif isinstance(space, Dict | Tuple):
        for key, part in space.items() if isinstance(space, Dict) else enumerate(space):
            yield from parts(part, kinds, spaces.inside(path, key))


def is_ragged(space: Space) -> bool:
    return any(parts(space, Sequence | Graph))


def rebuilt(space: Space, change: Callable[[str, Space], Space | None], path: str = "") -> Space:
    """Replace each part for which `change` gives a space. Containers keep their class."""
    if (changed := change(path, space)) is not None:
        return changed
    if isinstance(space, Dict):
        each = [
            (key, rebuilt(part, change, spaces.inside(path, key))) for key, part in space.items()
        ]
        return type(space)(each)
    if isinstance(space, Tuple):
        return Tuple(
            [rebuilt(part, change, spaces.inside(path, i)) for i, part in enumerate(space)]
        )
    return space


def repeated(leaf: spaces.Leaf, count: int) -> spaces.Leaf:
    """Return the space of `count` rows of `leaf`, in which a row of a Box may be zeros."""
    shape = (count, *leaf.shape)
    if isinstance(leaf, Box):
        low, high = np.minimum(leaf.low, 0), np.maximum(leaf.high, 0)
        low, high = (np.broadcast_to(bound.astype(leaf.dtype), shape) for bound in (low, high))
        return Box(low, high, dtype=low.dtype.type)
    if isinstance(leaf, MultiBinary):
        return MultiBinary(shape)
    sizes, starts = (np.broadcast_to(x.reshape(leaf.shape), shape) for x in spaces.categories(leaf))
    return MultiDiscrete(sizes, start=starts)


def padded_space(space: Space, limits: Limits) -> Space:
    def size(name: str, path: str, kind: Space, may_be_empty: bool = False) -> int:
        given = getattr(limits, name)
        count = given.get(path or "observation") if isinstance(given, Mapping) else given
        if count is not None or may_be_empty:
            return count or 1  # A graph without edges has a row for one, which is never linked.
        raise ConfigError(
            f"{spaces.part(path)} is a {type(kind).__name__}: set env.{name} to the most "
            f"{name.removeprefix('max_')} that it can have"
        )

    def rows(row: Space, count: int) -> Space:
        spaces.leaves(row)  # This refuses a sequence of sequences.
        return rebuilt(
            row, lambda _, x: None if isinstance(x, Dict | Tuple) else repeated(x, count)
        )

    def change(path: str, part: Space) -> Space | None:
        if not isinstance(part, Sequence | Graph):
            return None
        count = size("max_items", path, part)
        if isinstance(part, Sequence):
            kind = PaddedStack if part.stack else PaddedSequence
            return kind({"items": rows(part.feature_space, count), "present": _flags(count)})
        most = size("max_edges", path, part, may_be_empty=part.edge_space is None)
        return PaddedGraph(
            {"nodes": rows(part.node_space, count), "present": _flags(count)}
            | {"links": Box(0, np.inf, (most, 2)), "linked": _flags(most)}
            | ({} if part.edge_space is None else {"edges": rows(part.edge_space, most)})
        )

    return rebuilt(space, change) if is_ragged(space) else space


def padded(space: Any, value: Observation, path: str = "", grow: bool = False) -> Observation:
    """Pad one observation, unless that is done. With `grow`, a larger part keeps all its rows."""
    if value is None or not any(parts(space, PaddedSequence | PaddedGraph)):
        return value
    if not isinstance(space, PaddedSequence | PaddedGraph):
        each = value.items() if isinstance(value, Mapping) else enumerate(value)
        inner: dict = space.spaces if isinstance(space, Dict) else dict(enumerate(space))
        found = {
            key: padded(inner[key], part, spaces.inside(path, key), grow) if key in inner else part
            for key, part in each
        }
        return found if isinstance(space, Dict) else tuple(found.values())
    if isinstance(value, Mapping) and value.keys() == space.keys():
        return value

    def fill(flag: str, what: str, **given: Numbers) -> dict[str, Numbers]:
        counts = {len(x) for key in given for _, x in spaces.leaves(space[key], given[key])}
        if len(counts) > 1:
            raise ValueError(f"the arrays for the {what} of {spaces.part(path)} differ in length")
        count, most = counts.pop(), spaces.leaves(space[flag])[0][0].shape[0]
        if count > most and not grow:
            key = "max_edges" if what == "edges" else "max_items"
            raise TooLarge(f"{count} {what} in {spaces.part(path)}, but env.{key} is {most}")
        given[flag] = np.ones(count)
        return {
            key: spaces.map_leaves(
                lambda leaf, x: _filled(leaf, x, max(count, most)), space[key], x
            )
            for key, x in given.items()
        }

    if isinstance(space, PaddedSequence):
        if not isinstance(space, PaddedStack):
            value = spaces.map_leaves(lambda _, *rows: rows, space["items"], *value)
        return fill("present", "items", items=value)
    nodes, edges, links = value
    links = np.reshape([] if links is None else links, (-1, 2))
    if ((links < 0) | (links >= len(nodes))).any():
        raise ValueError(f"an edge of {spaces.part(path)} links a node that is not among its nodes")
    along = {"edges": [] if edges is None else edges} if "edges" in space.spaces else {}
    return fill("present", "nodes", nodes=nodes) | fill("linked", "edges", links=links, **along)


def _flags(count: int) -> Box:
    return Box(0, 1, (count,), np.int8)


def _filled(leaf: spaces.Leaf, rows: Numbers, size: int) -> np.ndarray:
    blank = leaf.start[0] if isinstance(leaf, MultiDiscrete) else 0
    whole = np.full((size, *leaf.shape[1:]), blank, leaf.dtype)
    whole[: len(rows)] = np.reshape(rows, (len(rows), *leaf.shape[1:]))
    return whole
