"""Padding a Gymnasium environment's sequences and graphs."""

import gymnasium
from gymnasium import Space

from jaxgae.adapters.simulators.reading import Misreport
from jaxgae.core import padding
from jaxgae.core.types import Observation


class Padded(gymnasium.ObservationWrapper):
    def __init__(self, env: gymnasium.Env, limits: padding.Limits) -> None:
        super().__init__(env)
        self.observation_space = padding.padded_space(env.observation_space, limits)

    def observation(self, observation: Observation) -> Observation:
        return padded(self.observation_space, observation)


def with_padding(env: gymnasium.Env, limits: padding.Limits) -> gymnasium.Env:
    return Padded(env, limits) if padding.is_ragged(env.observation_space) else env


def padded(space: Space, observation: Observation) -> Observation:
    try:
        return padding.padded(space, observation)
    except padding.TooLarge as error:
        raise Misreport(f"gave {error}") from None
