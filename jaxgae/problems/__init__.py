"""The built-in environments."""

from collections.abc import Callable

from jaxgae.envs.protocol import Env
from jaxgae.problems.classic_control import Acrobot, CartPole, FrozenLake, Pendulum
from jaxgae.problems.job_shop import JobShop
from jaxgae.problems.queueing import CrissCross, QueueingNetwork
from jaxgae.problems.semi_markov import Admission, JobSelection, Maintenance, Replacement, TwoState
from jaxgae.problems.teams import JobCrew, Sacrifice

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
