"""Condensing a chunk of iterations into one log row."""

import math

import numpy as np

from jaxgae.learners.measures import COUNT, WEIGHT
from jaxgae.learners.metrics import EPISODE_METRICS
from jaxgae.storage.folder import Row


def summarize(metrics: dict[str, np.ndarray]) -> Row:
    """Average one seed's metrics [iterations]: totals by episode, and the rate by time."""
    row = {}
    for name, values in metrics.items():
        if name in ("fault", "stray_part") or name.startswith((WEIGHT, COUNT)):
            continue
        weights = np.isfinite(values).astype(float)
        if name in EPISODE_METRICS:
            weights *= metrics["episodes"]
        weights *= metrics.get(WEIGHT + name, 1)
        total = weights.sum()
        row[name] = float(np.where(weights > 0, values, 0) @ weights / total) if total else math.nan
    row |= {name: int(metrics[name].sum()) for name in ("episodes", "terminations")}
    row["elapsed"] = float(metrics["elapsed"].sum(dtype=float))
    row["reward_rate"] = row["reward"] / row["duration"] if row["duration"] else math.nan
    return {name: value if math.isfinite(value) else None for name, value in row.items()}
