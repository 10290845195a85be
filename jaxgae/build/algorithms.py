"""From a Config to an algorithm."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import flax.linen as nn
import jax

from jaxgae.config import Config
from jaxgae.config.schema import DISCOUNT_KEYS
from jaxgae.envs.batched import Environments
from jaxgae.errors import ConfigError
from jaxgae.estimators.decay import rate_of
from jaxgae.learn.algorithm import Algorithm
from jaxgae.learn.settings import Hyperparameters, Settings
from jaxgae.learn.trajectory import Transform
from jaxgae.networks.agent import Agent
from jaxgae.networks.architecture import Architecture

_CRITICS = {"ppo": "own", "a2c": "own", "mappo": "central", "poca": "counterfactual"}


def build_algorithm(
    config: Config, envs: Environments, network: nn.Module | None, transform: Transform | None
) -> Algorithm:
    if not isinstance(network, nn.Module | None):
        raise ConfigError(f"network must be a flax.linen.Module instance, not {network!r}")
    team, critic = envs.team, _CRITICS[config.algorithm]
    if critic != "own" and team is None:
        raise ConfigError(
            f"{config.algorithm} trains a team, but this environment has one agent: "
            'use algorithm = "ppo"'
        )
    values = {
        **_values(config),
        "members": team and team.members,
        "own_clocks": bool(team and team.own_clocks),
        "critic": critic,
    }
    agent = Agent(envs.observation_space, envs.action_space, _filled(Architecture, values), network)
    return Algorithm(envs, agent, _filled(Settings, values), hyperparameters_of(config), transform)


def hyperparameters_of(config: Config) -> Hyperparameters:
    return _filled(Hyperparameters, _values(config))


def program_of(config: Config) -> Hashable:
    """Return what two configs must share to train as one program: all but seeds and scalars."""
    scalars = {field.name for field in dataclasses.fields(Hyperparameters)}
    left_out: Any = {"seed": True, "learner": scalars, "time": {"lam", *DISCOUNT_KEYS}}
    switched_on = jax.tree.structure(hyperparameters_of(config))
    return repr(config.model_dump(exclude=left_out)), _identities(config.env.kwargs), switched_on


def _identities(kwargs: dict[str, Any]) -> tuple[int, ...]:
    """A user's objects may print alike and differ."""
    return tuple(id(x) for x in jax.tree.leaves(kwargs) if not isinstance(x, str | int | float))


def _values(config: Config) -> dict[str, Any]:
    time = config.time
    return {
        **dict(config.learner),
        **dict(config.network),
        **dict(time),
        "algorithm": config.algorithm,
        "sequence_length": config.sequence_length,
        "center_rewards": time.center_rewards or time.objective == "average",
        "discount_rate": time.beta,
        "trace_rate": rate_of(time.lam),
        "iterations": float(config.iterations),
        "baseline_weight": config.learner.baseline_weight if config.algorithm == "poca" else None,
    }


def _filled(record: type, values: dict[str, Any]) -> Any:
    return record(**{field.name: values[field.name] for field in dataclasses.fields(record)})
