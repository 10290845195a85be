"""A user's names for observations and actions, and any space as named columns."""

import contextlib
import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete

from jaxgae.core import padding, spaces
from jaxgae.core.errors import ConfigError, nearest
from jaxgae.core.types import Numbers, PyTree

Whole: TypeAlias = Literal["observation", "action"]
Given: TypeAlias = Sequence[str] | Mapping[str, Sequence[str]] | None
# By the dotted path of a leaf, which is "" for a space that has no parts.
ByPart: TypeAlias = Mapping[str, tuple[str, ...]]

# A larger part of an observation is a picture or the like, which nobody reads entry by entry.
MOST_COLUMNS, _MOST_IN_THREE_AXES = 2048, 63


@dataclasses.dataclass(frozen=True)
class Names:
    """A part's names are those of its entries, or of its columns if it has rows.

    Only those of a Discrete action are the names of its choices.
    """

    observation: ByPart = dataclasses.field(default_factory=dict)
    action: ByPart = dataclasses.field(default_factory=dict)

    @classmethod
    def fitting(cls, seen: Space, taken: Space, observation: Given, action: Given) -> "Names":
        """Keep the names that fit. Others were meant for spaces that have since been changed."""

        def kept(space: Space, given: Given, whole: Whole) -> ByPart:
            with contextlib.suppress(ConfigError):
                return checked(space, given, whole)
            return {}

        return cls(kept(seen, observation, "observation"), kept(taken, action, "action"))

    def fitted_to(self, seen: Space, taken: Space) -> "Names":
        return self.fitting(seen, taken, self.observation, self.action)

    def otherwise(self, others: "Names") -> "Names":
        return Names(self.observation or others.observation, self.action or others.action)

    def check_order(self, given: "Names") -> None:
        """Refuse an environment that has a policy's names in other places. Renaming is harmless."""
        for whole, named in vars(self).items():
            for path, own in named.items():
                other = getattr(given, whole).get(path, own)
                if list(other) != list(own) and sorted(other) == sorted(own):
                    raise ConfigError(
                        f"the policy was trained with the {whole} in the order {list(own)}, but "
                        f"the environment has {list(other)}"
                    )

    def under(self, key: str) -> "Names":
        """Return those of one part of both spaces, such as the entry of a kind of member."""

        def inner(named: ByPart) -> ByPart:
            own = (path for path in named if f"{path}.".startswith(f"{key}."))
            return {path[len(key) + 1 :]: named[path] for path in own}

        return Names(inner(self.observation), inner(self.action))


UNNAMED = Names()


def checked(space: Space, given: Given, whole: Whole) -> ByPart:
    """Read `env.observation_names` or `env.action_names`: a list, or a table of lists by part."""
    if given is None:
        return {}
    leaves, found = dict(spaces.named_leaves(space)), {}
    table = {str(key): x for key, x in given.items()} if isinstance(given, Mapping) else {"": given}
    for key, names in table.items():
        setting = f"env.{whole}_names" + f".{key}" * (key != "")
        is_list = isinstance(names, list | tuple)
        if not (is_list and all(isinstance(name, str) and name.strip() for name in names)):
            raise ConfigError(f"{setting} must be a list of names, none of them empty: {names!r}")
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise ConfigError(f"{setting} has {twice[0]!r} twice")
        # A Sequence or a Graph has been padded, and so has gained parts.
        paths = [key, spaces.inside(key, "items"), spaces.inside(key, "nodes")]
        paths += [*leaves] if key == "" and len(leaves) == 1 else []
        if (path := next((path for path in paths if path in leaves), None)) is not None:
            counts, subject = _counts(leaves[path], whole), leaves[path]
        elif key == "" and whole == "observation" and _is_flat(space):
            path, subject = "", space
            counts = {sum(math.prod(leaf.shape) for leaf in leaves.values()): "entries"}
        elif "" in leaves:
            raise ConfigError(f"{setting}: the {whole} has no parts, so give one list of names")
        else:
            start = f"{setting} must be a table of lists" if key == "" else f"unknown {setting}"
            raise ConfigError(
                f"{start}{nearest(key, leaves)}: the {whole} has the parts {[*leaves]}, whose "
                "keys serve as names by themselves"
            )
        if len(names) not in counts:
            has = " and ".join(f"{count} {what}" for count, what in counts.items())
            raise ConfigError(f"{setting} has {len(names)} names, but {subject} has {has}")
        found[path] = tuple(names)
    return found


def _counts(leaf: spaces.Leaf, whole: Whole) -> dict[int, str]:
    if _names_choices(leaf, whole):
        return {int(leaf.n): "choices"}
    size = math.prod(leaf.shape)
    columns = {leaf.shape[-1]: "columns"} if len(leaf.shape) > 1 else {}
    return columns | {size: "entry" if size == 1 else "entries"}


def _is_flat(space: Space) -> bool:
    """The order of a Dict's parts is not the one in which a user wrote them."""
    has_picture = any(_is_picture(leaf) for (leaf,) in spaces.leaves(space))
    return not (has_picture or any(padding.parts(space, Dict)))


def _is_picture(leaf: spaces.Leaf) -> bool:
    return math.prod(leaf.shape) > (MOST_COLUMNS if len(leaf.shape) < 3 else _MOST_IN_THREE_AXES)


def _names_choices(leaf: spaces.Leaf, whole: Whole) -> bool:
    return whole == "action" and isinstance(leaf, Discrete)


class Column(NamedTuple):
    """One entry of a space, or a whole picture, which alone has a `shape`.

    Attributes:
        part: The dotted path of its leaf.
        low, high: Its bounds.
        is_choice: It is not of a Box, so its values are categories.
        is_whole: Its values are whole numbers.
        labels: The name of each value of a Discrete action, if they have names.
    """

    name: str
    part: str
    low: float
    high: float
    is_choice: bool
    is_whole: bool
    labels: Mapping[int, str]
    shape: tuple[int, ...] = ()

    def label(self, value: Numbers) -> str:
        return self.labels.get(value) or (str(int(value)) if self.is_whole else f"{value:g}")


class Columns(Sequence[Column]):
    """The columns of an observation or an action, in the order of its leaves and their entries.

    Without names they are called as a rule would index them: `observation[2]`, `stock` for a key
    that holds one number, and `queues[0]`. With names, `hour`, `position.x` and `jobs[3].due`.
    """

    def __init__(self, space: Space, named: ByPart, whole: Whole) -> None:
        self.space, leaves = space, spaces.named_leaves(space)
        self._by_leaf = []
        for path, leaf in leaves:
            stem = path if isinstance(space, Dict) else f"{whole}.{path}" if path else whole
            self._by_leaf.append(_columns_of(leaf, path, stem, named.get(path, ()), whole))
        if "" in named and leaves[0][0]:  # One list for all the entries of a Tuple.
            names = iter(named[""])
            self._by_leaf = [[x._replace(name=next(names)) for x in own] for own in self._by_leaf]
        self._all = [column for own in self._by_leaf for column in own]
        self.names = [column.name for column in self._all]
        if twice := [name for name, count in Counter(self.names).items() if count > 1]:
            raise ConfigError(f"two parts of the {whole} would be named {twice[0]!r}: rename a key")

    def __len__(self) -> int:
        return len(self._all)

    def __getitem__(self, index: int) -> Column:  # type: ignore[override]
        return self._all[index]

    def split(self, batch: PyTree) -> list[np.ndarray]:
        """Return each column's values [...], given a tree of arrays [..., *leaf.shape]."""
        found: list[np.ndarray] = []
        for own, (leaf, array) in zip(self._by_leaf, spaces.leaves(self.space, batch), strict=True):
            array = np.asarray(array)
            if own and own[0].shape:
                found.append(array)
            else:
                flat = array.reshape(*spaces.batch_of(leaf, array.shape), len(own))
                found += list(np.moveaxis(flat, -1, 0))
        return found

    def joined(self, values: Sequence[np.ndarray]) -> PyTree:
        """Undo `split`."""
        rest, by_leaf = iter(values), iter(self._by_leaf)
        batch = np.shape(values[0])[: np.ndim(values[0]) - len(self[0].shape)]

        def join(leaf: spaces.Leaf) -> np.ndarray:
            own = [next(rest) for _ in next(by_leaf)]
            return (np.stack(own, -1) if own else np.zeros(0)).reshape(*batch, *leaf.shape)

        return spaces.map_leaves(join, self.space)

    @property
    def choices(self) -> list[str]:
        """A name for each flag of an action's flat mask: `accept`, or among several `gear.2`."""
        found: list[str] = []
        for own, (leaf,) in zip(self._by_leaf, spaces.leaves(self.space), strict=True):
            each = [
                [
                    f"{x.name}." * (len(self) > 1) + x.label(value)
                    for value in range(int(x.low), int(x.high) + 1)
                ]
                for x in own
                if x.is_choice
            ]
            is_joint = isinstance(leaf, spaces.Joint)
            found += map(" ".join, itertools.product(*each)) if is_joint else itertools.chain(*each)
        return found


def _columns_of(
    leaf: spaces.Leaf, path: str, stem: str, names: tuple[str, ...], whole: Whole
) -> list[Column]:
    size, (low, high) = math.prod(leaf.shape), spaces.bounds(leaf)
    traits = not isinstance(leaf, Box), leaf.dtype.kind != "f"
    if whole == "observation" and _is_picture(leaf) and len(names) != size:
        return [Column(stem, path, low.min().item(), high.max().item(), *traits, {}, leaf.shape)]
    labels = {}
    if _names_choices(leaf, whole):
        labels, names = dict(enumerate(names, int(leaf.start))), ()
    if names and len(names) == size:
        each = [f"{stem}.{name}" if path else name for name in names]
    elif names:
        each = [f"{stem}{[*row]}.{name}" for row in np.ndindex(leaf.shape[:-1]) for name in names]
    else:
        each = [stem] if size == 1 else [f"{stem}{[*index]}" for index in np.ndindex(leaf.shape)]
    ends = zip(each, low.ravel().tolist(), high.ravel().tolist(), strict=True)
    return [Column(name, path, least, most, *traits, labels) for name, least, most in ends]
