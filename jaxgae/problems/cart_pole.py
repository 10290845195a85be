"""Balance a pole on a cart."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Key
from jaxgae.envs.parameters import Parameterised, static

_TICK = 0.02
_POSITION_LIMIT = 2.4
_ANGLE_LIMIT = math.radians(12)


class CartPole(Parameterised):
    """Gymnasium's CartPole-v1: push left (0) or right (1), and earn 1 a step until it falls.

    State and observation are [position, velocity, angle, angular velocity].

    From rest, a push to the right speeds the cart up and tips the pole the other way:

    >>> import jax, jax.numpy as jnp
    >>> from jaxgae.envs import CartPole
    >>> _, step = CartPole().step(jax.random.key(0), jnp.zeros(4), 1)
    >>> [round(x, 3) for x in step.observation.tolist()]
    [0.0, 0.195, 0.0, -0.293]
    """

    gravity: float = 9.8
    cart_mass: float = 1.0
    pole_mass: float = 0.1
    pole_half_length: float = 0.5
    force: float = 10.0
    max_episode_steps: int | None = static(default=500)

    reward_at: ClassVar[str] = "start"

    def __post_init__(self) -> None:
        self._check_numbers("finite", "gravity")
        self._check_numbers("positive", "cart_mass", "pole_mass", "pole_half_length", "force")
        self._check_count("max_episode_steps", optional=True)

    @property
    def observation_space(self) -> spaces.Box:
        """Position, velocity, angle and angular velocity."""
        high = np.array([2 * _POSITION_LIMIT, np.inf, 2 * _ANGLE_LIMIT, np.inf], np.float32)
        return spaces.Box(-high, high)

    @property
    def action_space(self) -> spaces.Discrete:
        """Push left (0) or right (1)."""
        return spaces.Discrete(2)

    def reset(self, key: Key) -> tuple[jax.Array, TimeStep]:
        """Start near the middle, almost upright and at rest."""
        state = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
        return state, TimeStep(observation=state.astype(jnp.float32))

    def step(self, key: Key, state: jax.Array, action: jax.Array) -> tuple[jax.Array, TimeStep]:
        """Push for 0.02 s of physics, which counts as a duration of 1."""
        _, velocity, angle, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        mass = self.cart_mass + self.pole_mass
        lever = self.pole_mass * self.pole_half_length / mass

        push = jnp.where(action == 1, self.force, -self.force) / mass + lever * spin**2 * sin
        spin_change = (self.gravity * sin - push * cos) / (
            4 / 3 * self.pole_half_length - lever * cos**2
        )
        acceleration = push - lever * spin_change * cos
        state = state + _TICK * jnp.stack([velocity, acceleration, spin, spin_change])

        fell = (jnp.abs(state[0]) > _POSITION_LIMIT) | (jnp.abs(state[2]) > _ANGLE_LIMIT)
        return state, TimeStep(observation=state.astype(jnp.float32), reward=1.0, terminated=fell)
