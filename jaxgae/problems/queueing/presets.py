"""The networks of Dai and Gluzman, *Queueing Network Controls via Deep Reinforcement Learning*."""

import re

import numpy as np

from jaxgae.core.types import Numbers

_FIXED: dict[str, dict[str, Numbers]] = {
    "n_model": {
        "arrival_rates": [1.235, 0.38],
        "service_rates": [[1, 0], [0.5, 1]],
        "holding_costs": [3, 1],
    },
    "criss_cross_heavy": {
        "arrival_rates": [0.9, 0, 0.9],
        "service_rates": [2, 1, 2],
        "stations": [0, 1, 0],
        "routing": [[0, 1, 0], [0, 0, 0], [0, 0, 0]],
    },
}


def preset(name: str) -> dict[str, Numbers]:
    if isinstance(name, str) and name in _FIXED:
        return _FIXED[name]
    if match := re.fullmatch(r"reentrant_([2-9]|[1-9]\d)", str(name)):
        return _reentrant_line(int(match[1]))
    raise ValueError(
        f"preset must be {', '.join(_FIXED)} or reentrant_2 to reentrant_99, got {name!r}"
    )


def _reentrant_line(stations: int) -> dict[str, Numbers]:
    """Three streams pass every station, and the first comes round again as the second."""
    classes = 3 * stations
    routing = np.eye(classes, k=3)
    routing[classes - 3, 1] = 1
    return {
        "arrival_rates": 9 / 140 * np.isin(np.arange(classes), (0, 2)),
        "service_rates": 1 / np.resize([8, 2, 4, 6, 7, 1], classes),
        "stations": np.arange(classes) // 3,
        "routing": routing,
    }
