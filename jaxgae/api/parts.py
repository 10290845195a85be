"""A user's parts as one record, whether they came as keywords or are named in a config."""

import dataclasses
import inspect
import operator
import os
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import optax

from jaxgae.api.environments import import_named
from jaxgae.config import Config
from jaxgae.config.sources import updated
from jaxgae.core.errors import ConfigError, nearest
from jaxgae.core.types import EnvSource
from jaxgae.learners.learner import LearnerFactory
from jaxgae.learners.optimizer import OptimizerFactory, adam
from jaxgae.learners.ppo.loss import Loss
from jaxgae.learners.trajectory import Transform
from jaxgae.models.modules import Module, as_module
from jaxgae.policies.policy import Policy
from jaxgae.policies.rules import RuleFunction
from jaxgae.reports.recording import Recording
from jaxgae.training.results import Report

DataFrame: TypeAlias = Annotated[Any, "logged decisions in pandas, which is optional"]
Origin: TypeAlias = Policy | Report | RuleFunction | Recording | DataFrame | str | os.PathLike[str]

# The config key that names each keyword's part.
KEYS = {
    "network": "network.id",
    "model": "network.model",
    "optimizer": "learner.optimizer",
    "loss": "learner.loss",
    "transform": "learner.transform",
    "learner": "learner.id",
    "start_from": "start_from",
}
_EXCLUSIVE = {
    ("network", "model"): "a model has its own torso",
    ("loss", "learner"): "a learner has its own loss",
    ("transform", "learner"): "a learner gets each rollout as it is",
}


@dataclasses.dataclass(frozen=True)
class Parts:
    """Each is None where the built-in one, or the one that the config names, is to be used."""

    env: EnvSource = None
    network: Module = None
    model: Module = None
    optimizer: OptimizerFactory | None = None
    loss: Loss | None = None
    transform: Transform | None = None
    learner: LearnerFactory | None = None
    start_from: Origin | None = None

    @property
    def objects(self) -> list[str]:
        """The keywords that were given something that a config cannot name."""
        return [
            name for name in KEYS if not isinstance(getattr(self, name), str | os.PathLike | None)
        ]

    @property
    def are_built_in(self) -> bool:
        """Of complete parts: whether all but the environment are jaxgae's."""
        return not set(self.objects) - ({"optimizer"} if self.optimizer is adam else set())

    def named_in(self, config: Config) -> Config:
        """Return the config as these parts override it: with their names, or without its own."""
        values: dict[str, str | None] = {} if self.env is None else {"env.id": None}
        names = {}
        for name, key in KEYS.items():
            if name in self.objects:
                values[key] = "adam" if name == "optimizer" else None
            elif (given := getattr(self, name)) is not None:
                names[key] = os.fspath(given)
        return updated(Config.load(config, names) if names else config, values)

    def beside(self, others: "Parts") -> "Parts":
        """Return these parts, with the others' where these have none."""
        return dataclasses.replace(others, **{k: x for k, x in vars(self).items() if x is not None})

    def completed(self, config: Config) -> "Parts":
        """Return these parts with those that `config` names, all as objects of the right kind."""
        found = {name: getattr(self, name) for name in self.objects}
        config = self.named_in(config)
        for name, key in KEYS.items():
            if name not in found and (text := operator.attrgetter(key)(config)) is not None:
                found[name] = _named(name, key, text)
        for (first, second), reason in _EXCLUSIVE.items():
            if first in found and second in found:
                raise ConfigError(f"{first} cannot go with {second}: {reason}")
        if config.learner.kwargs and "learner" not in found:
            raise ConfigError("learner.kwargs are for your own learner, but there is none")
        if config.constraints and "learner" in found:
            raise ConfigError(
                "constraints cannot go with learner, which would not heed them: a learner of your "
                "own finds the figures in rollout.timestep.info"
            )
        for name in found.keys() & {"optimizer", "loss", "transform", "learner"}:
            if not callable(found[name]):
                kind = "a class" if name == "learner" else "a function"
                hint = ", such as optax.lion without its arguments" * (name == "optimizer")
                raise ConfigError(
                    f"{name} must be {kind}{hint}, not a {type(found[name]).__name__}"
                )
        for name in found.keys() & {"network", "model"}:
            found[name] = as_module(name, found[name])
        return Parts(env=self.env, **found)


def named_modules(config: Config) -> tuple[Module, ...]:
    """Return the network and the model that a config names, which are all that a policy needs."""
    paths = {name: operator.attrgetter(KEYS[name])(config) for name in ("network", "model")}
    return tuple(
        as_module(name, path and import_named(path, KEYS[name])) for name, path in paths.items()
    )


def _named(name: str, key: str, text: str) -> Any:
    if text.startswith("python:"):
        return import_named(text, key)
    return _optax_optimizer(text) if name == "optimizer" else text


def _optax_optimizer(name: str) -> OptimizerFactory:
    if name == "adam":
        return adam
    known = {
        own: value
        for module in (optax.contrib, optax)
        for own, value in vars(module).items()
        if inspect.isfunction(value) and _first_parameter(value) == "learning_rate"
        if not own.startswith("scale_by")
    }
    if name not in known:
        raise ConfigError(
            f"learner.optimizer: Optax has no optimiser {name!r}{nearest(name, known)}; "
            "your own is named as python:MODULE:NAME"
        )
    return known[name]


def _first_parameter(function: Callable) -> str | None:
    return next(iter(inspect.signature(function).parameters), None)
