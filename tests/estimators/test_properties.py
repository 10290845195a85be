"""Laws that hold for any rollout. Shapes are few and fixed, as each one is a compilation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

from jaxgae.estimators import discounted_returns, gae, td_errors, vtrace
from jaxgae.estimators.recurrence import WIDE_BATCH
from tests.estimators import reference
from tests.estimators.reference import random_rollout, without

SHAPE = (7, 2)
TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)
amounts = arrays(np.float32, SHAPE, elements=st.floats(-8, 8, width=32))
durations = st.sampled_from([0.0, 1.0]) | st.floats(2.0**-20, 32, width=32)
rollouts = st.fixed_dictionaries(
    {
        "rewards": amounts,
        "values": amounts,
        "next_values": amounts,
        "durations": arrays(np.float32, SHAPE, elements=durations),
        "terminated": arrays(bool, SHAPE, fill=st.just(False)),
        "truncated": arrays(bool, SHAPE, fill=st.just(False)),
    }
)
factors = st.sampled_from([0.0, 1.0]) | st.floats(1e-3, 1)
lam_pers = st.sampled_from(["time", "decision"])
reward_ats = st.sampled_from(["start", "end", "spread"])
methods = st.sampled_from(["scan", "associative"])


@seeded
@given(rollouts, factors, factors, lam_pers, reward_ats)
def test_gae_matches_the_explicit_sum(rollout, gamma, lam, lam_per, reward_at):
    options = {"gamma": gamma, "lam": lam, "lam_per": lam_per, "reward_at": reward_at}
    expected = reference.advantages(rollout, **options)
    result = gae(**rollout, **options, method="scan")
    assert_allclose(result, [expected, expected + rollout["values"]], **TOLERANCE)


@seeded
@given(rollouts, factors, factors)
def test_the_two_methods_agree(rollout, gamma, lam):
    assert_allclose(
        gae(**rollout, gamma=gamma, lam=lam, method="associative"),
        gae(**rollout, gamma=gamma, lam=lam, method="scan"),
        **TOLERANCE,
    )


@seeded
@given(rollouts, factors, factors, lam_pers)
def test_unit_durations_give_ordinary_gae(rollout, gamma, lam, lam_per):
    expected = reference.advantages(rollout | {"durations": np.ones(SHAPE)}, gamma, lam, "decision")
    result = gae(**without(rollout, "durations"), gamma=gamma, lam=lam, lam_per=lam_per)
    assert_allclose(result.advantages, expected, **TOLERANCE)


@seeded
@given(rollouts, factors, factors, reward_ats, st.floats(0.1, 1000))
def test_the_unit_of_time_does_not_matter(rollout, gamma, lam, reward_at, ticks):
    rescaled = rollout | {"durations": rollout["durations"] * ticks}
    options = {"reward_at": reward_at, "method": "scan"}
    assert_allclose(
        gae(**rescaled, gamma=gamma ** (1 / ticks), lam=lam ** (1 / ticks), **options),
        gae(**rollout, gamma=gamma, lam=lam, **options),
        **TOLERANCE,
    )


@seeded
@given(
    rollouts,
    st.integers(1, SHAPE[0] - 1),
    st.sampled_from(["terminated", "truncated"]),
    st.sampled_from([np.nan, np.inf, 1e30]),
    methods,
)
def test_no_episode_reaches_another(rollout, boundary, ending, junk, method):
    rollout[ending][boundary - 1] = True
    options = {"gamma": 0.9, "lam": 0.8, "method": method}
    clean = gae(**rollout, **options).advantages
    is_early = np.arange(SHAPE[0]) < boundary
    for spoiled in (is_early, ~is_early):
        changes = {
            name: np.where(spoiled[:, None], np.float32(junk), rollout[name])
            for name in ("rewards", "values", "next_values")
        }
        result = gae(**rollout | changes, **options).advantages
        assert_array_equal(result[~spoiled], clean[~spoiled])


@seeded
@given(rollouts, factors, reward_ats)
def test_td_errors_match_their_formula(rollout, gamma, reward_at):
    errors = td_errors(**rollout, gamma=gamma, reward_at=reward_at)
    assert_allclose(errors, reference.residuals(rollout, gamma, reward_at), **TOLERANCE)


@seeded
@given(rollouts, factors, reward_ats)
def test_returns_are_the_targets_at_lam_one(rollout, gamma, reward_at):
    # The values in between cancel once each step starts where the one before it ended.
    rollout["values"] = np.roll(rollout["next_values"], 1, axis=0)
    expected = reference.advantages(rollout, gamma, 1.0, reward_at=reward_at) + rollout["values"]
    returns = discounted_returns(**without(rollout, "values"), gamma=gamma, reward_at=reward_at)
    assert_allclose(returns, expected, **TOLERANCE)


@seeded
@given(rollouts, factors, factors, lam_pers)
def test_vtrace_on_policy_is_gae(rollout, gamma, lam, lam_per):
    options = {"gamma": gamma, "lam": lam, "lam_per": lam_per}
    expected = reference.advantages(rollout, **options)
    result = vtrace(**rollout, log_ratios=np.zeros(SHAPE), **options)
    assert_allclose(result, [expected, expected + rollout["values"]], **TOLERANCE)


@pytest.mark.parametrize(
    "left_out", [(), ("durations", "terminated", "truncated")], ids=["given", "defaults"]
)
def test_wide_batches_match_the_explicit_sum(left_out):
    rollout = random_rollout((7, WIDE_BATCH))
    for name in left_out:
        rollout[name][:] = name == "durations"
    options = {"gamma": 0.9, "lam": 0.8, "reward_at": "spread"}
    result = gae(**without(rollout, *left_out), **options)
    assert_allclose(result.advantages, reference.advantages(rollout, **options), **TOLERANCE)
