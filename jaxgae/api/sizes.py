"""A lower bound on a run's memory, from its config alone or with its agent's spaces too."""

import itertools
import math

from jaxgae.config import Config
from jaxgae.core import backend, spaces
from jaxgae.models.agent import Agent
from jaxgae.models.observations import is_image
from jaxgae.training import memory

# Reward, duration, flags, action, log-probability, noise, values and targets.
_ROW_BYTES = 48
_EVALUATION_BYTES_PER_EPISODE = 1600


def check_memory(config: Config, copies: int = 1, agent: Agent | None = None) -> None:
    """`copies` is the number of configs that train side by side."""
    members, observation, inputs = 1, 0, 1
    if agent:
        members = agent.architecture.members or 1
        leaves = [leaf for (leaf,) in spaces.leaves(agent.observation_space)]
        observation = sum(math.prod(x.shape) * spaces.observed_dtype(x).itemsize for x in leaves)
        inputs = sum(math.prod(leaf.shape) for leaf in leaves if not is_image(leaf))
    widths = (
        config.network.hidden
        if agent and not (agent.has_own_network or agent.has_own_model)
        else ()
    )
    parameters = sum(a * b for a, b in itertools.pairwise((inputs, *widths)))
    if config.network.memory != "none":
        parameters += 3 * config.network.memory_size**2
    parameters *= 1 if config.network.shared else 2

    seeds, envs = copies * config.num_seeds, config.env.num_envs * members
    # Adam holds two more copies of the parameters, and the critic sees a whole rollout at once.
    states = seeds * (3 * 4 * parameters + envs * (observation + _ROW_BYTES))
    row = _ROW_BYTES + observation + 4 * max(widths, default=0)
    rows = envs * config.learner.rollout_steps
    at_once = seeds if seeds * rows <= backend.profile().rows_at_once else 1
    memory.check_fits(states + at_once * rows * row)
    check_evaluation_memory(config)


def check_evaluation_memory(config: Config) -> None:
    memory.check_fits((config.eval.episodes or 0) * _EVALUATION_BYTES_PER_EPISODE, "eval.episodes")
