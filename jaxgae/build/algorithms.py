"""From a Config to an algorithm."""

import dataclasses
from typing import Any

import flax.linen as nn

from jaxgae.config import Config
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
    time, team, critic = config.time, envs.team, _CRITICS[config.algorithm]
    if critic != "own" and team is None:
        raise ConfigError(
            f"{config.algorithm} trains a team, but this environment has one agent: "
            'use algorithm = "ppo"'
        )
    values = {
        **dict(config.learner),
        **dict(config.network),
        **dict(time),
        "algorithm": config.algorithm,
        "sequence_length": config.sequence_length,
        "center_rewards": time.center_rewards or time.objective == "average",
        "discount_rate": time.beta,
        "trace_rate": rate_of(time.lam),
        "iterations": float(config.iterations),
        "baseline_weight": config.learner.baseline_weight if critic == "counterfactual" else None,
        "members": team and team.members,
        "own_clocks": bool(team and team.own_clocks),
        "critic": critic,
    }

    def filled(record: type) -> Any:
        return record(**{field.name: values[field.name] for field in dataclasses.fields(record)})

    agent = Agent(envs.observation_space, envs.action_space, filled(Architecture), network)
    return Algorithm(envs, agent, filled(Settings), filled(Hyperparameters), transform)
