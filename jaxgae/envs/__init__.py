"""The environment protocol, the built-in environments and the wrappers that add durations."""

from jaxgae.envs.classic.acrobot import Acrobot
from jaxgae.envs.classic.cart_pole import CartPole
from jaxgae.envs.classic.frozen_lake import FrozenLake
from jaxgae.envs.classic.pendulum import Pendulum
from jaxgae.envs.holding import ChosenHold, RandomHold
from jaxgae.envs.protocol import Env
from jaxgae.envs.semi_markov.admission import Admission
from jaxgae.envs.semi_markov.criss_cross import CrissCross
from jaxgae.envs.semi_markov.job_selection import JobSelection
from jaxgae.envs.semi_markov.maintenance import Maintenance
from jaxgae.envs.semi_markov.replacement import Replacement
from jaxgae.envs.semi_markov.two_state import TwoState
from jaxgae.envs.teams.job_crew import JobCrew
from jaxgae.envs.teams.sacrifice import Sacrifice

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
    "Maintenance",
    "Pendulum",
    "RandomHold",
    "Replacement",
    "Sacrifice",
    "TwoState",
]
