"""The unchecked functions that the learner calls with traced rates."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgae.estimators.decay import decay, discounted_span, rate_of, reward_weight
from jaxgae.estimators.multistep import gae_from_rates
from tests.estimators import reference

DURATIONS = np.array([0, 1e-6, 0.14, 0.15, 1, 30], np.float32)


def test_rate_of_a_python_number_is_exact():
    assert [rate_of(0), rate_of(1), rate_of(0.999999)] == [math.inf, 0, -math.log(0.999999)]


def test_rate_of_a_traced_number():
    assert_allclose(jax.jit(rate_of)(jnp.array([0, 0.5, 1])), [math.inf, math.log(2), 0])


@pytest.mark.parametrize("gamma", [0.0, 0.5, 0.999999, 1.0])
def test_decay_weights_and_spans(gamma):
    rate, durations = rate_of(gamma), DURATIONS.astype(np.float64)
    means = np.array([reference.mean_discount(gamma, duration) for duration in durations])
    assert_allclose(jax.jit(decay)(rate, DURATIONS), gamma**durations, rtol=1e-5)
    assert_allclose(jax.jit(discounted_span)(rate, DURATIONS), means * durations, rtol=1e-6)
    for reward_at, weights in [("start", 1), ("end", gamma**durations), ("spread", means)]:
        weigh = jax.jit(reward_weight, static_argnums=2)
        assert_allclose(weigh(rate, DURATIONS, reward_at), weights, rtol=1e-5)


@pytest.mark.parametrize("lam_per", ["time", "decision"])
def test_gae_from_rates(lam_per):
    rollout = reference.random_rollout((7, 2))
    estimate = jax.jit(functools.partial(gae_from_rates, lam_per=lam_per))
    for gamma, lam in [(0.9, 0.8), (1.0, 0.0), (0.0, 1.0)]:
        result = estimate(**rollout, discount_rate=rate_of(gamma), trace_rate=rate_of(lam))
        expected = reference.advantages(rollout, gamma, lam, lam_per)
        assert_allclose(result, [expected, expected + rollout["values"]], atol=1e-5)
