"""A ready-made Gymnasium vector environment, in any auto-reset mode, as a group."""

import contextlib
import copy
import re
from collections.abc import Callable, Iterator, Sequence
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

from jaxgae.adapters.simulators.seeding import Sources, sources_of
from jaxgae.adapters.simulators.steps import (
    DEFAULT_DURATION_KEY,
    Kept,
    Reader,
    Step,
    TimeKeys,
    warn,
)
from jaxgae.adapters.simulators.tapping import OwnOptions, tapped
from jaxgae.adapters.simulators.wrappers import DRIFTING, SKIPPERS, Stack, attribute, layers
from jaxgae.core.errors import ConfigError, TrainingError
from jaxgae.core.spec import Spec
from jaxgae.core.types import Action, EnvSource, FlatMask, Mask, Numbers, Observation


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
        self._wrappers = [layer for layer in layers(env) if isinstance(layer, VectorWrapper)]
        self._has_fillers = mode == AutoresetMode.NEXT_STEP and not self._can_reset_one()
        self._last: list[Step] = []
        for name in (type(wrapper).__name__ for wrapper in self._wrappers):
            if name in ("DictInfoToList", "NormalizeObservation"):
                raise ConfigError(f"remove the {name} vector wrapper: jaxgae does that work itself")
        self._resets_itself = mode == AutoresetMode.SAME_STEP
        self._readers = [
            Reader(index, keys, env.single_action_space) for index in range(env.num_envs)
        ]
        self._mask_method: Callable[[], Mask] | None = None
        self._float_keys = {keys.duration, keys.clock, DEFAULT_DURATION_KEY}
        self._taps = contextlib.ExitStack()
        self._envs = list(self._base.envs) if isinstance(self._base, SyncVectorEnv) else []
        self._stack, *self._inner = (self._read_through(own, keys) for own in (env, *self._envs))
        self._remote_wrappers = self._look_into_processes()
        if "NormalizeObservation" in self._remote_wrappers:
            warn(DRIFTING)
        if mode == AutoresetMode.DISABLED:
            for wrapper in self._wrappers:
                self._taps.callback(OwnOptions(wrapper.env, "reset").remove)

    def describe(self) -> Spec:
        env, spec = self._env, self._attribute("spec", None)
        timing = attribute(env, "reward_at") or self._attribute("reward_at", "start")
        limit = spec and spec.max_episode_steps
        return Spec(
            observation_space=env.single_observation_space,
            action_space=self._readers[0].action_space,
            reward_at=timing,
            max_episode_steps=limit,
            fillers=self._has_fillers,
        )

    def reset(self, seeds: Sequence[int]) -> list[Step]:
        # One seed would become seed + i, and neighbouring runs would share their streams.
        seed: Numbers = list(seeds) if self._standard else seeds[0]
        with _blamed("on reset"), tapped(self._base, self._float_keys):
            observations, infos = self._env.reset(seed=seed)
            self._mask_method = self._find_mask_method()
        starts = self._starts(self._split(observations), infos, np.ones(len(seeds), bool))
        pairs = zip(starts, self._readers, strict=True)
        self._last = [Step.first(*start, reader.no_payments) for start, reader in pairs]
        return self._last

    def step(self, actions: Sequence[Action]) -> list[Step]:
        env, space = self._env, self._env.single_action_space
        for reader in self._readers:
            reader.steps += 1
        with _blamed(f"at its step {self._readers[0].steps}"), tapped(self._base, self._float_keys):
            batch = concatenate(space, actions, create_empty_array(space, env.num_envs))
            observations, rewards, terminated, truncated, infos = env.step(batch)
            finals = following = self._split(observations)
            done, next_infos = np.logical_or(terminated, truncated), infos
            if done.any() and not (self._resets_itself or self._has_fillers):
                observations, next_infos = env.reset(options={"reset_mask": done.copy()})
                following = self._split(observations)

        if self._has_fillers:
            results = zip(finals, rewards, terminated, truncated, self._method_masks(), strict=True)
            self._last = [
                self._step_or_filler(index, *result, _info_of(infos, index))
                for index, result in enumerate(results)
            ]
            return self._last

        outcomes, kept = [], []
        for index, reader in enumerate(self._readers):
            final, info = finals[index], _info_of(infos, index)
            if done[index] and self._resets_itself:
                final, info = info["final_obs"], info.get("final_info", {})
            with reader.blamed():
                reward = reader.reward(rewards[index])
                kept.append((reader.info(info), reader.payments(reward, info)))
                flags = bool(terminated[index]), bool(truncated[index])
                outcomes.append((final, reward, reader.duration(info), *flags))
        observations = [
            new if ended else old for new, old, ended in zip(following, finals, done, strict=True)
        ]
        starts = self._starts(observations, next_infos, done, infos)
        return [
            Step(*outcome, *start, info=own, payments=payments)
            for outcome, start, (own, payments) in zip(outcomes, starts, kept, strict=True)
        ]

    def keep_info(self, kept: Kept, keys: Sequence[str]) -> None:
        self._float_keys.update(keys)
        for reader in self._readers:
            reader.kept = kept

    def unused_time_keys(self) -> list[str]:
        skippers = [name for name in self._remote_wrappers if name in SKIPPERS]
        if skippers and self._readers[0].reads_durations:
            warn(
                f"{skippers[0]} reports the duration of only the last of its steps: use "
                "env.clock_key, or env.workers in place of an AsyncVectorEnv"
            )
        return self._readers[0].unused_time_keys

    def warn_of_hidden_mask(self) -> None:
        for stack in (self._stack, *self._inner[:1]):
            stack.warn_of_hidden_mask()
        if any(name.endswith("Observation") for name in self._remote_wrappers):
            # The vector itself makes such a spare one, to learn its spaces.
            with contextlib.closing(self._base.env_fns[0]()) as spare:
                self._read_through(spare, TimeKeys()).warn_of_hidden_mask()

    def sources(self) -> list[Sources]:
        if "NormalizeObservation" in self._remote_wrappers:
            return [Sources({}, drifts=True)]
        return sources_of(self._envs)

    def awaited(self) -> str:
        return f"the vector environment {self._readers[0].when}"

    def render(self) -> Numbers:
        frames = self._env.render() if self._env.render_mode == "rgb_array" else None
        return frames and frames[0]

    def close(self) -> None:
        self._taps.close()
        if not self._borrowed:
            self._env.close()

    def _can_reset_one(self) -> bool:
        # Without shared memory, a worker that was reset by hand resets again on its next step.
        if not self._standard or not getattr(self._base, "shared_memory", True):
            return False
        stateless = VectorWrapper.reset, VectorObservationWrapper.reset
        return all(type(wrapper).reset in stateless for wrapper in self._wrappers)

    def _read_through(self, env: EnvSource, keys: TimeKeys) -> Stack:
        return self._taps.enter_context(contextlib.closing(Stack(env, keys)))

    def _look_into_processes(self) -> list[str]:
        """Return the names of the wrappers that are out of reach there."""
        if not isinstance(self._base, AsyncVectorEnv):
            return []
        return re.findall(r"<(\w+)", self._base.call("__str__")[0])

    def _step_or_filler(
        self,
        index: int,
        observation: Observation,
        reward: Numbers,
        terminated: Numbers,
        truncated: Numbers,
        method: Mask,
        info: dict,
    ) -> Step:
        reader, last = self._readers[index], self._last[index]
        with reader.blamed():
            if last.terminated or last.truncated:
                reader.start_episode(info)
                mask = reader.mask(observation, info, method)
                return Step.first(observation, mask, reader.no_payments)
            goes_on = not (terminated or truncated)
            mask = reader.mask(observation, info, method) if goes_on else last.next_mask
            outcome = reader.reward(reward), reader.duration(info), terminated, truncated
            rest = reader.info(info), None, None, reader.payments(outcome[0], info)
            return Step(observation, *outcome, observation, mask, *rest)

    def _starts(
        self,
        observations: list[Observation],
        infos: dict,
        fresh: np.ndarray,
        ongoing: dict | None = None,
    ) -> list[tuple[Observation, FlatMask]]:
        """Pair observations with masks. `infos` describes fresh episodes, `ongoing` the rest."""
        masks = self._method_masks()
        starts = []
        for index, (reader, observation) in enumerate(
            zip(self._readers, observations, strict=True)
        ):
            info = _info_of(infos if fresh[index] else ongoing or {}, index)
            with reader.blamed():
                if fresh[index]:
                    reader.start_episode(info)
                starts.append((observation, reader.mask(observation, info, masks[index])))
        return starts

    def _find_mask_method(self) -> Callable[[], Mask] | None:
        """The outermost `action_masks` counts."""
        if own := self._stack.mask_method():
            return own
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


@contextlib.contextmanager
def _blamed(when: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TrainingError(f"the vector environment {when} raised {error!r}") from error


def _info_of(infos: dict[str, Any], index: int) -> dict[str, Any]:
    """Take one environment's entries from a batched `info`, where `_key` marks who has `key`."""

    def own(value: Any) -> Any:
        if isinstance(value, dict):
            return _info_of(value, index)
        is_batched = isinstance(value, list | tuple) or np.ndim(value)
        return value[index] if is_batched else value

    def is_own(key: Any) -> bool:
        if f"_{key}" in infos:
            return bool(infos[f"_{key}"][index])
        return not (str(key).startswith("_") and str(key)[1:] in map(str, infos))

    return {key: own(value) for key, value in infos.items() if is_own(key)}
