"""The environment protocol, the built-in environments and the wrappers that add durations."""

from jaxgae.envs.classic.acrobot import Acrobot
from jaxgae.envs.classic.cart_pole import CartPole
from jaxgae.envs.classic.frozen_lake import FrozenLake
from jaxgae.envs.classic.pendulum import Pendulum
from jaxgae.envs.protocol import Env
from jaxgae.envs.semi_markov.job_selection import JobSelection

__all__ = [
    "Acrobot",
    "CartPole",
    "Env",
    "FrozenLake",
    "JobSelection",
    "Pendulum",
]
