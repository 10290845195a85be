"""What a config can add to a JAX environment: a time limit, durations or held actions."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces

from jaxgae.core import masks
from jaxgae.core.errors import ConfigError
from jaxgae.core.info_keys import DEFAULT_DURATION_KEY, HELD, sounds_like_time
from jaxgae.core.names import ByPart
from jaxgae.core.records import Record
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Action, EnvState, Key, MeasureKind, Numbers
from jaxgae.envs.parameters import Parameterised, is_count, static
from jaxgae.envs.protocol import Env, Wrapper, declared, names_of, render
from jaxgae.envs.validation import info_arrays, with_checked_payments
from jaxgae.envs.variates import categorical

_Outcome: TypeAlias = tuple[EnvState, TimeStep]


class LimitedState(Record):
    """Checkpoints store these fields by name."""

    inner: EnvState
    steps: jax.Array


@dataclasses.dataclass(frozen=True)
class TimeLimit(Wrapper):
    """Truncates the episodes of `env` after `steps` steps."""

    steps: int

    # None is left for another wrapper to enforce.
    max_episode_steps: ClassVar[None] = None

    def reset(self, key: Key) -> tuple[LimitedState, TimeStep]:
        inner, timestep = self.env.reset(key)
        return LimitedState(inner=inner, steps=jnp.int32(0)), timestep

    def step(self, key: Key, state: LimitedState, action: Action) -> tuple[LimitedState, TimeStep]:
        inner, timestep = self.env.step(key, state.inner, action)
        steps = state.steps + 1
        truncated = jnp.logical_or(timestep.truncated, steps >= self.steps)
        return LimitedState(inner=inner, steps=steps), timestep.replace(truncated=truncated)

    def render(self, state: LimitedState) -> Numbers:
        return render(self.env, state.inner)


def with_time_limit(env: Env, steps: int | None = None) -> Env:
    """Enforce `steps`, or else the environment's own `max_episode_steps` if it has one."""
    if steps is None:
        steps = declared(env).max_episode_steps
    return env if steps is None else TimeLimit(env, steps)


@dataclasses.dataclass(frozen=True)
class Timed(Wrapper):
    """Steps that give no duration get a `fixed` one, or that under a `key` of their `info`."""

    fixed: float | None = None
    key: str | None = None

    def step(self, key: Key, state: EnvState, action: Action) -> tuple[EnvState, TimeStep]:
        match result := self.env.step(key, state, action):
            case [state, TimeStep() as timestep]:
                return state, timestep.replace(duration=self._duration(timestep))
        return result  # The driver says what is wrong with it.

    def _duration(self, timestep: TimeStep) -> Numbers:
        given, info = timestep.duration, info_arrays(timestep.info)
        key = self.key or DEFAULT_DURATION_KEY
        is_unit = isinstance(given, int | float) and given == 1
        if self.key == "":
            return np.float32(self.fixed) if self.fixed and is_unit else given
        if ((self.fixed or self.key) and not is_unit) or (self.fixed and key in info):
            setting = "duration" if self.fixed else "duration_key"
            raise ConfigError(f"the environment gives its durations: remove env.{setting}")
        if self.key and key not in info:
            raise ConfigError(f"env.duration_key is {key!r}, but the keys of info are {[*info]}")
        if self.fixed or (is_unit and key in info):
            return np.float32(self.fixed) if self.fixed else info[key]
        for name in filter(sounds_like_time, info if given is TimeStep.duration else ()):
            if getattr(info[name], "size", None) == 1 and info[name].dtype != bool:
                raise ConfigError(
                    f"the environment's info[{name!r}] may tell the time: set env.duration_key = "
                    f'"{name}" if it is a step\'s duration, or else give the TimeStep a duration, '
                    "or set env.duration = 1"
                )
        return given


class _Hold(Parameterised):
    env: Env = dataclasses.field(kw_only=False)
    ticks: Sequence[int] = static(default=(1, 2, 4, 8, 16))
    decision_cost: float = 0.0

    # Never consulted for a step's reward: its parts say when each payment falls.
    reward_at: ClassVar[str] = "start"

    def __post_init__(self) -> None:
        if declared(self.env).num_members is not None:
            raise ValueError("env must have a single agent: a team's actions cannot be held")
        ticks = tuple(self.ticks) if np.iterable(self.ticks) else ()
        if not ticks or not all(map(is_count, ticks)):
            raise ValueError(
                f"ticks must be a list of whole numbers of at least 1, got {self.ticks!r}"
            )
        self._store("ticks", tuple(map(int, ticks)))
        self._check_numbers("non-negative", "decision_cost")

    @property
    def observation_space(self) -> Space:
        """That of `env`."""
        return self.env.observation_space

    @property
    def observation_names(self) -> ByPart:
        """Those of `env`."""
        return names_of(self.env).observation

    @property
    def critic_only(self) -> tuple[str, ...]:
        """Those of `env`."""
        return declared(self.env).critic_only

    @property
    def reset_pool(self) -> int:
        """That of `env`."""
        return declared(self.env).reset_pool

    @property
    def info_kinds(self) -> Mapping[str, MeasureKind]:
        """Those of `env`."""
        return declared(self.env).info_kinds

    def _reset(self, key: Key) -> tuple[EnvState, TimeStep]:
        state, first = with_time_limit(self.env).reset(key)
        mask = masks.given_or_observed(first.action_mask, first.observation)
        return state, TimeStep(observation=first.observation, action_mask=mask)

    def _hold(
        self, key: Key, state: EnvState, action: Action, choice: jax.Array
    ) -> tuple[EnvState, TimeStep]:
        """Repeat `action` for `ticks[choice]` steps."""
        env = with_time_limit(Timed(self.env))
        count, keys = jnp.asarray(self.ticks)[choice], jax.random.split(key, max(self.ticks))

        def step(key: Key, state: EnvState) -> tuple[EnvState, TimeStep]:
            state, timestep = env.step(key, state, action)
            return state, _itemised(timestep, declared(env).reward_at)

        def tick(carry: _Outcome, inputs: tuple[jax.Array, Key]) -> tuple[_Outcome, TimeStep]:
            (state, last), (index, key) = carry, inputs
            ended = last.terminated | last.truncated
            allowed = masks.allows(env.action_space, last.action_mask, action)
            live = (index == 0) | ((index < count) & ~ended & allowed)
            # Without the clone, JAX's key reuse check wrongly rejects a vmapped scan over keys.
            stepped = step(jax.random.clone(key), state)
            # Select, never multiply: a step past the end of an episode may be all NaN.
            carry = jax.tree.map(lambda new, old: jnp.where(live, new, old), stepped, carry)
            paid = jax.tree.map(lambda new: jnp.where(live, new, 0), _payments(stepped[1]))
            info = jax.tree.map(lambda new: jnp.where(live, new, jnp.nan), stepped[1].info)
            return carry, paid.replace(info=info)

        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, key, state)[1])
        (state, last), paid = jax.lax.scan(tick, (state, blank), (jnp.arange(len(keys)), keys))

        def after(first: Numbers, rest: jax.Array) -> jax.Array:
            return jnp.append(jnp.asarray(first, rest.dtype), rest)

        starts = after(0, jnp.cumsum(paid.duration)[:-1])
        return state, last.replace(
            reward=paid.reward.sum() - self.decision_cost,
            duration=paid.duration.sum(),
            reward_parts=after(-self.decision_cost, paid.reward_parts),
            reward_offsets=after(0, starts[:, None] + paid.reward_offsets),
            reward_spans=None if paid.reward_spans is None else after(0, paid.reward_spans),
            info=last.info and {**last.info, HELD: {"info": paid.info, "duration": paid.duration}},
        )


class ChosenHold(_Hold):
    """The agent chooses how long to hold each action: `{"action": ..., "hold": index}`.

    A hold stops early when the episode ends or the mask forbids the action.

    Attributes:
        env: Any JAX environment. Its `max_episode_steps` counts its own steps, not decisions.
        ticks: The lengths to choose from, in steps of `env`.
        decision_cost: Paid at each decision.

    CartPole pays 1 a step, so a hold of four steps earns 4 less the cost of deciding:

    >>> import jax
    >>> from jaxgae.envs import CartPole, ChosenHold
    >>> env = ChosenHold(CartPole(), ticks=(1, 4), decision_cost=0.5)
    >>> state, _ = env.reset(jax.random.key(0))
    >>> _, step = env.step(jax.random.key(1), state, {"action": 0, "hold": 1})
    >>> float(step.duration), float(step.reward)
    (4.0, 3.5)
    """

    @property
    def action_space(self) -> spaces.Dict:
        """An "action" of `env`, and a "hold" that indexes `ticks`."""
        return spaces.Dict(action=self.env.action_space, hold=spaces.Discrete(len(self.ticks)))

    @property
    def action_names(self) -> ByPart:
        """Those of `env`, and the lengths."""
        inner = names_of(self.env).action.items()
        named = {f"action.{path}" if path else "action": names for path, names in inner}
        return named | {"hold": tuple(f"for_{count}" for count in self.ticks)}

    def reset(self, key: Key) -> tuple[EnvState, TimeStep]:
        """Start an episode of `env`."""
        return _with_any_hold_allowed(*self._reset(key))

    def step(self, key: Key, state: EnvState, action: Action) -> tuple[EnvState, TimeStep]:
        """Repeat the action for the chosen length, and report that as one step."""
        return _with_any_hold_allowed(*self._hold(key, state, action["action"], action["hold"]))


class RandomHold(_Hold):
    """Each action is held for a random length, which the agent does not see beforehand.

    A hold stops early when the episode ends or the mask forbids the action.

    Attributes:
        env: Any JAX environment. Its `max_episode_steps` counts its own steps, not decisions.
        ticks: The equally likely lengths, in steps of `env`. One entry is a fixed interval.
        decision_cost: Paid at each decision.

    Each payment keeps its time, after the decision's cost, so a learner can discount inside a hold:

    >>> import jax
    >>> from jaxgae.envs import CartPole, RandomHold
    >>> env = RandomHold(CartPole(), ticks=(3,), decision_cost=0.5)
    >>> state, _ = env.reset(jax.random.key(0))
    >>> _, step = env.step(jax.random.key(1), state, 0)
    >>> step.reward_parts.tolist(), step.reward_offsets.tolist()
    ([-0.5, 1.0, 1.0, 1.0], [0.0, 0.0, 1.0, 2.0])
    """

    @property
    def action_space(self) -> Space:
        """That of `env`."""
        return self.env.action_space

    @property
    def action_names(self) -> ByPart:
        """Those of `env`."""
        return names_of(self.env).action

    def reset(self, key: Key) -> tuple[EnvState, TimeStep]:
        """Start an episode of `env`."""
        return self._reset(key)

    def step(self, key: Key, state: EnvState, action: Action) -> tuple[EnvState, TimeStep]:
        """Repeat the action for a random length, and report that as one step."""
        length_key, key = jax.random.split(key)
        choice = categorical(jax.random.uniform(length_key), np.ones(len(self.ticks)))
        return self._hold(key, state, action, choice)


def _itemised(timestep: TimeStep, reward_at: str) -> TimeStep:
    """Return the same step with arrays for its numbers, and its reward listed as parts."""
    timestep = with_checked_payments(timestep)
    reward, duration = jnp.asarray(timestep.reward, float), jnp.asarray(timestep.duration, float)
    if timestep.reward_parts is not None:
        parts, offsets = timestep.reward_parts, timestep.reward_offsets
        spans = timestep.reward_spans
    elif reward_at in ("start", "end", "spread"):
        parts, offsets = [reward], [duration if reward_at == "end" else 0]
        spans = [duration] if reward_at == "spread" else None
    else:
        raise ValueError(f"reward_at must be 'start', 'end' or 'spread', got {reward_at!r}")
    return timestep.replace(
        reward=reward,
        duration=duration,
        action_mask=masks.given_or_observed(timestep.action_mask, timestep.observation),
        terminated=jnp.asarray(timestep.terminated, bool),
        truncated=jnp.asarray(timestep.truncated, bool),
        reward_parts=jnp.asarray(parts, float),
        reward_offsets=jnp.asarray(offsets, float),
        reward_spans=None if spans is None else jnp.asarray(spans, float),
        info=info_arrays(timestep.info),
    )


def _payments(timestep: TimeStep) -> TimeStep:
    return timestep.replace(
        observation=None, terminated=None, truncated=None, action_mask=None, info={}
    )


def _with_any_hold_allowed(state: EnvState, timestep: TimeStep) -> tuple[EnvState, TimeStep]:
    mask = timestep.action_mask
    return state, timestep.replace(
        action_mask=None if mask is None else {"action": mask, "hold": None}
    )
