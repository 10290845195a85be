"""The driver of a JAX environment: copies under `vmap`, with time limits and automatic resets."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
from gymnasium import Space

from jaxgae.core import backend, masks, spaces
from jaxgae.core.errors import ConfigError
from jaxgae.core.records import Record, select, static
from jaxgae.core.spec import Spec
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Action, EnvParameters, EnvState, Key, Noise, Numbers, PyTree
from jaxgae.envs.driver import python_scan
from jaxgae.envs.members import roster_of
from jaxgae.envs.parameters import is_count, numeric_parameters, structure, with_parameters
from jaxgae.envs.protocol import Env, declared, render
from jaxgae.envs.validation import conformed, warn_of_casts
from jaxgae.envs.wrappers import TimeLimit, with_time_limit
from jaxgae.estimators.decay import RewardAt

Reset: TypeAlias = Callable[[Key], tuple[EnvState, TimeStep]]

# No environment's stream has this number, so the pool shares no draws with one.
_STREAM = 2**31


def pooled(reset: Reset, size: int, key: Key) -> Reset:
    """Draw `size` starts now, and return a reset that picks one of them at random."""
    starts = jax.vmap(reset)(jax.random.split(jax.random.fold_in(key, _STREAM), size))
    return jax.tree_util.Partial(_pick, starts)


def _pick(starts: tuple[EnvState, TimeStep], key: Key) -> tuple[EnvState, TimeStep]:
    index = jax.random.randint(key, (), 0, len(starts[1].duration))
    return jax.tree.map(lambda leaf: leaf[index], starts)


# Resets are drawn for a whole rollout at once, which is faster, unless they would fill memory.
_LARGEST_BULK_RESET_BYTES = 512


class KeyBits(Record):
    """Keys travel as plain bits: JAX's key reuse check takes a transposed key for a used one."""

    bits: jax.Array
    generator: Any = static()

    @classmethod
    def of(cls, keys: Key) -> "KeyBits":
        return cls(bits=jax.random.key_data(keys), generator=jax.random.key_impl(keys))

    def keys(self) -> Key:
        return jax.random.wrap_key_data(self.bits, impl=self.generator)


class JaxDriver:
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
        self.num_envs, self.bare, self._wrap, self._env = num_envs, env, wrap, wrap(env)
        self._pool_size = declared(env).reset_pool if reset_pool is None else reset_pool
        if self._pool_size and not is_count(self._pool_size):
            raise ConfigError(f"reset_pool must be a whole number, not {self._pool_size!r}")
        self.pool: Reset | None = None
        self.spec = _read_spec(self._env, reward_at, tuple(declared(env).critic_only))
        self.parameters = self._traceable(numeric_parameters(env))
        self._state_types, start, step = self._rehearsed(self.parameters)
        self.spec = dataclasses.replace(
            self.spec, info=tuple(step.info), roster=roster_of(env, self.spec)
        )
        leaves = jax.tree.leaves((self._state_types, start))
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
        self._bulk_resets = size <= _LARGEST_BULK_RESET_BYTES and not self._pool_size

    def using(self, parameters: EnvParameters) -> Self:
        driver = copy.copy(self)
        driver._env = self._wrap(with_parameters(self.bare, parameters))
        return driver

    def for_rollout(self, key: Key) -> Self:
        driver = copy.copy(self)
        driver.pool = pooled(self._reset_one, self._pool_size, key) if self._pool_size else None
        return driver

    def resized(self, num_envs: int) -> Self:
        driver = copy.copy(self)
        driver.num_envs = num_envs
        return driver

    def shares_a_program_with(self, other: "JaxDriver") -> bool:
        """Whether the two environments differ in nothing but the values of their parameters."""
        first, second = (structure(each.bare, each.parameters) for each in (self, other))
        try:
            return first == second and self.spec == other.spec
        except ValueError:  # JAX cannot compare static fields that hold arrays.
            return False

    def rehearse(self, parameters: EnvParameters, key: Key) -> tuple[EnvState, TimeStep, TimeStep]:
        """Return a state, a start and a step of one environment, to be traced and not run."""

        def zeros(leaf: spaces.Leaf) -> jax.Array:
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
            return jnp.zeros(self.spec.member_shape + leaf.shape, dtype)

        driver, action = self.using(parameters), spaces.map_leaves(zeros, self.spec.action_space)
        state, start = driver._env.reset(key)
        stepped, step = driver._step_one(jax.random.clone(key), state, action)
        # The dtypes that steps keep: `reset` may give 0 for a later float.
        state = jax.tree.map(lambda first, later: jnp.where(True, first, later), state, stepped)
        return state, conformed(start.replace(info={}), self.spec), step

    def reset(self, key: Key) -> tuple[EnvState, TimeStep]:
        return jax.vmap(self._reset_one)(jax.random.split(key, self.num_envs))

    def noise(self, step_keys: Key, reset_keys: Key) -> Noise:
        bits = KeyBits.of
        resets = jax.vmap(self._reset_one)(reset_keys) if self._bulk_resets else bits(reset_keys)
        return bits(step_keys), resets

    def send(self, state: EnvState, action: Action, noise: Noise) -> PyTree:
        return jax.vmap(self._step_one)(noise[0].keys(), state, action), noise[1]

    def receive(self, pending: PyTree) -> tuple[EnvState, TimeStep, TimeStep]:
        (state, timestep), resets = pending
        done, going_on = timestep.terminated | timestep.truncated, _for_next_decision(timestep)

        def restarted() -> tuple[EnvState, PyTree]:
            reset = jax.vmap(self.pool or self._reset_one)
            fresh, start = resets if self._bulk_resets else reset(resets.keys())
            return select(done, (fresh, _for_next_decision(start)), (state, going_on))

        if self._bulk_resets or not backend.profile().skips_idle_resets:
            state, seen = restarted()
        else:
            state, seen = jax.lax.cond(done.any(), restarted, lambda: (state, going_on))
        return state, timestep, TimeStep(**seen)

    def scan(self, step: Callable, carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        return jax.lax.scan(step, carry, inputs)

    def render(self, state: EnvState) -> Numbers:
        return render(self._env, jax.tree.map(lambda leaf: leaf[0], state))

    def close(self) -> None:
        """Pure environments hold nothing."""

    def _reset_one(self, key: Key) -> tuple[EnvState, TimeStep]:
        state, timestep = self._env.reset(key)
        state = jax.tree.map(
            lambda x, like: jnp.asarray(x).astype(like.dtype), state, self._state_types
        )
        return state, conformed(timestep.replace(info={}), self.spec)

    def _step_one(self, key: Key, state: EnvState, action: Action) -> tuple[EnvState, TimeStep]:
        state, timestep = _pair(self._env.step(key, state, action))
        return state, conformed(timestep, self.spec)

    def _rehearsed(self, parameters: EnvParameters) -> tuple[EnvState, TimeStep, TimeStep]:
        return jax.eval_shape(self.rehearse, parameters, jax.random.key(0))

    def _traceable(self, parameters: EnvParameters) -> EnvParameters:
        """Leave out those that the environment needs as plain numbers, as in a Python `if`."""

        def traces(chosen: EnvParameters) -> bool:
            try:
                self._rehearsed(chosen)
            except Exception:  # If the parameters are not the cause, it is raised again later.
                return False
            return True

        if not parameters or traces(parameters):
            return parameters
        return {name: value for name, value in parameters.items() if traces({name: value})}


def _read_spec(env: Env, reward_at: RewardAt | None, critic_only: tuple[str, ...]) -> Spec:
    members = declared(env).num_members
    if not (members is None or is_count(members)):
        raise ConfigError(f"num_members must be a whole number of at least 1, not {members!r}")

    def given(key: Key) -> PyTree:
        start = _pair(env.reset(key))[1]
        warn_of_casts(env.observation_space, start.observation)
        mask = masks.given_or_observed(start.action_mask, start.observation)
        found.append(masks.with_joints(env.action_space, mask, (members,) if members else ()))
        return tuple(None if field is None else () for field in (mask, start.deciding))

    found: list[Space] = []
    mask, deciding = jax.eval_shape(given, jax.random.key(0))
    return Spec(
        observation_space=env.observation_space,
        action_space=found[0],
        members=members and int(members),
        own_clocks=deciding is not None,
        masked=mask is not None,
        max_episode_steps=env.steps if isinstance(env, TimeLimit) else None,
        reward_at=reward_at or declared(env).reward_at,
        critic_only=critic_only,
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
    names = "observation", "action_mask", "present", "deciding"
    return {name: getattr(timestep, name) for name in names}


class Stepwise:
    """A driver that gives the very episodes of the compiled one that it wraps."""

    compiled = False

    def __init__(self, driver: JaxDriver) -> None:
        self.spec, self.num_envs, self.parameters = driver.spec, driver.num_envs, driver.parameters
        self._driver, self._pool = driver, None

        def step(parameters: EnvParameters, pool: Reset | None, *arguments: PyTree) -> PyTree:
            own = driver.using(parameters)
            own.pool = pool
            return own.receive(own.send(*arguments))

        self._step = jax.jit(step)
        self._draw = jax.jit(lambda parameters, key: driver.using(parameters).for_rollout(key).pool)

    def using(self, parameters: EnvParameters) -> Self:
        other = copy.copy(self)
        other.parameters = parameters
        return other

    def for_rollout(self, key: Key) -> Self:
        other = copy.copy(self)
        other._pool = self._draw(self.parameters, key)
        return other

    def reset(self, key: Key) -> tuple[EnvState, TimeStep]:
        return self._driver.using(self.parameters).reset(key)

    def noise(self, step_keys: Key, reset_keys: Key) -> Noise:
        return self._driver.using(self.parameters).noise(step_keys, reset_keys)

    def send(self, state: EnvState, action: Action, noise: Noise) -> PyTree:
        return self._step(self.parameters, self._pool, state, action, noise)

    def receive(self, pending: PyTree) -> tuple[EnvState, TimeStep, TimeStep]:
        return pending

    def scan(self, step: Callable, carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        return python_scan(step, carry, inputs)

    def render(self, state: EnvState) -> Numbers:
        return self._driver.render(state)

    def close(self) -> None:
        self._driver.close()
