"""rlax as an outside oracle. It takes per-step discounts, and knows of no truncation."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgae.estimators import discounted_returns, gae, lambda_returns, td_errors, vtrace
from jaxgae.estimators.recurrence import WIDE_BATCH

rlax = pytest.importorskip("rlax")

GAMMA, LAM, STEPS = 0.9, 0.8, 32
TOLERANCE = {"rtol": 1e-5, "atol": 1e-5}

rng = np.random.default_rng(0)
REWARDS, LOG_RATIOS = rng.normal(size=(2, STEPS))
ALL_VALUES = rng.normal(size=STEPS + 1)
VALUES, NEXT_VALUES = ALL_VALUES[:-1], ALL_VALUES[1:]
DURATIONS = rng.exponential(size=STEPS)
TERMINATED = np.arange(STEPS) % 11 == 7
DISCOUNTS = np.where(TERMINATED, 0, GAMMA**DURATIONS)
SHARED = {"durations": DURATIONS, "terminated": TERMINATED, "gamma": GAMMA}


@pytest.mark.parametrize(("lam_per", "lambdas"), [("time", LAM**DURATIONS), ("decision", LAM)])
def test_gae_and_lambda_returns(lam_per, lambdas):
    arguments, options = (REWARDS, VALUES, NEXT_VALUES), {"lam": LAM, "lam_per": lam_per, **SHARED}
    assert_allclose(
        gae(*arguments, **options).advantages,
        rlax.truncated_generalized_advantage_estimation(REWARDS, DISCOUNTS, lambdas, ALL_VALUES),
        **TOLERANCE,
    )
    assert_allclose(
        lambda_returns(*arguments, **options),
        rlax.lambda_returns(REWARDS, DISCOUNTS, NEXT_VALUES, lambdas),
        **TOLERANCE,
    )


@pytest.mark.parametrize(
    ("method", "width", "lam_per"), [("scan", WIDE_BATCH, "decision"), ("associative", 1, "time")]
)
def test_a_lambda_for_each_step(method, width, lam_per):
    lams = np.random.default_rng(1).uniform(-0.2, 1.2, STEPS).clip(0, 1)
    lambdas = lams**DURATIONS if lam_per == "time" else lams
    columns = [REWARDS, VALUES, NEXT_VALUES, LOG_RATIOS, DURATIONS, TERMINATED, lams]
    *arguments, ratios, durations, terminated, lam = (np.tile(x, (width, 1)) for x in columns)
    options = {"durations": durations, "terminated": terminated, "gamma": GAMMA, "time_axis": 1}
    options |= {"method": method, "lam_per": lam_per}
    assert_allclose(
        gae(*arguments, lam=lam, **options).advantages[-1],
        rlax.truncated_generalized_advantage_estimation(REWARDS, DISCOUNTS, lambdas, ALL_VALUES),
        **TOLERANCE,
    )
    assert_allclose(
        jax.jit(lambda lam: lambda_returns(*arguments, lam=lam, **options))(lam)[-1],
        rlax.lambda_returns(REWARDS, DISCOUNTS, NEXT_VALUES, lambdas),
        **TOLERANCE,
    )
    errors = rlax.vtrace(VALUES, NEXT_VALUES, REWARDS, DISCOUNTS, np.exp(LOG_RATIOS), lambdas)
    targets = vtrace(*arguments, ratios, lam=lam, **options).targets
    assert_allclose(targets[-1], errors + VALUES, **TOLERANCE)


def test_discounted_returns():
    expected = rlax.discounted_returns(REWARDS, DISCOUNTS, NEXT_VALUES)
    assert_allclose(discounted_returns(REWARDS, NEXT_VALUES, **SHARED), expected, **TOLERANCE)


def test_td_errors():
    expected = jax.vmap(rlax.td_learning)(VALUES, REWARDS, DISCOUNTS, NEXT_VALUES)
    assert_allclose(td_errors(REWARDS, VALUES, NEXT_VALUES, **SHARED), expected, **TOLERANCE)


@pytest.mark.parametrize(("method", "width"), [("scan", WIDE_BATCH), ("associative", 1)])
def test_vtrace(method, width):
    expected = rlax.vtrace_td_error_and_advantage(
        *(VALUES, NEXT_VALUES, REWARDS, DISCOUNTS, np.exp(LOG_RATIOS)),
        lambda_=LAM**DURATIONS,
        clip_rho_threshold=1.5,
        clip_pg_rho_threshold=2.0,
    )
    columns = [REWARDS, VALUES, NEXT_VALUES, LOG_RATIOS, DURATIONS, TERMINATED]
    *arguments, durations, terminated = (np.tile(each[:, None], width) for each in columns)
    advantages, targets = vtrace(
        *arguments,
        durations=durations,
        terminated=terminated,
        gamma=GAMMA,
        lam=LAM,
        clip_rho=1.5,
        clip_pg_rho=2.0,
        method=method,
    )
    assert_allclose(advantages[:, -1], expected.pg_advantage, **TOLERANCE)
    assert_allclose(targets[:, -1], expected.errors + VALUES, **TOLERANCE)
