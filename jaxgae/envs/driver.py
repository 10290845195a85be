"""The one way in which a rollout steps a batch of environments, of whatever kind."""

from collections.abc import Callable
from typing import Protocol, Self

import jax
import numpy as np

from jaxgae.core.spec import Spec
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Action, EnvParameters, EnvState, Key, Noise, Numbers, PyTree


class Driver(Protocol):
    """Steps B environments that reset themselves. Masks are flat, and all arrays lead with B.

    Attributes:
        compiled: The methods are pure JAX. Otherwise they step simulators, which keep the state.
        parameters: The environment's numeric parameters as it was built, by name.
    """

    spec: Spec
    num_envs: int
    compiled: bool
    parameters: EnvParameters

    def using(self, parameters: EnvParameters) -> Self:
        """Return this driver with other values, which may be traced, for its parameters."""
        ...

    def for_rollout(self, key: Key) -> Self:
        """Return this driver with whatever it draws once for a whole rollout."""
        ...

    def reset(self, key: Key) -> tuple[EnvState, TimeStep]: ...

    def noise(self, step_keys: Key, reset_keys: Key) -> Noise:
        """Turn keys [T] into all the randomness that one environment needs for T steps."""
        ...

    def send(self, state: EnvState, action: Action, noise: Noise) -> PyTree:
        """Start a step, and return what `receive` needs to finish it."""
        ...

    def receive(self, pending: PyTree) -> tuple[EnvState, TimeStep, TimeStep]:
        """Return the new state, the step, and what the next decision sees.

        Where an episode ended, the step has its final observation and the other a new start.
        """
        ...

    def scan(self, step: Callable, carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        """Repeat a function that sends and receives, with the meaning of `jax.lax.scan`."""
        ...

    def render(self, state: EnvState) -> Numbers:
        """Return the first environment's picture [height, width, 3], or None."""
        ...

    def close(self) -> None: ...


def python_scan(step: Callable, carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
    """Do what `jax.lax.scan` does, with NumPy rows in and NumPy arrays out."""
    leaves, structure = jax.tree.flatten(jax.device_get(inputs))
    rows = []
    for row in zip(*leaves, strict=True):
        carry, output = step(carry, jax.tree.unflatten(structure, row))
        rows.append(output)
    return carry, jax.tree.map(_stack_rows, *rows)


def _stack_rows(*rows: Numbers) -> np.ndarray:
    return np.array(list(map(np.asarray, rows)))
