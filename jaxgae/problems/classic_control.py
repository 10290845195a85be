"""Gymnasium's CartPole, Pendulum, Acrobot and FrozenLake, in JAX."""

import math
from collections.abc import Iterable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnasium.envs.toy_text.frozen_lake import MAPS

from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Key
from jaxgae.envs.parameters import Parameterised, static

_CART_TICK = 0.02
_POSITION_LIMIT = 2.4
_ANGLE_LIMIT = math.radians(12)

_PENDULUM_TICK = 0.05
_PENDULUM_MAX_SPIN = 8.0
_MAX_TORQUE = 2.0

_ACROBOT_TICK = 0.2
_ACROBOT_MAX_SPINS = (4 * np.pi, 9 * np.pi)

_MOVES = np.array([[0, -1], [1, 0], [0, 1], [-1, 0]])  # left, down, right, up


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
    observation_names: ClassVar = ("position", "velocity", "angle", "angular_velocity")
    action_names: ClassVar = ("left", "right")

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
        state = state + _CART_TICK * jnp.stack([velocity, acceleration, spin, spin_change])

        fell = (jnp.abs(state[0]) > _POSITION_LIMIT) | (jnp.abs(state[2]) > _ANGLE_LIMIT)
        return state, TimeStep(observation=state.astype(jnp.float32), reward=1.0, terminated=fell)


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
    tick: float = _PENDULUM_TICK
    real_time: bool = static(default=False)
    max_episode_steps: int | None = static(default=200)

    reward_at: ClassVar[str] = "start"
    observation_names: ClassVar = ("cos_angle", "sin_angle", "angular_velocity")
    action_names: ClassVar = ("torque",)

    def __post_init__(self) -> None:
        self._check_numbers("finite", "gravity")
        self._check_numbers("positive", "mass", "length", "tick")
        self._check_flag("real_time")
        self._check_count("max_episode_steps", optional=True)

    @property
    def observation_space(self) -> spaces.Box:
        """The cosine and sine of the angle from upright, and the angular velocity."""
        high = np.array([1, 1, _PENDULUM_MAX_SPIN], np.float32)
        return spaces.Box(-high, high)

    @property
    def action_space(self) -> spaces.Box:
        """One torque, in [-2, 2]."""
        return spaces.Box(-_MAX_TORQUE, _MAX_TORQUE, (1,), np.float32)

    def reset(self, key: Key) -> tuple[jax.Array, TimeStep]:
        """Start at a random angle, with an angular velocity in [-1, 1]."""
        state = jax.random.uniform(key, (2,), minval=-1.0) * jnp.array([jnp.pi, 1.0])
        return state, TimeStep(observation=_pendulum_observation(state))

    def step(self, key: Key, state: jax.Array, action: jax.Array) -> tuple[jax.Array, TimeStep]:
        """Apply the torque for one tick, and pay for angle, speed and effort."""
        angle, spin = state
        torque = jnp.clip(jnp.reshape(action, ()), -_MAX_TORQUE, _MAX_TORQUE)
        reward = -(_wrap_angle(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2)

        inertia = self.mass * self.length**2 / 3
        weight_torque = self.mass * self.gravity * self.length / 2 * jnp.sin(angle)
        spin += self.tick * (weight_torque + torque) / inertia
        spin = jnp.clip(spin, -_PENDULUM_MAX_SPIN, _PENDULUM_MAX_SPIN)
        # An angle left to wind up would lose float32 precision in long episodes.
        state = jnp.stack([_wrap_angle(angle + self.tick * spin), spin])

        if self.real_time:
            reward *= self.tick / _PENDULUM_TICK
        duration = self.tick if self.real_time else 1.0
        return state, TimeStep(
            observation=_pendulum_observation(state), reward=reward, duration=duration
        )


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
    observation_names: ClassVar = ("cos_1", "sin_1", "cos_2", "sin_2", "velocity_1", "velocity_2")
    action_names: ClassVar = ("back", "rest", "forward")

    def __post_init__(self) -> None:
        self._check_numbers("finite", "gravity")
        self._check_numbers("positive", "torque")
        self._check_count("max_episode_steps", optional=True)

    @property
    def observation_space(self) -> spaces.Box:
        """The cosine and sine of each angle, then the two velocities."""
        high = np.array([1, 1, 1, 1, *_ACROBOT_MAX_SPINS], np.float32)
        return spaces.Box(-high, high)

    @property
    def action_space(self) -> spaces.Discrete:
        """Turn the elbow back (0), not at all (1) or forward (2)."""
        return spaces.Discrete(3)

    def reset(self, key: Key) -> tuple[jax.Array, TimeStep]:
        """Start hanging down, almost at rest."""
        state = jax.random.uniform(key, (4,), minval=-0.1, maxval=0.1)
        return state, TimeStep(observation=_acrobot_observation(state))

    def step(self, key: Key, state: jax.Array, action: jax.Array) -> tuple[jax.Array, TimeStep]:
        """Apply the torque for 0.2 s of physics, which counts as a duration of 1."""
        torque = (action - 1.0) * self.torque
        # One fourth-order Runge-Kutta step.
        k1 = self._derivative(state, torque)
        k2 = self._derivative(state + _ACROBOT_TICK / 2 * k1, torque)
        k3 = self._derivative(state + _ACROBOT_TICK / 2 * k2, torque)
        k4 = self._derivative(state + _ACROBOT_TICK * k3, torque)
        state = state + _ACROBOT_TICK / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

        limits = jnp.array(_ACROBOT_MAX_SPINS)
        state = jnp.concatenate([_wrap_angle(state[:2]), jnp.clip(state[2:], -limits, limits)])
        reached = -jnp.cos(state[0]) - jnp.cos(state[0] + state[1]) > 1
        reward = jnp.where(reached, 0.0, -1.0)
        return state, TimeStep(
            observation=_acrobot_observation(state), reward=reward, terminated=reached
        )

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


class FrozenLake(Parameterised):
    """Gymnasium's FrozenLake-v1: move left (0), down (1), right (2) or up (3); the goal pays 1.

    State and observation are the cell's index, counted row by row.

    Attributes:
        desc: The map's rows, of S (a start), F (ice), H (a hole) and G (a goal).
        map_name: "4x4" or "8x8", used where `desc` is None.
        is_slippery: A move goes ahead or to either side, each with probability 1/3.

    On a map of your own, with firm ice, one move to the right wins:

    >>> import jax
    >>> from jaxgae.envs import FrozenLake
    >>> env = FrozenLake(desc=["SG", "HF"], is_slippery=False)
    >>> state, _ = env.reset(jax.random.key(0))
    >>> _, step = env.step(jax.random.key(1), state, 2)
    >>> int(step.observation), float(step.reward), bool(step.terminated)
    (1, 1.0, True)
    """

    desc: Sequence[str] | None = static(default=None)
    map_name: str | None = static(default="4x4")
    is_slippery: bool = static(default=True)
    max_episode_steps: int | None = static(default=100)

    reward_at: ClassVar[str] = "start"
    observation_names: ClassVar = ("cell",)
    action_names: ClassVar = ("left", "down", "right", "up")

    def __post_init__(self) -> None:
        if self.desc is not None:
            self._store("desc", _checked_rows(self.desc))
        elif self.map_name not in list(MAPS):
            raise ValueError(f"map_name must be one of {list(MAPS)}, got {self.map_name!r}")
        self._check_flag("is_slippery")
        self._check_count("max_episode_steps", optional=True)

    @property
    def observation_space(self) -> spaces.Discrete:
        """The cell's index, counted row by row."""
        return spaces.Discrete(self._grid.size)

    @property
    def action_space(self) -> spaces.Discrete:
        """Move left (0), down (1), right (2) or up (3)."""
        return spaces.Discrete(4)

    def reset(self, key: Key) -> tuple[jax.Array, TimeStep]:
        """Start on one of the map's S cells, each as likely."""
        starts = jnp.asarray(np.flatnonzero(self._grid == "S"), jnp.int32)
        cell = starts[0] if len(starts) == 1 else starts[_below(key, len(starts))]
        return cell, TimeStep(observation=cell)

    def step(self, key: Key, state: jax.Array, action: jax.Array) -> tuple[jax.Array, TimeStep]:
        """Move one cell; a hole or a goal ends the episode."""
        direction = (action + _below(key, 3) + 3) % 4 if self.is_slippery else action
        cell = jnp.asarray(self._neighbours(), jnp.int32)[state, direction]
        letters = self._grid.ravel()
        return cell, TimeStep(
            observation=cell,
            reward=jnp.asarray(letters == "G", float)[cell],
            terminated=jnp.asarray(np.isin(letters, ["G", "H"]))[cell],
        )

    @property
    def _grid(self) -> np.ndarray:
        return np.array([list(row) for row in self.desc or MAPS[str(self.map_name)]])

    def _neighbours(self) -> np.ndarray:
        """[cell, direction] the cell that a move reaches; the edge of the map blocks it."""
        shape = self._grid.shape
        reached = np.array(list(np.ndindex(shape)))[:, None] + _MOVES
        return np.ravel_multi_index((reached[..., 0], reached[..., 1]), shape, mode="clip")


def _wrap_angle(angle: jax.Array) -> jax.Array:
    """Return the same direction in [-pi, pi], leaving angles already there untouched."""
    return angle - 2 * jnp.pi * jnp.round(angle / (2 * jnp.pi))


def _pendulum_observation(state: jax.Array) -> jax.Array:
    angle, spin = state
    return jnp.stack([jnp.cos(angle), jnp.sin(angle), spin], dtype=jnp.float32)


def _acrobot_observation(state: jax.Array) -> jax.Array:
    cos, sin = jnp.cos(state[:2]), jnp.sin(state[:2])
    return jnp.stack([cos[0], sin[0], cos[1], sin[1], state[2], state[3]], dtype=jnp.float32)


def _below(key: Key, count: int) -> jax.Array:
    # A third of the cost of `randint`, which splits its key and draws twice.
    return (jax.random.uniform(key) * count).astype(jnp.int32)


def _checked_rows(desc: Iterable[Iterable[str]]) -> tuple[str, ...]:
    try:
        rows = () if isinstance(desc, str) else tuple("".join(row) for row in desc)
    except TypeError:
        rows = ()
    if len({len(row) for row in rows}) != 1:
        raise ValueError(f"desc must be a list of strings of equal length, got {desc!r}")
    letters = set("".join(rows))
    if "S" not in letters or not letters <= set("SFHG"):
        raise ValueError(f"desc must have an S, and only the letters S, F, H and G, got {desc!r}")
    return rows
