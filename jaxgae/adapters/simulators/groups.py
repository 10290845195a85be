"""A group of Gymnasium environments, stepped one after another in this process."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import gymnasium

from jaxgae.adapters.simulators.steps import Kept, Misreport, Reader, Step, TimeKeys
from jaxgae.adapters.simulators.wrappers import Stack, attribute
from jaxgae.core import masks
from jaxgae.core.errors import ConfigError
from jaxgae.core.types import Action, EnvSource, Mask, Numbers


def make_registered(name: str, /, **kwargs: Any) -> gymnasium.Env:
    try:
        # Gymnasium's checker would hide which environment and step went wrong.
        return gymnasium.make(name, **{"disable_env_checker": True, **kwargs})
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise ConfigError(f"Gymnasium cannot make {name}: {error}") from error


class Group(Protocol):
    """Environments that reset themselves. Arguments and results have an entry for each."""

    def reset(self, seeds: Sequence[int]) -> list[Step]: ...

    def describe(self, masked: bool) -> dict[str, Any]:
        """Return fields of a `Spec`, after a reset has shown any masks, and of what kind."""
        ...

    def step(self, actions: Sequence[Action]) -> list[Step]: ...

    def keep_info(self, kept: Kept, keys: Sequence[str]) -> None:
        """From now on, pass on this much of each step's `info`. `keys` are those known so far."""
        ...

    def awaited(self) -> str:
        """Say, to another thread, what the current call is waiting for."""
        ...

    def render(self) -> Numbers: ...

    def close(self) -> None: ...


class LocalGroup:
    """`borrowed` is a caller's own instance, which is theirs to close."""

    def __init__(
        self,
        make: Callable[[], gymnasium.Env],
        indices: Sequence[int],
        keys: TimeKeys,
        borrowed: gymnasium.Env | None = None,
    ) -> None:
        self._borrowed, self._time_keys = borrowed, keys
        self._envs = [make() for _ in indices]
        self._readers = [Reader(index, keys, self._envs[0].action_space) for index in indices]
        self._mask_methods: list[Callable[[], Mask] | None] = [None] * len(indices)
        if len({id(env.unwrapped) for env in self._envs}) < len(self._envs):
            raise ConfigError("the factory must make a new environment each time it is called")
        self._stacks = [Stack(self._wrapped(env)) for env in self._envs]
        for stack in self._stacks:
            stack.add_up(keys.summed)
        self._current = self._readers[0]

    def describe(self, masked: bool) -> dict[str, Any]:
        env, action_space = self._envs[0], self._readers[0].action_space
        if not masked and masks.branch_sizes(action_space):
            self._stacks[0].refuse_hidden_mask()
        limit = env.spec.max_episode_steps if env.spec else attribute(env, "_max_episode_steps")
        timing = attribute(env, "reward_at", "start")
        return {
            "observation_space": env.observation_space,
            "action_space": action_space,
            "reward_at": timing,
            "max_episode_steps": limit,
        }

    def reset(self, seeds: Sequence[int]) -> list[Step]:
        starts = []
        for slot, (reader, seed) in enumerate(zip(self._readers, seeds, strict=True)):
            self._current = reader
            with reader.blamed():
                starts.append(self._reset(slot, seed))
        return starts

    def step(self, actions: Sequence[Action]) -> list[Step]:
        steps = []
        for slot, (reader, action) in enumerate(zip(self._readers, actions, strict=True)):
            self._current = reader
            # Not `blamed`: a context manager would cost a tenth of a cheap environment's step.
            try:
                steps.append(self._step(slot, action))
            except Exception as error:
                raise reader.failure(error) from error
        return steps

    def keep_info(self, kept: Kept, keys: Sequence[str]) -> None:
        for reader, stack in zip(self._readers, self._stacks, strict=True):
            reader.kept = kept
            stack.add_up(self._time_keys.summed, kept.summed)

    def awaited(self) -> str:
        return f"environment {self._current.index} {self._current.when}"

    def render(self) -> Numbers:
        return self._envs[0].render() if self._envs[0].render_mode == "rgb_array" else None

    def close(self) -> None:
        for stack in self._stacks:
            stack.close()
        for env in self._envs:
            if self._borrowed is None or env.unwrapped is not self._borrowed.unwrapped:
                env.close()

    def _wrapped(self, env: gymnasium.Env) -> EnvSource:
        """Return the outermost of the user's wrappers."""
        return env

    def _reset(self, slot: int, seed: int | None) -> Step:
        result = self._envs[slot].reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise Misreport("did not return (observation, info) from reset")
        observation, info = result
        self._mask_methods[slot] = self._stacks[slot].mask_method()
        return self._readers[slot].first(observation, info, self._mask_methods[slot])

    def _step(self, slot: int, action: Action) -> Step:
        reader = self._readers[slot]
        reader.steps += 1
        result = self._envs[slot].step(action)
        if len(result) != 5:
            raise Misreport("did not return (observation, reward, terminated, truncated, info)")
        observation, reward, terminated, truncated, info = result
        if not (terminated or truncated):
            return reader.ongoing(observation, reward, info, self._mask_methods[slot])
        # Some environments write the next observation into the same buffer.
        last = reader.last(copy.deepcopy(observation), reward, terminated, truncated, info)
        return last.followed_by(self._reset(slot, None))
