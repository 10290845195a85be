"""Gradients: right at the edges of each range, and untouched by NaN in other episodes."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxgae.estimators import discounted_cumsum, gae, vtrace
from jaxgae.estimators.recurrence import WIDE_BATCH
from tests.estimators import reference
from tests.estimators.reference import random_rollout, without


def slope(function, point, step=1e-7):
    """Return a float64 finite difference that stays inside [0, 1]."""
    low, high = max(point - step, 0.0), min(point + step, 1.0)
    return (function(high) - function(low)) / (high - low)


@pytest.mark.parametrize(
    ("lam_per", "reward_at", "method", "mode"),
    [
        ("time", "start", "scan", jax.grad),
        ("decision", "end", "associative", jax.grad),
        ("time", "spread", "scan", jax.jacfwd),
    ],
)
def test_gradients_in_gamma_and_lam(lam_per, reward_at, method, mode):
    rollout = random_rollout((8,))
    # No duration lies between 0 and 1, where a power has no finite slope at 0.
    rollout["durations"] = np.array([1, 0, 2, 1, 1, 2.5, 0, 1], np.float32)
    options = {"lam_per": lam_per, "reward_at": reward_at}

    def total(gamma, lam):
        result = gae(**rollout, gamma=gamma, lam=lam, **options, method=method, stop_gradient=False)
        return result.advantages.sum()

    def expected(gamma, lam):
        return reference.advantages(rollout, gamma, lam, **options).sum()

    gradients = jax.jit(mode(total, argnums=(0, 1)))
    for gamma, lam in itertools.product([0.0, 0.5, 0.95, 0.9999, 1.0], [0.0, 0.7, 1.0]):
        by_gamma, by_lam = gradients(gamma, lam)
        assert_allclose(by_lam, slope(functools.partial(expected, gamma), lam), atol=1e-4)
        assert np.isfinite(by_gamma)
        if gamma > 0 or reward_at != "spread":
            assert_allclose(by_gamma, slope(functools.partial(expected, lam=lam), gamma), atol=1e-4)


def test_gradients_of_a_cumsum():
    def first(x, durations, discount_rate):
        return discounted_cumsum(x, durations, discount_rate=discount_rate)[0]

    gradients = jax.jit(jax.grad(first, (0, 1, 2)))
    by_x, by_durations, by_rate = gradients(np.ones(3), np.array([0.0, 2]), 0.5)
    assert_allclose(by_x, [1, 1, np.exp(-1)], rtol=1e-6)
    assert_allclose(by_durations, [-0.5 - 0.5 * np.exp(-1), -0.5 * np.exp(-1)], rtol=1e-6)
    assert_allclose(by_rate, -2 * np.exp(-1), rtol=1e-6)


def test_second_derivative_in_gamma():
    def first(gamma):
        return discounted_cumsum([0, 1, 1], [2, 1], gamma=gamma)[0]

    assert_allclose(jax.jit(jax.hessian(first))(0.5), 2 + 6 * 0.5, rtol=1e-5)


def test_gradients_are_stopped_by_default():
    def total(values, gamma):
        return sum(gae([1, 2], values, values, gamma=gamma, lam=0.5)).sum()

    by_values, by_gamma = jax.grad(total, (0, 1))(jnp.ones(2), 0.9)
    assert_array_equal(by_values, 0)
    assert by_gamma == 0


@pytest.mark.parametrize(
    ("estimator", "method", "width", "reward_at"),
    [
        (gae, "scan", 1, "spread"),
        (gae, "scan", WIDE_BATCH, "end"),
        (vtrace, "associative", 1, "start"),
    ],
)
def test_nan_in_one_episode_reaches_no_other_gradient(estimator, method, width, reward_at):
    # Three episodes: rows 0-1 are truncated, 2-4 are spoiled, and 5-6 terminate.
    rows = np.tile(np.arange(7)[:, None], width)
    spoiled = (rows >= 2) & (rows <= 4)
    flags = {"truncated": (rows == 1) | (rows == 4), "terminated": rows == 6}
    clean = without(random_rollout(rows.shape), *flags)
    if estimator is vtrace:
        clean["log_ratios"] = random_rollout(rows.shape, seed=1)["rewards"]
    dirty = {name: np.where(spoiled, np.nan, array) for name, array in clean.items()}
    dirty["next_values"][6] = np.nan
    options = {"reward_at": reward_at, "method": method, "stop_gradient": False}

    @jax.jit
    @jax.grad
    def gradients(inputs, counted):
        estimates = sum(estimator(**inputs, **flags, **options))
        return jnp.sum(jnp.where(counted, estimates, 0) ** 2)

    factors = {"gamma": 0.9, "lam": 0.8}
    expected = gradients(clean | factors, ~spoiled)
    for name, gradient in gradients(dirty | factors, ~spoiled).items():
        assert np.isfinite(gradient).all()
        assert_allclose(gradient, expected[name], rtol=1e-6, err_msg=name)

    # A loss that counts the spoiled rows is NaN, but only their own inputs are blamed.
    blamed = gradients(dirty | factors, np.ones_like(spoiled))
    for name in clean:
        assert_allclose(blamed[name][~spoiled], expected[name][~spoiled], rtol=1e-6, err_msg=name)


def test_extreme_log_ratios_keep_values_and_gradients_finite():
    def total(log_ratios):
        ones = jnp.ones(4)
        return vtrace(ones, ones, ones, log_ratios, gamma=1, stop_gradient=False).targets.sum()

    value, gradient = jax.jit(jax.value_and_grad(total))(jnp.array([200, np.inf, -200, -np.inf]))
    assert value == 4 + 2 + 1
    assert_array_equal(gradient, 0)
