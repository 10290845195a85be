"""From one simulator to a driver of several, which a factory makes or which are its copies."""

import contextlib
import copy
import dataclasses
import functools
import pickle
import warnings
from collections.abc import Callable, Iterator

import gymnasium
import jax
from gymnasium.utils import EzPickle
from gymnasium.vector import VectorEnv

from jaxgae.adapters.simulators.driver import SEEDING_ADVICE, SimulatorDriver
from jaxgae.adapters.simulators.groups import Group, LocalGroup
from jaxgae.adapters.simulators.pettingzoo import ParallelTeam, TeamGroup, TeamKeys
from jaxgae.adapters.simulators.steps import TimeKeys
from jaxgae.adapters.simulators.vector import VectorGroup
from jaxgae.adapters.simulators.workers import WorkerGroup
from jaxgae.adapters.simulators.wrappers import Contents, Limited, layers, with_padding
from jaxgae.core import masks
from jaxgae.core.errors import ConfigError
from jaxgae.core.padding import Limits
from jaxgae.core.records import are_equal
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import EnvSource
from jaxgae.envs.driver import Sharing
from jaxgae.estimators.decay import RewardAt

_TRIAL_STEPS = 16

Factory = Callable[[], gymnasium.Env]
# Makes a group of one environment, which leaves it open.
Alone = Callable[[gymnasium.Env], Group]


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
    return _from_single(env, make, options, LocalGroup)


def from_pettingzoo(env: EnvSource, make: Callable | None, options: Options) -> SimulatorDriver:
    keys = TeamKeys(options.time, options.group_reward_key, options.deciding_key, options.limits)
    make_team = (lambda: ParallelTeam(make(), keys)) if make else None
    return _from_single(ParallelTeam(env, keys), make_team, options, TeamGroup)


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
    make: Factory | None,
    options: Options,
    local_group: type[LocalGroup],
) -> SimulatorDriver:
    # Workers get these, and so need not import what the other options come from.
    keys, limits, steps = options.time, options.limits, options.max_episode_steps
    num_envs, workers = options.sharing.each(options.num_envs), options.workers
    borrowed, unused = None if make else env, [env]

    def limited(env: gymnasium.Env) -> gymnasium.Env:
        env = with_padding(env, limits)
        return Limited(env, steps) if steps else env

    def alone(one: gymnasium.Env) -> Group:
        return local_group(lambda: limited(one), [0], keys, one)

    make = make or _copier(env, alone, num_envs > 1 or workers > 0)
    if num_envs > 1 and _repeats_draws(env, make, alone, workers > 1):
        raise ConfigError(
            f"{type(layers(env)[-1]).__name__} draws from a generator that the seed of reset does "
            f"not reach, so all environments would draw the same numbers: {SEEDING_ADVICE}"
        )
    if not (options.exactly or workers):
        unused = [*_up_to(num_envs - 1, make), env]
        num_envs = len(unused)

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
    return SimulatorDriver(make_group, num_envs, options.reward_at, borrowed, options.sharing)


def _copier(env: gymnasium.Env, alone: Alone, needed: bool) -> Factory:
    """Return a factory of copies of `env` as it is now, which fails only if one is needed."""
    try:
        make = functools.partial(copy.deepcopy, copy.deepcopy(env))
    except Exception as error:  # Copying runs the environment's own code.
        message = (
            f"cannot copy the environment ({error!r}): pass a factory, or set env.num_envs = 1"
        )
    else:
        bare = layers(env)[-1]
        if not (isinstance(bare, EzPickle) and _differs_from_copies(env, make, alone)):
            return make
        message = (
            f"{type(bare).__name__} was changed after it was made, but its copies are rebuilt from "
            "its constructor's arguments: pass a function that makes one and changes it"
        )
        if needed:
            raise ConfigError(message)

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


@contextlib.contextmanager
def _trial() -> Iterator[None]:
    """Its actions need not suit the simulator, and a real run reports any true fault."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        yield


def _differs_from_copies(env: gymnasium.Env, make: Factory, alone: Alone) -> bool:
    """Whether it plays unlike them, or differs in an attribute that playing leaves alone."""

    def held(one: gymnasium.Env) -> dict[str, bytes]:
        return Contents(layers(one)[-1]).attributes

    with _trial(), contextlib.closing(make()) as spare, contextlib.closing(make()) as fresh:
        first, again, other = (_play(alone(each)) for each in (env, env, spare))
        given, played, unplayed = map(held, (env, spare, fresh))
        known = (key for key in given if hasattr(layers(fresh)[-1], key))
        changed = (played.get(key) == unplayed.get(key) != given[key] for key in known)
        return any(changed) or (are_equal(first, again) and not are_equal(first, other))
    return False


def _repeats_draws(env: gymnasium.Env, make: Factory, alone: Alone, apart: bool) -> bool:
    """Whether it draws from a generator that no seed reaches, and that starts alike in another.

    One that they have in common is copied only if they are `apart`, in several processes.
    """

    def generators(one: gymnasium.Env) -> list[object]:
        return [each for layer in layers(one) for each in Contents(layer).generators]

    if ours := generators(env):
        with _trial(), contextlib.closing(make()) as spare:
            both = zip(ours, generators(spare), strict=True)
            pairs = [(a, b) for a, b in both if apart or a is not b]
            if twins := [b for a, b in pairs if pickle.dumps(a) == pickle.dumps(b)]:
                first, states = _play(alone(spare)), pickle.dumps(twins)
                return not are_equal(first, _play(alone(spare))) and pickle.dumps(twins) != states
    return False


def _play(group: Group) -> list[TimeStep]:
    """Take the first allowed actions from a seed that is always the same."""
    with contextlib.closing(SimulatorDriver(lambda: group, 1, None)) as driver:
        spec, seen = driver.spec, [driver.reset(jax.random.key(0))[1]]
        for _ in range(_TRIAL_STEPS):
            shape = 1, *spec.member_shape
            action = masks.first_allowed(spec.action_space, seen[-1].action_mask, shape)
            seen += driver.receive(driver.send(None, action, None))[1:]
    return seen
