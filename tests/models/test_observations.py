import os
import re
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from numpy.testing import assert_allclose, assert_array_equal

import jaxgae
from jaxgae import TimeStep
from jaxgae.models.agent import Agent
from jaxgae.models.architecture import Architecture
from jaxgae.models.encoder import Encoder, Moments, image_layouts
from jaxgae.models.layers import convolution

RANDOM = np.random.default_rng(0)
PAIR = Encoder(Box(-np.inf, np.inf, (2,)), Architecture())
update = jax.jit(lambda moments, rows: PAIR.updated(moments, rows, None))


def after(batches):
    moments = PAIR.initial_statistics()
    for batch in batches:
        moments = update(moments, batch)
    return moments


def encode(space, seen, images=None):
    architecture = Architecture(images=image_layouts(space, images, warn=True))
    return Encoder(space, architecture)(None, seen)


def test_moments_match_those_of_all_rows():
    batches = RANDOM.normal([[[1000, -3]]], [[[0.5, 20]]], (6, 50, 2)) + np.arange(6)[:, None, None]
    assert_allclose(after(batches).mean, batches.mean((0, 1)), rtol=1e-5)
    assert_allclose(after(batches).variance, batches.var((0, 1)), rtol=1e-4)


def test_a_feature_that_never_varied_has_no_effect():
    rows = np.tile([1800.1, 9.81], (50, 1))
    assert_array_equal(PAIR(after([rows, rows]), np.array([[1800.1, 9.80665], [0, 9]])), 0)


@pytest.mark.parametrize("unit", [1e-15, 1e15])
def test_the_unit_does_not_matter(unit):
    batches = RANDOM.normal(3, size=(3, 50, 2))
    assert_allclose(
        PAIR(after(unit * batches), unit * batches[0]), PAIR(after(batches), batches[0]), atol=1e-4
    )


@pytest.mark.parametrize(("batch", "size"), [(0, 1e6), (39, -1e6), (20, 3e38)])
def test_one_outlier_hardly_moves_the_moments(batch, size):
    batches = RANDOM.normal(size=(40, 50, 2))
    batches[batch, 0] = size
    assert_allclose(after(batches).mean, 0, atol=0.1)
    # It counts as 30 deviations, which among 2,000 rows add 0.45 to the variance.
    assert_allclose(after(batches).variance, 1, atol=0.65)


STANDING_STILL = """
import jax, numpy as np
from jaxgae.models.encoder import Moments

values = np.linspace(0.1, 0.99, 21, dtype=np.float32)
moments = Moments(mean=values, variance=1 + 0 * values, batches=np.int32(3))
rows = np.tile(values, (360, 1))
np.testing.assert_array_equal(jax.jit(Moments.without_outliers)(moments, rows), rows)
"""


@pytest.mark.slow
def test_features_that_stand_still_for_a_batch_are_kept():
    """The users' compiler rounds the mean of a constant in two ways, but the tests' does not."""
    plain = {**os.environ, "XLA_FLAGS": ""}
    done = subprocess.run([sys.executable, "-c", STANDING_STILL], env=plain, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_a_rare_flag_is_no_outlier():
    batches = np.zeros((4, 50, 2))
    batches[1:, 7] = 1
    assert_allclose(after(batches).mean, 3 / 200, rtol=1e-5)


def test_discrete_observations_are_one_hot_from_their_start():
    assert_array_equal(encode(Discrete(3, start=-1), np.array([1])), [[0, 0, 1]])
    space = MultiDiscrete([2, 3], start=[4, -1])
    assert_array_equal(encode(space, np.array([[5, -1]])), [[0, 1, 1, 0, 0]])


def test_images_are_scaled_and_put_channels_last():
    encoded = encode(Box(0, 255, (3, 8, 10), np.uint8), np.full((2, 3, 8, 10), 51, np.uint8))
    assert_allclose(encoded, np.full((2, 8, 10, 3), 0.2), rtol=1e-6)


def test_a_setting_says_what_is_an_image():
    space = Dict(view=Box(0, 255, (3, 8, 10), np.uint8), depth=Box(0, 1, (2, 9, 9)))
    with pytest.warns(UserWarning, match="part 'depth' has the shape of an image.*network.images"):
        assert image_layouts(space, None, warn=True) == ("flat", "channels_first")
    images = image_layouts(space, {"view": "channels_last", "depth": "channels_first"}, warn=True)
    agent = Agent(space, Discrete(2), Architecture(images=images, channels=(4,)))
    layers = jax.eval_shape(agent.init, jax.random.key(0)).params["actor_torso"]
    assert [layers[f"conv_{index}_0"]["kernel"].shape[2] for index in range(2)] == [2, 10]
    with pytest.raises(jaxgae.ConfigError, match=r"names 'veiw', but .* \['depth', 'view'\]"):
        image_layouts(space, {"veiw": "flat"}, warn=True)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_has_the_values_and_derivatives_of_flax_in_one_order_of_axes(stride):
    rng = np.random.default_rng(0)
    images, kernel, bias = (
        rng.normal(size=shape).astype(np.float32) for shape in [(2, 6, 7, 4), (3, 3, 4, 5), (5,)]
    )
    given = {"params": {"kernel": kernel, "bias": bias}}, images

    def derivatives(layer):
        gradient = jax.grad(lambda *given: jnp.sin(layer.apply(*given)).sum(), (0, 1))
        return jax.jit(gradient), jax.jit(lambda *given: jax.jvp(layer.apply, given, given))

    ours, theirs = map(derivatives, (convolution(5, stride, "ours"), nn.Conv(5, (3, 3), stride)))
    found, expected = (jax.tree.leaves([f(*given) for f in each]) for each in (ours, theirs))
    for array, other in zip(found, expected, strict=True):
        assert_allclose(array, other, rtol=1e-5, atol=1e-4)
    orders = re.findall(r"dim_numbers = (.*?), window", ours[0].lower(*given).as_text())
    assert orders == ["[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"] * 3


def test_dict_key_order_does_not_change_the_network():
    parts = [("b", Box(0, 1, (1,))), ("a", Box(0, 1, (1,)))]
    observation = {"b": np.float32([[0.2]]), "a": np.float32([[0.9]])}
    agents = [Agent(Dict(order), Discrete(2), Architecture()) for order in (parts, parts[::-1])]
    weights = jax.jit(agents[0].init)(jax.random.key(0))
    first, second = (
        agent.outputs(weights, agent.start(TimeStep(observation=observation))).value
        for agent in agents
    )
    assert first == second


def test_large_whole_numbers_that_hardly_vary_are_named():
    encoder = Encoder(Dict(a=Box(0, 2e9, (1,)), b=Box(0, 2e9, (1,), np.int32)), Architecture())
    moments = Moments(mean=jnp.full(2, 1.8e9), variance=jnp.zeros(2), batches=jnp.int32(1))
    assert encoder.coarse_parts(moments) == ["b"]
    assert encoder.coarse_parts(moments.replace(variance=jnp.full(2, 1e8))) == []


def test_statistics_forget_a_runaway_and_otherwise_weigh_all_batches_alike():
    rng = np.random.default_rng(0)
    batches = rng.normal([8, 0], [3, 1], (200, 256, 2))
    batches[:5, :, 0] = rng.uniform(0, 2000, (5, 256))
    batches[:, :, 1] += np.linspace(0, 2, 200)[:, None]
    start = Moments(mean=jnp.zeros(2), variance=jnp.ones(2), batches=jnp.int32(0))
    found, _ = jax.lax.scan(lambda own, rows: (own.update(rows), None), start, batches)
    assert found.mean[0] == pytest.approx(8, abs=1)
    assert 3 < np.sqrt(found.variance[0]) < 2.2 * 3
    assert found.mean[1] == pytest.approx(batches[..., 1].mean(), abs=1e-4)
    assert found.variance[1] == pytest.approx(batches[..., 1].var(), rel=1e-4)
