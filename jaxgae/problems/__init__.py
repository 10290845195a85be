"""The built-in environments."""

from collections.abc import Callable

from jaxgae.envs.protocol import Env
from jaxgae.problems.acrobot import Acrobot
from jaxgae.problems.admission import Admission
from jaxgae.problems.cart_pole import CartPole
from jaxgae.problems.criss_cross import CrissCross
from jaxgae.problems.frozen_lake import FrozenLake
from jaxgae.problems.job_crew import JobCrew
from jaxgae.problems.job_selection import JobSelection
from jaxgae.problems.job_shop.shop import JobShop
from jaxgae.problems.maintenance import Maintenance
from jaxgae.problems.pendulum import Pendulum
from jaxgae.problems.queueing.network import QueueingNetwork
from jaxgae.problems.replacement import Replacement
from jaxgae.problems.sacrifice import Sacrifice
from jaxgae.problems.two_state import TwoState

# By the id that a config gives them.
BUILT_IN: dict[str, Callable[..., Env]] = {
    problem.__name__: problem
    for problem in (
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
}
