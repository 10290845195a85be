"""From one simulator to a driver of several, which a factory makes or which are its copies."""

import contextlib
import copy
import dataclasses
import functools
import pickle
import random
import warnings
from collections.abc import Callable

import gymnasium
import jax
import numpy as np
from gymnasium.utils import EzPickle
from gymnasium.vector import VectorEnv

from jaxgae.adapters.simulators.driver import SEEDING_ADVICE, SimulatorDriver
from jaxgae.adapters.simulators.groups import Group, LocalGroup
from jaxgae.adapters.simulators.pettingzoo import ParallelTeam, TeamGroup, TeamKeys
from jaxgae.adapters.simulators.steps import TimeKeys
from jaxgae.adapters.simulators.vector import VectorGroup
from jaxgae.adapters.simulators.workers import WorkerGroup
from jaxgae.adapters.simulators.wrappers import with_padding
from jaxgae.core import masks
from jaxgae.core.errors import ConfigError, TrainingError
from jaxgae.core.padding import Limits
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import EnvSource
from jaxgae.envs.driver import Sharing
from jaxgae.estimators.decay import RewardAt

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_TRIAL_STEPS = 16

Factory = Callable[[], gymnasium.Env]


@dataclasses.dataclass(frozen=True)
class Options:
    """What the `[env]` section says of simulators. Unless `exactly`, `num_envs` may be lowered."""

    num_envs: int
    exactly: bool
    workers: int
    sharing: Sharing
    time: TimeKeys
    reward_at: RewardAt | None
    max_episode_steps: int | None
    limits: Limits
    group_reward_key: str | None
    deciding_key: str | None


def from_gymnasium(env: gymnasium.Env, make: Factory | None, options: Options) -> SimulatorDriver:
    """`make` is the factory that made `env`. Without one, `env` is the caller's, and is copied."""
    return _from_single(env, env.unwrapped, make, options, LocalGroup)


def from_pettingzoo(env: EnvSource, make: Callable | None, options: Options) -> SimulatorDriver:
    keys = TeamKeys(options.time, options.group_reward_key, options.deciding_key, options.limits)
    make_team = (lambda: ParallelTeam(make(), keys)) if make else None
    return _from_single(ParallelTeam(env, keys), env.unwrapped, make_team, options, TeamGroup)


def from_vector(env: VectorEnv, make: Callable | None, options: Options) -> SimulatorDriver:
    unused = [env]

    def make_group() -> Group:
        if unused:
            return VectorGroup(unused.pop(), options.time, borrowed=make is None)
        if make is None:
            raise ConfigError(
                "each seed needs its own vector environment, and so does eval.every: pass a factory"
            )
        return VectorGroup(make(), options.time, borrowed=False)

    return SimulatorDriver(make_group, env.num_envs, options.reward_at, sharing=options.sharing)


def _from_single(
    env: gymnasium.Env,
    bare: EnvSource,
    make: Factory | None,
    options: Options,
    local_group: type[LocalGroup],
) -> SimulatorDriver:
    # Workers get these, and so need not import what the other options come from.
    keys, limits, steps = options.time, options.limits, options.max_episode_steps
    num_envs, workers = options.sharing.each(options.num_envs), options.workers
    borrowed = None if make else env
    make, unused = make or _copier(env), [env]
    if not (options.exactly or workers):
        unused = [*_up_to(num_envs - 1, make), env]
        num_envs = len(unused)

    def limited(env: gymnasium.Env) -> gymnasium.Env:
        env = with_padding(env, limits)
        return gymnasium.wrappers.TimeLimit(env, steps) if steps else env

    def make_group() -> Group:
        if workers:
            in_worker = functools.partial(local_group, lambda: limited(make()), keys=keys)
            return WorkerGroup(in_worker, num_envs, workers)
        indices = range(num_envs)
        return local_group(
            lambda: limited(unused.pop() if unused else make()), indices, keys, borrowed
        )

    if workers and not borrowed:
        env.close()
    if copied := borrowed and (num_envs > 1 or workers):
        _check_copies(env, bare, lambda one: local_group(lambda: limited(one), [0], keys, one))
    original = bare if copied else None
    return SimulatorDriver(make_group, num_envs, options.reward_at, original, options.sharing)


def _copier(env: gymnasium.Env) -> Factory:
    """Return a factory of copies of `env` as it is now, which fails only if one is needed."""
    try:
        return functools.partial(copy.deepcopy, copy.deepcopy(env))
    except Exception as error:  # Copying runs the environment's own code.
        message = (
            f"cannot copy the environment ({error!r}): pass a factory, or set env.num_envs = 1"
        )

    def refuse() -> gymnasium.Env:
        raise ConfigError(message)

    return refuse


def _up_to(most: int, make: Factory) -> list[gymnasium.Env]:
    """Make as many as can be had: a simulator may hold a licence, a port or a device."""
    made: list[gymnasium.Env] = []
    try:
        while len(made) < most:
            made.append(make())
    except Exception as error:  # The first was made, so their number is the likely cause.
        warnings.warn(
            f"env.num_envs is {len(made) + 1}, as one more could not be made: {error!r}",
            stacklevel=2,
        )
    return made


def _check_copies(
    env: gymnasium.Env, bare: EnvSource, alone: Callable[[gymnasium.Env], Group]
) -> None:
    """Refuse an instance whose copies would play unlike it, or all play the same episodes.

    `bare` is what `env` wraps, and `alone` makes a group of one environment that leaves it open.
    """
    name = type(bare).__name__
    if rebuilt := isinstance(bare, EzPickle):
        warnings.warn(
            f"copies of {name} are rebuilt from its constructor's arguments, without any later "
            "change to it: pass a factory instead",
            stacklevel=2,
        )
    copied: dict[int, object] = {}
    try:
        spare = copy.deepcopy(env, copied)
    except Exception:  # Making the real copies says why.
        return
    generators = [each for each in copied.values() if isinstance(each, _GENERATORS)]
    # The trial's actions need not suit the simulator, and a real run reports any true fault.
    with contextlib.suppress(TrainingError), warnings.catch_warnings(action="ignore"):
        if rebuilt:
            with contextlib.closing(spare):
                first, again, other = (_play(alone(each)) for each in (env, env, spare))
            if _same(first, again) and not _same(first, other):
                raise ConfigError(
                    f"{name} was changed after it was made, but its copies are rebuilt from its "
                    "constructor's arguments: pass a function that makes one and changes it"
                )
        elif generators:
            first, states = _play(alone(spare)), pickle.dumps(generators)
            if not _same(first, _play(alone(spare))) and pickle.dumps(generators) != states:
                raise ConfigError(
                    f"{name} draws from a generator that the seed of reset does not reach, so its "
                    f"copies would all draw the same numbers: {SEEDING_ADVICE}"
                )


def _play(group: Group) -> list[TimeStep]:
    """Take the first allowed actions from a seed that is always the same."""
    with contextlib.closing(SimulatorDriver(lambda: group, 1, None)) as driver:
        spec, seen = driver.spec, [driver.reset(jax.random.key(0))[1]]
        for _ in range(_TRIAL_STEPS):
            shape = 1, *spec.member_shape
            action = masks.first_allowed(spec.action_space, seen[-1].action_mask, shape)
            seen += driver.receive(driver.send(None, action, None))[1:]
    return seen


def _same(first: list[TimeStep], second: list[TimeStep]) -> bool:
    return jax.tree.all(
        jax.tree.map(functools.partial(np.array_equal, equal_nan=True), first, second)
    )
