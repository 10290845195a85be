"""From the `[env]` section, or from a user's object, to a driver."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.vector import VectorEnv

from jaxgae.adapters.simulators.driver import SimulatorDriver
from jaxgae.adapters.simulators.factory import Options, from_gymnasium, from_pettingzoo, from_vector
from jaxgae.adapters.simulators.groups import make_registered
from jaxgae.adapters.simulators.steps import TimeKeys
from jaxgae.adapters.suites import envpool
from jaxgae.adapters.suites import registry as suites
from jaxgae.adapters.suites.registry import adapted
from jaxgae.config.schema import EnvSection
from jaxgae.core import names
from jaxgae.core.errors import ConfigError, nearest, require
from jaxgae.core.padding import Limits
from jaxgae.core.spec import Spec
from jaxgae.core.types import EnvSource
from jaxgae.envs import ChosenHold, RandomHold
from jaxgae.envs.driver import ALONE, Driver, Sharing
from jaxgae.envs.jax_driver import JaxDriver
from jaxgae.envs.members import stacker
from jaxgae.envs.protocol import Env, check_protocol, declared
from jaxgae.envs.wrappers import Timed, with_time_limit
from jaxgae.problems import BUILT_IN
from jaxgae.training import machines
from jaxgae.training.machines import AmongMachines

_FORMS = (
    f"{', '.join(BUILT_IN)}, gymnasium:ID, {', '.join(f'{name}:ID' for name in suites.SUITES)}, "
    "pettingzoo:MODULE or python:MODULE:FACTORY"
)
# Beyond this, more copies of a simulator add little speed and take as much memory again.
_MOST_SIMULATORS = 16


def find_factory(env_id: str | None) -> Callable[..., EnvSource]:
    if env_id is None:
        raise ConfigError(f"env.id is required: one of {_FORMS}")
    if env_id in BUILT_IN:
        return BUILT_IN[env_id]
    kind, _, name = env_id.partition(":")
    if kind == "python":
        return _import_factory(name)
    if kind == "gymnasium":
        return functools.partial(make_registered, name)
    if kind in suites.SUITES:
        return functools.partial(suites.make, kind, name)
    if kind == "pettingzoo":
        require("pettingzoo", "pettingzoo")
        return _import_factory(f"{name}:parallel_env")
    hint = nearest(env_id, [*BUILT_IN])
    if env_id in gymnasium.registry:
        hint = f" (did you mean gymnasium:{env_id}?)"
    raise ConfigError(f"unknown env.id {env_id!r}{hint}: use one of {_FORMS}")


def call_factory(factory: Callable[..., EnvSource], kwargs: dict[str, Any]) -> EnvSource:
    signature = inspect.signature(factory)
    try:
        signature.bind(**kwargs)
    except TypeError as error:
        if {"sim", "agent", "rng"} <= signature.parameters.keys():
            raise ConfigError("a SimPy model must go through jaxgae.envs.from_simpy") from None
        known = ", ".join(signature.parameters) or "none"
        raise ConfigError(f"env.kwargs: {error}; the environment's parameters: {known}") from None
    try:
        return factory(**kwargs)
    except TypeError as error:
        # One that takes any keyword has passed this on.
        if any(f"unexpected keyword argument {key!r}" in str(error) for key in kwargs):
            raise ConfigError(f"env.kwargs: {error}") from error
        raise
    except ValueError as error:
        # Where the fault may lie in a user's own code, they need its traceback.
        if factory in BUILT_IN.values():
            raise ConfigError(f"env.kwargs: {error}") from error
        raise


def import_named(path: str, key: str) -> Any:
    """Import python:MODULE:NAME, from the working directory too. `key` is for messages."""
    module_name, _, name = path.removeprefix("python:").partition(":")
    if not (module_name and name):
        raise ConfigError(f"{key} must have the form python:MODULE:NAME, not {path}")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise ConfigError(f"{key}: cannot import {module_name}: {error}") from None
    if not hasattr(module, name):
        raise ConfigError(f"{key}: {module_name} has no {name}{nearest(name, dir(module))}")
    return getattr(module, name)


def _import_factory(path: str) -> Callable[..., EnvSource]:
    if not callable(factory := import_named(f"python:{path}", "env.id")):
        raise ConfigError(f"env.id: {path} is no class or function that makes an environment")
    return factory


def make_driver(
    section: EnvSection, env: EnvSource, sharing: Sharing = ALONE, most_envs: int = 4
) -> Driver:
    """Batch `env`, or where that is None the environment that `section.id` names.

    Unless the section says how many, there are `most_envs`, or fewer of a simulator.
    """
    with contextlib.ExitStack() as on_failure:
        driver = _batched(section, env, sharing, most_envs)
        on_failure.callback(driver.close)
        driver.spec = _with_names(driver.spec, section)
        on_failure.pop_all()
    return driver


def _with_names(spec: Spec, section: EnvSection) -> Spec:
    actions, hold = section.action_names, section.hold
    if hold and hold.chosen_by == "agent" and isinstance(actions, list | tuple):
        actions = {**spec.names.action, "action": actions}
    given = names.Names(
        names.checked(spec.observation_space, section.observation_names, "observation"),
        names.checked(spec.action_space, actions, "action"),
    )
    return dataclasses.replace(spec, names=given.otherwise(spec.names))


def _batched(section: EnvSection, env: EnvSource, sharing: Sharing, most_envs: int) -> Driver:
    if env is None or isinstance(env, str):
        env = find_factory(env or section.id)
    make = None
    if is_factory(env):
        # Workers get `make`, so it must not lead them to import this module.
        make, env = functools.partial(env, **section.kwargs), call_factory(env, section.kwargs)
    else:
        _refuse_unused_kwargs(section.kwargs, env)
    if hasattr(env, "possible_agents") or isinstance(env, gymnasium.Env):
        most_envs = max(min(most_envs, _MOST_SIMULATORS), section.workers)
    if not (exactly := "num_envs" in section.model_fields_set):
        section = section.model_copy(update={"num_envs": most_envs})
    options = _options(section, sharing, exactly)
    if hasattr(env, "possible_agents"):
        _refuse(section, "a PettingZoo environment", "hold", "reset_pool")
        suites.refuse_longer(env.unwrapped, "max_cycles", section.max_episode_steps)
        return from_pettingzoo(env, make, options)
    _refuse(section, "any but a PettingZoo environment", "group_reward_key", "deciding_key")
    if envpool.is_pool(env):
        return _from_envpool(section, env, options)
    if isinstance(env, VectorEnv):
        refused = "hold", "reset_pool", "workers", "max_episode_steps"
        _refuse(section, "a ready-made vector environment", *refused)
        return from_vector(env, make, options)
    if isinstance(env, gymnasium.Env):
        _refuse(section, "a Gymnasium environment", "hold", "reset_pool")
        return from_gymnasium(env, make, options)
    return _from_jax(section, adapted(env, section.max_episode_steps))


def make_shared_driver(section: EnvSection, env: EnvSource, most_envs: int) -> Driver:
    """Return a driver for training, where each machine of the run steps its own simulators."""
    sharing = AmongMachines() if machines.several() else ALONE
    with contextlib.ExitStack() as on_failure:
        with sharing.together():
            driver = make_driver(section, env, sharing, most_envs)
            on_failure.callback(driver.close)
        spec, size = driver.spec, driver.num_envs // sharing.machines
        shown = f"{size} of {spec.observation_space} and {spec.action_space}"
        first, *others = sharing.told(shown + ", with masks" * spec.masked)
        if unlike := [other for other in others if other != first]:
            raise ConfigError(f"the machines' environments differ: {first}, but {unlike[0]}")
        on_failure.pop_all()
    return driver


def make_rendering_driver(section: EnvSection, env: EnvSource) -> Driver:
    """Return one environment in this process, with a factory asked for frames if it can be."""
    section = section.model_copy(update={"num_envs": 1, "workers": 0})
    driver = make_driver(section, env)
    factory = find_factory(env or section.id) if env is None or isinstance(env, str) else env
    if driver.compiled or not is_factory(factory) or not _takes(factory, "render_mode"):
        return driver
    driver.close()
    kwargs = {**section.kwargs, "render_mode": "rgb_array"}
    return make_driver(section.model_copy(update={"kwargs": kwargs}), factory)


def is_factory(env: EnvSource) -> bool:
    return isinstance(env, type) or (callable(env) and not hasattr(env, "step"))


def _refuse_unused_kwargs(kwargs: dict[str, Any], env: EnvSource) -> None:
    """An instance may have been made from them, and then has them as attributes."""
    for key, value in kwargs.items():
        pair = value, getattr(env, key, None)
        given, held = ([n for x in jax.tree.leaves(own) for n in np.ravel(x)] for own in pair)
        if given != held:
            raise ConfigError(
                f"env.kwargs.{key} cannot reach an environment that is made already: pass its "
                "class or a factory as env=, or remove env.kwargs"
            )


def _takes(factory: Callable, name: str) -> bool:
    parameters = inspect.signature(factory).parameters
    return name in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


def _from_jax(section: EnvSection, env: EnvSource) -> JaxDriver:
    check_protocol(env)
    _refuse(section, "a JAX environment", "clock_key", "workers", *Limits._fields)
    stacked = stacker(env)
    if declared(stacked(env)).num_members:
        _refuse(section, "a team, whose members hold actions by not deciding", "hold")
    if hold := section.hold:
        _refuse(section, "held actions, which keep the environment's own timing", "reward_at")

    def wrap(env: Env) -> Env:
        env = Timed(stacked(env), section.duration, section.duration_key)
        env = with_time_limit(env, section.max_episode_steps)
        if hold is None:
            return env
        wrapper = ChosenHold if hold.chosen_by == "agent" else RandomHold
        return wrapper(env, ticks=hold.ticks, decision_cost=hold.decision_cost)

    return JaxDriver(env, section.num_envs, section.reward_at, wrap, section.reset_pool)


def _from_envpool(section: EnvSection, pool: EnvSource, options: Options) -> SimulatorDriver:
    _refuse(section, "EnvPool, which steps in threads of its own", "hold", "reset_pool", "workers")
    # A pool of one is EnvPool's default, and so is nobody's choice.
    keeps_size = not options.exactly and getattr(pool, "num_envs", 1) > 1
    size = None if keeps_size else options.sharing.each(section.num_envs)
    make = functools.partial(envpool.adapt, pool, size, section.max_episode_steps)
    return from_vector(make(), make, options)


def _options(section: EnvSection, sharing: Sharing, exactly: bool) -> Options:
    return Options(
        num_envs=section.num_envs,
        exactly=exactly,
        workers=section.workers,
        sharing=sharing,
        time=TimeKeys(section.duration_key, section.clock_key, section.duration),
        reward_at=section.reward_at,
        max_episode_steps=section.max_episode_steps,
        limits=Limits(section.max_items, section.max_edges),
        group_reward_key=section.group_reward_key,
        deciding_key=section.deciding_key,
    )


def _refuse(section: EnvSection, subject: str, *keys: str) -> None:
    for key in keys:
        if getattr(section, key):
            raise ConfigError(f"env.{key} does not apply to {subject}")
