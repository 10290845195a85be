"""The driver of simulators: from the steps of a group to arrays."""

import contextlib
import dataclasses
import functools
import threading
import time
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from gymnasium import Space

from jaxgae.adapters.simulators.groups import Group
from jaxgae.adapters.simulators.payments import stacked_payments
from jaxgae.adapters.simulators.steps import Kept, Shapes, Step, stacked_infos
from jaxgae.adapters.simulators.vector import VectorGroup
from jaxgae.adapters.simulators.workers import CAN_STAGGER, WorkerGroup
from jaxgae.adapters.simulators.wrappers import Contents, layers
from jaxgae.core import masks, spaces
from jaxgae.core.errors import ConfigError, TrainingError
from jaxgae.core.info_keys import DEFAULT_DURATION_KEY
from jaxgae.core.records import is_traced
from jaxgae.core.spec import Spec
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import (
    Action,
    EnvSource,
    Flags,
    Info,
    Key,
    Numbers,
    Observation,
    PyTree,
)
from jaxgae.envs.driver import ALONE, Driver, Sharing
from jaxgae.estimators.decay import RewardAt

PATIENCE_SECONDS = 120.0
SEEDING_ADVICE = (
    "call super().reset(seed=seed) and draw all random numbers from self.np_random, or in a SimPy "
    "model from its rng"
)
_RESETS_TO_RULE_OUT_CHANCE = 30

Result = TypeVar("Result")


class Watchdog:
    """A thread looks in now and then, so that a call pays for no timer. It never interrupts one."""

    def __init__(self) -> None:
        self._calls = 0
        self._awaited: Callable[[], str] | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, args=(PATIENCE_SECONDS,), daemon=True).start()

    def call(
        self, awaited: Callable[[], str], function: Callable[..., Result], *arguments: object
    ) -> Result:
        """Call `function`. Meanwhile `awaited` must say what it is waiting for."""
        self._calls += 1
        self._awaited = awaited
        try:
            return function(*arguments)
        finally:
            self._awaited = None

    def close(self) -> None:
        self._closed.set()

    def _watch(self, patience: float) -> None:
        last, since, due = None, 0.0, patience
        while not self._closed.wait(patience / 8):
            now = self._calls, self._subject()
            if now != last:
                last, since, due = now, time.monotonic(), patience
            elif now[1] and (waited := time.monotonic() - since) >= due:
                warnings.warn(f"still waiting for {now[1]}, after {waited:.0f} s", stacklevel=1)
                due *= 4

    def _subject(self) -> str | None:
        awaited = self._awaited
        return awaited() if awaited else None


class SimulatorDriver(Driver):
    """The state lives in the environments, so each seed of a run has its own group: see `use`."""

    def __init__(
        self,
        make_group: Callable[[], Group],
        num_envs: int,
        reward_at: RewardAt | None,
        original: EnvSource = None,
        sharing: Sharing = ALONE,
    ) -> None:
        """`original` is a user's instance, of which any other environments are copies.

        A group has the `num_envs` of one machine, and so have the steps inside `on_own_rows`.
        """
        self.num_envs, self.sharing, self._original = num_envs * sharing.machines, sharing, original
        self.parameters, self.identity = {}, ("simulators", self.num_envs)
        self._watchdog = Watchdog()
        weakref.finalize(self, self._watchdog.close)
        self._make_group = functools.partial(
            self._watchdog.call, lambda: "the environments to be made", make_group
        )
        self._groups = [self._make_group()]
        self._group, self._rehearsing = self._groups[0], False
        self._step_counts: dict[Group, np.ndarray] = defaultdict(lambda: np.zeros(num_envs, int))
        self._info_shapes: Shapes = {}
        self._kept = Kept()
        self._heard: set[str] | None = None
        self._overheard: Sequence[list[Info]] = ()
        # By leaf and range of rows, the least and greatest exact readings that float32 rounds.
        self._readings: dict[tuple[int, int, int], tuple[np.ndarray, np.ndarray]] = {}
        try:
            _check_seeding(self._trial_start)
            masked = self._starts[0].next_mask is not None
            fields = self._watchdog.call(self._group.awaited, self._group.describe, masked)
            spec = Spec(masked=masked, **fields)
            self.spec = dataclasses.replace(spec, reward_at=reward_at or spec.reward_at)
        except BaseException:
            self.close()
            raise

    def expose_info(self, keys: Sequence[str] = (), summed: Sequence[str] = ()) -> None:
        """Fill `TimeStep.info` from now on, which is not the rule as it slows down every step.

        Each of `keys` is one number, or one for each member, and NaN on a step that lacks it.
        Without keys, those of one trial step are taken. Several calls add up. A key that will be
        `summed` over steps must not be a level.
        """
        self._kept = self._kept.including(keys, summed)
        with self.sharing.together():
            shapes = {} if keys else self._trial_shapes()
        found = {key: tuple(x) for each in self.sharing.told(shapes) for key, x in each.items()}
        named = dict.fromkeys(self._kept.named, self.spec.member_shape)
        self._info_shapes = self._info_shapes | found | named
        self.spec = dataclasses.replace(self.spec, info=tuple(self._info_shapes))
        for group in self._groups:
            group.keep_info(self._kept, self.spec.info)

    def info_keys(self, wanted: Sequence[str], play: Callable[[], object]) -> set[str]:
        self._group.keep_info(self._kept.including(wanted).including(()), self.spec.info)
        self._heard = heard = set[str]()
        play()
        self._heard = None
        self._group.keep_info(self._kept, self.spec.info)
        return set().union(*self.sharing.told(sorted(heard)))

    def overhear(self, heard: Sequence[list[Info]]) -> None:
        """Unlike `expose_info`, this takes no trial step, and misses no key that comes seldom.

        A vector rounds a key that it was not told of, and a team's may be one member's or all's.
        """
        if not (self.spec.members or isinstance(self._group, VectorGroup)):
            self._group.keep_info(self._kept.including(()), self.spec.info)
            self._overheard = heard

    def use(self, index: int) -> None:
        """Direct `reset` and `step` to one seed's group."""
        while len(self._groups) <= index:
            with self.sharing.together():
                self._groups.append(self._another_group())
            if self.spec.info:
                self._groups[-1].keep_info(self._kept, self.spec.info)
        self._group = self._groups[index]

    def discard(self) -> None:
        self._groups.pop().close()

    def has_lost_episodes(self) -> bool:
        group = self._group
        if not isinstance(group, WorkerGroup):
            return any(self.sharing.told(False))
        return any(self.sharing.told(self._watchdog.call(group.awaited, group.has_lost_episodes)))

    def snapshot(self) -> object:
        if self.num_envs == len(self._groups) == 1 and not isinstance(self._group, WorkerGroup):
            return None  # It has no copies.
        return [Contents(layer).attributes for layer in layers(self._original)]

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Meanwhile, steps and resets repeat the last reset, and leave the environments alone."""
        self._rehearsing = True
        try:
            yield
        finally:
            self._rehearsing = False

    def check_readings(self, suspects: Sequence[str] = ()) -> None:
        leaves = spaces.named_leaves(self.spec.observation_space)
        by_leaf: dict[str, list[np.ndarray]] = defaultdict(list)
        for (index, *_), ends in self._readings.items():
            by_leaf[leaves[index][0]] += ends
        super().check_readings([name for name, ends in by_leaf.items() if _are_lost(ends)])

    def render(self, state: None) -> Numbers:
        return self._group.render()

    def close(self) -> None:
        self._watchdog.close()
        for group in self._groups:
            group.close()

    def reset(self, key: Key) -> tuple[None, TimeStep]:
        _refuse_tracers(key)
        with self.sharing.together():
            if not self._rehearsing:
                self._reset(jax.random.key_data(key).tolist())
            start = self._batched(self._starts)[1]
        return None, self.sharing.joined(start)

    def example(self) -> TimeStep:
        step, start = self._batched(self._starts)
        step = step.replace(action_mask=start.action_mask)
        return jax.tree.map(lambda x: np.zeros((self.num_envs, *x.shape[1:]), x.dtype), step)

    def send(self, state: None, action: Action, noise: None) -> list[Step]:
        return self._starts if self._rehearsing else self._steps(action)

    def receive(self, pending: list[Step]) -> tuple[None, TimeStep, TimeStep]:
        if self._overheard:
            self._pass_on(pending, 0)
        return None, *self._batched(pending)

    def on_own_rows(self, loop: Callable, carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        """Run a scan on this machine's rows of `carry` [B] and `inputs` [T, B], and return all."""
        _refuse_tracers(inputs)
        with self.sharing.together():
            carry, outputs = loop(self.sharing.own(carry), self.sharing.own(inputs, 1))
        return self.sharing.joined(carry), self.sharing.joined(outputs, 1)

    def staggered_shares(self) -> list[slice]:
        """Return each worker's environments, if `exchange` can step them."""
        if self._rehearsing or not isinstance(self._group, WorkerGroup):
            return []
        return self._group.shares if CAN_STAGGER else []

    def exchange(self, actions: Mapping[int, Action]) -> dict[int, tuple[TimeStep, TimeStep]]:
        group, space, done = self._group, self.spec.action_space, {}
        assert isinstance(group, WorkerGroup)
        each = {worker: spaces.unstack(space, action) for worker, action in actions.items()}
        for worker, steps in self._watchdog.call(group.awaited, group.exchange, each).items():
            self._step_counts[group][group.shares[worker]] += 1
            self._pass_on(steps, group.shares[worker].start)
            done[worker] = self._batched(steps, group.shares[worker].start)
        return done

    def _pass_on(self, steps: list[Step], first: int) -> None:
        for heard, step in zip(self._overheard[first:], steps, strict=False):
            given, known = (step.info or {}).items(), (*self.spec.info, DEFAULT_DURATION_KEY)
            heard.append({key: x for key, x in given if key not in known and not np.ndim(x)})

    def _another_group(self) -> Group:
        try:
            if isinstance(first := self._groups[0], WorkerGroup):
                return self._watchdog.call(lambda: "the environments to be made", first.another)
            return self._make_group()
        except (ConfigError, TrainingError):
            raise
        except Exception as error:  # The environment's own code, which worked the first time.
            raise ConfigError(
                f"each seed needs {self.num_envs} simulators of its own, and so does eval.every, "
                f"but no more could be made ({error!r}): lower env.num_envs"
            ) from error

    def _reset(self, entropy: list[int]) -> None:
        group, seeds = self._group, self.sharing.own(_seeds(entropy, self.num_envs)).tolist()
        self._starts = self._watchdog.call(group.awaited, group.reset, seeds)

    def _trial_start(self) -> list[np.ndarray]:
        """Reset with seeds that are always the same, and return each observation's numbers."""
        self._reset([0])
        try:
            parts = (map(np.ravel, jax.tree.leaves(start.observation)) for start in self._starts)
            return [np.nan_to_num(np.concatenate([*part], dtype=float)) for part in parts]
        except (TypeError, ValueError):  # An observation that does not fit is reported elsewhere.
            return []

    def _trial_shapes(self) -> Shapes:
        self._group.keep_info(self._kept, self.spec.info)
        if self._step_counts[self._group].any():
            self._reset([0])  # The masks of the last reset no longer hold.
        start = self._batched(self._starts)[1]
        shape = len(self._starts), *self.spec.member_shape
        steps = self._steps(masks.first_allowed(self.spec.action_space, start.action_mask, shape))
        return {key: np.shape(x) for step in steps for key, x in (step.info or {}).items()}

    def _steps(self, action: Action) -> list[Step]:
        group, actions = self._group, spaces.unstack(self.spec.action_space, action)
        self._step_counts[group] += 1
        return self._watchdog.call(group.awaited, group.step, actions)

    def _batched(self, steps: list[Step], first: int = 0) -> tuple[TimeStep, TimeStep]:
        """`first` is the index of the environment that took the first of the steps."""
        columns: Any = Step._make(zip(*steps, strict=True))
        if self._heard is not None:
            self._heard.update(*filter(None, columns.info))
        parts = offsets = spans = None
        if steps[0].payments is not None:
            parts, offsets, spans = stacked_payments(columns.payments)
        timestep = TimeStep(
            observation=self._stack(columns.observation, first),
            reward=np.array(columns.reward, np.float32),
            duration=np.array(columns.duration, np.float32),
            terminated=np.array(columns.terminated, bool),
            truncated=np.array(columns.truncated, bool),
            reward_parts=parts,
            reward_offsets=offsets,
            reward_spans=spans,
            info=stacked_infos(columns.info, self._info_shapes) if self._info_shapes else {},
        )
        observation = timestep.observation
        if any(columns.terminated) or any(columns.truncated):
            observation = self._stack(columns.next_observation, first)
        mask = None
        if (flags := steps[0].next_mask) is not None:
            shape = len(steps), *self.spec.member_shape, len(flags) // (self.spec.members or 1)
            mask = np.ndarray(shape, bool, bytearray().join(columns.next_mask))
        following = TimeStep(observation=observation, action_mask=mask)
        if self.spec.members:
            present, deciding, cut, *later = np.array(columns.attendance).swapaxes(0, 1)
            shared = np.array(columns.group_reward, np.float32)
            timestep = timestep.replace(
                present=present, deciding=deciding, truncated_members=cut, group_reward=shared
            )
            following = following.replace(present=later[0], deciding=later[1])
        counted = following.present
        if self.spec.fillers:
            counted = ~(timestep.terminated | timestep.truncated)
        self._check_finite(observation, counted, first)
        return timestep, following

    def _check_finite(self, observation: Observation, present: Flags, first: int) -> None:
        """A NaN here would come back to the simulator as an action."""
        for part in jax.tree.leaves(observation):
            if part.dtype.kind != "f" or np.isfinite(part).all():
                continue
            for place in np.argwhere(~np.isfinite(part)):
                if present is None or present[tuple(place[: present.ndim])]:
                    raise self._bad_observation(first, place, "is not finite")

    def _stack(self, observations: Sequence[Observation], first: int) -> Observation:
        """A team's observation is a list with one for each member."""
        shape: tuple[int, ...] = (len(observations),)
        if self.spec.members:
            shape += (self.spec.members,)
            observations = [one for members in observations for one in members]
        exact: list[Numbers] = []
        try:
            stacked = _stacked(self.spec.observation_space, shape, observations, exact)
        except ConfigError:
            for place, one in zip(np.ndindex(shape), observations, strict=True):
                try:
                    _stacked(self.spec.observation_space, (1,), [one], [])
                except ConfigError as error:
                    raise self._bad_observation(first, place, f"does not fit: {error}") from None
            raise
        for index, rows in enumerate(exact):
            if rows is not None:
                low, high = self._readings.get(where := (index, first, len(rows)), (rows, rows))
                self._readings[where] = np.fmin(low, rows), np.fmax(high, rows)
        return stacked

    def _bad_observation(self, first: int, place: Numbers, fault: str) -> TrainingError:
        step = self._step_counts[self._group][index := first + place[0]]
        when = f"at its step {step}" if step else "on reset"
        member = f", for member {place[1]}" if self.spec.members else ""
        return TrainingError(f"environment {index} {when} gave an observation that {fault}{member}")


def _seeds(entropy: list[int], count: int) -> np.ndarray:
    return np.random.SeedSequence(entropy).generate_state(count) >> 1


def _check_seeding(start: Callable[[], list[np.ndarray]]) -> None:
    """Compare the starts of resets with the same seeds."""
    trials = [start() for _ in range(3)]
    if not all(trials) or len({one.shape for starts in trials for one in starts}) > 1:
        return
    starts = np.array(trials)
    moved, varied = (starts != starts[0]).any((0, 1)), (starts != starts[:, :1]).any((0, 1))
    # What rises evenly, and alike in all of them, may be no more than a count of episodes.
    rises = np.diff(starts[:, 0], axis=0)
    uneven = ~np.isclose(rises[0], rises[1], rtol=1e-3, atol=0)
    if not (moved & (varied | uneven)).any():
        return
    later = (np.array(start()) for _ in range(_RESETS_TO_RULE_OUT_CHANCE))
    if len(starts[0]) > 1 and not varied.any() and all((x == x[:1]).all() for x in later):
        raise ConfigError(
            "all environments start alike whatever their seeds, so one episode would count as "
            f"many: {SEEDING_ADVICE}, or else set env.num_envs = 1"
        )
    warnings.warn(
        f"the same seed gave different starts, so runs may not repeat: {SEEDING_ADVICE}",
        stacklevel=1,
    )


def _refuse_tracers(tree: PyTree) -> None:
    if is_traced(tree):
        raise ConfigError("simulators run in Python, so not under jit or vmap")


def _stacked(
    space: Space, shape: tuple[int, ...], observations: Sequence[Observation], exact: list[Numbers]
) -> Observation:
    """`exact` gains each leaf's rows as they came if float32 rounds them, and otherwise None."""
    return spaces.map_leaves(functools.partial(_stack_leaf, shape, exact), space, *observations)


def _are_lost(readings: list[np.ndarray]) -> bool:
    """A small reading that hardly moves, such as a cosine at rest, has no offset to take out."""
    rows = np.concatenate(readings, dtype=float)
    low, high = np.fmin.reduce(rows), np.fmax.reduce(rows)
    has_varied = ~np.isclose(low, high, rtol=1e-12, atol=0)
    return bool((has_varied & (abs(high) > 1e4) & spaces.is_coarse(low, high, 8)).any())


def _stack_leaf(
    shape: tuple[int, ...], exact: list[Numbers], leaf: spaces.Leaf, *values: Numbers
) -> np.ndarray:
    dtype = spaces.observed_dtype(leaf)
    try:
        given = np.array(values)
        stacked = given.astype(dtype, copy=False)
        # Whole numbers must survive the cast: 0.7 and 300 are not bytes.
        intact = dtype.kind == "f" or stacked is given or (stacked == given).all()
        if intact and stacked.shape[1:] == leaf.shape:
            is_rounded = dtype.kind == "f" and stacked is not given and given.dtype.kind in "iuf"
            exact.append(given if is_rounded else None)
            return stacked.reshape(shape + leaf.shape)
    except (TypeError, ValueError):
        pass
    raise ConfigError(f"{values[0]!r} is not in {leaf}")
