"""The built-in environments."""

from collections.abc import Callable

from jaxgae.envs.protocol import Env
from jaxgae.problems.admission import Admission, JobSelection
from jaxgae.problems.classic_control import Acrobot, CartPole, FrozenLake, Pendulum
from jaxgae.problems.job_shop import JobShop
from jaxgae.problems.maintenance import Maintenance, Replacement
from jaxgae.problems.queueing import CrissCross, QueueingNetwork
from jaxgae.problems.teams import JobCrew, Sacrifice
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
