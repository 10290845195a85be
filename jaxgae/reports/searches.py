"""The picture of a search among settings, and the table of a tuned rule."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxgae.core.numbers import interval, number
from jaxgae.reports.plots import AS_TEXT, new_figure, readable, shown_in_notebooks
from jaxgae.reports.tables import aligned

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLUMNS, _MOST_PANELS, _MOST_TICKS, _LONGEST_TICK = 3, 24, 12, 20
_MOST_ROWS = 5
# The axis spans this many times the gap from the best score to the lowest quarter.
_DEPTH = 3
_STYLES: dict[str, dict[str, Any]] = {
    "trial": {"marker": "o", "color": "C0", "alpha": 0.6, "markersize": 5},
    "stopped early": {"marker": "o", "color": "gray", "fillstyle": "none", "markersize": 5},
    "misses a limit": {"marker": "x", "color": "C3", "markersize": 5},
    "lower still, or no score": {"marker": "v", "color": "gray", "markersize": 5},
    "winner": {"marker": "*", "color": "C1", "markeredgecolor": "black", "markersize": 15},
}


class Axis(NamedTuple):
    """Where each trial lies. With `choices`, that is at an index."""

    places: Sequence[float | None]
    is_whole: bool = True
    log: bool = False
    choices: Sequence[Any] = ()


def shown(value: Any) -> str:
    """Return a setting as short text."""
    if isinstance(value, float):
        return number(value).replace(",", "")
    return str(value.tolist() if hasattr(value, "tolist") else getattr(value, "__name__", value))


def listed(settings: Mapping[str, Any]) -> str:
    return aligned([[", ".join(f"{name}={shown(x)}" for name, x in settings.items())]])


def tuned_rule(table: Sequence[Mapping[str, Any]], fresh: str) -> str:
    """`fresh` is the winner's comparison on fresh episodes."""
    lines = [["trial", *table[0]["settings"], "gain on the winner", "episodes", ""]]
    for row in table[:_MOST_ROWS]:
        note = row["unscored"] or ", ".join(f"may break the limit on {x}" for x in row["unmet"])
        gain = interval(row["gain"], row["gain_half_width"], "+") * (row is not table[0])
        score = gain, number(row["episodes"])
        lines.append([str(row["trial"]), *map(shown, row["settings"].values()), *score, note])
    return (
        f"The best of {len(table):,} trials has {listed(table[0]['settings'])}. On fresh episodes:"
        f"\n{fresh}\n\nThe leaders of the search:\n{aligned(lines)}"
    )


def plot(
    table: Sequence[Mapping[str, Any]], settings: Mapping[str, Axis], measure: str
) -> "Figure":
    """The winner's row comes first. A few very poor trials do not flatten the others."""
    means = np.array([row["mean"] for row in table], float)
    known = means[np.isfinite(means)] if np.isfinite(means).any() else np.zeros(1)
    depth = _DEPTH * (known.max() - np.quantile(known, 0.25)) or np.inf
    floor = np.fmin(max(known.min(), known.max() - depth), means[0])
    kinds = np.array(["winner", *(_kind(row, floor) for row in table[1:])])
    panels = [("trial", Axis([row["trial"] for row in table])), *settings.items()][:_MOST_PANELS]
    lines, columns = -(-len(panels) // _COLUMNS), min(len(panels), _COLUMNS)
    figure = new_figure(max(1 + 3.3 * columns, 6), 0.5 + 3 * lines, "constrained")
    for index, (name, axis) in enumerate(panels):
        axes = figure.add_subplot(lines, columns, index + 1)
        for kind, style in _STYLES.items():
            if (own := kinds == kind).any():
                points = np.array(axis.places, float)[own], np.fmax(means[own], floor)
                axes.plot(*points, linestyle="none", label=kind, **style)
        _scale(axes, axis)
        axes.set_xlabel(name, **AS_TEXT)
        axes.set_ylabel(measure.replace("_", " ") * (index % columns == 0), **AS_TEXT)
        readable(axes.yaxis)
        axes.grid(alpha=0.3)
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=len(_STYLES), frameon=False)
    return shown_in_notebooks(figure)


def _kind(row: Mapping[str, Any], floor: float) -> str:
    if row["mean"] is None or not row["mean"] >= floor:
        return "lower still, or no score"
    return (
        "misses a limit" if row.get("unmet") else "stopped early" if row.get("stopped") else "trial"
    )


def _scale(axes: "Axes", axis: Axis) -> None:
    if axis.choices:
        places = range(0, len(axis.choices), -(-len(axis.choices) // _MOST_TICKS))
        labels = [shown(axis.choices[place])[:_LONGEST_TICK] for place in places]
        is_crowded = len(labels) * max(map(len, labels)) > 30
        slant: dict[str, Any] = {"rotation": 45, "ha": "right"} if is_crowded else {}
        axes.set_xticks(places, labels, **slant, **AS_TEXT)
        axes.set_xlim(-0.5, len(axis.choices) - 0.5)
    elif axis.log:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(lambda value, _: number(value))
        low, high = axes.get_xlim()
        if high < 100 * low:  # Matplotlib would label the minor ticks, over each other.
            ticks = [float(f"{x:.2g}") for x in np.geomspace(low, high, 7)[1::2]]
            axes.set_xticks(ticks, [*map(shown, ticks)])
            axes.minorticks_off()
    else:
        readable(axes.xaxis, most_steps=5)
        axes.locator_params(axis="x", integer=axis.is_whole)
