"""The environment protocol and held actions, with the built-in problems and SimPy's adapter."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxgae.envs.protocol import Env
from jaxgae.envs.wrappers import ChosenHold, RandomHold

if TYPE_CHECKING:
    from jaxgae.adapters.simulators.simpy import from_simpy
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


def __getattr__(name: str) -> Any:
    # These are built on this package, so they load on first use.
    if name not in __all__:
        raise AttributeError(f"module 'jaxgae.envs' has no attribute {name!r}")
    home = "adapters.simulators.simpy" if name == "from_simpy" else "problems"
    return getattr(importlib.import_module(f"jaxgae.{home}"), name)


def __dir__() -> list[str]:
    return __all__
