"""A decision tree and the verdict on it, as text and as a picture."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxgae.core.numbers import interval
from jaxgae.policies.tree import Leaf, Node, Path, Tree, leaves_of
from jaxgae.reports import plots, tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The picture is laid out in letters and lines of a font of fixed width.
_POINTS = 9
_LETTER_INCHES, _LINE_INCHES = 0.61 * _POINTS / 72, 1.35 * _POINTS / 72
_LEAF_LETTERS = 44
_FONT: dict[str, Any] = {"family": "monospace", "size": _POINTS, "parse_math": False}


def percent(share: float) -> str:
    """Only none is 0%, and only all is 100%."""
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "under 0.1%" if share < 0.5 else "over 99.9%"
    return f"{share:.1%}" if 0 < share < 0.1 or 0.99 < share < 1 else f"{share:z,.0%}"


def listing(tree: Tree, shares: Mapping[Path, float]) -> str:
    """`shares` has the share of the decisions that reach each leaf."""
    lines = list(tree.lines())
    width = max(len(line) for line, _ in lines)
    return "\n".join(
        line if path is None else f"{line:{width}}  # {percent(shares[path])} of decisions"
        for line, path in lines
    )


def verdict(
    table: Sequence[Mapping[str, Any]], kept: float | None, ends: tuple[float, float] | None
) -> str:
    """Say what the tree keeps, from the rows of its comparison."""
    rows = {row["name"]: row for row in table}
    tree, policy = rows["tree"], rows["policy"]
    if unscored := [f"The {x['name']} {x['unscored']}" for x in table if x["unscored"]]:
        return f"{unscored[0]}, so there is no share of a gain to give."
    if kept is not None and ends:
        share, low, high = map(percent, (kept, *ends))
        text = f"The tree keeps {share} of the policy's gain on the rule"
        text += "." if low == high else f" (95% interval: {low} to {high})."
    elif "rule" not in rows:
        gain = interval(tree["gain"], tree["gain_half_width"], "+")
        found = "better than" if tree["gain"] > 0 else "worse than"
        found = "within noise of" if tree["within_noise"] else found
        text = f"The tree is {found} the policy ({gain}). Without `against`, no gain is known."
    elif policy["within_noise"]:
        text = "The policy's gain on the rule is within noise, so there is no share of it to give."
    else:
        text = "The policy is worse than the rule, so there is no gain to keep."
    if unmet := [key for key in tree["unmet"] if key not in policy["unmet"]]:
        text += f" Unlike the policy, the tree is not shown to keep the limit on {unmet[0]!r}."
    return text


def differences(rows: Sequence[Mapping[str, Any]]) -> str:
    lines = [["decisions", "the rule", "the policy", "where"]]
    for row in rows:
        where = f"{row['where']} (in {percent(row['covered'])} of these)"
        where = where if row["where"] else "anywhere"
        lines.append([percent(row["share"]), row["rule"], row["policy"], where])
    return tables.aligned(lines)


def picture(tree: Tree, shares: Mapping[Path, float], title: str) -> "Figure":
    """Draw from left to right, with thicker lines where more decisions pass."""
    from matplotlib import colormaps

    leaves = dict(leaves_of(tree.root))
    labels = {path: textwrap.wrap(tree.action_text(x), _LEAF_LETTERS) for path, x in leaves.items()}
    row = 1.2 + max(map(len, labels.values()))
    edges = {
        path[: depth + 1]: tree.condition_text(path[depth], path[:depth])
        for path in leaves
        for depth in range(len(path))
    }

    def end_of(path: Path) -> int:
        return 2 + sum(len(edges[path[: depth + 1]]) + 3 for depth in range(len(path)))

    right = max(map(end_of, leaves)) + 1
    notes = right + max(len(line) for lines in labels.values() for line in lines) + 3
    width = max(notes + 26, 84)
    heading = [line for part in title.splitlines() for line in textwrap.wrap(part, width)]
    top = len(heading) + 1.5
    height = top + row * len(leaves) + 0.5
    figure = plots.new_figure((width + 2) * _LETTER_INCHES, height * _LINE_INCHES, None)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-1, width + 1), ylim=(height, 0))
    axes.axis("off")
    axes.text(0, 0.6, "\n".join(heading), va="top", **_FONT)
    heights = {path: top + row * (place + 0.5) for place, path in enumerate(leaves)}
    kinds = sorted({tuple(order[0] for order in leaf.orders) for leaf in leaves.values()})
    firsts = [leaf.numbers[0] for leaf in leaves.values() if leaf.numbers]

    def colour(leaf: Leaf) -> Any:
        """A colour for each first choice, or else a shade by the first number."""
        if leaf.orders:
            return colormaps["Pastel1"](kinds.index(tuple(order[0] for order in leaf.orders)) % 9)
        span = (max(firsts) - min(firsts)) or 1
        return colormaps["Blues"](0.1 + 0.4 * (leaf.numbers[0] - min(firsts)) / span)

    def draw(node: Node, path: Path) -> tuple[float, float]:
        """Return the node's height on the page, and its share."""
        if isinstance(node, Leaf):
            box = {"boxstyle": "round", "facecolor": colour(node), "edgecolor": "none"}
            axes.text(right, heights[path], "\n".join(labels[path]), va="center", bbox=box, **_FONT)
            note = f"{percent(shares[path])} of decisions"
            axes.text(notes, heights[path], note, va="center", color="0.35", **_FONT)
            return heights[path], shares[path]
        sides = {(*path, own): draw(side, (*path, own)) for own, side in node.sides}
        start, middle = end_of(path), sum(y for y, _ in sides.values()) / 2
        for side, (y, share) in sides.items():
            corners = [start, start, right if side in leaves else end_of(side)], [middle, y, y]
            axes.plot(*corners, color="0.6", linewidth=0.6 + 3 * share, solid_capstyle="butt")
            axes.text(start + 1, y - 0.2, edges[side], va="bottom", **_FONT)
        return middle, sum(share for _, share in sides.values())

    draw(tree.root, ())
    return plots.shown_in_notebooks(figure)
