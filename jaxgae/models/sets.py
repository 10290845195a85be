"""Parts of an observation whose rows are interchangeable: naming, finding and encoding them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from jaxgae.core import padding, spaces
from jaxgae.core.errors import ConfigError, nearest
from jaxgae.core.records import select
from jaxgae.core.types import Features, Flags, Numbers, Observation, Statistics
from jaxgae.models.architecture import Architecture
from jaxgae.models.encoder import Encoder, Encoders

Sets = tuple[tuple[str, ...], ...]
ByPath = dict[str, Numbers]

_PADDED = spaces.PaddedSequence | spaces.PaddedGraph
_OTHERS = "others"


@dataclasses.dataclass(frozen=True)
class Table:
    """Leaves, by dotted path, that have a row for each item.

    Attributes:
        flag: The leaf that says which rows are real. Without one, a row of zeros is padding.
        links, nodes: For a graph's edges, the leaf of their ends, and the table of the nodes.
    """

    paths: tuple[str, ...]
    flag: str | None = None
    links: str = ""
    nodes: int | None = None

    @property
    def leaves(self) -> tuple[str, ...]:
        return (*self.paths, self.links) if self.links else self.paths

    def real(self, space: Space, seen: ByPath) -> jax.Array:
        """Return [B, N] which rows are not padding. All batch axes merge into B."""
        leaves = dict(spaces.named_leaves(space))
        count = leaves[self.paths[0]].shape[0]
        columns = [
            seen[path].reshape(-1, count, math.prod(leaves[path].shape[1:])) != 0
            for path in ([self.flag] if self.flag is not None else self.paths)
        ]
        return jnp.concatenate(columns, axis=-1).any(-1)

    def joined(self, encoded: ByPath) -> jax.Array:
        """Return [B, N, F]."""
        return jnp.concatenate([encoded[path] for path in self.paths], axis=-1)


class SetEncoder(Encoders):
    """An `Encoder` for the rows of each table, and one for all other parts."""

    def __init__(self, space: Space, architecture: Architecture) -> None:
        self._space, self._choose_from = space, architecture.choose_from
        self.layouts = Encoder(space, architecture).layouts
        self._tables = {f"set_{i}": table for i, table in enumerate(tables_of(space, architecture))}
        self._links = [table.links for table in self._tables.values() if table.links]
        leaves = dict(spaces.named_leaves(space))
        layouts = dict(zip(leaves, self.layouts, strict=True))
        self._parts = {
            name: {path: row_space(leaves[path]) for path in table.paths}
            for name, table in self._tables.items()
        }
        in_rows = [path for parts in self._parts.values() for path in parts]
        apart = {*in_rows, *self._links, *observed_mask(space, architecture)}
        self._parts[_OTHERS] = {path: leaf for path, leaf in leaves.items() if path not in apart}

        def encoder(parts: dict[str, spaces.Leaf]) -> Encoder:
            images = tuple("flat" if path in apart else layouts[path] for path in sorted(parts))
            return Encoder(Dict(parts), dataclasses.replace(architecture, images=images))

        self._encoders = {name: encoder(parts) for name, parts in self._parts.items()}

    def real_rows(self, seen: Observation) -> tuple[jax.Array, ...]:
        """Return [B, N] for each table. All batch axes merge into B."""
        return tuple(
            table.real(self._space, by_path(self._space, seen)) for table in self._tables.values()
        )

    def __call__(self, statistics: Statistics, seen: Observation) -> Observation:
        """A leaf of a table becomes [B, N, F], with zeros for padding. A graph's links stay raw."""
        raw, leaves = by_path(self._space, seen), dict(spaces.named_leaves(self._space))
        found = {path: raw[path].reshape(-1, *leaves[path].shape) for path in self._links}
        for name, encoder in self._encoders.items():
            parts, real = self._part(name, seen, None)
            encoded = encoder(statistics and statistics[name], parts)
            if real is not None:
                encoded = select(
                    real, jax.tree.map(lambda x, real=real: x.reshape(*real.shape, -1), encoded)
                )
            found |= encoded
        return as_tree(self._space, found)

    def chosen_row(self, encoded: Observation, choice: jax.Array) -> list[Features]:
        """Return the features [..., F] of the row that each choice [..., 1] points to, if any."""
        if self._choose_from is None:
            return []
        rows = self._tables[f"set_{self._choose_from}"].joined(by_path(self._space, encoded))
        chosen = select(choice.reshape(-1, 1) == jnp.arange(rows.shape[1]), rows).sum(1)
        return [chosen.reshape(*choice.shape[:-1], -1)]

    def _part(self, name: str, seen: Observation, where: Flags) -> tuple[ByPath, Flags]:
        raw = by_path(self._space, seen)
        parts = {path: raw[path] for path in self._parts[name]}
        if name == _OTHERS:
            return parts, where
        real = self._tables[name].real(self._space, raw)
        return parts, real if where is None else real & where.reshape(-1, 1)


def set_leaves(space: Space, setting: Sequence[str | Sequence[str]]) -> Sets:
    """Return each set's dotted paths. A sequence and a graph's nodes are sets without asking."""
    leaves, padded = dict(spaces.named_leaves(space)), dict(padding.parts(space, _PADDED))
    groups: dict[object, list[str]] = {}
    for entry in setting:
        paths = [path for key in _keys(entry) for path in rows_under(key, space, "network.sets")]
        # Vectors of one length that are named one by one are the columns of one table.
        is_vector = isinstance(entry, str) and len(paths) == 1 == len(leaves[paths[0]].shape)
        groups.setdefault(leaves[paths[0]].shape if is_vector else entry, []).extend(paths)
    named = [path for paths in groups.values() for path in paths]
    if twice := [path for path in named if named.count(path) > 1]:
        raise ConfigError(f"network.sets names {spaces.part(twice[0])} twice")
    for path in padded:
        rows = rows_under(path or "observation", space, "")
        if not (given := set(rows) & set(named)):
            groups[path] = rows
        elif not any(set(rows) <= set(paths) for paths in groups.values()):
            raise ConfigError(f"network.sets must name all of {path!r}, not {min(given)!r} alone")
    for paths in groups.values():
        _check_rows({path: leaves[path] for path in paths})
    return tuple(sorted(tuple(sorted(paths)) for paths in groups.values()))


def rows_under(key: str, space: Space, setting: str) -> list[str]:
    """Name the leaves under a key, but for those that have a row for each edge of a graph."""
    paths = [path for path, _ in spaces.named_leaves(space)]
    of_edges = [
        path
        for graph, _ in padding.parts(space, spaces.PaddedGraph)
        for name in ("edges", "links", "linked")
        for path in spaces.under(spaces.inside(graph, name), paths)
    ]
    if not (found := [path for path in spaces.under(key, paths) if path not in of_edges]):
        known = [path or "observation" for path in paths]
        raise ConfigError(
            f"{setting} names {key!r}{nearest(key, known)}, but the observation has {known}"
        )
    return found


def chosen_set(key: str | None, sets: Sets, space: Space, actions: Space) -> tuple[int | None, int]:
    """Return which set the action chooses from, and how many other choices it has."""
    if key is None:
        return None, 0
    paths = rows_under(key, space, "network.choose_from")
    if not (found := [index for index, leaves in enumerate(sets) if set(paths) <= set(leaves)]):
        raise ConfigError(f"network.choose_from names {key!r}, so network.sets must name it too")
    count = dict(spaces.named_leaves(space))[paths[0]].shape[0]
    if not isinstance(actions, Discrete) or actions.n < count:
        raise ConfigError(
            f"network.choose_from needs a Discrete action with a choice for each of the {count} "
            f"rows of {key!r}, but the action space is {actions}"
        )
    return found[0], int(actions.n) - count


def tables_of(space: Space, architecture: Architecture) -> tuple[Table, ...]:
    """The sets in their order, and then each graph's edges."""
    if not architecture.sets:
        return ()
    padded = dict(padding.parts(space, _PADDED))
    flags = [spaces.inside(path, "present") for path in padded]
    found = [
        Table(paths, next((flag for flag in flags if flag in paths), None))
        for paths in architecture.sets
    ]
    for (path, part), flag in zip(padded.items(), flags, strict=True):
        if isinstance(part, spaces.PaddedGraph):
            edges, linked, links = (spaces.inside(path, x) for x in ("edges", "linked", "links"))
            nodes = next(index for index, table in enumerate(found) if flag in table.paths)
            paths = (edges, linked) if "edges" in part.spaces else (linked,)
            found.append(Table(paths, linked, links, nodes))
    for table in found:
        _check_sight(table, found.index(table) == architecture.choose_from, architecture)
    return tuple(found)


def is_for_critic(path: str, architecture: Architecture) -> bool:
    return any(path == key or path.startswith(f"{key}.") for key in architecture.critic_only)


def by_path(space: Space, tree: Observation) -> ByPath:
    pairs = zip(spaces.named_leaves(space), spaces.leaves(space, tree), strict=True)
    return {path: value for (path, _), (_, value) in pairs}


def as_tree(space: Space, values: ByPath) -> Observation:
    """Undo `by_path`, with None for a leaf that is left out."""
    paths = (path for path, _ in spaces.named_leaves(space))
    return spaces.map_leaves(lambda _: values.get(next(paths)), space)


def observed_mask(space: Space, architecture: Architecture) -> tuple[str, ...]:
    """Name the mask in the observation, if it has an entry for each row and is in no set."""
    chooses = architecture.choose_from is not None and isinstance(space, Dict)
    unlisted = not any("action_mask" in paths for paths in architecture.sets)
    return ("action_mask",) * (
        chooses and unlisted and "action_mask" in dict(spaces.named_leaves(space))
    )


def row_space(leaf: spaces.Leaf) -> spaces.Leaf:
    if isinstance(leaf, Box):
        low, high = leaf.low.min(0, keepdims=True), leaf.high.max(0, keepdims=True)
        return Box(low[0, ...], high[0, ...], leaf.shape[1:], low.dtype.type)
    sizes, starts = (x.reshape(leaf.shape)[0] for x in spaces.categories(leaf))
    if not sizes.shape:
        return Discrete(sizes, start=starts)
    return (
        MultiBinary(sizes.shape)
        if isinstance(leaf, MultiBinary)
        else MultiDiscrete(sizes, start=starts)
    )


def resized_spaces(
    seen: Space, taken: Space, architecture: Architecture, counts: Sequence[int]
) -> tuple[Space, Space]:
    """Return the observation's and the action's space with these numbers of rows in the tables."""
    tables = tables_of(seen, architecture)
    sizes = {
        path: count for table, count in zip(tables, counts, strict=True) for path in table.leaves
    }
    if architecture.choose_from is not None:
        assert isinstance(taken, Discrete)
        choices = counts[architecture.choose_from] + architecture.other_choices
        sizes |= dict.fromkeys(observed_mask(seen, architecture), choices)
        taken = Discrete(choices, start=int(taken.start))

    def change(path: str, leaf: spaces.Leaf) -> Space | None:
        if path not in sizes or isinstance(leaf, Mapping | Sequence):
            return None
        rows = padding.repeated(row_space(leaf), sizes[path])
        return MultiBinary(rows.shape or ()) if isinstance(leaf, MultiBinary) else rows

    return padding.rebuilt(seen, change), taken


def _keys(entry: str | Sequence[str]) -> Sequence[str]:
    if not entry:
        raise ConfigError("network.sets has an empty entry")
    return [entry] if isinstance(entry, str) else entry


def _check_rows(leaves: dict[str, spaces.Leaf]) -> None:
    if len({leaf.shape[:1] for leaf in leaves.values()} | {()}) != 2 or not all(
        leaf.shape for leaf in leaves.values()
    ):
        shapes = {path or "observation": leaf.shape for path, leaf in leaves.items()}
        raise ConfigError(f"a set's parts must have the same number of rows, not shapes {shapes}")
    for path, leaf in leaves.items():
        each = () if isinstance(leaf, Box) else spaces.categories(leaf)
        if any((x.reshape(leaf.shape) != x.reshape(leaf.shape)[0]).any() for x in each):
            raise ConfigError(f"the rows of {spaces.part(path)} have different choices: {leaf}")


def _check_sight(table: Table, is_chosen_from: bool, architecture: Architecture) -> None:
    hidden = {is_for_critic(path, architecture) for path in table.paths}
    if True in hidden and (is_chosen_from or False in hidden):
        raise ConfigError(
            f"network.critic_only cannot hide a part of the actor's set {table.paths}"
        )
