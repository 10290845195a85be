import numpy as np
import pytest

import jaxgae
from jaxgae.reports.logs import describe_trend

PROGRESS = np.linspace(0, 1, 100)


def log(scores, key="reward_rate", **others):
    return [{"return": None, "reward_rate": 1.0, key: score, **others} for score in scores]


@pytest.mark.parametrize(
    ("curve", "verdict"),
    [
        (10 * PROGRESS, "still improving"),
        (1000 + 10 * PROGRESS, "still improving"),
        # The first policy's disaster must not hide a rise that goes on.
        (np.r_[-1e4, (10 * PROGRESS - 20)[1:]], "still improving"),
        (np.minimum(30 * PROGRESS, 10), "no longer improving"),
        (np.minimum(30 * PROGRESS, 28 - 24 * PROGRESS), "getting worse"),
        (np.maximum(20 - 100 * PROGRESS, 10), "worse than at the start"),
        (0 * PROGRESS, "no clear improvement"),
    ],
)
def test_a_noisy_curve_gets_the_right_words(curve, verdict):
    noises = np.random.default_rng(0).normal(0, 0.3, (100, len(curve)))
    assert np.mean([describe_trend(log(curve + x)).startswith(verdict) for x in noises]) >= 0.9


def test_a_task_that_terminates_is_judged_by_its_return():
    rows = log(500 * PROGRESS, "return", terminations=1)
    assert describe_trend(rows).startswith("still improving: its return")


def test_a_rate_is_no_success_where_training_never_saw_an_ending():
    rows = log(np.minimum(30 * PROGRESS, 10), terminations=0)
    assert describe_trend(rows, can_terminate=True).startswith("blind to how episodes end")


@pytest.mark.slow
def test_a_run_ends_by_saying_so_where_progress_is_shown(capsys):
    config = jaxgae.Config.load("job_selection", "total_steps=512", "eval.episodes=0")
    (trend,) = jaxgae.train(config, progress=True).summary["trend"]
    assert trend.startswith("too short to tell")
    assert capsys.readouterr().err.endswith(f"seed 0: {trend}\n")
