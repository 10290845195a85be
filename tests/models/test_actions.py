import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy.testing import assert_allclose
from scipy import integrate, stats

from jaxgae import ConfigError
from jaxgae.core import spaces
from jaxgae.models.actions import Actions
from jaxgae.models.architecture import Architecture

MIXED = Box(np.float32([-1, 2, -np.inf, -np.inf, 3]), np.float32([3, np.inf, -5, np.inf, 3]))
TREE = Dict(
    {
        "move": Tuple((Discrete(3, start=-1), Box(-1, 1, (2, 2)))),
        "count": Box(0, 3, (1,), np.int32),
        "gears": MultiDiscrete([2, 4], start=[5, -2]),
        "switches": MultiBinary(3),
        "limits": MIXED,
    }
)


class Policy:
    """The same flat outputs for each leaf, or random ones, in a batch of states."""

    def __init__(self, space, outputs=0.0, batch=(), squash=False, mask=None, log_std=0.0):
        self.actions = Actions(space, Architecture(squash=squash))
        self.batch, self.mask = batch, mask

        def filled(leaf, shapes):
            shape = jax.tree.leaves(shapes)[0].shape
            given = np.random.default_rng(1).normal(0, 3, shape) if outputs is None else outputs
            xp = jnp if isinstance(given, jax.Array) else np
            given = xp.broadcast_to(xp.asarray(given, np.float32), shape)
            return (given, np.full(shape, log_std, np.float32)) if isinstance(leaf, Box) else given

        heads = spaces.map_leaves(filled, space, self.actions.shapes(batch))
        self.heads = self.actions.masked(heads, mask)

    def log_prob(self, sample):
        return self.actions.log_prob(self.heads, sample)

    def entropy(self):
        return self.actions.entropy(self.heads)


def draw(policy, exploration):
    def select(key, heads):
        noise = policy.actions.noise(key, policy.batch)
        sample, log_prob = policy.actions.select(heads, policy.mask, exploration, noise)
        return policy.actions.to_action(sample), log_prob

    return jax.device_get(jax.jit(select)(jax.random.key(0), policy.heads))


def test_the_raw_sample_is_scored_and_the_clipped_one_is_sent():
    gaussian, sample = Policy(Box(-1, 1, (1,))), (jnp.array([2.0]),)
    assert gaussian.actions.to_action(sample) == 1
    assert_allclose(gaussian.log_prob(sample), -2.9189385, rtol=1e-6)


def test_a_saturated_squash_keeps_a_finite_log_probability():
    squashed = Policy(Box(-1, 1, (1,)), squash=True)
    expected = stats.norm.logpdf(20) + 2 * np.log(np.cosh(20))
    assert_allclose(squashed.log_prob((jnp.array([20.0]),)), expected, rtol=1e-6)


def test_a_squashed_density_integrates_to_one_and_gives_its_entropy():
    raw = np.linspace(-7, 7, 4001, dtype=np.float32)[:, None]
    squashed = Policy(Box(-2, 4, (1,)), 0.4, (len(raw),), squash=True, log_std=-0.3)
    actions = 1 + 3 * np.tanh(raw[:, 0].astype(float))
    log_density = np.asarray(squashed.log_prob((raw,)))
    assert_allclose(integrate.trapezoid(np.exp(log_density), actions), 1, atol=1e-4)
    entropy = -integrate.trapezoid(np.exp(log_density) * log_density, actions)
    assert_allclose(squashed.entropy()[0], entropy, atol=1e-3)


def test_a_masked_choice_has_no_probability_entropy_or_gradient():
    def entropy(logits):
        return Policy(Discrete(3), logits, mask=jnp.array([True, True, False])).entropy()

    value, gradient = jax.value_and_grad(entropy)(jnp.zeros(3))
    assert_allclose(value, np.log(2), rtol=1e-6)
    assert_allclose(gradient, 0, atol=1e-7)


@pytest.mark.parametrize("exploration", ["sample", "greedy", "random"])
@pytest.mark.parametrize("squash", [False, True])
def test_every_action_lies_in_its_space(exploration, squash):
    actions, log_prob = draw(Policy(TREE, None, (50,), squash), exploration)
    assert all(TREE.contains(jax.tree.map(lambda x, i=i: x[i], actions)) for i in range(50))
    assert np.isfinite(log_prob).all()
    assert (log_prob == 0).all() == (exploration == "greedy")


@pytest.mark.parametrize("width", [3, 40])
def test_samples_follow_the_softmax_and_report_it(width):
    logits = np.linspace(0, 2, width, dtype=np.float32)
    actions, log_prob = draw(Policy(Discrete(width, start=-1), logits, (20_000,)), "sample")
    expected = np.exp(logits.astype(float)) / np.exp(logits.astype(float)).sum()
    assert stats.chisquare(np.bincount(actions + 1), 20_000 * expected).pvalue > 1e-3
    assert_allclose(log_prob, np.log(expected)[actions + 1], rtol=1e-5)


@pytest.mark.parametrize("exploration", ["sample", "greedy", "random"])
def test_masks_apply_to_each_branch(exploration):
    mask = np.tile([False, True, True, False, True], (500, 1))
    actions, log_prob = draw(Policy(MultiDiscrete([2, 3]), 0.0, (500,), mask=mask), exploration)
    assert set(actions[:, 0]) == {1}
    assert set(actions[:, 1]) == ({0} if exploration == "greedy" else {0, 2})
    assert_allclose(log_prob, 0 if exploration == "greedy" else -np.log(2), rtol=1e-6)


@pytest.mark.parametrize("squash", [False, True])
def test_random_actions_are_drawn_as_the_box_draws_them(squash):
    actions, log_prob = draw(Policy(MIXED, 5.0, (5000,), squash), "random")
    columns = [actions[:, 0], actions[:, 1] - 2, -5 - actions[:, 2], actions[:, 3]]
    laws = [stats.uniform(-1, 4), stats.expon, stats.expon, stats.norm]
    assert all(stats.kstest(x, law.cdf).pvalue > 1e-3 for x, law in zip(columns, laws, strict=True))
    assert (actions[:, 4] == 3).all()
    expected = sum(law.logpdf(x) for x, law in zip(columns, laws, strict=True))
    assert_allclose(log_prob, expected, atol=1e-4)


def test_no_leaf_is_padded_to_the_width_of_another():
    space = Dict(wide=Discrete(1000), bits=MultiBinary(20), mixed=MultiDiscrete([2, 50, 2]))
    actions = Actions(space, Architecture())
    widths = jax.tree.map(lambda x: x.shape[-1], actions.shapes(()))
    assert widths == {"wide": 1000, "bits": 40, "mixed": 54}
    assert sum(x.size for x in actions.features(actions.zeros(()))) == 1094


def test_entries_of_unequal_sizes_keep_their_order():
    chances = [0.1, 0.2, 0.7], [0.6, 0.4], [0.3, 0.5, 0.2]
    policy = Policy(MultiDiscrete([3, 2, 3]), np.log(np.float32(np.hstack(chances))))
    assert draw(policy, "greedy")[0].tolist() == [2, 0, 1]
    assert_allclose(policy.log_prob((jnp.array([0, 1, 2]),)), np.log(0.1 * 0.4 * 0.2), rtol=1e-6)
    assert_allclose(policy.entropy(), sum(map(stats.entropy, chances)), rtol=1e-6)
    assert_allclose(np.hstack(policy.actions.probabilities(policy.heads)), np.hstack(chances), 1e-6)


def test_the_gradient_at_a_saturated_squash_is_that_of_the_gaussian():
    def log_prob(mean):
        return Policy(Box(-1, 1, (1,)), mean, squash=True).log_prob((jnp.array([20.0]),))

    assert_allclose(jax.grad(log_prob)(18.5), 1.5, rtol=1e-6)
    slope = jax.grad(lambda mean: Policy(Box(-1, 1, (1,)), mean, squash=True).entropy())(20.0)
    assert_allclose(slope, -2, rtol=1e-5)


def test_a_half_bounded_action_starts_inside_its_range():
    space = Box(np.float32([10, -np.inf, 1e9]), np.float32([np.inf, -5, np.inf]))
    assert_allclose(draw(Policy(space), "greedy")[0], [11, -6, 1.001e9], rtol=1e-6)


@pytest.mark.parametrize(
    ("low", "dtype"), [(10**8 + 1, np.int64), (2**32 - 4, np.uint32), (-(2**31), np.int32)]
)
def test_every_one_of_some_large_whole_numbers_can_be_taken(low, dtype):
    actions, _ = draw(Policy(Box(low, low + 3, (1,), dtype), batch=(200,)), "random")
    assert set(actions.ravel().tolist()) == set(range(low, low + 4))


@pytest.mark.parametrize("space", [Box(0, 2**40, (1,), np.int64), Discrete(3, start=2**31)])
def test_actions_beyond_32_bits_are_refused(space):
    with pytest.raises(ConfigError, match="must fit in 32 bits"):
        Actions(space, Architecture())


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64])
def test_a_half_bounded_whole_action_starts_inside_even_after_storage(dtype):
    space = spaces.from_json(spaces.to_json(Box(10, np.inf, (1,), dtype)))
    assert draw(Policy(space), "greedy")[0] == 11
    assert space.contains(draw(Policy(space, 1e12), "greedy")[0])
