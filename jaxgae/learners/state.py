"""The state of one seed: its static settings, its traced scalars, and all that it carries."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, Self

import jax
import jax.numpy as jnp
import optax

from jaxgae.core.errors import ConfigError
from jaxgae.core.records import Record
from jaxgae.core.types import (
    EnvParameters,
    Key,
    Metrics,
    Numbers,
    Params,
    PyTree,
    Scalar,
    Statistics,
)
from jaxgae.learners.collector import Position
from jaxgae.models.agent import ValueUnits, Weights

SCHEDULES = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + jnp.cos(jnp.pi * progress)) / 2,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The static keys of `[learner]` and `[time]`: changing one compiles another program."""

    algorithm: str
    num_envs: int
    rollout_steps: int
    sequence_length: int
    epochs: int
    minibatches: int
    lam_per: Literal["time", "decision"]
    objective: Literal["discounted", "average"]
    use_durations: bool
    center_rewards: bool
    scale_rewards: bool
    normalize_advantages: bool
    critic_target: str
    warmup_steps: int
    restarts: bool | int
    common_noise: bool
    learning_rate_schedule: str
    clip_schedule: str
    entropy_schedule: str


class Hyperparameters(Record):
    """Scalar leaves of the state. The optional ones are None when off, and then cost nothing.

    `discount_rate` is -ln(gamma) and `trace_rate` is -ln(lam): float32 holds those precisely, and
    does not hold a gamma near 1. Schedules reach their end after `iterations`. `limits` are those
    of the constraints, and `kwargs` the traced ones of a user's learner, by dotted path.
    """

    discount_rate: Numbers
    trace_rate: Numbers
    learning_rate: Numbers
    clip: Numbers
    value_weight: Numbers
    entropy_weight: Numbers
    max_gradient_norm: Numbers
    iterations: Numbers
    value_clip: Numbers = None
    target_kl: Numbers = None
    baseline_weight: Numbers = None
    limits: tuple[Numbers, ...] = ()
    kwargs: dict[str, Numbers] = dataclasses.field(default_factory=dict)

    def progress(self, iteration: jax.Array) -> Scalar:
        return jnp.minimum(iteration.astype(jnp.float32) / self.iterations, 1)

    def scheduled(self, settings: Settings, iteration: jax.Array) -> "Hyperparameters":
        """Return the values in force at an iteration."""
        progress = self.progress(iteration)
        return self.replace(
            learning_rate=self.learning_rate * SCHEDULES[settings.learning_rate_schedule](progress),
            clip=self.clip * SCHEDULES[settings.clip_schedule](progress),
            entropy_weight=self.entropy_weight * SCHEDULES[settings.entropy_schedule](progress),
        )


# These have one entry for each environment on their first axis. Devices split them and hold the
# rest whole, and they begin afresh where episodes cannot go on.
PER_ENVIRONMENT = ("per_environment", "position", "episode_totals")


class Start(Record):
    """How runs that share a compiled program may differ, besides their keys.

    Without `weights`, an agent starts from random ones.
    """

    hyperparameters: Hyperparameters
    env_parameters: EnvParameters
    weights: Weights | None = None


class State(Record):
    """Everything that the next iteration depends on.

    Attributes:
        params: The model's parameters.
        optimizer: The optimiser's state.
        units: What turns the critic's outputs into rewards.
        shared: A learner's own tree of arrays, the same on every device.
        per_environment: A learner's own tree of arrays [B, ...].
        hyperparameters: The config's scalars.
        env_parameters: The environment's real-valued parameters, by name.
        statistics: The running moments of the observations.
        position: Where each environment and its agent stand.
        episode_totals: [B] the return, steps, time and figures of each episode so far.
    """

    params: Params
    optimizer: optax.OptState
    units: ValueUnits
    shared: PyTree
    per_environment: PyTree
    hyperparameters: Hyperparameters
    env_parameters: EnvParameters
    statistics: Statistics
    position: Position
    episode_totals: Metrics
    iteration: jax.Array
    key: Key

    @property
    def weights(self) -> Weights:
        return Weights(params=self.params, statistics=self.statistics, units=self.units)

    @property
    def of_environments(self) -> dict[str, PyTree]:
        return {name: getattr(self, name) for name in PER_ENVIRONMENT}

    @property
    def progress(self) -> Scalar:
        """The share of `total_steps` that is done."""
        return self.hyperparameters.progress(self.iteration)

    def replace(self, **changes: PyTree) -> Self:
        """Return a changed copy. New scalars take the old ones' types, so nothing recompiles."""
        if (hyper := changes.get("hyperparameters")) is not None and self.hyperparameters:
            changes["hyperparameters"] = hyper.replace(
                **_typed(vars(hyper), vars(self.hyperparameters))
            )
        if (given := changes.get("env_parameters")) is not None:
            if unknown := given.keys() - self.env_parameters.keys():
                raise ConfigError(
                    f"env_parameters has no {min(unknown)!r}, only {list(self.env_parameters)}"
                )
            changes["env_parameters"] = _typed(self.env_parameters | given, self.env_parameters)
        return dataclasses.replace(self, **changes)

    def labelled(self, shared: object, per_environment: object) -> "State":
        """Return this tree with one of two labels in the place of each leaf."""

        def label(name: str) -> PyTree:
            own = per_environment if name in PER_ENVIRONMENT else shared
            return jax.tree.map(lambda _: own, getattr(self, name))

        return State(**{name: label(name) for name in vars(self)})


def _typed(new: Mapping[str, PyTree], old: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """A state may also hold labels, such as `in_axes`, which stay as they are."""
    return {
        name: jnp.asarray(value, old[name].dtype)
        if value is not None and hasattr(old[name], "dtype")
        else value
        for name, value in new.items()
    }
