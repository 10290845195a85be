"""Reading rewards, durations, masks and figures out of a Gymnasium environment's steps."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from jaxgae.adapters.simulators.payments import Payment
from jaxgae.core import masks
from jaxgae.core.errors import TrainingError
from jaxgae.core.info_keys import DEFAULT_DURATION_KEY, sounds_like_time
from jaxgae.core.types import Flags, Info, Mask, Numbers, Observation

# A SimPy model's list of payments, from reset and from every step.
PAYMENTS_KEY = "timed_payments"
# The names of the figures that such a model reports as levels.
LEVELS_KEY = "level_names"
# A larger array is a picture or the like, which every row of a rollout would copy.
_MOST_ENTRIES = 1000
# The abstract class is slow to test for, and so comes last.
_REALS = float, int, numbers.Real

Shapes = dict[str, tuple[int, ...]]

# Not None, which an `info` may hold.
MISSING = object()


@dataclasses.dataclass(frozen=True)
class TimeKeys:
    """Where `info` holds a step's duration, or a cumulative clock.

    `fixed` is the duration of every step where the simulator reports none.
    """

    duration: str | None = None
    clock: str | None = None
    fixed: float | None = None

    @property
    def summed(self) -> str | None:
        """The key that adds up over steps. A clock runs on by itself."""
        return None if self.clock or self.fixed else self.duration or DEFAULT_DURATION_KEY


@dataclasses.dataclass(frozen=True)
class Kept:
    """What to pass on of each `info`: the `named` keys, and perhaps all its other numbers.

    Those that are `summed` will be added up over steps.
    """

    named: tuple[str, ...] = ()
    everything: bool = False
    summed: frozenset[str] = frozenset()

    def including(self, keys: Sequence[str], summed: Sequence[str] = ()) -> "Kept":
        """No keys stand for all."""
        named = tuple(dict.fromkeys((*self.named, *keys)))
        return Kept(named, self.everything or not keys, self.summed.union(summed))


class Step(NamedTuple):
    """One environment's step. Where it ended an episode, `next_observation` starts a new one."""

    observation: Observation
    reward: Numbers
    duration: float
    terminated: bool
    truncated: bool
    next_observation: Observation
    # The bytes of the flat mask's booleans, for a team one member's after another's.
    next_mask: bytes | None
    info: Info | None = None
    group_reward: float | None = None
    # Of a team: who is present, deciding and truncated as the step left it, and then who is present
    # and deciding at the next decision.
    attendance: tuple[Flags, ...] | None = None
    payments: Sequence[Payment] | None = None

    @classmethod
    def first(cls, observation: Observation, mask: Mask, payments: Numbers = None) -> "Step":
        """Describe a reset."""
        return cls(observation, 0.0, 0.0, False, False, observation, mask, payments=payments)

    def followed_by(self, start: "Step") -> "Step":
        """Join an episode's last step to the reset that came after it."""
        return self._replace(next_observation=start.observation, next_mask=start.next_mask)


class Misreport(Exception):
    """An environment returned something unusable."""


class Reader:
    """Follows one environment, and knows its index and step count for error messages."""

    def __init__(self, index: int, keys: TimeKeys, action_space: Space) -> None:
        self.index, self.steps = index, 0
        self.kept: Kept | None = None
        self._keys, self.action_space = keys, action_space
        self._branch_starts: np.ndarray | None = None
        self._choices = 0
        self._duration_key = keys.duration
        self._clock, self._untimed = 0.0, False
        self._times: dict[str, float] = {}
        self._fixed = 1.0 if keys.fixed is None else float(keys.fixed)
        self._no_payments: Sequence[Payment] | None = None
        self._masked: bool | None = None

    @property
    def when(self) -> str:
        return f"at its step {self.steps}" if self.steps else "on reset"

    def failure(self, error: Exception) -> TrainingError:
        what = str(error) if isinstance(error, Misreport) else f"raised {error!r}"
        return TrainingError(f"environment {self.index} {self.when} {what}")

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self.failure(error) from error

    def start_episode(self, info: Mapping[str, Any]) -> None:
        if self._keys.clock:
            self._clock = _number(info, self._keys.clock, "reset's info")
        self._no_payments, self._times = info.get(PAYMENTS_KEY), {}

    def first(
        self, observation: Observation, info: Mapping[str, Any], method: Callable[[], Mask] | Mask
    ) -> Step:
        """Read a reset. `method` is the environment's `action_masks`, or what that gave."""
        self.start_episode(info)
        return Step.first(observation, self._mask(observation, info, method), self._no_payments)

    def ongoing(
        self,
        observation: Observation,
        reward: object,
        info: Mapping[str, Any],
        method: Callable[[], Mask] | Mask,
    ) -> Step:
        """Read a step that did not end its episode."""
        expects_nothing = self._untimed and self._masked is False and method is None
        brings_nothing = not info and type(observation) is np.ndarray
        if expects_nothing and brings_nothing and type(reward) is float and math.isfinite(reward):
            # A shortcut, because beside a cheap environment every Python call shows.
            return Step(observation, reward, self._fixed, False, False, observation, None)
        reward, duration = self.reward(reward), self.duration(info)
        mask = self._mask(observation, info, method)
        outcome = observation, reward, duration, False, False, observation, mask
        return Step(*outcome, self.info(info), None, None, self._payments(reward, info))

    def last(
        self,
        observation: Observation,
        reward: object,
        terminated: object,
        truncated: object,
        info: Mapping[str, Any],
    ) -> Step:
        """Read a step that ended its episode. It has no mask until a reset follows it."""
        reward, flags = self.reward(reward), (bool(terminated), bool(truncated))
        outcome = observation, reward, self.duration(info), *flags, observation, None
        return Step(*outcome, info=self.info(info), payments=self._payments(reward, info))

    def _payments(self, reward: float, info: Mapping[str, Any]) -> Sequence[Payment] | None:
        if self._no_payments is None:
            return None
        payments, paid = info.get(PAYMENTS_KEY), 0.0
        for amount, _, _ in payments or ():
            paid += amount
        gap = reward - paid
        if payments is None or (gap and abs(gap) > 1e-5 * sum(abs(x[0]) for x in payments)):
            raise Misreport(
                "gave a reward that is not what its SimPy model paid: remove the wrapper that "
                "changes rewards or info, or skips steps, and do that in the model"
            )
        return payments

    def info(self, info: Mapping[str, Any]) -> Info | None:
        if self.kept is None:
            return None
        if self._no_payments is not None and (
            levels := self.kept.summed.intersection(info.get(LEVELS_KEY, ()))
        ):
            raise Misreport(
                f"reports {min(levels)!r} as a level, which has no total or rate: set "
                f'env.report.{min(levels)} = "time_mean"'
            )
        named = named_numbers(info, self.kept.named)
        return numeric(info) | named if self.kept.everything else named

    def reward(self, reward: object) -> float:
        value = reward if type(reward) is float else _scalar(reward, "a reward")
        if not math.isfinite(value):
            raise Misreport(f"gave a reward that is not finite: {value}")
        return value

    def duration(self, info: Mapping[str, Any]) -> float:
        if self._keys.clock:
            # In float64: two Unix times half a minute apart are equal in float32.
            before, self._clock = self._clock, _number(info, self._keys.clock, "info")
            duration = self._clock - before
        elif self._duration_key or self._finds_default_key(info):
            duration = _number(info, self._duration_key or DEFAULT_DURATION_KEY, "info")
        else:
            self._untimed = True
            if self._keys.fixed is self._keys.duration is None:
                self._refuse_unread_time(info)
            return self._fixed
        if not 0 <= duration < math.inf:
            raise Misreport(f"gave a duration that is negative or not finite: {duration}")
        return duration

    def _mask(
        self, observation: Observation, info: Mapping[str, Any], method: Callable[[], Mask] | Mask
    ) -> bytes | None:
        if self._masked and (mask := info.get("action_mask")) is not None:
            return self.flat_mask(mask)
        may_have_one = method is not None or "action_mask" in info or hasattr(observation, "get")
        if self._masked is False and not may_have_one:
            return None
        mask = masks.given_or_observed(info.get("action_mask"), observation)
        if mask is None:
            mask = method() if callable(method) else method
        if self._masked is None:
            self._masked = mask is not None
        if self._masked != (mask is not None):
            raise Misreport("gave an action mask only sometimes: give one on reset and every step")
        if mask is None:
            return None
        return self.flat_mask(mask)

    def flat_mask(self, mask: Mask) -> bytes:
        if self._branch_starts is None:
            self.action_space = masks.with_joints(self.action_space, mask, ())
            edges = np.cumsum([0, *masks.branch_sizes(self.action_space)])
            self._branch_starts, self._choices = edges[:-1], int(edges[-1])
        if (flat := masks.flat_bytes(mask, self._choices)) is None:
            flat = masks.flatten(self.action_space, mask, (), np).tobytes()
        if len(starts := self._branch_starts) > 1:
            has_choice = bool(np.logical_or.reduceat(np.frombuffer(flat, bool), starts).all())
        else:
            has_choice = 1 in flat or not flat
        if not has_choice:
            raise Misreport("gave an action mask that allows nothing")
        return flat

    def _finds_default_key(self, info: Mapping[str, Any]) -> bool:
        if DEFAULT_DURATION_KEY not in info:
            return False
        if self._keys.fixed is not None and self._keys.duration is None:
            raise Misreport(f"gave its duration as {DEFAULT_DURATION_KEY!r}: remove env.duration")
        if self._untimed:
            raise Misreport(f"gave info[{DEFAULT_DURATION_KEY!r}], which its earlier steps lacked")
        self._duration_key = DEFAULT_DURATION_KEY
        return True

    def _refuse_unread_time(self, info: Mapping[str, Any]) -> None:
        """A duration of 1, or a clock that moves by 1, agrees with what is assumed."""
        for key in filter(sounds_like_time, info):
            if isinstance(info[key], bool | np.bool_) or (now := one_number(info[key])) is None:
                continue
            if now != 1 and abs(now - self._times.get(key, now - 1)) != 1:
                raise Misreport(
                    f'gave info[{key!r}], which may tell the time: set env.duration_key = "{key}" '
                    "if it is a step's duration, env.clock_key if it is a clock, or else "
                    "env.duration = 1"
                )
            self._times[key] = now


def look_up(info: object, key: str) -> object:
    """Return an entry, or MISSING. A dotted key that is not there reaches into nested dicts."""
    if type(info) is not dict and not isinstance(info, Mapping):
        return MISSING
    if key in info:
        return info[key]
    outer, dot, inner = key.partition(".")
    return look_up(info.get(outer), inner) if dot else MISSING


def one_number(value: object) -> float | None:
    """Return a number, a flag or an array of one entry as a float, and anything else as None."""
    if isinstance(value, _REALS):
        return float(value)
    if not hasattr(value, "dtype"):
        return None
    array = np.asarray(value)
    return float(array.item()) if array.size == 1 and np.can_cast(array.dtype, float) else None


def numeric(info: Mapping[str, object]) -> dict[str, np.ndarray]:
    """Return copies of the entries that are numbers or arrays of them."""
    return {
        key: np.array(value, np.float32)
        for key, value in info.items()
        if isinstance(key, str)
        if isinstance(value, numbers.Real | np.bool_)
        or (
            isinstance(value, np.ndarray)
            and value.dtype.kind in "biuf"
            and value.size <= _MOST_ENTRIES
        )
    }


def stacked_infos(infos: Sequence[Info | None], shapes: Shapes) -> dict[str, np.ndarray]:
    """Return float32 [len(infos), ...] for each key, with NaN where it is missing or misshapen."""
    arrays = {
        key: np.full((len(infos), *shape), np.nan, np.float32) for key, shape in shapes.items()
    }
    for index, info in enumerate(infos):
        for key, value in (info or {}).items():
            if getattr(value, "shape", ()) == shapes.get(key):
                arrays[key][index] = value
    return arrays


def named_numbers(info: Mapping[str, Any], keys: Sequence[str]) -> dict[str, float]:
    """Return those of `keys` that `info` has."""
    found = {}
    for key in keys:
        if (value := look_up(info, key)) is MISSING:
            continue
        if (number := one_number(value)) is None:
            raise Misreport(f"gave info[{key!r}] that is not one number: {value!r}")
        found[key] = number
    return found


def _number(info: Mapping[str, Any], key: str, place: str) -> float:
    if key not in info:
        raise Misreport(f"gave no {key!r} in {place}, whose keys are {list(info)}")
    value = info[key]
    return value if type(value) is float else _scalar(value, f"{place}[{key!r}]")


def _scalar(value: Numbers, name: str) -> float:
    try:
        return float(value.item() if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError):
        raise Misreport(f"gave {name} that is not a number: {value!r}") from None
