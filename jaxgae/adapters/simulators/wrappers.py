"""Reading through a stack of wrappers, whether Gymnasium's, a vector's or PettingZoo's."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict
from gymnasium.vector import VectorEnv, VectorWrapper

from jaxgae.adapters.simulators.steps import DEFAULT_DURATION_KEY, Misreport, TimeKeys, warn
from jaxgae.adapters.simulators.tapping import Tap
from jaxgae.core import padding
from jaxgae.core.types import EnvSource, Info, Mask, Numbers, Observation

# Of Gymnasium's own wrappers, only these take several steps at once.
SKIPPERS = "MaxAndSkipObservation", "RepeatAction", "AtariPreprocessing"
DRIFTING = (
    "NormalizeObservation keeps statistics that differ between environments and are "
    "not stored with the policy: remove it, since jaxgae normalises observations itself"
)
# A wrapper that has skipped nothing in this many steps is no longer listened to, which costs time.
_TRIAL_STEPS = 1000


def layers(env: EnvSource) -> list[EnvSource]:
    """List an environment and all that it wraps, from the outside in."""
    found: list[EnvSource] = []
    while env is not None and not any(env is layer for layer in found):
        found.append(env)
        if isinstance(env, gymnasium.Wrapper | VectorWrapper):
            env = env.env
        else:
            own = getattr(env, "__dict__", {})
            inner = (own.get(name) for name in ("env", "aec_env", "parallel"))
            env = next((x for x in inner if hasattr(x, "possible_agents")), None)
    return found


def attribute(env: EnvSource, name: str, default: object = None) -> EnvSource:
    """Read an attribute of the outermost layer that has it."""
    return next((getattr(layer, name) for layer in layers(env) if hasattr(layer, name)), default)


def drifts(env: EnvSource) -> bool:
    """Whether a wrapper rescales observations by statistics that go on changing."""
    kind = gymnasium.wrappers.NormalizeObservation
    return any(isinstance(layer, kind) and layer.update_running_mean for layer in layers(env))


class Stack:
    """Finds one environment's masks, and recovers the durations that its wrappers drop."""

    def __init__(self, env: EnvSource, keys: TimeKeys) -> None:
        self._env, self._layers = env, layers(env)
        self._taps = contextlib.ExitStack()
        if drifts(env):
            warn(DRIFTING)
        if not keys.clock:  # A clock runs on through the steps that are skipped.
            self._add_up(keys.duration or DEFAULT_DURATION_KEY)

    def mask_method(self) -> Callable[..., Mask] | None:
        """`action_masks` may also be a property or an attribute, to be read at every step."""
        for layer in self._layers:
            found = getattr(layer, "action_masks", None)
            if callable(found):
                return found
            if found is not None:
                return functools.partial(getattr, layer, "action_masks")
        return None

    def close(self) -> None:
        self._taps.close()

    def _add_up(self, key: str) -> None:
        taps: dict[int, _Durations] = {}
        for depth in reversed(range(len(self._layers) - 1)):
            if _may_skip(self._layers[depth], self._layers[depth + 1]):
                for index in {depth, depth + 1} - taps.keys():
                    taps[index] = _Durations(self._layers[index], key)
                    self._taps.callback(taps[index].remove)
                taps[depth].listen_to(taps[depth + 1])

    def warn_of_hidden_mask(self) -> None:
        """It is not read from beneath: a policy in use would lack it, and never learned without."""
        shown = [_shows_a_mask(layer) for layer in self._layers]
        if any(shown) and not shown[0] and not self.mask_method():
            warn(
                f"{type(self._layers[shown.index(True) - 1]).__name__} hides the observation's "
                "action_mask, so forbidden actions will be taken: remove it, since jaxgae takes a "
                "Dict as it is, or give the mask in info or by an action_masks method too"
            )


class _Durations(Tap):
    """Where a layer takes several steps and reports the last one's duration, gives their sum."""

    def __init__(self, layer: EnvSource, key: str) -> None:
        super().__init__(layer, "step")
        self._key, self._is_team = key, hasattr(layer, "possible_agents")
        self._below: _Durations | None = None
        self._inner: list[Numbers] = []
        self._outer: list[Numbers] | None = None
        self._quiet = _author(layer) == "gymnasium"
        self._trial_steps: float = _TRIAL_STEPS

    def listen_to(self, below: "_Durations") -> None:
        self._below, below._outer = below, self._inner

    def __call__(self, *arguments: object, **keywords: object) -> tuple:
        self._inner.clear()
        result = self.original(*arguments, **keywords)
        info = result[-1]
        if self._is_team:
            duration = next((own[self._key] for own in self._timed(info).values()), None)
        else:
            duration = info.get(self._key) if isinstance(info, dict) else None
        if duration is None:
            if self._inner:
                warn(f"{type(self.layer).__name__} drops the duration {self._key!r} from info")
            self._outer = None
            self._retire()
            return result
        self._trial_steps = math.inf if len(self._inner) > 1 else self._trial_steps - 1
        if self._trial_steps <= 0:
            self._retire()
        if len(self._inner) > 1 and self._was_dropped(duration):
            duration = sum(self._inner)
            timed = self._timed(info) if self._is_team else {}
            mended: Info = {name: {**own, self._key: duration} for name, own in timed.items()}
            result = *result[:-1], {**info, **(mended or {self._key: duration})}
        if self._outer is not None:
            self._outer.append(duration.copy() if isinstance(duration, np.ndarray) else duration)
        return result

    def _retire(self) -> None:
        """Stop listening, and step aside unless the layer above still listens."""
        if self._below:
            self._below._outer = None
        if self._outer is None:
            self.remove()

    def _timed(self, infos: Info) -> dict[str, Info]:
        return {k: own for k, own in infos.items() if isinstance(own, Mapping) and self._key in own}

    def _was_dropped(self, duration: Numbers) -> bool:
        if not np.array_equal(duration, self._inner[-1]) or not np.any(self._inner[:-1]):
            return False
        # The steps that a vector's wrapper takes at once may belong to different episodes.
        sound = not isinstance(self.layer, VectorEnv)
        if not self._quiet:
            self._quiet = True
            warn(
                f"{type(self.layer).__name__} takes several steps at once and reports only the "
                f"last one's {self._key!r}, so "
                + ("jaxgae adds them up" if sound else "durations are too short")
                + ": report their sum, or use env.clock_key"
            )
        return sound


def _author(layer: EnvSource) -> str:
    """Return the package that a layer's `step` comes from."""
    return str(getattr(getattr(type(layer), "step", None), "__module__", "")).partition(".")[0]


def _may_skip(layer: EnvSource, inner: EnvSource) -> bool:
    if hasattr(inner, "agent_iter") or hasattr(layer, "agent_iter"):
        return False  # A step there is one member's turn.
    named = any(kind.__name__ in SKIPPERS for kind in type(layer).__mro__)
    return named or _author(layer) not in ("gymnasium", "pettingzoo")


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
