"""Reinforcement learning in JAX for decisions that take time."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxgae.core.errors import ConfigError, TrainingError
from jaxgae.core.garbage import uncollected

if TYPE_CHECKING:
    from jaxgae import envs, exact
    from jaxgae.api import (
        compare,
        evaluate,
        explain,
        load_policy,
        make_algorithm,
        plot,
        record,
        recover,
        resume,
        sweep,
        train,
        tune,
        tune_rule,
    )
    from jaxgae.config import Config
    from jaxgae.core.timestep import TimeStep
    from jaxgae.envs import Env
    from jaxgae.estimators import (
        discounted_cumsum,
        discounted_returns,
        gae,
        join_episodes,
        lambda_returns,
        shift_values,
        td_errors,
        vtrace,
    )
    from jaxgae.learners.learner import Learner
    from jaxgae.learners.ppo.loss import default_loss
    from jaxgae.learners.trajectory import Trajectory

__version__ = "0.1.0"

__all__ = [
    "Config",
    "ConfigError",
    "Env",
    "Learner",
    "TimeStep",
    "TrainingError",
    "Trajectory",
    "compare",
    "default_loss",
    "discounted_cumsum",
    "discounted_returns",
    "envs",
    "evaluate",
    "exact",
    "explain",
    "gae",
    "join_episodes",
    "lambda_returns",
    "load_policy",
    "make_algorithm",
    "plot",
    "record",
    "recover",
    "resume",
    "shift_values",
    "sweep",
    "td_errors",
    "train",
    "tune",
    "tune_rule",
    "vtrace",
]

_HOMES = {
    "Config": "config",
    "Env": "envs",
    "Learner": "learners.learner",
    "TimeStep": "core.timestep",
    "Trajectory": "learners.trajectory",
    "default_loss": "learners.ppo.loss",
    "discounted_cumsum": "estimators",
    "discounted_returns": "estimators",
    "gae": "estimators",
    "join_episodes": "estimators",
    "lambda_returns": "estimators",
    "shift_values": "estimators",
    "td_errors": "estimators",
    "vtrace": "estimators",
}


def __getattr__(name: str) -> Any:
    # Each loads on first use: the estimators need nothing but JAX, and a simulator not even that.
    if name not in __all__:
        raise AttributeError(f"module 'jaxgae' has no attribute {name!r}")
    if name in ("envs", "exact"):
        return importlib.import_module(f"jaxgae.{name}")
    with uncollected():
        return getattr(importlib.import_module(f"jaxgae.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
