"""Swing the tip of a two-link chain above a line."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Key
from jaxgae.envs.parameters import Parameterised, static
from jaxgae.problems.angles import wrap_angle

_TICK = 0.2
_MAX_SPINS = (4 * np.pi, 9 * np.pi)


class Acrobot(Parameterised):
    """Gymnasium's Acrobot-v1: turn the elbow back (0), not at all (1) or forward (2).

    Every step costs 1 except the one that lifts the tip a link's length above the shoulder.
    The state is [shoulder angle, elbow angle, their two velocities]; the observation has the
    cosine and sine of each angle, then the velocities. Both links have unit length, mass and
    moment of inertia.

    Left hanging at rest, it stays there and pays for the step:

    >>> import jax, jax.numpy as jnp
    >>> from jaxgae.envs import Acrobot
    >>> _, step = Acrobot().step(jax.random.key(0), jnp.zeros(4), 1)
    >>> step.observation.tolist(), float(step.reward)
    ([1.0, 0.0, 1.0, 0.0, 0.0, 0.0], -1.0)
    """

    gravity: float = 9.8
    torque: float = 1.0
    max_episode_steps: int | None = static(default=500)

    reward_at: ClassVar[str] = "start"

    def __post_init__(self) -> None:
        self._check_numbers("finite", "gravity")
        self._check_numbers("positive", "torque")
        self._check_count("max_episode_steps", optional=True)

    @property
    def observation_space(self) -> spaces.Box:
        """The cosine and sine of each angle, then the two velocities."""
        high = np.array([1, 1, 1, 1, *_MAX_SPINS], np.float32)
        return spaces.Box(-high, high)

    @property
    def action_space(self) -> spaces.Discrete:
        """Turn the elbow back (0), not at all (1) or forward (2)."""
        return spaces.Discrete(3)

    def reset(self, key: Key) -> tuple[jax.Array, TimeStep]:
        """Start hanging down, almost at rest."""
        state = jax.random.uniform(key, (4,), minval=-0.1, maxval=0.1)
        return state, TimeStep(observation=_observe(state))

    def step(self, key: Key, state: jax.Array, action: jax.Array) -> tuple[jax.Array, TimeStep]:
        """Apply the torque for 0.2 s of physics, which counts as a duration of 1."""
        torque = (action - 1.0) * self.torque
        # One fourth-order Runge-Kutta step.
        k1 = self._derivative(state, torque)
        k2 = self._derivative(state + _TICK / 2 * k1, torque)
        k3 = self._derivative(state + _TICK / 2 * k2, torque)
        k4 = self._derivative(state + _TICK * k3, torque)
        state = state + _TICK / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

        limits = jnp.array(_MAX_SPINS)
        state = jnp.concatenate([wrap_angle(state[:2]), jnp.clip(state[2:], -limits, limits)])
        reached = -jnp.cos(state[0]) - jnp.cos(state[0] + state[1]) > 1
        reward = jnp.where(reached, 0.0, -1.0)
        return state, TimeStep(observation=_observe(state), reward=reward, terminated=reached)

    def _derivative(self, state: jax.Array, torque: jax.Array) -> jax.Array:
        """Solve inertia @ accelerations = net torques, a symmetric 2 x 2 system."""
        shoulder, elbow, shoulder_spin, elbow_spin = state
        sin, cos = jnp.sin(elbow), jnp.cos(elbow)
        shoulder_inertia, coupling, elbow_inertia = 3.5 + cos, 1.25 + cos / 2, 1.25

        forearm_weight = self.gravity / 2 * jnp.sin(shoulder + elbow)
        at_shoulder = (
            sin * elbow_spin * (elbow_spin / 2 + shoulder_spin)
            - 1.5 * self.gravity * jnp.sin(shoulder)
            - forearm_weight
        )
        at_elbow = torque - sin / 2 * shoulder_spin**2 - forearm_weight

        determinant = shoulder_inertia * elbow_inertia - coupling**2
        shoulder_change = (elbow_inertia * at_shoulder - coupling * at_elbow) / determinant
        elbow_change = (shoulder_inertia * at_elbow - coupling * at_shoulder) / determinant
        return jnp.stack([shoulder_spin, elbow_spin, shoulder_change, elbow_change])


def _observe(state: jax.Array) -> jax.Array:
    cos, sin = jnp.cos(state[:2]), jnp.sin(state[:2])
    return jnp.stack([cos[0], sin[0], cos[1], sin[1], state[2], state[3]], dtype=jnp.float32)
