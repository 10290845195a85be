"""Refusing at once a run that is past a limit, cannot fit in memory, or could not be scored."""

import itertools
import math

import jax
from gymnasium import Space
from gymnasium.spaces import Box

from jaxgae.api.survey import Survey
from jaxgae.config import Config
from jaxgae.core import masks, spaces
from jaxgae.core.errors import ConfigError, is_slip
from jaxgae.core.spec import Spec
from jaxgae.envs.driver import Driver
from jaxgae.evaluation.tally import WARMUP_ADVICE
from jaxgae.models.agent import Agent
from jaxgae.models.architecture import Architecture
from jaxgae.training import resources

MOST_CHOICES = 200_000
MOST_PARTS = 1_000
MOST_SEEDS = 100_000
MOST_COMBINATIONS = 10_000

# Reward, duration, flags, action, log-probability, noise, values and targets.
_ROW_BYTES = 48
_EVALUATION_BYTES_PER_EPISODE = 1600


def check_limit(count: int, most: int, what: str, remedy: str) -> None:
    if count > most:
        raise ConfigError(f"{count:,} {what} are more than the limit of {most:,}: {remedy}")


def check_spaces(spec: Spec) -> None:
    for kind, space in (("observation", spec.observation_space), ("action", spec.action_space)):
        parts, choices = len(spaces.leaves(space)), sum(masks.branch_sizes(space))
        check_limit(parts, MOST_PARTS, f"parts of the {kind}", "join some into one array")
        remedy = "split a large Discrete into a MultiDiscrete, or make a count a Box"
        check_limit(choices, MOST_CHOICES, f"discrete choices of the {kind}", remedy)


def check_actions(
    trained: Space, architecture: Architecture, spec: Spec, subject: str, may_widen: bool = False
) -> None:
    """Refuse an environment in which trained weights would choose other or forbidden actions.

    A policy that is only played keeps its own bounds, so the environment's `may_widen` them.
    """
    if difference := spaces.first_difference(trained, spec.action_space, "action", may_widen):
        raise ConfigError(
            f"{difference}, so the actions of {subject} do not fit: keep the first space, and "
            "rescale or clip inside the environment"
        )
    if architecture.masked and masks.branch_sizes(trained) and not spec.masked:
        raise ConfigError(
            f"{subject} was trained with action masks, but this environment gives none: give "
            "them again, or a mask that is all True if nothing is forbidden here"
        )


def check_warmup(config: Config, driver: Driver) -> None:
    """Foresee what the evaluation would refuse, since that comes after training."""
    warmup, limit = config.eval.warmup_steps, driver.spec.max_episode_steps
    if not warmup or config.eval.episodes == 0:
        return
    if limit and warmup >= limit:
        raise ConfigError(
            f"every episode ends within eval.warmup_steps, which is for tasks that never end: it "
            f"is {warmup:,}, and the time limit {limit:,}"
        )
    if (found := Survey(config, driver)(driver.parameters)) and found.terminates:
        raise ConfigError(f"episodes terminate here, so their returns would lack {WARMUP_ADVICE}")


def check_limited_keys(config: Config, driver: Driver, survey: Survey) -> None:
    """A simulator's key may come seldom, so its absence is suspect only beside a near twin."""
    if driver.compiled or not config.constraints:
        return
    ratios = config.env.ratios
    limited = {key for name in config.constraints for key in ratios.get(name, [name])}
    given = driver.info_keys(sorted(limited), lambda: survey(driver.parameters)) | {*ratios}
    for key, other in itertools.product(sorted(limited - given), sorted(given)):
        if is_slip(key, other) and not {key, other} <= config.env.report.keys():
            raise ConfigError(
                f"constraints names {key!r}, but in random play the environment's info had only "
                f"{other!r}: correct it, or if these are two figures, name both in env.report"
            )


def check_memory(config: Config, copies: int = 1, agent: Agent | None = None) -> None:
    """Judge by a lower bound, since the compiler's figure comes late, and never for a simulator.

    `copies` is the number of configs that train side by side.
    """
    seeds = copies * config.num_seeds
    check_limit(seeds, MOST_SEEDS, "seeds in one program", "lower num_seeds")
    members, observation, inputs = 1, 0, 1
    widths: tuple[int, ...] = ()
    if agent:
        members = agent.architecture.members or 1
        leaves = [leaf for (leaf,) in spaces.leaves(agent.observation_space)]
        observation = sum(math.prod(x.shape) * spaces.observed_dtype(x).itemsize for x in leaves)
        inputs = sum(masks.branch_sizes(agent.observation_space)) + sum(
            math.prod(leaf.shape)
            for leaf, layout in zip(leaves, agent.encoder.layouts, strict=True)
            if isinstance(leaf, Box) and layout == "flat"
        )
        widths = () if agent.has_own_network or agent.has_own_model else config.network.hidden
    parameters = sum(a * b for a, b in itertools.pairwise((inputs, *widths)))
    if config.network.memory != "none":
        parameters += 3 * config.network.memory_size**2
    parameters *= 1 if config.network.shared else 2

    envs = config.env.num_envs * members
    # A gradient and Adam hold more copies of the parameters.
    states = seeds * (3 * 4 * parameters + envs * (observation + _ROW_BYTES))
    # An update holds a layer's outputs and their gradients, for a minibatch.
    layer = 2 * 4 * max(inputs, *widths) if widths else 0
    row = _ROW_BYTES + observation + layer / max(config.learner.minibatches, 2)
    # Until it is chosen, a rollout is only known to have a step.
    is_chosen = "rollout_steps" in config.learner.model_fields_set
    rows = envs * (config.learner.rollout_steps if is_chosen else 1)
    resources.check_fits(states + rows * row, len(jax.devices()[: config.max_devices]))
    check_evaluation_memory(config)


def check_evaluation_memory(config: Config) -> None:
    needed = (config.eval.episodes or 0) * _EVALUATION_BYTES_PER_EPISODE
    resources.check_fits(needed, keys="eval.episodes")
