"""A ready-made Gymnasium vector environment, in any auto-reset mode, as a group."""

import contextlib
import copy
import numbers
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorObservationWrapper,
    VectorWrapper,
)
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from jaxgae.adapters.simulators.steps import (
    Kept,
    Misreport,
    Reader,
    Step,
    TimeKeys,
)
from jaxgae.adapters.simulators.wrappers import RemoteStacks, Stack, StandIn, attribute, layers
from jaxgae.core.errors import ConfigError, TrainingError
from jaxgae.core.info_keys import DEFAULT_DURATION_KEY
from jaxgae.core.masks import branch_sizes
from jaxgae.core.types import Action, Mask, Numbers, Observation


class VectorGroup:
    """A next-step reset makes a filler row, which is not a decision.

    Gymnasium's own two vectors are reset by hand before that. Others cannot reset one environment
    alone, nor can a wrapper that keeps state, so their filler rows stay, marked as not real.
    """

    def __init__(self, env: VectorEnv, keys: TimeKeys, borrowed: bool) -> None:
        self._env, self._borrowed = env, borrowed
        self._base: Any = env.unwrapped
        self._standard = isinstance(self._base, SyncVectorEnv | AsyncVectorEnv)
        # Gymnasium's metadata is shared by all vectors of one class, so ask the instance first.
        listed = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        mode = AutoresetMode(getattr(self._base, "autoreset_mode", listed))
        wrappers = [layer for layer in layers(env) if isinstance(layer, VectorWrapper)]
        stateless = VectorWrapper.reset, VectorObservationWrapper.reset
        self._keeps_state = any(type(wrapper).reset not in stateless for wrapper in wrappers)
        # Without shared memory, a worker that was reset by hand resets again on its next step.
        resets_one = self._standard and getattr(self._base, "shared_memory", True)
        self._has_fillers = mode == AutoresetMode.NEXT_STEP and (
            self._keeps_state or not resets_one
        )
        self._last: list[Step] = []
        for name in (type(wrapper).__name__ for wrapper in wrappers):
            if name in ("DictInfoToList", "NormalizeObservation"):
                raise ConfigError(f"remove the {name} vector wrapper: jaxgae does that work itself")
        self._resets_itself = mode == AutoresetMode.SAME_STEP
        self._readers = [
            Reader(index, keys, env.single_action_space) for index in range(env.num_envs)
        ]
        self._mask_method: Callable[[], Mask] | None = None
        self._duration_key = keys.summed
        self._float_keys = {keys.duration, keys.clock, DEFAULT_DURATION_KEY}
        inner = self._base.envs if isinstance(self._base, SyncVectorEnv) else []
        self._outer = Stack(env)
        self._stacks: list[Stack | RemoteStacks] = [self._outer, *map(Stack, inner)]
        if isinstance(self._base, AsyncVectorEnv):
            self._stacks.append(RemoteStacks(self._base, self._resets_itself))
        for stack in self._stacks:
            stack.add_up(keys.summed)

    def describe(self, masked: bool) -> dict[str, Any]:
        if not masked and branch_sizes(self._readers[0].action_space):
            for stack in self._stacks[:2]:
                stack.refuse_hidden_mask()
        env, spec = self._env, self._attribute("spec", None)
        timing = attribute(env, "reward_at") or self._attribute("reward_at", "start")
        limit = spec and spec.max_episode_steps
        return {
            "observation_space": env.single_observation_space,
            "action_space": self._readers[0].action_space,
            "reward_at": timing,
            "max_episode_steps": limit,
            "fillers": self._has_fillers,
        }

    def reset(self, seeds: Sequence[int]) -> list[Step]:
        # One seed would become seed + i, and neighbouring runs would share their streams.
        seed: Numbers = list(seeds) if self._standard else seeds[0]
        with self._calling("on reset"):
            observations, infos = self._env.reset(seed=seed)
            self._mask_method = self._find_mask_method()
        self._last, methods = [], self._method_masks()
        for index, observation in enumerate(self._split(observations)):
            with (reader := self._readers[index]).blamed():
                self._last.append(reader.first(observation, _info_of(infos, index), methods[index]))
        return self._last

    def step(self, actions: Sequence[Action]) -> list[Step]:
        env, space = self._env, self._env.single_action_space
        for reader in self._readers:
            reader.steps += 1
        with self._calling(f"at its step {self._readers[0].steps}"):
            batch = concatenate(space, actions, create_empty_array(space, env.num_envs))
            observations, rewards, terminated, truncated, infos = env.step(batch)
            finals = following = self._split(observations)
            done, next_infos = np.logical_or(terminated, truncated), infos
            if done.any() and not (self._resets_itself or self._has_fillers):
                options = _LastingOptions if self._keeps_state else dict
                observations, next_infos = env.reset(options=options(reset_mask=done.copy()))
                following = self._split(observations)

        before, methods, steps = self._last, self._method_masks(), []
        for i, reader in enumerate(self._readers):
            seen, info = finals[i], _info_of(infos, i)
            with reader.blamed():
                if self._has_fillers and (before[i].terminated or before[i].truncated):
                    step = reader.first(seen, info, methods[i])
                elif not done[i]:
                    step = reader.ongoing(seen, rewards[i], info, methods[i])
                else:
                    if self._resets_itself:
                        seen, info = info["final_obs"], info.get("final_info", {})
                    elif "final_obs" in info or "final_observation" in info:
                        raise Misreport(
                            'has reset already: give the vector\'s metadata an "autoreset_mode" of '
                            'SAME_STEP, and its info a "final_obs" and a "final_info"'
                        )
                    step = reader.last(seen, rewards[i], terminated[i], truncated[i], info)
                    if self._has_fillers:
                        step = step._replace(next_mask=before[i].next_mask)
                    else:
                        start = reader.first(following[i], _info_of(next_infos, i), methods[i])
                        step = step.followed_by(start)
            steps.append(step)
        self._last = steps
        return steps

    def keep_info(self, kept: Kept, keys: Sequence[str]) -> None:
        self._float_keys.update(keys, (key.rpartition(".")[2] for key in keys))
        for reader in self._readers:
            reader.kept = kept
        for stack in self._stacks:
            stack.add_up(self._duration_key, kept.summed)

    def awaited(self) -> str:
        return f"the vector environment {self._readers[0].when}"

    def render(self) -> Numbers:
        frames = self._env.render() if self._env.render_mode == "rgb_array" else None
        return frames and frames[0]

    def close(self) -> None:
        for stack in self._stacks:
            stack.close()
        if not self._borrowed:
            self._env.close()

    @contextlib.contextmanager
    def _calling(self, when: str) -> Iterator[None]:
        """Around a call of the vector: mend what it would lose, and say when it failed."""
        batch = partial(_add_info, self._base._add_info, self._float_keys)
        stand_in = StandIn(self._base, "_add_info", batch)
        try:
            yield
        except Misreport as error:
            raise TrainingError(str(error)) from None
        except Exception as error:
            raise TrainingError(f"the vector environment {when} raised {error!r}") from error
        finally:
            stand_in.close()

    def _find_mask_method(self) -> Callable[[], Mask] | None:
        """The outermost `action_masks` counts."""
        if method := self._outer.mask_method():
            return method
        if self._standard and self._base.call("has_wrapper_attr", "action_masks")[0]:
            return lambda: self._base.call("action_masks")
        return None

    def _method_masks(self) -> Sequence[Mask]:
        return self._mask_method() if self._mask_method else [None] * len(self._readers)

    def _split(self, observations: Observation) -> list[Observation]:
        return list(iterate(self._env.observation_space, copy.deepcopy(observations)))

    def _attribute(self, name: str, default: Any) -> Any:
        """Read an attribute of the environments."""
        if not self._standard:
            return getattr(self._base, name, default)
        has_it = self._base.call("has_wrapper_attr", name)[0]
        return self._base.get_attr(name)[0] if has_it else default


class _LastingOptions(dict):
    """A vector pops `reset_mask` from its options, before its wrappers have looked for it."""

    def pop(self, key: Any, default: Any = None) -> Any:
        return self.get(key, default)


def _add_info(add: Callable, float_keys: set, infos: dict, info: dict, index: int) -> dict:
    """Mend two losses in Gymnasium's batching of `info`, which also calls this for inner dicts.

    The first environment fixes a key's dtype, so durations 1 and 2.7 would arrive as 1 and 2.
    And a final observation is not copied before the reset that may overwrite it.
    """
    mended = {key: _as_float(info[key]) for key in float_keys & info.keys()}
    if "final_obs" in info:
        mended["final_obs"] = copy.deepcopy(info["final_obs"])
    return add(infos, {**info, **mended}, index)


def _as_float(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value.astype(float)
    return float(value) if isinstance(value, numbers.Real | np.bool_) else value


def _info_of(infos: dict[str, Any], index: int) -> dict[str, Any]:
    """Take one environment's entries from a batched `info`, where `_key` marks who has `key`."""

    def entry(value: Any) -> Any:
        if isinstance(value, dict):
            return _info_of(value, index)
        is_batched = isinstance(value, list | tuple) or np.ndim(value)
        return value[index] if is_batched else value

    def is_given(key: Any) -> bool:
        if f"_{key}" in infos:
            return bool(infos[f"_{key}"][index])
        return not (str(key).startswith("_") and str(key)[1:] in map(str, infos))

    return {key: entry(value) for key, value in infos.items() if is_given(key)}
