"""Fitting a small decision tree to examples of what a teacher chooses.

scikit-learn grows a larger tree than is wanted, with a weight on each example as in VIPER (Bastani,
Pu and Solar-Lezama, 2018). It knows of neither masks nor the cost of each single choice, so the
tree is then cut back by what its mistakes really cost.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxgae.core.errors import require
from jaxgae.policies.tree import Leaf, Node, Parts, Path, Split, leaves_of

# The thresholds that a split may choose from, of each of two kinds.
_THRESHOLDS = 127
_MOST_SPARE_LEAVES = 48
# A leaf must save this share of what a tree without any split would lose.
_NEGLIGIBLE = 1e-4
_MOST_CONDITIONS, _PRICE_OF_A_CONDITION = 3, 0.04
_UNFITTED = Leaf((), ())


class Examples(NamedTuple):
    """N decisions. `costs` is what each choice loses against the teacher's, in any one unit."""

    inputs: np.ndarray  # [N, inputs]
    allowed: np.ndarray  # [N, choices]
    costs: np.ndarray  # [N, choices]
    choices: np.ndarray  # [N, branches]
    numbers: np.ndarray  # [N, entries of Boxes]


def fit(examples: Examples, parts: Parts, leaves: int, rarity: float = 0) -> Node:
    """Return a tree of at most `leaves`.

    The costs where the teacher takes a choice are divided by its count to the power of `rarity`.
    """
    costs = np.where(examples.allowed, examples.costs, 0)
    taken, stakes = np.zeros_like(costs), np.zeros(len(costs))
    for span, chosen in zip(parts.spans, examples.choices.T, strict=True):
        taken[np.arange(len(costs)), span.start + chosen] = 1
        others = examples.allowed[:, span].sum(1) - 1
        costs[:, span] /= np.bincount(chosen, others > 0).clip(1)[chosen, None] ** rarity
        stakes += costs[:, span].sum(1) / others.clip(1)
    unit = stakes.mean() or 1.0
    numbers = examples.numbers.astype(float)
    # A leaf's numbers are rounded to a hundredth of these, so a constant keeps its digits.
    spreads = np.maximum(numbers.std(0), 1e-4 * abs(numbers[0]))
    spreads[spreads == 0] = 1
    targets = np.hstack([taken[:, taken.any(0)], (numbers - numbers.mean(0)) / spreads])
    weights = stakes / unit + bool(numbers.size)
    most = leaves + min(2 * leaves, _MOST_SPARE_LEAVES)
    grown = _grown(examples.inputs, targets, weights, max_leaf_nodes=most)
    weighed = examples._replace(costs=costs / unit, numbers=numbers)
    return _Pruner(weighed, parts, spreads).pruned(grown, leaves)


def region_of(inputs: np.ndarray, flags: np.ndarray) -> tuple[Path, np.ndarray]:
    """Return a few conditions that single out the flagged rows, and which rows meet them."""
    grown = _grown(inputs, flags, np.ones(len(flags)), max_depth=_MOST_CONDITIONS)
    paths = {path[:n]: None for path, _ in leaves_of(grown) for n in range(len(path) + 1)}
    regions = {path: meeting(inputs, path) for path in paths}

    def merit(path: Path) -> float:
        """The correlation with the flags, less a little for each condition."""
        inside = regions[path]
        joint = (inside & flags).mean() - inside.mean() * flags.mean()
        return joint / (inside.std() * flags.std() or 1) - _PRICE_OF_A_CONDITION * len(path)

    best = max(regions, key=merit)
    return best, regions[best]


def meeting(inputs: np.ndarray, path: Path) -> np.ndarray:
    """Flag the rows [N, inputs] that meet all the conditions."""
    inside = np.ones(len(inputs), bool)
    for place, threshold, above in path:
        inside &= (inputs[:, place] > threshold) == above
    return inside


def _grown(inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, **size: int) -> Node:
    """On targets of 0 and 1, the squared error is Gini's impurity, so one learner serves all.

    It sees only which round numbers an input lies between. So the tree that is printed is the one
    that was fitted, and the inputs' units do not matter.
    """
    if not weights.any():
        return _UNFITTED
    thresholds = list(map(_round_thresholds, inputs.T))
    bins = np.array(list(map(np.searchsorted, thresholds, inputs.T)), np.float32).T
    learner = require("sklearn.tree", "explain").DecisionTreeRegressor(random_state=0, **size)
    found = learner.fit(bins, targets, weights).tree_

    def node(at: int) -> Node:
        if (below := found.children_left[at]) < 0:
            return _UNFITTED
        place = int(found.feature[at])
        threshold = float(thresholds[place][int(found.threshold[at])])
        return Split(place, threshold, node(below), node(found.children_right[at]))

    return node(0)


def _round_thresholds(column: np.ndarray) -> np.ndarray:
    """Return the roundest number in each gap between some values, which cover the tails too."""
    ordered = np.sort(column)
    if len(points := np.unique(ordered)) > 2 * _THRESHOLDS:
        even = np.linspace(float(points[0]), float(points[-1]), _THRESHOLDS)
        by_rank = np.linspace(0, len(column) - 1, _THRESHOLDS).astype(int)
        by_size = np.searchsorted(ordered, even).clip(max=len(column) - 1)
        points = np.unique(ordered[[*by_rank, *by_size]])
    # Values that differ only by rounding are not told apart.
    is_real = np.diff(points.astype(float)) > 2 * np.spacing(abs(points[1:]))
    low, high = points[:-1][is_real], points[1:][is_real]
    middle = (low.astype(float) + high) / 2
    found, largest = low, np.ceil(np.log10(np.maximum(abs(low), abs(high)), dtype=float))
    for digits in range(7, -2, -1):
        step = 10 ** (largest - digits)
        for rounded in (np.ceil, np.floor, np.round):
            with np.errstate(over="ignore"):
                tried = (rounded(middle / step) * step).astype(np.float32)
            found = np.where((low <= tried) & (tried < high), tried, found)
    return found + 0  # This turns -0.0 into 0.0.


class _Pruner:
    """A leaf is known by the conditions that lead to it, so each is fitted only once."""

    def __init__(self, examples: Examples, parts: Parts, spreads: np.ndarray) -> None:
        self._examples, self._parts, self._spreads = examples, parts, spreads
        self._inputs = np.ascontiguousarray(examples.inputs.T)
        self._rows: Any = functools.lru_cache(256)(self._find_rows)
        self._leaf: Any = functools.cache(self._best_leaf)
        self._loss: Any = functools.cache(self._find_loss)

    def pruned(self, root: Node, most: int) -> Node:
        """Replace one split after another by one of its sides, the cheapest for a leaf first.

        Unlike cutting off a subtree, that also merges the splits that are redundant higher up.
        """
        negligible = _NEGLIGIBLE * self._leaf(())[1]
        while isinstance(root, Split):
            excess = self._loss(root, ())[1] - most
            price, path, side = min(
                (
                    (lost / (min(fewer, excess) if excess > 0 else fewer), path, side)
                    for lost, fewer, path, side in self._cuts(root, ())
                ),
                key=lambda cut: cut[0],
            )
            if excess <= 0 and price > negligible:
                break
            root = _replaced(root, path, side)
        return self._filled(root, ())

    def _cuts(self, node: Node, path: Path) -> Iterator[tuple[float, int, Path, Node]]:
        if isinstance(node, Split):
            loss, leaves = self._loss(node, path)
            for condition, side in node.sides:
                then, left = self._loss(side, path)
                yield then - loss, leaves - left, path, side
                yield from self._cuts(side, (*path, condition))

    def _find_loss(self, node: Node, path: Path) -> tuple[float, int]:
        """Return what a subtree would lose in this place, and its number of leaves."""
        if isinstance(node, Leaf):
            return self._leaf(path)[1], 1
        below, above = (self._loss(side, (*path, condition)) for condition, side in node.sides)
        return below[0] + above[0], below[1] + above[1]

    def _filled(self, node: Node, path: Path) -> Node:
        if isinstance(node, Leaf):
            return self._leaf(path)[0]
        below, above = (self._filled(side, (*path, condition)) for condition, side in node.sides)
        return node._replace(below=below, above=above)

    def _find_rows(self, path: Path) -> np.ndarray:
        if not path:
            return np.arange(self._inputs.shape[1])
        rows, (place, threshold, above) = self._rows(path[:-1]), path[-1]
        return rows[(self._inputs[place][rows] > threshold) == above]

    def _best_leaf(self, path: Path) -> tuple[Leaf, float]:
        rows, examples = self._rows(path), self._examples
        costs, allowed, numbers = (
            x.take(rows, 0) for x in (examples.costs, examples.allowed, examples.numbers)
        )
        orders = [_best_order(costs[:, span], allowed[:, span]) for span in self._parts.spans]
        places = [2 - math.floor(math.log10(spread)) for spread in self._spreads]
        means = self._parts.inside(np.array(list(map(np.round, numbers.mean(0), places))))
        loss = sum(loss for _, loss in orders) + (((numbers - means) / self._spreads) ** 2).sum()
        return Leaf(tuple(order for order, _ in orders), tuple(means.tolist())), float(loss)


def _best_order(costs: np.ndarray, allowed: np.ndarray) -> tuple[tuple[int, ...], float]:
    """Take the choice that costs least where it is allowed, and go on where it is not."""
    order, loss = [], 0.0
    allowed = allowed.astype(np.float32)
    is_contested = (allowed @ np.ones(allowed.shape[1], np.float32) > 1).astype(np.float32)
    while len(costs):
        totals, counts = np.ones(len(costs), costs.dtype) @ costs, is_contested @ allowed
        means = np.where(counts > 0, totals / counts.clip(1), np.inf)
        order.append(best := int(means.argmin() if counts.any() else allowed.sum(0).argmax()))
        loss, rest = loss + totals[best], np.flatnonzero(allowed[:, best] == 0)
        costs, allowed, is_contested = (x.take(rest, 0) for x in (costs, allowed, is_contested))
    return tuple(order), loss


def _replaced(node: Node, path: Path, new: Node) -> Node:
    if not path or isinstance(node, Leaf):
        return new
    if path[0].above:
        return node._replace(above=_replaced(node.above, path[1:], new))
    return node._replace(below=_replaced(node.below, path[1:], new))
