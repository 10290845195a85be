"""Untrained policies of any kind, with weights large enough for every input to matter."""

import jax
import numpy as np

from jaxgae.core import spaces
from jaxgae.models.agent import Agent
from jaxgae.models.architecture import Architecture
from jaxgae.policies.policy import Policy


def random_policy(observation_space, action_space, network=None, model=None, **architecture):
    architecture = Architecture(**{"hidden": (5,), "memory_size": 3, **architecture})
    agent = Agent(observation_space, action_space, architecture, network, model)
    random = np.random.default_rng(0)
    weights = jax.tree.map(
        lambda x: random.normal(0, 0.6, x.shape).astype(x.dtype),
        jax.eval_shape(agent.init, jax.random.key(0)),
    )
    if own := weights.statistics:
        weights = weights.replace(statistics=own.replace(variance=own.variance**2 + 0.5))
    return Policy(agent, weights)


def samples(space, count, seed=0):
    """Return a batch of observations in the dtypes that an exported policy takes."""

    def stacked(leaf, *rows):
        return np.array(rows).astype(spaces.observed_dtype(leaf))

    space.seed(seed)
    return spaces.map_leaves(stacked, space, *(space.sample() for _ in range(count)))
