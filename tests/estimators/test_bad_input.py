"""Bad input raises an error that names it or, where it is traced, gives NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxgae.estimators import (
    discounted_cumsum,
    discounted_returns,
    gae,
    join_episodes,
    shift_values,
    td_errors,
    vtrace,
)

ONES = np.ones(4, np.float32)
ARRAYS = {"rewards": ONES, "values": ONES, "next_values": ONES}
GOOD = ARRAYS | {"gamma": 0.9, "lam": 0.8}


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("rewards", None),
        ("rewards", [[1, 2], [3]]),
        ("rewards", ONES * 1j),
        ("values", np.ones((4, 1))),
        ("values", None),
        ("next_values", np.ones(5)),
        ("next_values", 0.0),
        ("durations", np.ones((4, 1))),
        ("durations", np.ones(1)),
        ("durations", -1),
        ("durations", [1, 1, -1e-9, 1]),
        ("durations", [1, np.nan, 1, 1]),
        ("durations", jnp.array([1, np.inf, 1, 1])),
        ("durations", jnp.array([1, np.nan, 1, 1], jnp.bfloat16)),
        ("terminated", np.zeros((4, 1), bool)),
        ("terminated", [0, 0.5, 0, 0]),
        ("truncated", jnp.array([0, 2, 0, 0])),
        ("truncated", True),
        ("gamma", 1.01),
        ("gamma", -0.1),
        ("gamma", np.nan),
        ("gamma", jnp.array(2.0)),
        ("gamma", [0.9] * 4),
        ("gamma", "0.9"),
        ("lam", np.float32(1.5)),
        ("lam", None),
        ("lam", [1, 1.5, 1, 1]),
        ("lam", np.ones((4, 1))),
        ("lam_per", "step"),
        ("reward_at", "middle"),
        ("method", "fast"),
        ("time_axis", 1),
        ("time_axis", -2),
        ("time_axis", 0.0),
        ("stop_gradient", "no"),
    ],
)
def test_the_error_names_the_argument_even_beside_traced_ones(name, bad):
    def call(arguments):
        return gae(**arguments | {name: bad})

    for run in (call, jax.jit(call)):
        with pytest.raises((ValueError, TypeError), match=f"^{name}"):
            run(GOOD)


def test_the_error_locates_a_bad_duration():
    ones = np.ones((2, 2))
    with pytest.raises(ValueError, match=r"got -3 at index \[1, 0\]"):
        td_errors(ones, ones, ones, durations=[[1, 2], [-3, 4]], gamma=0.9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gae(1, 1, 1, gamma=0.9, lam=1), "rewards must have a time axis"),
        (lambda: gae(**ARRAYS, lam=1), "exactly one of gamma and discount_rate"),
        (lambda: gae(**GOOD, discount_rate=0.1), "exactly one of gamma and discount_rate"),
        (lambda: gae(**ARRAYS, lam=1, discount_rate=-0.1), "^discount_rate"),
        (lambda: vtrace(**GOOD, log_ratios=np.ones(3)), "^log_ratios"),
        (lambda: vtrace(**GOOD, log_ratios=ONES, clip_c=-1), "^clip_c"),
        (lambda: discounted_returns(ONES, np.ones(3), gamma=0.9), "^next_values"),
        (lambda: discounted_cumsum(1, 1, gamma=0.9), "^x"),
        (lambda: discounted_cumsum(ONES, [1, 1], gamma=0.9), "^durations"),
        (lambda: discounted_cumsum(ONES, [1, -1, 1], gamma=0.9), "^durations"),
        (lambda: shift_values(np.ones((4, 2)), np.ones((2, 1))), "^last_value"),
        (lambda: join_episodes([], [], terminated=[]), "^rewards"),
        (lambda: join_episodes([1, 2], [1, 2], terminated=[1, 1]), r"^rewards\[0\]"),
        (lambda: join_episodes([[1]], [[1]], terminated=[True]), r"^values\[0\]"),
        (lambda: join_episodes([[1]], [], terminated=[True]), "^values"),
        (lambda: join_episodes([[1]], [[1, 2]], terminated=[True, False]), "^terminated"),
        (lambda: join_episodes([[1]], [[1, 2]], terminated=[1], durations=2), "^durations"),
        (lambda: join_episodes([[1]], [[1, 2]], terminated=[1], durations=[-1]), r"^durations\[0"),
        (lambda: join_episodes([[1]], [[1, 2]], terminated=[1]).split([1, 2]), "^result"),
        (lambda: join_episodes([ONES[:2]], [ONES[:3]], terminated=[1]).split((1, 2)), "one array"),
        (
            lambda: join_episodes([[1], [[1]]], [[1, 2], [[1], [2]]], terminated=[1, 1]),
            r"^rewards\[1\]",
        ),
    ],
)
def test_other_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_cumsum_checks_concrete_durations_beside_traced_amounts():
    durations = jnp.array([1.0, -1, 1])
    with pytest.raises(ValueError, match=r"^durations"):
        jax.jit(lambda x: discounted_cumsum(x, durations, gamma=0.9))(ONES)


@pytest.mark.parametrize("method", ["scan", "associative"])
def test_a_bad_traced_duration_gives_nan_up_to_its_row_in_its_episode(method):
    @jax.jit
    def results(durations, gamma):
        flags = {"truncated": [1, 0, 0, 0], "terminated": [0, 0, 1, 0]}
        shared = {"durations": durations, "gamma": gamma, "method": method, **flags}
        return (
            *gae(**ARRAYS, lam=0.8, **shared),
            *vtrace(**ARRAYS, log_ratios=ONES, **shared),
            discounted_returns(ONES, ONES, **shared),
            td_errors(**ARRAYS, **shared),
        )

    for gamma in (0.9, 1.0):
        for bad in (-1, np.nan, np.inf, -np.inf):
            *sums, errors = np.isnan(results(jnp.array([1, 1, bad, 1], float), gamma))
            assert_array_equal(sums, [[False, True, True, False]] * len(sums))
            assert_array_equal(errors, [False, False, True, False])


def test_a_bad_traced_lambda_spoils_only_the_rows_that_depend_on_it():
    def others(gamma, lam):
        options = {"truncated": [1, 0, 0, 0], "stop_gradient": False}
        found = gae(**ARRAYS, gamma=gamma, lam=lam, **options).advantages
        return found[0] + found[3], found

    lam = jnp.array([0, 0.5, np.nan, 1])
    slopes, found = jax.jit(jax.grad(others, (0, 1), has_aux=True))(0.9, lam)
    assert_array_equal(np.isnan(found), [False, True, True, False])
    assert np.isfinite(np.hstack(slopes)).all()


def test_a_nan_log_ratio_gives_nan_up_to_its_row_in_its_episode():
    result = vtrace(**GOOD, log_ratios=[0, 0, np.nan, 0], truncated=[1, 0, 0, 0])
    assert_array_equal(np.isnan(result), [[False, True, True, False]] * 2)


@pytest.mark.parametrize("name", ["gamma", "discount_rate", "lam", "clip_c"])
def test_a_traced_scalar_out_of_range_gives_nan_everywhere(name):
    # Every row terminates, so none would otherwise depend on the scalar.
    arguments = GOOD | {"terminated": ONES} | ({"gamma": None} if name == "discount_rate" else {})

    @jax.jit
    def results(number):
        given = arguments | {name: number}
        return (*vtrace(**given, log_ratios=ONES), *(() if name == "clip_c" else gae(**given)))

    assert np.isfinite(results(0.5)).all()
    for bad in (-0.5, np.nan, *([1.5] if name in ("gamma", "lam") else [])):
        assert np.isnan(results(bad)).all()
