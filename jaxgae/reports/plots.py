"""The learning curves of a run, or of several."""

import io
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxgae.core.errors import ConfigError
from jaxgae.core.files import replacing
from jaxgae.core.numbers import tick
from jaxgae.evaluation.scores import mean_and_half_width
from jaxgae.storage.folder import Row

if TYPE_CHECKING:
    from matplotlib.axis import Axis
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
_FURTHER_PANELS = "info.", "multiplier.", "eval.return", "eval.reward_rate"
_MOST_FURTHER_PANELS = 24
# A user's name may hold $ signs.
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def plot_curves(rows: list[Row], path: Path) -> None:
    """Draw six panels and one for each reported or evaluated figure, with a line for each seed.

    Metrics that a task lacks make way for others.
    """
    by_seed = defaultdict(list)
    for row in rows:
        by_seed[row["seed"]].append(row)
    having = {name: None for row in rows for name, value in row.items() if value is not None}
    panels = [name for name in _PANELS if name in having][:6]
    panels += [name for name in having if name.startswith(_FURTHER_PANELS)][:_MOST_FURTHER_PANELS]
    lines = max(-(-len(panels) // 3), 2)
    # Fixed margins: an automatic layout would draw the figure twice at the end of every run.
    figure = new_figure(11, 3 * lines, None)
    figure.subplots_adjust(0.1, 0.16 / lines, 0.97, 1 - 0.1 / lines, wspace=0.45, hspace=0.4)
    for index, name in enumerate(panels, 1):
        axes = figure.add_subplot(lines, 3, index)
        for seed_rows in by_seed.values():
            points = [(row["step"], row.get(name)) for row in seed_rows]
            steps, values = np.array(points, float).T
            known = np.isfinite(values)
            axes.plot(steps[known], values[known], marker="." if known.sum() < 10 else None)
        axes.set_title(_label(name), **AS_TEXT)
        axes.set_xlabel("steps")
        readable(axes.xaxis, most_steps=3)
        readable(axes.yaxis)
        axes.grid(alpha=0.3)
    save(figure, path, through_link=False)


def prove() -> None:
    """Draw something, so that a broken Matplotlib is found before a run and not after it."""
    figure = new_figure(0.2, 0.2, None)
    figure.text(0, 0, "0")
    figure.savefig(io.BytesIO(), format="png")


def compare(logs: dict[str, list[Row]], metric: str | None, x: str) -> "Figure":
    """Draw one metric of labelled logs, as the mean over seeds with a 95% band."""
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
    figure = new_figure(8, 4.5, "constrained")
    axes, lines = figure.subplots(), []
    for rows in logs.values():
        places, means, half_widths = _over_seeds(rows, metric, x)
        lines += axes.plot(places, means, marker="." if len(places) < 10 else None)
        band = means - half_widths, means + half_widths
        axes.fill_between(places, *band, color=lines[-1].get_color(), alpha=0.2, linewidth=0)
    # Set afterwards, a label may start with _.
    legend = axes.legend(lines, ["run"] * len(lines))
    for text, label in zip(legend.get_texts(), logs, strict=True):
        text.set(text=label, **AS_TEXT)
    axes.set_xlabel(_AXES[x])
    axes.set_ylabel(_label(metric), **AS_TEXT)
    readable(axes.xaxis, most_steps=6)
    readable(axes.yaxis)
    axes.grid(alpha=0.3)
    return shown_in_notebooks(figure)


def gains(table: list[dict[str, Any]], measure: str) -> "Figure":
    """Draw each row's paired gain on the first, and then each reported figure, with 95% bars.

    Scenarios are bands, in which each contestant keeps its colour. They differ in the measure
    itself, so that is drawn too.
    """
    gained = [(row["gain"], row["gain_half_width"]) for row in table]
    panels = [(f"{_label(measure)}: gain on {table[0]['name']}", gained)]
    labels = [row["name"] for row in table]
    size, has_scenarios = len({*labels}), "scenario" in table[0]
    if has_scenarios:
        panels.append((_label(measure), [(row["mean"], row["half_width"]) for row in table]))
        labels = [f"{row['scenario']}: {row['name']}" for row in table]
    for key in list(table[0]["info"])[:_MOST_FURTHER_PANELS]:
        panels.append((key, [(row["info"][key], row["info_half_width"][key]) for row in table]))
    lines, columns = -(-len(panels) // 4), min(len(panels), 4)
    height, places = lines * (1 + 0.35 * len(table)), np.arange(len(table))
    figure = new_figure(2 + 3 * columns, height, "constrained")
    for index, (title, points) in enumerate(panels):
        axes = figure.add_subplot(lines, columns, index + 1)
        means, half_widths = np.array(points, float).T
        for own in places.reshape(-1, size).T if has_scenarios else [places]:
            axes.errorbar(means[own], own, xerr=half_widths[own], fmt="o", capsize=3)
        for start in places[size :: 2 * size]:
            axes.axhspan(start - 0.5, start + size - 0.5, color="0.93", zorder=0)
        axes.set_yticks(places, [label * (index % columns == 0) for label in labels], **AS_TEXT)
        axes.set_ylim(len(table) - 0.5, -0.5)
        axes.set_title(title, fontsize="medium", **AS_TEXT)
        readable(axes.xaxis, most_steps=4)
        axes.grid(alpha=0.3)
    figure.axes[0].axvline(0, color="black", linewidth=1)
    return shown_in_notebooks(figure)


def readable(axis: "Axis", most_steps: int | None = None) -> None:
    """Label an axis in full, with no offset or power of ten. Wide labels need `most_steps`."""
    axis.set_major_formatter(lambda value, _: tick(value, np.ptp(axis.get_view_interval())))
    axis.get_major_locator().set_params(nbins=most_steps or "auto")  # type: ignore[call-arg]


def check_kind(path: Path) -> str:
    kind = path.suffix.removeprefix(".").lower() or "png"
    if kind not in new_figure(1, 1, None).canvas.get_supported_filetypes():
        raise ConfigError(f"cannot draw a .{kind} file: use .png, .svg or .pdf")
    return kind


def save(figure: "Figure", path: Path, through_link: bool = True) -> None:
    kind = check_kind(path)
    with replacing(path, through_link) as partial:
        figure.savefig(partial, format=kind, dpi=100)


def _label(metric: str) -> str:
    return metric if "." in metric else metric.replace("_", " ")


def _over_seeds(rows: list[Row], metric: str, x: str) -> np.ndarray:
    """Seeds are matched by step. In simulated time, a step lies at the mean of their clocks."""
    by_step = defaultdict(list)
    for row in rows:
        if row.get(metric) is not None:
            by_step[row["step"]].append(row)
    points = [
        (np.mean([row[x] for row in peers]), *mean_and_half_width([row[metric] for row in peers]))
        for peers in by_step.values()
    ]
    return np.array(points, float).T


def new_figure(width: float, height: float, layout: Literal["constrained"] | None) -> "Figure":
    from matplotlib.figure import Figure  # Slow to import, and only needed at the end.

    return Figure(figsize=(width, height), layout=layout)


def shown_in_notebooks(figure: "Figure") -> "Figure":
    """A figure made without pyplot would otherwise appear as a line of text."""

    def png() -> bytes:
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
        return buffer.getvalue()

    vars(figure)["_repr_png_"] = png
    return figure
