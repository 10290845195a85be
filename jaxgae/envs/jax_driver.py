"""The driver of a JAX environment: copies under `vmap`, with time limits and automatic resets."""

import copy
import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space

from jaxgae.core import backend, masks, spaces
from jaxgae.core.errors import ConfigError
from jaxgae.core.keys import KeyBits, key_shape
from jaxgae.core.programs import (
    Fingerprint,
    Tracer,
    identity_of,
    in_float32,
    output_shapes,
)
from jaxgae.core.records import select
from jaxgae.core.spec import Spec
from jaxgae.core.timestep import LOSSY_CAST, TimeStep
from jaxgae.core.types import Action, EnvParameters, EnvState, Key, Noise, Numbers, PyTree, Tree
from jaxgae.envs.driver import Driver
from jaxgae.envs.members import roster_of
from jaxgae.envs.parameters import is_count, numeric_parameters, traceable, with_parameters
from jaxgae.envs.protocol import Env, declared, names_of, render
from jaxgae.envs.validation import conformed, is_bytes
from jaxgae.envs.wrappers import TimeLimit, with_time_limit
from jaxgae.estimators.decay import RewardAt

# Resets are drawn for a whole rollout at once, which is faster, unless they would fill memory.
_LARGEST_BULK_RESET_BYTES = 512
# An evaluation holds hundreds of steps of a batch, so it plays more episodes than fit in rounds.
_STEP_BYTES, _ALWAYS_ROOM_FOR = 2**21, 128
# No environment's stream has this number, so a pool of starts shares no draws with one.
_POOL_STREAM = 2**31


class Dynamics(NamedTuple):
    """One environment as it was traced, which is all that any program sees of it.

    `reset` and `step` take the parameters first. The other fields have only shapes.
    """

    parameters: EnvParameters
    reset: Callable[..., tuple[EnvState, TimeStep]]
    step: Callable[..., tuple[EnvState, TimeStep]]
    fingerprints: tuple[Fingerprint | None, ...]
    state: EnvState
    start: TimeStep
    timestep: TimeStep


class JaxDriver(Driver):
    """`wrap` adds what a config asks for, so that parameters keep the bare environment's names."""

    compiled = True

    def __init__(
        self,
        env: Env,
        num_envs: int,
        reward_at: RewardAt | None = None,
        wrap: Callable[[Env], Env] = with_time_limit,
        reset_pool: int | None = None,
    ) -> None:
        self.num_envs, self.bare, self._wrap = num_envs, env, wrap
        self._pool_size = declared(env).reset_pool if reset_pool is None else reset_pool
        if self._pool_size and not is_count(self._pool_size):
            raise ConfigError(f"reset_pool must be a whole number, not {self._pool_size!r}")
        self.compiler_effort = getattr(env, "compiler_effort", 1)
        self._pool: tuple[EnvState, TimeStep] | None = None
        self.spec = _read_spec(wrap(env), reward_at, tuple(declared(env).critic_only))
        self._dynamics = dynamics = traceable(numeric_parameters(env), self._traced)
        self.parameters = dynamics.parameters
        self.spec = dataclasses.replace(
            self.spec,
            info=tuple(dynamics.timestep.info),
            info_kinds=tuple(declared(env).info_kinds.items()),
            roster=roster_of(env, self.spec),
        )
        leaves = jax.tree.leaves((dynamics.state, dynamics.start))
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
        self._bulk_resets = size <= _LARGEST_BULK_RESET_BYTES and not self._pool_size

    @property
    def identity(self) -> Hashable:  # type: ignore[override]
        return identity_of(*self._dynamics.fingerprints, self.num_envs, self._pool_size or 0)

    def flops(self) -> float:
        arguments = self.parameters, key_shape(), self._dynamics.state, _action_shapes(self.spec)
        lowered = self._dynamics.step.lower(*arguments)  # type: ignore[attr-defined]
        return (lowered.cost_analysis() or {}).get("flops", math.inf)

    def has_changed(self) -> bool:
        values = numeric_parameters(self.bare)
        if not all(
            np.array_equal(x, values.get(name, ()), True) for name, x in self.parameters.items()
        ):
            return True
        traces = self._dynamics.fingerprints, self._traced(self.parameters).fingerprints
        return any(a and b and a.equations != b.equations for a, b in zip(*traces, strict=True))

    def reset(self, key: Key) -> tuple[EnvState, TimeStep]:
        return jax.vmap(self._reset_one)(jax.random.split(key, self.num_envs))

    def noise(self, step_keys: Key, reset_keys: Key) -> Noise:
        bits = KeyBits.of
        resets = jax.vmap(self._reset_one)(reset_keys) if self._bulk_resets else bits(reset_keys)
        return bits(step_keys), resets

    def send(self, state: EnvState, action: Action, noise: Noise) -> PyTree:
        step = jax.vmap(self._dynamics.step, (None, 0, 0, 0))
        return step(self.parameters, noise[0].keys(), state, action), noise[1]

    def receive(self, pending: PyTree) -> tuple[EnvState, TimeStep, TimeStep]:
        (state, timestep), resets = pending
        done, going_on = timestep.terminated | timestep.truncated, _for_next_decision(timestep)

        def restarted() -> tuple[EnvState, PyTree]:
            reset = jax.vmap(self._pick_start if self._pool else self._reset_one)
            fresh, start = resets if self._bulk_resets else reset(resets.keys())
            return select(done, (fresh, _for_next_decision(start)), (state, going_on))

        if self._bulk_resets or not backend.profile().skips_idle_resets:
            state, seen = restarted()
        else:
            state, seen = jax.lax.cond(done.any(), restarted, lambda: (state, going_on))
        duration = seen.pop("duration")
        if any(is_bytes(leaf) for (leaf,) in spaces.leaves(self.spec.observation_space)):
            # No rollout has a row for a reset, so the step before it takes the blame.
            duration = jnp.where(duration == LOSSY_CAST, duration, timestep.duration)
            timestep = timestep.replace(duration=duration)
        return state, timestep, TimeStep(**seen)

    def scan(self, step: Callable, carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        return jax.lax.scan(step, carry, inputs)

    def cond(self, flag: jax.Array, if_true: Callable, if_false: Callable) -> PyTree:
        return jax.lax.cond(flag, if_true, if_false)

    def example(self) -> TimeStep:
        step = self._dynamics.timestep
        return jax.tree.map(lambda x: np.zeros((self.num_envs, *x.shape), x.dtype), step)

    def render(self, state: EnvState) -> Numbers:
        return render(self._wrap(self.bare), jax.tree.map(lambda leaf: leaf[0], state))

    def using(self, parameters: EnvParameters) -> Self:
        return _changed(self, parameters=parameters)

    def draw_pool(self, key: Key) -> PyTree:
        """Where a reset is expensive, all of a rollout's episodes start from one pool."""
        if not self._pool_size:
            return None
        keys = jax.random.split(jax.random.fold_in(key, _POOL_STREAM), self._pool_size)
        return jax.vmap(self._reset_one)(keys)

    def with_pool(self, pool: PyTree) -> Self:
        return _changed(self, _pool=pool)

    def resized(self, num_envs: int) -> Self:
        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self._dynamics.timestep))
        return _changed(self, num_envs=min(num_envs, max(_STEP_BYTES // size, _ALWAYS_ROOM_FOR)))

    def _reset_one(self, key: Key) -> tuple[EnvState, TimeStep]:
        state, timestep = self._dynamics.reset(self.parameters, key)
        return jax.tree.map(lambda x, y: x.astype(y.dtype), state, self._dynamics.state), timestep

    def _pick_start(self, key: Key) -> tuple[EnvState, TimeStep]:
        index = jax.random.randint(key, (), 0, self._pool_size)
        return jax.tree.map(lambda leaf: leaf[index], self._pool)

    def _traced(self, parameters: EnvParameters) -> Dynamics:
        env, wrap, spec, traced = self.bare, self._wrap, self.spec, Tracer()

        @in_float32
        def reset(parameters: EnvParameters, key: Key) -> tuple[EnvState, TimeStep]:
            state, timestep = wrap(with_parameters(env, parameters)).reset(key)
            return state, conformed(timestep.replace(info={}), spec)

        @in_float32
        def step(parameters: EnvParameters, *arguments: PyTree) -> tuple[EnvState, TimeStep]:
            state, timestep = _pair(wrap(with_parameters(env, parameters)).step(*arguments))
            return state, conformed(timestep, spec)

        key, action = key_shape(), _action_shapes(spec)
        resets, of_reset = traced(reset, parameters, key)
        first, start = resets.eval_shape(parameters, key)
        steps, of_step = traced(step, parameters, key, first, action)
        later, timestep = steps.eval_shape(parameters, key, first, action)
        state = jax.tree.map(_lasting_type, first, later)
        if jax.tree.leaves(state) != jax.tree.leaves(first):
            steps, of_step = traced(step, parameters, key, state, action)
        return Dynamics(parameters, resets, steps, (of_reset, of_step), state, start, timestep)


def _changed(driver: Tree, **attributes: object) -> Tree:
    other = copy.copy(driver)
    vars(other).update(attributes)
    return other


def _action_shapes(spec: Spec) -> Action:
    def shape(leaf: spaces.Leaf) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
        return jax.ShapeDtypeStruct(spec.member_shape + leaf.shape, dtype)

    return spaces.map_leaves(shape, spec.action_space)


def _lasting_type(first: jax.ShapeDtypeStruct, later: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Return the type that steps keep: `reset` may give 0 for a later float."""
    dtype = (
        first.dtype if first.dtype == later.dtype else jax.eval_shape(jnp.add, first, later).dtype
    )
    return jax.ShapeDtypeStruct(first.shape, dtype)


def _read_spec(env: Env, reward_at: RewardAt | None, critic_only: tuple[str, ...]) -> Spec:
    members = declared(env).num_members
    if not (members is None or is_count(members)):
        raise ConfigError(f"num_members must be a whole number of at least 1, not {members!r}")

    def given(key: Key) -> PyTree:
        start = _pair(env.reset(key))[1]
        mask = masks.given_or_observed(start.action_mask, start.observation)
        found.append(masks.with_joints(env.action_space, mask, (members,) if members else ()))
        return tuple(None if field is None else () for field in (mask, start.deciding))

    found: list[Space] = []
    mask, deciding = output_shapes(given, key_shape())
    return Spec(
        observation_space=env.observation_space,
        action_space=found[0],
        members=members and int(members),
        own_clocks=deciding is not None,
        masked=mask is not None,
        max_episode_steps=env.steps if isinstance(env, TimeLimit) else None,
        reward_at=reward_at or declared(env).reward_at,
        critic_only=critic_only,
        names=names_of(env),
    )


def _pair(result: PyTree) -> tuple[EnvState, TimeStep]:
    match result:
        case [state, TimeStep() as timestep]:
            return state, timestep
    kinds = [type(part).__name__ for part in result] if isinstance(result, tuple) else None
    found = f"({', '.join(kinds)})" if kinds else f"a {type(result).__name__}"
    raise ConfigError(
        f"reset and step must return (state, jaxgae.TimeStep), not {found}: "
        "docs/suites.md shows how to adapt an environment of another library"
    )


def _for_next_decision(timestep: TimeStep) -> dict[str, PyTree]:
    names = "observation", "action_mask", "present", "deciding", "duration"
    return {name: getattr(timestep, name) for name in names}
