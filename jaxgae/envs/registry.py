"""The built-in environments by the id that a config gives them."""

from collections.abc import Callable

from jaxgae import envs
from jaxgae.envs.protocol import Env

BUILT_IN: dict[str, Callable[..., Env]] = {
    "Acrobot": envs.Acrobot,
    "CartPole": envs.CartPole,
    "FrozenLake": envs.FrozenLake,
    "JobSelection": envs.JobSelection,
    "Pendulum": envs.Pendulum,
}
