import jax
import numpy as np
import pytest
from scipy import stats

from jaxgae.learners.ppo.update import envs_per_group, minibatch_indices

DEALS = 4000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "num_envs", "minibatches"),
    [(7, 1, 1), (7, 1, 7), (6, 2, 2), (32, 2, 4), (105, 1, 3), (10, 6, 6), (1, 8, 4)],
)
def test_rows_and_pairs_land_as_under_a_uniform_shuffle_of_each_group(steps, num_envs, minibatches):
    indices = minibatch_indices(jax.random.key(0), steps, num_envs, DEALS, minibatches)
    epochs = np.asarray(indices).reshape(DEALS, -1)
    rows = np.arange(steps * num_envs)
    assert (np.sort(epochs) == rows).all()
    landed = epochs.argsort() // indices.shape[1]

    def assert_binomial(counts, probability):
        low, high = stats.binom.interval(1 - 1e-3 / counts.size, DEALS, probability)
        assert ((low <= counts) & (counts <= high)).all()

    assert_binomial((landed[..., None] == np.arange(minibatches)).sum(0), 1 / minibatches)

    group_size = envs_per_group(steps, minibatches)
    group, group_rows = rows % num_envs // group_size, steps * group_size
    within_group = (group_rows / minibatches - 1) / (group_rows - 1)
    chance = np.where(group[:, None] == group, within_group, 1 / minibatches)
    together = (landed[:, :, None] == landed[:, None, :]).sum(0)
    pairs = np.triu_indices(len(rows), 1)
    assert_binomial(together[pairs], chance[pairs])
