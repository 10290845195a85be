"""What shapes the compiled program, and the scalars that are traced through it."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp

from jaxgae.core.records import Record
from jaxgae.core.types import Numbers, Scalar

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
    restarts: bool
    learning_rate_schedule: str
    clip_schedule: str
    entropy_schedule: str


class Hyperparameters(Record):
    """Scalar leaves of the state. The optional ones are None when off, and then cost nothing.

    `discount_rate` is -ln(gamma) and `trace_rate` is -ln(lam): float32 holds those precisely, and
    does not hold a gamma near 1. Schedules reach their end after `iterations`.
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
