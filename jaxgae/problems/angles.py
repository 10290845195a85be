"""Angle arithmetic shared by the pendulums."""

import jax
import jax.numpy as jnp


def wrap_angle(angle: jax.Array) -> jax.Array:
    """Return the same direction in [-pi, pi], leaving angles already there untouched."""
    return angle - 2 * jnp.pi * jnp.round(angle / (2 * jnp.pi))
