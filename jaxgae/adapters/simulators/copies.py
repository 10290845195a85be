"""Making several simulators of one, and checking that copies can stand for their original."""

import contextlib
import copy
import functools
import pickle
import random
import warnings
from collections.abc import Callable

import gymnasium
import jax
import numpy as np
from gymnasium.utils import EzPickle

from jaxgae.adapters.simulators.driver import SEEDING_ADVICE, SimulatorDriver
from jaxgae.adapters.simulators.groups import Group
from jaxgae.core import masks
from jaxgae.core.errors import ConfigError, TrainingError
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import EnvSource

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_TRIAL_STEPS = 16

Factory = Callable[[], gymnasium.Env]


def copier(env: gymnasium.Env) -> Factory:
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


def up_to(most: int, make: Factory) -> list[gymnasium.Env]:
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


def check_copies(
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
