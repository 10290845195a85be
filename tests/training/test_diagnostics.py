import math
import re

import numpy as np
import pytest

from jaxgae import TrainingError
from jaxgae.learners.timing import time_unit_warnings
from jaxgae.reports.logs import summarize
from jaxgae.training.loop import check_chunk

BETA, TRACE = -math.log(0.99), -math.log(0.95)


@pytest.mark.parametrize(
    ("duration", "discount_rate", "trace_rate", "expected"),
    [
        (1, BETA, TRACE, []),
        (60, BETA, None, []),
        (1, math.inf, math.inf, []),
        (1000, 0, None, []),
        (60, BETA, TRACE, [r"lam \*\* dt is 0.046 .* time.lam = 0.9991"]),
        (150, BETA, None, [r"gamma \*\* dt is 0.22 "]),
        (600, BETA, None, [r"gamma \*\* dt is 0.0024 .* time.half_life = 120_000"]),
        (1e-4, BETA, TRACE, ["horizon is 994,992 decisions"]),
        (0, BETA, TRACE, ["no decision has taken any time"]),
    ],
)
def test_a_degenerate_time_unit_is_explained(duration, discount_rate, trace_rate, expected):
    warnings = time_unit_warnings(duration, discount_rate, trace_rate)
    assert len(warnings) == len(expected)
    assert all(map(re.search, expected, warnings))


def test_the_first_quantity_that_went_bad_is_named():
    names = ("value_loss", "policy_loss", "entropy", "gradient_norm", "parameter_norm")
    metrics = {name: np.array([1, 1, np.nan]) for name in names} | {"fault": np.full((3, 3), -1)}
    metrics["gradient_norm"][1] = np.inf
    with pytest.raises(TrainingError, match=f"gradient_norm .* step {(2**30 + 2) * 32}:"):
        check_chunk(metrics, names[:-1], 0, 2**30, (8, 4))


def test_a_log_row_weighs_returns_by_episode_and_rates_by_time():
    row = summarize(
        {
            "return": np.array([10, np.nan, 2]),
            "episodes": np.array([1, 0, 3]),
            "terminations": np.array([1, 0, 1]),
            "reward": np.array([1.0, 1, 1]),
            "duration": np.array([1.0, 1, 4]),
            "elapsed": np.array([8.0, 8, 32]),
            "reward_rate": np.array([1, 1, 0.25]),
            "explained_variance": np.full(3, np.nan),
        }
    )
    assert (row["return"], row["episodes"], row["reward_rate"]) == (4, 4, 0.5)
    assert row["explained_variance"] is None
