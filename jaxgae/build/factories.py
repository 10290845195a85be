"""From `env.id` and `env.kwargs` to a function that makes one environment."""

import dataclasses
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import gymnasium

from jaxgae.config.loading import nearest
from jaxgae.envs.registry import BUILT_IN
from jaxgae.errors import ConfigError, require

_FORMS = (
    f"{', '.join(BUILT_IN)}, gymnasium:ID, gymnax:ID, pettingzoo:MODULE or python:MODULE:FACTORY"
)


def find_factory(env_id: str | None) -> Callable[..., Any]:
    if env_id is None:
        raise ConfigError(f"env.id is required: one of {_FORMS}")
    if env_id in BUILT_IN:
        return BUILT_IN[env_id]
    kind, _, name = env_id.partition(":")
    if kind == "python":
        return _import_factory(name)
    if kind == "gymnasium":
        # The spec travels to workers, which know nothing of what this process has registered.
        return functools.partial(_make_gymnasium, gymnasium.registry.get(name, name))
    if kind == "gymnax":
        return functools.partial(_make_gymnax, name)
    if kind == "pettingzoo":
        require("pettingzoo", "pettingzoo")
        return _import_factory(f"{name}:parallel_env")
    hint = nearest(env_id, [*BUILT_IN])
    if env_id in gymnasium.registry:
        hint = f" (did you mean gymnasium:{env_id}?)"
    raise ConfigError(f"unknown env.id {env_id!r}{hint}: use one of {_FORMS}")


def call_factory(factory: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    signature = inspect.signature(factory)
    try:
        signature.bind(**kwargs)
    except TypeError as error:
        known = ", ".join(signature.parameters) or "none"
        raise ConfigError(f"env.kwargs: {error}; the environment's parameters: {known}") from None
    try:
        return factory(**kwargs)
    except ValueError as error:
        # Where the fault may lie in a user's own code, they need its traceback.
        if factory in BUILT_IN.values():
            raise ConfigError(f"env.kwargs: {error}") from error
        raise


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
        hint = nearest(name, dir(module))
        raise ConfigError(f"env.id: {module_name} has no factory {name}{hint}")
    return factory


def _make_gymnasium(spec: Any, /, **kwargs: Any) -> gymnasium.Env:
    try:
        # Gymnasium's checker would hide which environment and step went wrong.
        return gymnasium.make(spec, **{"disable_env_checker": True, **kwargs})
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise ConfigError(f"Gymnasium cannot make {getattr(spec, 'id', spec)}: {error}") from error


def _make_gymnax(name: str, /, **kwargs: Any) -> Any:
    gymnax = require("gymnax", "gymnax")
    if name not in gymnax.registered_envs:
        raise ConfigError(f"gymnax has no {name!r}{nearest(name, gymnax.registered_envs)}")
    fields = {field.name for field in dataclasses.fields(gymnax.make(name)[1])}
    try:
        env, params = gymnax.make(name, **{k: v for k, v in kwargs.items() if k not in fields})
    except TypeError as error:
        raise ConfigError(f"env.kwargs: {error}") from None
    return env, params.replace(**{k: v for k, v in kwargs.items() if k in fields})
