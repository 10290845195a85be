"""Which of a sweep's configs can train as one compiled program."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax

from jaxgae.api.algorithms import hyperparameters_of
from jaxgae.api.environments import make_driver
from jaxgae.config import Config
from jaxgae.config.fields import DISCOUNT_KEYS
from jaxgae.core.types import EnvSource
from jaxgae.envs.jax_driver import JaxDriver
from jaxgae.learners.settings import Hyperparameters


def by_program(configs: Sequence[Config], env: EnvSource) -> list[list[int]]:
    """Return the configs' indices in groups."""
    found: dict[Hashable, dict[Hashable, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, config in enumerate(configs):
        found[_static_settings(config)][_env_arguments(config)].append(index)
    return [group for each in found.values() for group in _merged([*each.values()], configs, env)]


def _static_settings(config: Config) -> Hashable:
    scalars = {field.name for field in dataclasses.fields(Hyperparameters)}
    left_out: Any = {
        "seed": True,
        "learner": scalars,
        "time": {"lam", *DISCOUNT_KEYS},
        "env": {"kwargs"},
    }
    scalars_used = jax.tree.structure(hyperparameters_of(config))
    given = config.model_dump(exclude=left_out, exclude_unset=True)
    sections = {key: value for key, value in given.items() if value != {}}
    # Whether a learning rate is given decides whether a team gets a target_kl.
    return repr(sections), scalars_used, "learning_rate" in config.learner.model_fields_set


def _env_arguments(config: Config) -> Hashable:
    """A user's objects may print alike and differ."""
    leaves = jax.tree.leaves(config.env.kwargs)
    return repr(config.env.kwargs), *(id(x) for x in leaves if not isinstance(x, str | int | float))


def _merged(
    groups: list[list[int]], configs: Sequence[Config], env: EnvSource
) -> Iterable[list[int]]:
    """Join the groups whose environments differ only in the values of their parameters."""
    if len(groups) == 1:
        return groups
    merged: dict[JaxDriver, list[int]] = {}
    for group in groups:
        with contextlib.closing(make_driver(configs[group[0]].env, env)) as driver:
            if not isinstance(driver, JaxDriver):
                return groups
        twin = next(filter(driver.shares_a_program_with, merged), driver)
        merged.setdefault(twin, []).extend(group)
    return merged.values()
