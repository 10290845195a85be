"""The environment protocol and held actions, with the built-in problems and SimPy's adapter."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxgae.adapters.simulators.simpy import from_simpy
    from jaxgae.envs.protocol import Env
    from jaxgae.envs.wrappers import ChosenHold, RandomHold
    from jaxgae.problems import (
        Acrobot,
        Admission,
        CartPole,
        CrissCross,
        FrozenLake,
        JobCrew,
        JobSelection,
        JobShop,
        Maintenance,
        Pendulum,
        QueueingNetwork,
        Replacement,
        Sacrifice,
        TwoState,
    )

__all__ = [
    "Acrobot",
    "Admission",
    "CartPole",
    "ChosenHold",
    "CrissCross",
    "Env",
    "FrozenLake",
    "JobCrew",
    "JobSelection",
    "JobShop",
    "Maintenance",
    "Pendulum",
    "QueueingNetwork",
    "RandomHold",
    "Replacement",
    "Sacrifice",
    "TwoState",
    "from_simpy",
]

_HOMES = {
    "ChosenHold": "envs.wrappers",
    "Env": "envs.protocol",
    "RandomHold": "envs.wrappers",
    "from_simpy": "adapters.simulators.simpy",
}


def __getattr__(name: str) -> Any:
    # Each loads on first use: most are built on this package, and a SimPy model needs no JAX.
    if name not in __all__:
        raise AttributeError(f"module 'jaxgae.envs' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxgae.{_HOMES.get(name, 'problems')}"), name)


def __dir__() -> list[str]:
    return __all__
