from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgae
from jaxgae.learners.ppo.loss import Minibatch, clipped_surrogate, policy_gradient
from jaxgae.learners.state import Hyperparameters


def minibatch(**fields):
    return Minibatch(**dict.fromkeys(Minibatch.__annotations__) | fields)


@pytest.mark.parametrize(
    ("ratio", "advantage", "value", "slope"),
    [(1.5, 2, 2.4, 0), (1.5, -2, -3, -3), (0.5, 2, 1, 1), (0.5, -2, -1.6, 0), (1.1, 2, 2.2, 2.2)],
)
def test_the_clipped_surrogate(ratio, advantage, value, slope):
    found = jax.value_and_grad(clipped_surrogate)(np.log(ratio), advantage, 0.2)
    assert_allclose(found, (value, slope), rtol=1e-6)


def test_the_a2c_surrogate_is_never_clipped():
    assert jax.grad(policy_gradient)(1.0, 2.0, 0.2) == 2


@pytest.mark.parametrize(("value_clip", "squares"), [(None, 4 + 1), (0.25, 2.75**2 + 1)])
def test_every_term_of_the_loss(value_clip, squares):
    unused = ("discount_rate", "trace_rate", "learning_rate", "max_gradient_norm", "iterations")
    hyper = Hyperparameters(
        clip=0.2,
        value_weight=0.5,
        entropy_weight=0.1,
        value_clip=value_clip,
        **dict.fromkeys(unused),
    )
    rows = minibatch(
        log_ratio=jnp.log(jnp.array([[2.0, 1]])),
        advantage=jnp.array([[1.0, -3]]),
        entropy=jnp.full((1, 2), np.log(2)),
        value=jnp.ones((1, 2)),
        value_target=jnp.array([[3.0, 0]]),
        old_value=jnp.zeros((1, 2)),
        hyperparameters=hyper,
        surrogate=clipped_surrogate,
    )
    total, terms = jaxgae.default_loss(rows)
    expected = {
        "policy_loss": -(1.2 - 3) / 2,
        "value_loss": squares / 4,
        "entropy": np.log(2),
    }
    assert {name: float(term) for name, term in terms.items()} == pytest.approx(expected)
    assert_allclose(total, 0.9 + squares / 8 - 0.1 * np.log(2), rtol=1e-6)


def test_the_diagnostics_that_every_loss_gets():
    update = jaxgae.make_algorithm(
        "cartpole", loss=lambda rows: (rows.mean(0.0), {})
    ).learner.update
    rows = minibatch(
        log_ratio=jnp.log(jnp.array([[2.0, 1]])), hyperparameters=SimpleNamespace(clip=0.2)
    )
    found = list(
        update.objective(None, SimpleNamespace(replace=dict), None, lambda *_: rows)[1].values()
    )
    assert_allclose(found, [0.5, (1 - np.log(2)) / 2], rtol=1e-6)


def test_a_mean_counts_only_decisions_and_refuses_other_shapes():
    decided = jnp.array([[[True, False], [True, True], [False, False]]])
    rows = minibatch(log_ratio=jnp.zeros((1, 3, 2)), decided=decided)
    assert rows.mean(jnp.array([[[1, np.nan], [2, 6], [np.nan, 9]]])) == 3
    assert rows.mean(jnp.array([[3, 6, np.nan]])) == 5
    assert rows.mean(jnp.arange(6.0).reshape(1, 3, 2), ~decided) == pytest.approx(10 / 3)
    with pytest.raises(ValueError, match=r"of shape \(1, 3, 2\), but got \(1, 3, 2, 1\)"):
        rows.mean(jnp.zeros((1, 3, 2, 1)))
