"""Swing a pendulum up and hold it there."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Key
from jaxgae.envs.parameters import Parameterised, static
from jaxgae.problems.angles import wrap_angle

_GYMNASIUM_TICK = 0.05
_MAX_SPIN = 8.0
_MAX_TORQUE = 2.0


class Pendulum(Parameterised):
    """Gymnasium's Pendulum-v1, with a choice of physics step.

    The state is [angle from upright, angular velocity]; the observation is [cos, sin, angular
    velocity].

    Attributes:
        tick: Seconds of physics in a step.
        real_time: A step lasts `tick` instead of 1, and its reward is scaled by `tick / 0.05`,
            so that a second of the same motion costs the same at any tick.

    An angle of 1 costs 1 for each 0.05 s, so half that tick costs half as much:

    >>> import jax, jax.numpy as jnp
    >>> from jaxgae.envs import Pendulum
    >>> env = Pendulum(tick=0.025, real_time=True)
    >>> _, step = env.step(jax.random.key(0), jnp.array([1.0, 0.0]), jnp.zeros(1))
    >>> round(float(step.duration), 3), round(float(step.reward), 3)
    (0.025, -0.5)
    """

    gravity: float = 10.0
    mass: float = 1.0
    length: float = 1.0
    tick: float = _GYMNASIUM_TICK
    real_time: bool = static(default=False)
    max_episode_steps: int | None = static(default=200)

    reward_at: ClassVar[str] = "start"

    def __post_init__(self) -> None:
        self._check_numbers("finite", "gravity")
        self._check_numbers("positive", "mass", "length", "tick")
        self._check_flag("real_time")
        self._check_count("max_episode_steps", optional=True)

    @property
    def observation_space(self) -> spaces.Box:
        """The cosine and sine of the angle from upright, and the angular velocity."""
        high = np.array([1, 1, _MAX_SPIN], np.float32)
        return spaces.Box(-high, high)

    @property
    def action_space(self) -> spaces.Box:
        """One torque, in [-2, 2]."""
        return spaces.Box(-_MAX_TORQUE, _MAX_TORQUE, (1,), np.float32)

    def reset(self, key: Key) -> tuple[jax.Array, TimeStep]:
        """Start at a random angle, with an angular velocity in [-1, 1]."""
        state = jax.random.uniform(key, (2,), minval=-1.0) * jnp.array([jnp.pi, 1.0])
        return state, TimeStep(observation=_observe(state))

    def step(self, key: Key, state: jax.Array, action: jax.Array) -> tuple[jax.Array, TimeStep]:
        """Apply the torque for one tick, and pay for angle, speed and effort."""
        angle, spin = state
        torque = jnp.clip(jnp.reshape(action, ()), -_MAX_TORQUE, _MAX_TORQUE)
        reward = -(wrap_angle(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2)

        inertia = self.mass * self.length**2 / 3
        weight_torque = self.mass * self.gravity * self.length / 2 * jnp.sin(angle)
        spin += self.tick * (weight_torque + torque) / inertia
        spin = jnp.clip(spin, -_MAX_SPIN, _MAX_SPIN)
        # An angle left to wind up would lose float32 precision in long episodes.
        state = jnp.stack([wrap_angle(angle + self.tick * spin), spin])

        if self.real_time:
            reward *= self.tick / _GYMNASIUM_TICK
        duration = self.tick if self.real_time else 1.0
        return state, TimeStep(observation=_observe(state), reward=reward, duration=duration)


def _observe(state: jax.Array) -> jax.Array:
    angle, spin = state
    return jnp.stack([jnp.cos(angle), jnp.sin(angle), spin], dtype=jnp.float32)
