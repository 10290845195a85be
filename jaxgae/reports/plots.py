"""The learning curves of a run, or of several."""

import io
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from jaxgae.core.errors import ConfigError
from jaxgae.evaluation.confidence import mean_and_half_width
from jaxgae.storage.folder import Row, replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_AXES = {"step": "steps", "time": "simulated time", "wall_time": "seconds of training"}
_PANELS = (
    "return",
    "reward_rate",
    "episode_time",
    "entropy",
    "value_loss",
    "explained_variance",
    "approx_kl",
    "clip_fraction",
    "gradient_norm",
)


def plot_curves(rows: list[Row], path: Path) -> None:
    """Draw six panels, with a line for each seed. Metrics that a task lacks make way for others."""
    # Fixed margins: an automatic layout would draw the figure twice at the end of every run.
    figure = _new_figure(11, 6, None)
    figure.subplots_adjust(0.07, 0.08, 0.98, 0.95, wspace=0.3, hspace=0.4)
    by_seed = defaultdict(list)
    for row in rows:
        by_seed[row["seed"]].append(row)
    panels = [name for name in _PANELS if any(row.get(name) is not None for row in rows)]
    for axes, name in zip(figure.subplots(2, 3).flat, panels, strict=False):
        for own in by_seed.values():
            points = [(row["step"], row.get(name)) for row in own]
            steps, values = np.array(points, float).T
            known = np.isfinite(values)
            axes.plot(steps[known], values[known], marker="." if known.sum() < 10 else None)
        axes.set(title=name.replace("_", " "), xlabel="steps")
        axes.ticklabel_format(axis="x", scilimits=(0, 4))
        axes.grid(alpha=0.3)
    save(figure, path)


def prove() -> None:
    """Draw something, so that a broken Matplotlib is found before a run and not after it."""
    figure = _new_figure(0.2, 0.2, None)
    figure.text(0, 0, "0")
    figure.savefig(io.BytesIO(), format="png")


def compare(logs: dict[str, list[Row]], metric: str | None, x: str) -> "Figure":
    """Draw one metric of labelled logs, as the mean over seeds with a 95% band."""
    x = "step" if x == "steps" else x
    if x not in _AXES:
        raise ConfigError(f"x must be one of {', '.join(_AXES)}, not {x!r}")
    if not logs:
        raise ConfigError("there is no run to plot")
    having = [
        {key for row in rows for key in row if row[key] is not None} for rows in logs.values()
    ]
    metric = metric or ("return" if all("return" in keys for keys in having) else "reward_rate")
    for label, keys in zip(logs, having, strict=True):
        if metric not in keys:
            raise ConfigError(
                f"{label} has no {metric!r} to plot, but has {', '.join(sorted(keys))}"
            )
    figure = _new_figure(8, 4.5, "constrained")
    axes, lines = figure.subplots(), []
    for rows in logs.values():
        places, means, half_widths = _over_seeds(rows, metric, x)
        lines += axes.plot(places, means, marker="." if len(places) < 10 else None)
        band = means - half_widths, means + half_widths
        axes.fill_between(places, *band, color=lines[-1].get_color(), alpha=0.2, linewidth=0)
    # Set afterwards and unparsed, a label may start with _ or hold $ signs.
    legend = axes.legend(lines, ["run"] * len(lines))
    for text, label in zip(legend.get_texts(), logs, strict=True):
        text.set(text=label, parse_math=False, usetex=False)
    axes.set(xlabel=_AXES[x], ylabel=metric.replace("_", " "))
    axes.grid(alpha=0.3)
    return _shown_in_notebooks(figure)


def save(figure: "Figure", path: Path) -> None:
    kind = path.suffix.removeprefix(".").lower() or "png"
    if kind not in figure.canvas.get_supported_filetypes():
        raise ConfigError(f"cannot draw a .{kind} file: use .png, .svg or .pdf")
    with replacing(path) as partial:
        figure.savefig(partial, format=kind, dpi=100)


def _over_seeds(rows: list[Row], metric: str, x: str) -> np.ndarray:
    """Seeds are matched by step. In simulated time, a step lies at the mean of their clocks."""
    by_step = defaultdict(list)
    for row in rows:
        if row.get(metric) is not None:
            by_step[row["step"]].append(row)
    points = [
        (np.mean([row[x] for row in own]), *mean_and_half_width([row[metric] for row in own]))
        for own in by_step.values()
    ]
    return np.array(points, float).T


def _new_figure(width: float, height: float, layout: Literal["constrained"] | None) -> "Figure":
    from matplotlib.figure import Figure  # Slow to import, and only needed at the end.

    return Figure(figsize=(width, height), layout=layout)


def _shown_in_notebooks(figure: "Figure") -> "Figure":
    """A figure made without pyplot would otherwise appear as a line of text."""

    def png() -> bytes:
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
        return buffer.getvalue()

    vars(figure)["_repr_png_"] = png
    return figure
