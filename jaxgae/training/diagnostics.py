"""Turning what a compiled chunk reported into an error."""

import math
from collections.abc import Sequence

import numpy as np

from jaxgae.core.errors import TrainingError
from jaxgae.learners.faults import raise_fault


def check_chunk(
    metrics: dict[str, np.ndarray],
    must_be_finite: Sequence[str],
    seed: int,
    done: int,
    shape: tuple[int, int],
) -> None:
    """Raise at the first bad iteration of one seed, after `done` rollouts of this [T, B] shape."""
    names = [name for name in (*must_be_finite, "parameter_norm") if name in metrics]
    finite = np.isfinite([metrics[name] for name in names])
    bad = (metrics["fault"][:, 0] >= 0) | ~finite.all(0)
    if not bad.any():
        return
    index = int(bad.argmax())
    raise_fault(metrics["fault"][index], (done + index) * shape[0], f"with seed {seed}")
    raise TrainingError(
        f"with seed {seed}, {names[finite[:, index].argmin()]} stopped being finite at "
        f"step {(done + index + 1) * math.prod(shape)}: check the size of rewards and "
        "observations, or lower learner.learning_rate"
    )
