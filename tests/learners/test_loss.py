from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from numpy.testing import assert_allclose

from jaxgae.learners.ppo.advantages import Targets
from jaxgae.learners.ppo.loss import Batch, clipped_surrogate, loss, policy_gradient
from jaxgae.learners.settings import Hyperparameters
from jaxgae.models.actions import ActionDistribution, Actions, Sample
from jaxgae.models.critics import Critique


class FairCoin:
    """An agent with two equally likely actions, and a value of 1 everywhere."""

    def unroll(self, weights, context, sample):
        policy = ActionDistribution(Actions(Discrete(2)), jnp.zeros((1, 2, 2)))
        return policy, Critique(value=jnp.ones((1, 2))), {}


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
    batch = Batch(
        context=SimpleNamespace(present=None, deciding=None),
        sample=Sample(choices=jnp.zeros((1, 2, 1), int)),
        log_prob=jnp.log(jnp.array([[0.25, 0.5]])),
        targets=Targets(
            advantage=jnp.array([[1.0, -3.0]]),
            value_target=jnp.array([[3.0, 0.0]]),
            value=jnp.zeros((1, 2)),
        ),
    )
    unused = ("discount_rate", "trace_rate", "learning_rate", "max_gradient_norm", "iterations")
    hyper = Hyperparameters(
        clip=0.2,
        value_weight=0.5,
        entropy_weight=0.1,
        value_clip=value_clip,
        **dict.fromkeys(unused),
    )
    total, terms = loss(None, batch, hyper, FairCoin(), clipped_surrogate)
    expected = {
        "policy_loss": -(1.2 - 3) / 2,
        "value_loss": squares / 4,
        "entropy": np.log(2),
        "approx_kl": (1 - np.log(2)) / 2,
        "clip_fraction": 0.5,
    }
    assert {name: float(term) for name, term in terms.items()} == pytest.approx(expected)
    assert_allclose(total, 0.9 + squares / 8 - 0.1 * np.log(2), rtol=1e-6)
