import jax
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from numpy.testing import assert_allclose, assert_array_equal

from jaxgae import TimeStep
from jaxgae.models import observations
from jaxgae.models.agent import Agent
from jaxgae.models.architecture import Architecture


def test_moments_match_those_of_all_rows():
    batches = np.random.default_rng(0).normal([[[1000, -3]]], [[[0.5, 20]]], (6, 50, 2))
    batches += np.arange(6)[:, None, None]
    moments = observations.initial_statistics(Box(-np.inf, np.inf, (2,)))
    for batch in batches:
        moments = moments.update(batch)
    assert_allclose(moments.mean, batches.mean((0, 1)), rtol=1e-5)
    assert_allclose(moments.variance, batches.var((0, 1)), rtol=1e-4)


def test_a_constant_observation_normalises_to_zero():
    rows = np.full((777, 1), 1800.1, np.float32)
    moments = observations.initial_statistics(Box(0, 2000, (1,))).update(rows).update(rows)
    assert_array_equal(moments.normalize(rows), 0)


def test_discrete_observations_are_one_hot_from_their_start():
    assert_array_equal(observations.encode(Discrete(3, start=-1), None, np.array([1])), [[0, 0, 1]])
    space = MultiDiscrete([2, 3], start=[4, -1])
    assert_array_equal(observations.encode(space, None, np.array([[5, -1]])), [[0, 1, 1, 0, 0]])


def test_images_are_scaled_and_put_channels_last():
    encoded = observations.encode(
        Box(0, 255, (3, 8, 10), np.uint8), None, np.full((2, 3, 8, 10), 51, np.uint8)
    )
    assert_allclose(encoded, np.full((2, 8, 10, 3), 0.2), rtol=1e-6)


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
