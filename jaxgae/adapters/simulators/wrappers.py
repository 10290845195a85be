"""Reading through a stack of wrappers, whether Gymnasium's, a vector's or PettingZoo's."""

import contextlib
import copy
import functools
import hashlib
import io
import itertools
import math
import random
import sys
from collections.abc import Callable, Collection
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
from gymnasium import Space, wrappers
from gymnasium.spaces import Dict
from gymnasium.vector import AsyncVectorEnv, VectorEnv, VectorWrapper

from jaxgae.adapters.simulators.steps import MISSING, Misreport, look_up, one_number
from jaxgae.core import padding
from jaxgae.core.errors import ConfigError
from jaxgae.core.types import EnvSource, Info, Mask, Numbers, Observation

# Of Gymnasium's own wrappers, only these take several steps at once.
_SKIPPERS = "MaxAndSkipObservation", "RepeatAction", "AtariPreprocessing"
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_RESIDENT = "jaxgae_stack"
_NORMALIZERS: dict[Any, str] = {
    wrappers.NormalizeObservation: "are not stored with the policy",
    wrappers.NormalizeReward: "would falsify every score",
    wrappers.vector.NormalizeReward: "would falsify every score",
}

# A number in a step's `info`: the member that gives it, if it is a member's, and its key.
Entry = tuple[Any, str]


def layers(env: EnvSource) -> list[EnvSource]:
    """List an environment and all that it wraps, from the outside in."""
    found: list[EnvSource] = []
    while env is not None and not any(env is layer for layer in found):
        found.append(env)
        if isinstance(env, gymnasium.Wrapper | VectorWrapper):
            env = env.env
        else:
            attributes = getattr(env, "__dict__", {})
            inner = (attributes.get(name) for name in ("env", "aec_env", "parallel"))
            env = next((x for x in inner if hasattr(x, "possible_agents")), None)
    return found


def attribute(env: EnvSource, name: str, default: object = None) -> EnvSource:
    """Read an attribute of the outermost layer that has it."""
    return next((getattr(layer, name) for layer in layers(env) if hasattr(layer, name)), default)


class Contents(cloudpickle.Pickler):
    """What one layer holds: a digest of each of its `attributes`, and the `generators` among them.

    Some attributes, such as a physics engine, cannot be pickled, and are left out.
    """

    def __init__(self, layer: EnvSource) -> None:
        super().__init__(file := io.BytesIO())
        self.attributes: dict[str, bytes] = {}
        self.generators: list[object] = []
        self._layers = layers(layer)
        for name, value in getattr(layer, "__dict__", {}).items():
            if name == "spec":  # `gymnasium.make` adds this after the constructor.
                continue
            start = file.tell()
            self.clear_memo()
            with contextlib.suppress(Exception):
                self.dump(value)
                file.seek(start)
                self.attributes[name] = hashlib.sha1(file.read()).digest()

    def reducer_override(self, part: object) -> Any:
        if isinstance(part, _GENERATORS):
            self.generators.append(part)
        if isinstance(part, Space):
            self.generators += filter(None, [vars(part).get("_np_random")])
            return str, (repr(part),)  # Taking a sample of it changes nothing that matters.
        if any(part is layer for layer in self._layers):
            return str, ()
        return super().reducer_override(part)


class Stack:
    """One environment's layers. It refuses those that would spoil a result.

    With `copies_endings`, a reset cannot overwrite what an episode's last step returned.
    """

    def __init__(self, env: EnvSource, copies_endings: bool = False) -> None:
        self._layers, self._copies_endings = layers(env), copies_endings
        self._stand_ins: list[_Totals | StandIn] = []
        for layer in self._layers:
            for kind, harm in _NORMALIZERS.items():
                if isinstance(layer, kind) and layer.update_running_mean:
                    raise ConfigError(
                        f"{kind.__name__} keeps changing statistics, which {harm}: remove it, "
                        "since jaxgae does that work itself"
                    )

    def mask_method(self) -> Callable[..., Mask] | None:
        """`action_masks` may also be a property or an attribute, to be read at every step."""
        for layer in self._layers:
            found = getattr(layer, "action_masks", None)
            if callable(found):
                return found
            if found is not None:
                return functools.partial(getattr, layer, "action_masks")
        return None

    def refuse_hidden_mask(self) -> None:
        """Call this where no mask was found. One read from beneath would be lacking in use."""
        shown = [_shows_a_mask(layer) for layer in self._layers]
        if any(shown) and not shown[0] and not self.mask_method():
            raise ConfigError(
                f"{type(self._layers[shown.index(True) - 1]).__name__} hides the observation's "
                "action_mask, so forbidden actions would be taken: remove it, since jaxgae takes a "
                'Dict as it is, or give the mask as info["action_mask"] too'
            )

    def add_up(self, duration: str | None, figures: Collection[str] = ()) -> None:
        """Until `close`, these keys of `info` count every step that a wrapper skips."""
        self.close()
        for layer, inner in reversed([*itertools.pairwise(self._layers)]):
            if (duration or figures) and _may_skip(layer, inner):
                self._stand_ins.append(_Totals(layer, inner, duration, figures))
        if self._copies_endings:
            step = functools.partial(_with_copied_ending, self._layers[0].step)
            self._stand_ins.append(StandIn(self._layers[0], "step", step))

    def close(self) -> None:
        while self._stand_ins:
            self._stand_ins.pop().close()


class RemoteStacks:
    """The `Stack` in each process of an asynchronous vector."""

    def __init__(self, vector: AsyncVectorEnv, copies_endings: bool) -> None:
        vector.set_attr(_RESIDENT, _Resident(copies_endings))
        self._vector = vector
        self.add_up = functools.partial(self._call, "add_up")
        self.refuse_hidden_mask = functools.partial(self._call, "refuse_hidden_mask")

    def close(self) -> None:
        with contextlib.suppress(Exception):  # A vector that has failed takes no more calls.
            self._call("close")

    def _call(self, method: str, *arguments: object) -> None:
        for refusal in filter(None, self._vector.call(_RESIDENT, method, *arguments)):
            raise refusal


class _Resident:
    """Lives in a vector's process. It returns a refusal, since raising would end that process."""

    def __init__(self, copies_endings: bool) -> None:
        self._copies_endings = copies_endings
        self._stack: Stack | None = None

    def __call__(self, method: str, *arguments: object) -> ConfigError | None:
        # Gymnasium's worker calls an attribute of its environment without passing that along.
        env = sys._getframe(1).f_locals["env"]
        try:
            self._stack = self._stack or Stack(env, self._copies_endings)
            return getattr(self._stack, method)(*arguments)
        except ConfigError as error:
            return error


def _with_copied_ending(step: Callable, action: Numbers) -> tuple:
    observation, reward, terminated, truncated, info = step(action)
    if terminated or truncated:
        observation, info = copy.deepcopy((observation, info))
    return observation, reward, terminated, truncated, info


class StandIn:
    """Replaces one method of one object until `close`.

    A wrapper put between two layers would not do, since the outer one may read, set or test
    anything of the object beneath it.
    """

    def __init__(self, layer: EnvSource, name: str, method: Callable) -> None:
        self.original = getattr(layer, name)
        self._layer, self._name, self._method = layer, name, method
        self._before = {name: self.original} if name in vars(layer) else {}
        layer.__dict__[name] = method

    def close(self) -> None:
        if vars(self._layer).get(self._name) is self._method:
            del self._layer.__dict__[self._name]
            self._layer.__dict__.update(self._before)


class _Totals:
    """Where a wrapper takes several steps and passes on one step's numbers, gives their sum."""

    def __init__(
        self, layer: EnvSource, inner: EnvSource, duration: str | None, figures: Collection[str]
    ) -> None:
        self._layer, self._duration, self._figures = layer, duration, figures
        self._keys = [*filter(None, [duration]), *figures]
        self._is_team, self._is_first = hasattr(layer, "possible_agents"), True
        self._heard: list[dict[Entry, Numbers]] = []
        self._inner = StandIn(inner, "step", self._inner_step)
        self._outer = StandIn(layer, "step", self._outer_step)

    def close(self) -> None:
        self._outer.close()
        self._inner.close()

    def _inner_step(self, *arguments: object, **keywords: object) -> tuple:
        result = self._inner.original(*arguments, **keywords)
        self._heard.append(self._read(result[-1]))
        return result

    def _outer_step(self, *arguments: object, **keywords: object) -> tuple:
        self._heard.clear()
        result = self._outer.original(*arguments, **keywords)
        if self._is_first and self._heard:
            self._is_first, timed = False, (None, self._duration)
            if timed in self._heard[-1] and timed not in self._read(result[-1]):
                raise Misreport(
                    f"lost its duration in {type(self._layer).__name__}: pass info[{timed[1]!r}] "
                    "on, or set env.duration"
                )
            if not (self._figures or any(self._heard)):
                self.close()  # Durations come from the first step on, or never.
        if len(self._heard) > 1 and (totals := self._dropped(self._read(result[-1]))):
            return *result[:-1], self._with(totals, result[-1])
        return result

    def _read(self, info: Info) -> dict[Entry, Numbers]:
        if not self._figures and isinstance(info, dict):
            duration = info.get(self._keys[0])
            if type(duration) is float:  # The usual case, which every step pays for.
                return {(None, self._keys[0]): duration}
        found = {}
        for member, part in [(None, info), *(info.items() if self._is_team else ())]:
            for key in self._keys:
                value = look_up(part, key)
                number = value.copy() if isinstance(value, np.ndarray) else one_number(value)
                if number is not None:
                    found[None if key == self._duration else member, key] = number
        return found

    def _dropped(self, given: dict[Entry, Numbers]) -> dict[Entry, Numbers]:
        """Return the totals of the numbers that the wrapper passed on from a single step."""
        totals = {}
        for entry in {entry for step in self._heard for entry in step}:
            each, shown = [step.get(entry, 0.0) for step in self._heard], given.get(entry, 0.0)
            if np.any(sum(each) != shown) and any(np.array_equal(shown, x) for x in each):
                totals[entry] = sum(each)
                if isinstance(self._layer, VectorEnv):  # Its steps may span several episodes.
                    raise Misreport(
                        f"{type(self._layer).__name__} takes several steps and reports only one's "
                        f"{entry[1]!r}: report their sum, or wrap each environment"
                    )
        return totals

    def _with(self, totals: dict[Entry, Numbers], info: Info) -> Info:
        info = dict(info)
        for (member, key), total in totals.items():
            owners = [member]
            if self._is_team and key == self._duration:  # Any member may give it, and all agree.
                owners = [name for name, part in info.items() if look_up(part, key) is not MISSING]
                owners += [None] * (key in info)
            for name in owners:
                info |= {key: total} if name is None else {name: {**info.get(name, {}), key: total}}
        return info


def _author(layer: EnvSource) -> str:
    """Return the package that a layer's `step` comes from."""
    return str(getattr(getattr(type(layer), "step", None), "__module__", "")).partition(".")[0]


def _may_skip(layer: EnvSource, inner: EnvSource) -> bool:
    if hasattr(inner, "agent_iter") or hasattr(layer, "agent_iter"):
        return False  # A step there is one member's turn.
    skips = any(kind.__name__ in _SKIPPERS for kind in type(layer).__mro__)
    return skips or _author(layer) not in ("gymnasium", "pettingzoo")


def _shows_a_mask(layer: EnvSource) -> bool:
    # A layer that is never seen from outside need not have a space.
    with contextlib.suppress(AttributeError, NotImplementedError):
        if hasattr(layer, "possible_agents"):
            space = layer.observation_space(layer.possible_agents[0])
        else:
            space = layer.observation_space
        return isinstance(space, Dict) and "action_mask" in space.spaces
    return False


class Limited(wrappers.TimeLimit):
    """A time limit that replaces those beneath it, even if they are shorter."""

    def reset(self, **keywords: Any) -> tuple[Observation, dict]:
        result = super().reset(**keywords)
        for layer in layers(self.env):
            if isinstance(layer, wrappers.TimeLimit):
                vars(layer)["_elapsed_steps"] = -math.inf  # Until its next reset.
        return result


class Padded(gymnasium.ObservationWrapper):
    """Gives sequences and graphs a fixed size."""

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
