"""The same problem on another clock and in other money, which should change nothing learned."""

import dataclasses
from typing import Any

import jax

from jaxgae import TimeStep
from jaxgae.envs import Env

TIMES = "duration", "reward_offsets", "reward_spans"
AMOUNTS = "reward", "reward_parts", "group_reward"


@dataclasses.dataclass(frozen=True)
class InUnits:
    """Multiplies the times of `env` by `time` and its rewards by `money`, and keeps the rest."""

    env: Env
    time: float = 3600.0
    money: float = 1000.0

    def __getattr__(self, name: str) -> Any:
        # Copying asks for attributes before `env` is set, and the tables are in the old units.
        if name.startswith("_") or name in ("env", "tables"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, key: jax.Array) -> tuple[Any, TimeStep]:
        state, timestep = self.env.reset(key)
        return state, self._convert(timestep)

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, TimeStep]:
        state, timestep = self.env.step(key, state, action)
        return state, self._convert(timestep)

    def _convert(self, timestep: TimeStep) -> TimeStep:
        factors = dict.fromkeys(TIMES, self.time) | dict.fromkeys(AMOUNTS, self.money)
        changes = {
            name: jax.tree.map(lambda value, by=factor: by * value, getattr(timestep, name))
            for name, factor in factors.items()
        }
        return timestep.replace(**changes)
