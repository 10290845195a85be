"""A decision tree that is a rule: what it does, one decision or a batch at a time, and its text."""

import itertools
import math
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from jaxgae.core import masks, spaces
from jaxgae.core.names import Column, Columns
from jaxgae.core.numbers import number
from jaxgae.core.records import Record
from jaxgae.core.types import Action, FlatMask, Mask, Numbers, Observation

# All trees of up to half this many leaves have arrays of one size, and so share their programs.
_LEAST_NODES = 64


class Condition(NamedTuple):
    """inputs[place] > threshold if `above`, and otherwise <=."""

    place: int
    threshold: float
    above: bool


class Leaf(NamedTuple):
    """Each branch of the action takes the first allowed choice of its order, or else its lowest."""

    orders: tuple[tuple[int, ...], ...]
    numbers: tuple[float, ...]


class Split(NamedTuple):
    place: int
    threshold: float
    below: "Node"
    above: "Node"

    @property
    def sides(self) -> list[tuple[Condition, "Node"]]:
        each = (False, self.below), (True, self.above)
        return [(Condition(self.place, self.threshold, above), side) for above, side in each]


Node: TypeAlias = Leaf | Split
Path: TypeAlias = tuple[Condition, ...]


def leaves_of(node: Node, path: Path = ()) -> Iterator[tuple[Path, Leaf]]:
    if isinstance(node, Leaf):
        yield path, node
        return
    for condition, side in node.sides:
        yield from leaves_of(side, (*path, condition))


def inputs_of(space: Space, seen: Observation, batch: tuple[int, ...], xp: ModuleType) -> Numbers:
    """Return float32 [*batch, inputs]. Parts that the space lacks are left out."""
    pairs = spaces.leaves(space, seen)
    parts = [xp.asarray(x, np.float32).reshape(*batch, math.prod(leaf.shape)) for leaf, x in pairs]
    return xp.concatenate(parts, -1)


class Parts:
    """Any action as a choice for each branch, counted from 0, and the numbers of its Boxes."""

    def __init__(self, columns: Columns) -> None:
        self.space, self.sizes = columns.space, masks.branch_sizes(columns.space)
        ends = itertools.accumulate(self.sizes, initial=0)
        self.spans = list(itertools.starmap(slice, itertools.pairwise(ends)))
        self.numbers = [column for column in columns if not column.is_choice]
        self.texts: list[list[str]] = []  # For each choice of each branch.
        for path, leaf in spaces.named_leaves(self.space):
            own = [x for x in columns if x.is_choice and x.part == path]
            each = [_choice_texts(column, is_alone=len(columns) == 1) for column in own]
            is_joint = isinstance(leaf, spaces.Joint)
            self.texts += [[*map(" and ".join, itertools.product(*each))]] if is_joint else each

    def of(self, action: Action, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Split `count` actions into choices [count, branches] and numbers [count, entries]."""
        choices, numbers = [np.zeros((count, 0), int)], [np.zeros((count, 0))]
        for leaf, part in spaces.leaves(self.space, action):
            part = np.reshape(part, (count, math.prod(leaf.shape)))
            if isinstance(leaf, Box):
                numbers.append(part)
            else:
                choices.append(masks.to_positions(leaf, part.astype(int)))
        return np.hstack(choices), np.hstack(numbers)

    def action(self, choices: Numbers, numbers: Numbers) -> Action:
        """Undo `of`, for any batch."""
        left = {False: choices, True: numbers}

        def part(leaf: spaces.Leaf) -> Numbers:
            is_box = isinstance(leaf, Box)
            size = math.prod(leaf.shape) if is_box else len(masks.branch_sizes(leaf))
            own, left[is_box] = left[is_box][..., :size], left[is_box][..., size:]
            own = own if is_box else masks.to_entries(leaf, own)
            return own.reshape(own.shape[:-1] + leaf.shape)

        return spaces.map_leaves(part, self.space)

    def inside(self, numbers: np.ndarray) -> np.ndarray:
        """Return the nearest numbers that the Boxes hold."""
        pairs = zip(numbers, self.numbers, strict=True)
        return np.array([np.clip(round(x) if c.is_whole else x, c.low, c.high) for x, c in pairs])


class Tree:
    """A rule, `tree(observation, action_mask=None) -> action`, for one decision.

    It reads those parts of the observation that are among its `inputs`, as float32.
    """

    def __init__(self, root: Node, inputs: Columns, parts: Parts) -> None:
        self.root, self.inputs, self.parts = root, inputs, parts
        self._is_bare = not isinstance(inputs.space, Dict | Tuple)
        self._start = int(parts.space.start) if isinstance(parts.space, Discrete) else None
        self._size, self._choices = len(inputs), sum(parts.sizes)

    def __call__(self, observation: Observation, action_mask: Mask = None) -> Action:
        if self._is_bare:
            values = np.asarray(observation, np.float32).ravel().tolist()
        else:
            values = inputs_of(self.inputs.space, observation, (), np).tolist()
            action_mask = masks.given_or_observed(action_mask, observation)
        if len(values) != self._size:
            raise ValueError(
                f"the tree takes one observation of {self.inputs.space}, and not "
                f"{len(values)} numbers"
            )
        node = self.root
        while isinstance(node, Split):
            if (value := values[node.place]) != value:
                raise ValueError(f"{name_of(self.inputs[node.place])} is not a number")
            node = node.above if value > node.threshold else node.below
        if action_mask is None or not node.orders:
            choices = [order[0] for order in node.orders]
        else:
            flat = masks.flat_bytes(action_mask, self._choices)
            flat = flat or masks.flatten(self.parts.space, action_mask, (), np).tobytes()
            choices = list(
                map(_first_allowed, node.orders, map(flat.__getitem__, self.parts.spans))
            )
        if self._start is not None:
            return self._start + choices[0]
        action = self.parts.action(np.array(choices, int), np.array(node.numbers))
        return spaces.map_leaves(lambda *x: spaces.to_host(*x)[()], self.parts.space, action)

    def __repr__(self) -> str:
        return "\n".join(line for line, _ in self.lines())

    @property
    def leaves(self) -> int:
        return _count(self.root)

    def lines(self) -> Iterator[tuple[str, Path | None]]:
        """Yield the tree as if, elif and else. A line that acts comes with its path."""
        return self._lines(self.root, (), "", "if")

    def _lines(self, node: Node, path: Path, indent: str, word: str) -> Iterator:
        if isinstance(node, Leaf):
            yield indent + self.action_text(node), path
            return
        # With the smaller side first, the larger goes on at the same depth.
        (condition, first), (opposite, second) = sorted(node.sides, key=lambda x: _count(x[1]))
        yield f"{indent}{word} {self.condition_text(condition, path)}:", None
        yield from self._lines(first, (*path, condition), indent + "    ", "if")
        if isinstance(second, Leaf):
            yield f"{indent}else:", None
            indent += "    "
        yield from self._lines(second, (*path, opposite), indent, "elif")

    def action_text(self, leaf: Leaf) -> str:
        pairs = zip(self.parts.texts, leaf.orders, strict=True)
        parts = [", or else ".join(texts[choice] for choice in order) for texts, order in pairs]
        numbers = zip(map(name_of, self.parts.numbers), leaf.numbers, strict=True)
        return "; ".join(parts + [f"{name} = {_exactly(value)}" for name, value in numbers])

    def condition_text(self, condition: Condition, path: Path = ()) -> str:
        """Where it leaves a single value after the conditions of `path`, that value is named."""
        place, threshold, above = condition
        column = self.inputs[place]
        low, high, is_whole = column.low, column.high, column.is_whole
        for own in (x for x in (*path, condition) if x.place == place):
            if own.above:
                low = max(low, math.floor(own.threshold) + 1 if is_whole else own.threshold)
            else:
                high = min(high, math.floor(own.threshold) if is_whole else own.threshold)
        sign, value = ("==", low) if low == high else (">" if above else "<=", threshold)
        return f"{name_of(column)} {sign} {_exactly(value)}"

    def region_text(self, path: Path) -> str:
        """Of two conditions on the same side of an input, the later is the tighter."""
        kept = tuple({(own.place, own.above): own for own in path}.values())
        return " and ".join(dict.fromkeys(self.condition_text(own, kept) for own in kept))

    def fits(self, seen: Space, taken: Space) -> bool:
        """Whether these spaces have all that the tree reads, and just the actions that it takes."""
        own, given = (dict(spaces.named_leaves(x)) for x in (self.inputs.space, seen))
        has_all = all(path in given and given[path].shape == x.shape for path, x in own.items())
        return has_all and spaces.identity(taken) == spaces.identity(self.parts.space)

    def arrays(self) -> "TreeArrays":
        nodes, size = [self.root], max(_LEAST_NODES, 2 ** (2 * self.leaves).bit_length())
        places, thresholds = np.zeros(size, np.int32), np.zeros(size, np.float32)
        below, numbers = np.zeros(size, np.int32), np.zeros((size, len(self.parts.numbers)))
        ranks = np.tile(np.arange(self._choices, dtype=np.int32), (size, 1))
        for at, node in enumerate(nodes):
            if isinstance(node, Split):
                places[at], thresholds[at], below[at] = node.place, node.threshold, len(nodes)
                nodes += [node.below, node.above]
                continue
            numbers[at] = node.numbers
            for span, order in zip(self.parts.spans, node.orders, strict=True):
                ranks[at, span][list(order)] = np.arange(-len(order), 0)
        return TreeArrays(
            places=places,
            thresholds=thresholds,
            below=below,
            ranks=ranks,
            numbers=numbers.astype(np.float32),
        )


class TreeArrays(Record):
    """A tree's nodes, for JAX. The side above follows the one `below`, which is 0 at a leaf."""

    places: Numbers
    thresholds: Numbers
    below: Numbers
    ranks: Numbers  # [nodes, choices], of which the least that is allowed is taken
    numbers: Numbers

    def act(self, parts: Parts, inputs: jax.Array, mask: FlatMask) -> Action:
        """Do what the tree does, for inputs [..., inputs]."""

        def descend(at: jax.Array) -> jax.Array:
            values = jnp.take_along_axis(inputs, self.places[at][..., None], -1)[..., 0]
            below = self.below[at]
            return jnp.where(below > 0, below + (values > self.thresholds[at]), at)

        root = jnp.zeros(inputs.shape[:-1], jnp.int32)
        at = jax.lax.while_loop(lambda at: self.below[at].any(), descend, root)
        ranks, choices = self.ranks[at], None
        if parts.sizes:
            branches = masks.Branches(parts.sizes)
            ranks = ranks if mask is None else jnp.where(mask, ranks, ranks.shape[-1])
            choices = branches.joined([group.argmin(-1) for group in branches.by_choice(ranks)])
        return spaces.map_leaves(
            lambda leaf, part: part.astype(jax.dtypes.canonicalize_dtype(leaf.dtype)),
            parts.space,
            parts.action(choices, self.numbers[at]),
        )


def _count(node: Node) -> int:
    return 1 if isinstance(node, Leaf) else _count(node.below) + _count(node.above)


def _first_allowed(order: tuple[int, ...], allowed: bytes) -> int:
    for choice in order:
        if allowed[choice]:
            return choice
    if (lowest := allowed.find(1)) < 0:
        raise ValueError("action_mask allows nothing")
    return lowest


def _choice_texts(column: Column, is_alone: bool) -> list[str]:
    start = "" if is_alone and column.labels else f"{name_of(column)} = "
    values = range(int(column.low), int(column.high) + 1)
    return [start + _printable(column.label(value)) for value in values]


def name_of(column: Column) -> str:
    return _printable(column.name)


def _printable(name: str) -> str:
    """A name with a line break or an escape code in it must not pass for more of the tree."""
    return name if name.isprintable() else repr(name)


def _exactly(value: float) -> str:
    """Return the fewest digits that give this float32."""
    return number(float(str(np.float32(value))), 9)
