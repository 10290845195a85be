"""Cases small enough to work out on paper."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxgae.estimators import (
    discounted_cumsum,
    discounted_returns,
    gae,
    join_episodes,
    lambda_returns,
    shift_values,
    td_errors,
    vtrace,
)

REWARDS, VALUES, NEXT_VALUES, DURATIONS = [1, 3, 3], [1, 2, 4], [2, 8, 6], [2, 1, 3]
ROW_1 = [0, 1, 0]
both_methods = pytest.mark.parametrize("method", ["scan", "associative"])


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"truncated": ROW_1}, [0.8125, 5, -0.25]),
        ({"terminated": ROW_1}, [0.5625, 1, -0.25]),
        ({"terminated": ROW_1, "truncated": ROW_1}, [0.5625, 1, -0.25]),
        ({"terminated": ROW_1, "next_values": [2, math.nan, 6]}, [0.5625, 1, -0.25]),
        ({"truncated": ROW_1, "lam_per": "decision"}, [1.125, 5, -0.25]),
        # What three common mistakes would give for the first case, here asked for on purpose.
        ({"truncated": ROW_1, "next_values": [2, 4, 6]}, [0.6875, 3, -0.25]),
        ({}, [0.80859375, 4.9375, -0.25]),
        ({"truncated": ROW_1, "durations": [2, 0, 3]}, [1.0625, 9, -0.25]),
    ],
)
def test_three_rows(case, expected):
    arguments = {"next_values": NEXT_VALUES, "durations": DURATIONS} | case
    result = gae(REWARDS, VALUES, **arguments, gamma=0.5, lam=0.5)
    assert_allclose(result.advantages, expected, rtol=1e-6)
    assert_allclose(result.targets, np.add(expected, VALUES), rtol=1e-6)


def test_the_other_estimators_on_three_rows():
    shared = {"durations": DURATIONS, "truncated": ROW_1, "discount_rate": math.log(2)}
    errors = td_errors(REWARDS, VALUES, NEXT_VALUES, **shared)
    assert_allclose(errors, [0.5, 5, -0.25], rtol=1e-6)
    returns = lambda_returns(REWARDS, VALUES, NEXT_VALUES, lam=0.5, **shared)
    assert_allclose(returns, [1.8125, 7, 3.75], rtol=1e-6)
    returns = discounted_returns(REWARDS, [math.nan, 8, 6], **shared)
    assert_allclose(returns, [2.75, 7, 3.75], rtol=1e-6)
    advantages, targets = vtrace(
        REWARDS, VALUES, NEXT_VALUES, np.log([2, 0.5, 4]), clip_pg_rho=3, **shared
    )
    assert_allclose(targets, [1 + 0.5 + 2.5 / 4, 2 + 2.5, 4 - 0.25], rtol=1e-6)
    assert_allclose(advantages, [2 * (0.5 + 2.5 / 4), 2.5, 3 * -0.25], rtol=1e-6)


def two_step_targets(terminated, lam):
    return [0.9405 + 0.0495 * lam, 1] if terminated else [0.9405 + 0.980595 * lam, 1.9405]


@both_methods
@pytest.mark.parametrize("lam", [0, 0.5, 1])
@pytest.mark.parametrize(
    "endings", [(True,), (False,), *itertools.product([True, False], repeat=2)], ids=str
)
def test_two_step_episodes_directly_and_joined(endings, lam, method):
    count = len(endings)
    expected = [two_step_targets(terminated, lam) for terminated in endings]
    settings = {"gamma": 0.99, "lam": lam, "method": method}

    direct = gae(
        [0, 1] * count,
        [0, 0.95] * count,
        [0.95, 0.95] * count,
        terminated=[flag for terminated in endings for flag in (False, terminated)],
        truncated=[flag for terminated in endings for flag in (False, not terminated)],
        **settings,
    )
    assert_allclose(direct.targets, np.ravel(expected), rtol=1e-6)

    joined = join_episodes([[0, 1]] * count, [[0, 0.95, 0.95]] * count, terminated=endings)
    assert_allclose(joined.split(gae(**joined.arrays, **settings).targets), expected, rtol=1e-6)


@both_methods
@pytest.mark.parametrize("durations", [[1, 4, 15], [1, 4, 15, 99], jnp.array([1, 4, 15])])
def test_cumsum_adds_up_exponents(durations, method):
    sums = discounted_cumsum([0, 1, 2, 3], durations, gamma=0.9, method=method)
    assert_allclose(sums, [2.4457099638, 2.7174555153, 2.6176733963, 3], rtol=1e-6)


def test_cumsum_along_the_last_axis_and_with_a_scalar_duration():
    sums = discounted_cumsum(np.ones((2, 3)), [[1, 2], [0, 1]], gamma=0.5, time_axis=-1)
    assert_allclose(sums, [[1.625, 1.25, 1], [2.5, 1.5, 1]], rtol=1e-6)
    assert_allclose(discounted_cumsum([4, 4], 2, gamma=0.5), [5, 4], rtol=1e-6)
    assert_array_equal(discounted_cumsum([7], [], gamma=0.5), [7])


@pytest.mark.parametrize(
    ("reward_at", "gamma", "weights"),
    [
        ("start", 0.5, [1, 1, 1]),
        ("end", 0.5, [1, 0.5**1e-9, 0.25]),
        ("spread", 0.5, [1, 1, 0.75 / math.log(4)]),
        ("spread", 1, [1, 1, 1]),
        ("spread", 0, [1, 0, 0]),
        ("end", 0, [1, 0, 0]),
    ],
)
def test_reward_timing(reward_at, gamma, weights):
    zeros = np.zeros(3)
    errors = td_errors(
        [1, 1, 1], zeros, zeros, durations=[0, 1e-9, 2], gamma=gamma, reward_at=reward_at
    )
    assert_allclose(errors, weights, rtol=1e-6)


@pytest.mark.parametrize(("lam_per", "first"), [("time", 1 + 2 - 1 + 1), ("decision", 1 + 2 - 1)])
def test_a_step_of_no_duration_does_not_decay_even_at_zero(lam_per, first):
    def advantages(zero):
        return gae(
            REWARDS, VALUES, NEXT_VALUES, durations=[0, 1, 3], gamma=zero, lam=zero, lam_per=lam_per
        ).advantages

    assert_array_equal(advantages(0), [first, 1, -1])
    assert_array_equal(jax.jit(advantages)(0.0), [first, 1, -1])


def test_gamma_near_one_keeps_its_digits():
    assert_allclose(discounted_cumsum([0, 1], [1e6], gamma=0.999999)[0], 0.999999**1e6, rtol=1e-6)


def test_integer_durations_beyond_32_bits_do_not_wrap():
    nanoseconds = np.array([5_000_000_000])
    sums = discounted_cumsum([0, 1], nanoseconds, discount_rate=1e-9)
    assert_allclose(sums[0], math.exp(-5), rtol=1e-6)


def test_episodes_of_unequal_length_are_joined_and_split():
    joined = join_episodes(
        rewards=[[1, 3], [], [3]],
        values=[[1, 2, 8], [5], [4, 6]],
        durations=[[2, 1], [], 3],
        terminated=[False, True, False],
    )
    first, empty, last = joined.split(gae(**joined.arrays, gamma=0.5, lam=0.5).advantages)
    assert joined.lengths == (2, 0, 1)
    assert_allclose(first, [0.8125, 5], rtol=1e-6)
    assert empty.shape == (0,)
    assert_allclose(last, [-0.25], rtol=1e-6)


def test_joined_episodes_keep_their_trailing_axes():
    joined = join_episodes(
        [np.ones((2, 3)), np.ones((1, 3))], [np.zeros((3, 3)), np.ones((2, 3))], terminated=[1, 0]
    )
    first, second = joined.split(gae(**joined.arrays, gamma=0.5, lam=1).targets)
    assert_allclose(first, [[1.5] * 3, [1] * 3], rtol=1e-6)
    assert_allclose(second, [[1.5] * 3], rtol=1e-6)


def test_shift_values():
    assert_array_equal(shift_values([1, 2, 4], 6.5), [2, 4, 6.5])
    assert_array_equal(shift_values([[1, 2], [3, 4]], [5, 6], time_axis=-1), [[2, 5], [4, 6]])
    assert shift_values(np.zeros((0, 2)), [1, 2]).shape == (0, 2)
