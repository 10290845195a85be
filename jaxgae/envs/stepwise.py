"""A JAX environment stepped from Python, so that a plain function can choose its actions."""

import copy
from collections.abc import Callable
from typing import Self

import jax

from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Action, EnvParameters, EnvState, Key, Noise, Numbers, PyTree
from jaxgae.envs.driver import Driver
from jaxgae.envs.looping import python_scan


class Stepwise:
    """A driver that gives the very episodes of the compiled one that it wraps."""

    compiled = False

    def __init__(self, driver: Driver) -> None:
        self.spec, self.num_envs, self.parameters = driver.spec, driver.num_envs, driver.parameters
        self._driver = driver

        def step(parameters: EnvParameters, *arguments: PyTree) -> PyTree:
            own = driver.using(parameters)
            return own.receive(own.send(*arguments))

        self._step = jax.jit(step)

    def using(self, parameters: EnvParameters) -> Self:
        other = copy.copy(self)
        other.parameters = parameters
        return other

    def reset(self, key: Key) -> tuple[EnvState, TimeStep]:
        return self._driver.using(self.parameters).reset(key)

    def noise(self, step_keys: Key, reset_keys: Key) -> Noise:
        return self._driver.using(self.parameters).noise(step_keys, reset_keys)

    def send(self, state: EnvState, action: Action, noise: Noise) -> PyTree:
        return self._step(self.parameters, state, action, noise)

    def receive(self, pending: PyTree) -> tuple[EnvState, TimeStep, TimeStep]:
        return pending

    def scan(self, step: Callable, carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        return python_scan(step, carry, inputs)

    def render(self, state: EnvState) -> Numbers:
        return self._driver.render(state)

    def close(self) -> None:
        self._driver.close()
