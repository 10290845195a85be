"""The learning curves of a run."""

from pathlib import Path

import numpy as np

from jaxgae.run.folder import replacing
from jaxgae.run.logs import Row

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
    from matplotlib.figure import Figure  # Slow to import, and only needed at the end.

    figure = Figure(figsize=(11, 6), layout="constrained")
    panels = [name for name in _PANELS if any(row[name] is not None for row in rows)]
    for axes, name in zip(figure.subplots(2, 3).flat, panels, strict=False):
        for seed in sorted({row["seed"] for row in rows}):
            points = [(row["step"], row[name]) for row in rows if row["seed"] == seed]
            steps, values = np.array(points, float).T
            known = np.isfinite(values)
            axes.plot(steps[known], values[known], marker="." if known.sum() < 10 else None)
        axes.set(title=name.replace("_", " "), xlabel="steps")
        axes.ticklabel_format(axis="x", scilimits=(0, 4))
        axes.grid(alpha=0.3)
    with replacing(path) as partial:
        figure.savefig(partial, dpi=100)
