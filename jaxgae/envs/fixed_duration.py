"""One duration for every step of a JAX environment that reports none."""

import dataclasses
import warnings
from typing import Any

from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Action, EnvState, Key
from jaxgae.envs.protocol import Env


@dataclasses.dataclass(frozen=True)
class FixedDuration:
    env: Env
    duration: float

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "env"), name)

    def step(self, key: Key, state: EnvState, action: Action) -> tuple[EnvState, TimeStep]:
        state, timestep = self.env.step(key, state, action)
        if isinstance(timestep.duration, int | float) and timestep.duration == 1:
            return state, timestep.replace(duration=self.duration)
        warnings.warn("env.duration is not used, as the environment reports its own", stacklevel=1)
        return state, timestep
