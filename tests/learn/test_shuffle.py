import jax
import numpy as np
import pytest
from scipy import stats

from jaxgae.learn.shuffle import deal

SHAPES = [(1, 7), (7, 1), (2, 3), (4, 8), (3, 35), (6, 10)]
DEALS = 4000


def minibatch_of_each_row(minibatches, size):
    keys = jax.random.split(jax.random.key(0), DEALS)
    dealt = np.asarray(jax.jit(jax.vmap(lambda key: deal(key, minibatches, size)))(keys))
    dealt = dealt.reshape(DEALS, -1)
    assert (np.sort(dealt) == np.arange(minibatches * size)).all()
    return dealt.argsort() // size


@pytest.mark.parametrize(("minibatches", "size"), SHAPES)
def test_rows_and_pairs_of_rows_land_as_under_a_uniform_shuffle(minibatches, size):
    landed = minibatch_of_each_row(minibatches, size)
    rows = minibatches * size

    def assert_binomial(counts, probability):
        low, high = stats.binom.interval(1 - 1e-3 / counts.size, DEALS, probability)
        assert low <= counts.min() <= counts.max() <= high

    assert_binomial((landed[..., None] == np.arange(minibatches)).sum(0), 1 / minibatches)
    together = (landed[:, :, None] == landed[:, None, :]).sum(0)
    assert_binomial(together[np.triu_indices(rows, 1)], (size - 1) / (rows - 1))
