"""Untrained policies of any kind, with weights large enough for every input to matter."""

import jax
import numpy as np

from jaxgae.core import spaces
from jaxgae.models.agent import Agent
from jaxgae.models.architecture import Architecture
from jaxgae.policies.policy import Policy


def random_policy(observation_space, action_space, network=None, model=None, **architecture):
    architecture = Architecture(**{"hidden": (5,), "memory_size": 3, **architecture})
    return randomized(Agent(observation_space, action_space, architecture, network, model))


def randomized(agent):
    """Nothing is compiled for these weights."""
    random = np.random.default_rng(0)
    weights = jax.tree.map(
        lambda x: random.normal(0, 0.6, x.shape).astype(x.dtype),
        jax.eval_shape(agent.init, jax.random.key(0)),
    )
    statistics = jax.tree.map(
        lambda moments: moments.replace(variance=moments.variance**2 + 0.5),
        weights.statistics,
        is_leaf=lambda node: hasattr(node, "variance"),
    )
    return Policy(agent, weights.replace(statistics=statistics))


def samples(space, count, seed=0):
    """Return a batch of observations in the dtypes that an exported policy takes."""

    def stacked(leaf, *rows):
        return np.array(rows).astype(spaces.observed_dtype(leaf))

    space.seed(seed)
    return spaces.map_leaves(stacked, space, *(space.sample() for _ in range(count)))
