"""Reading through a stack of wrappers, whether Gymnasium's, a vector's or PettingZoo's."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, wrappers
from gymnasium.spaces import Dict
from gymnasium.vector import VectorEnv, VectorWrapper

from jaxgae.adapters.simulators.steps import MISSING, Misreport, look_up, one_number, warn
from jaxgae.core import padding
from jaxgae.core.errors import ConfigError
from jaxgae.core.types import EnvSource, Info, Mask, Numbers, Observation

# Of Gymnasium's own wrappers, only these take several steps at once.
_SKIPPERS = "MaxAndSkipObservation", "RepeatAction", "AtariPreprocessing"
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


class Stack:
    """One environment's layers. It refuses those that would spoil a result."""

    def __init__(self, env: EnvSource) -> None:
        self._layers = layers(env)
        self._totals: list[_Totals] = []
        for layer in self._layers:
            for kind, harm in _NORMALIZERS.items():
                if isinstance(layer, kind) and layer.update_running_mean:
                    raise ConfigError(
                        f"{kind.__name__} keeps changing statistics, which {harm}: remove it, "
                        "since jaxgae does that work itself"
                    )

    @property
    def skipper(self) -> str | None:
        """The name of a wrapper of Gymnasium's that takes several steps at once."""
        return next((type(layer).__name__ for layer in self._layers if _skips(layer)), None)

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
                self._totals.append(_Totals(layer, inner, duration, figures))

    def close(self) -> None:
        while self._totals:
            self._totals.pop().close()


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
    """Where a wrapper takes several steps and passes on the last one's numbers, gives their sum."""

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
                warn(f"{type(self._layer).__name__} drops the duration {timed[1]!r} from info")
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
        """Return the totals of the numbers that the wrapper passed on from its last step."""
        totals, name = {}, type(self._layer).__name__
        for entry in {entry for step in self._heard for entry in step}:
            *earlier, last = (step.get(entry, 0.0) for step in self._heard)
            if any(map(np.any, earlier)) and np.array_equal(given.get(entry, 0.0), last):
                totals[entry] = sum(earlier) + last
                fault = f"{name} takes several steps and reports only the last one's {entry[1]!r}"
                if isinstance(self._layer, VectorEnv):  # Its steps may span several episodes.
                    raise Misreport(f"{fault}: report their sum, or wrap each environment")
                if _author(self._layer) != "gymnasium":
                    warn(f"{fault}, so jaxgae adds them up: report their sum yourself")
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


def _skips(layer: EnvSource) -> bool:
    return any(kind.__name__ in _SKIPPERS for kind in type(layer).__mro__)


def _author(layer: EnvSource) -> str:
    """Return the package that a layer's `step` comes from."""
    return str(getattr(getattr(type(layer), "step", None), "__module__", "")).partition(".")[0]


def _may_skip(layer: EnvSource, inner: EnvSource) -> bool:
    if hasattr(inner, "agent_iter") or hasattr(layer, "agent_iter"):
        return False  # A step there is one member's turn.
    return _skips(layer) or _author(layer) not in ("gymnasium", "pettingzoo")


def _shows_a_mask(layer: EnvSource) -> bool:
    # A layer that is never seen from outside need not have a space.
    with contextlib.suppress(AttributeError, NotImplementedError):
        if hasattr(layer, "possible_agents"):
            space = layer.observation_space(layer.possible_agents[0])
        else:
            space = layer.observation_space
        return isinstance(space, Dict) and "action_mask" in space.spaces
    return False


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
