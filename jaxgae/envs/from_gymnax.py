"""A gymnax 1.0 environment as one of ours."""

from typing import Any

import jax
import numpy as np
from gymnasium import Space, spaces

from jaxgae.errors import ConfigError
from jaxgae.records import PyTree, TimeStep


class FromGymnax:
    def __init__(self, env: Any, params: Any = None) -> None:
        self._env = env
        self._params = env.default_params if params is None else params
        self.observation_space = _convert(env.observation_space(self._params))
        self.action_space = _convert(env.action_space(self._params))

    def reset(self, key: jax.Array) -> tuple[PyTree, TimeStep]:
        observation, state = self._env.reset(key, self._params)
        return state, TimeStep(observation=self._fitted(observation))

    def step(self, key: jax.Array, state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]:
        result = self._env.step(key, state, action, self._params)
        if len(result) != 6:
            raise ConfigError("this gymnax loses truncations: pip install 'gymnax>=1.0.1'")
        _, state, reward, terminated, truncated, info = result
        return state, TimeStep(
            observation=self._fitted(info["final_observation"]),
            reward=reward.reshape(()),
            terminated=terminated,
            truncated=truncated,
        )

    def _fitted(self, observation: PyTree) -> PyTree:
        shape = self.observation_space.shape
        return observation if shape is None else observation.reshape(shape)


def _convert(space: Any) -> Space:
    match type(space).__name__:
        case "Discrete":
            return spaces.Discrete(int(space.n))
        case "Box":
            low, high = (
                np.full(space.shape, bound, np.float32) for bound in (space.low, space.high)
            )
            return spaces.Box(low, high)
        case "Dict":
            return spaces.Dict({key: _convert(part) for key, part in space.spaces.items()})
        case "Tuple":
            return spaces.Tuple([_convert(part) for part in space.spaces])
    raise ConfigError(f"gymnax's {type(space).__name__} spaces are not supported")
