"""A gymnax 1.0 environment as one of ours."""

from typing import Annotated, Any, TypeAlias

import numpy as np
from flax import struct
from gymnasium import Space, spaces

from jaxgae.core.errors import ConfigError
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Action, EnvState, Key, Observation

Theirs: TypeAlias = Annotated[Any, "an object of gymnax, which is an optional dependency"]


class FromGymnax(struct.PyTreeNode):
    """A pytree, so that the real numbers among `params` live in a run's state."""

    params: Theirs
    env: Theirs = struct.field(pytree_node=False)
    observation_space: Space = struct.field(pytree_node=False)
    action_space: Space = struct.field(pytree_node=False)

    @classmethod
    def of(cls, env: Theirs, params: Theirs = None) -> "FromGymnax":
        params = env.default_params if params is None else params
        seen, taken = env.observation_space(params), env.action_space(params)
        return cls(params, env, _convert(seen), _convert(taken))

    def reset(self, key: Key) -> tuple[EnvState, TimeStep]:
        observation, state = self.env.reset(key, self.params)
        return state, TimeStep(observation=self._fitted(observation))

    def step(self, key: Key, state: EnvState, action: Action) -> tuple[EnvState, TimeStep]:
        result = self.env.step(key, state, action, self.params)
        if len(result) != 6:
            raise ConfigError("this gymnax loses truncations: pip install 'gymnax>=1.0.1'")
        _, state, reward, terminated, truncated, info = result
        return state, TimeStep(
            observation=self._fitted(info["final_observation"]),
            reward=reward.reshape(()),
            terminated=terminated,
            truncated=truncated,
            info={name: value for name, value in info.items() if name != "final_observation"},
        )

    def _fitted(self, observation: Observation) -> Observation:
        shape = self.observation_space.shape
        return observation if shape is None else observation.reshape(shape)


def _convert(space: Theirs) -> Space:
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
