"""From the `[env]` section to a batch of environments."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from jaxgae.config.loading import nearest
from jaxgae.config.schema import EnvSection
from jaxgae.envs import ChosenHold, RandomHold
from jaxgae.envs.batched import BatchedEnv, Environments
from jaxgae.envs.registry import BUILT_IN
from jaxgae.envs.time_limit import with_time_limit
from jaxgae.errors import ConfigError

_ENV_ATTRIBUTES = ("observation_space", "action_space", "reset", "step")


def make_envs(section: EnvSection, env: Any, num_envs: int) -> Environments:
    """Batch `env`, or where that is None the environment that `section.id` names."""
    if env is None:
        env = _call(_factory(section.id), section.kwargs)
    elif isinstance(env, type) or (not hasattr(env, "step") and callable(env)):
        env = _call(env, section.kwargs)
    if missing := [name for name in _ENV_ATTRIBUTES if not hasattr(env, name)]:
        raise ConfigError(f"{type(env).__name__} is not an environment: it lacks {missing}")
    env = with_time_limit(env, section.max_episode_steps)
    if hold := section.hold:
        if section.reward_at:
            raise ConfigError("env.hold takes its timing from the environment: unset env.reward_at")
        wrapper = ChosenHold if hold.chosen_by == "agent" else RandomHold
        env = wrapper(env, ticks=hold.ticks, decision_cost=hold.decision_cost)
    return BatchedEnv(env, num_envs, section.reward_at)


def _factory(env_id: str | None) -> Callable[..., Any]:
    if env_id is None:
        raise ConfigError(f"env.id is required: one of {', '.join(BUILT_IN)}")
    if env_id in BUILT_IN:
        return BUILT_IN[env_id]
    kind, _, name = env_id.partition(":")
    if kind == "python":
        return _import_factory(name)
    raise ConfigError(
        f"unknown env.id {env_id!r}{nearest(env_id, BUILT_IN)}: use one of "
        f"{', '.join(BUILT_IN)}, or python:MODULE:FACTORY"
    )


def _import_factory(path: str) -> Callable[..., Any]:
    module_name, _, name = path.partition(":")
    if not (module_name and name):
        raise ConfigError(f"env.id must have the form python:MODULE:FACTORY, not python:{path}")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise ConfigError(f"env.id: cannot import {module_name}: {error}") from None
    if not callable(factory := getattr(module, name, None)):
        raise ConfigError(
            f"env.id: {module_name} has no factory {name}{nearest(name, dir(module))}"
        )
    return factory


def _call(factory: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    signature = inspect.signature(factory)
    try:
        signature.bind(**kwargs)
    except TypeError as error:
        known = ", ".join(signature.parameters) or "none"
        raise ConfigError(f"env.kwargs: {error}; the environment's parameters: {known}") from None
    try:
        return factory(**kwargs)
    except ValueError as error:
        raise ConfigError(f"env.kwargs: {error}") from error
