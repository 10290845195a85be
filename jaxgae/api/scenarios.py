"""Scenarios: one environment, with other values for some of its arguments."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import gymnasium
import jax
import numpy as np

from jaxgae.adapters.suites.registry import adapted
from jaxgae.api.environments import find_factory, is_factory
from jaxgae.config import Config
from jaxgae.config.sources import updated
from jaxgae.core.errors import ConfigError, TrainingError, nearest
from jaxgae.core.types import EnvSource

# By name, the arguments that differ from the environment as it is given.
Scenarios: TypeAlias = Mapping[str, Mapping[str, Any]]

_PREFIX = "env.kwargs."
# Where a wrapper keeps its environment, and a suite's adapter its parameters.
_INNER = "params", "env"


class Scenario(NamedTuple):
    """Without a name, it is the only one."""

    config: Config
    env: EnvSource
    name: str | None = None


def scenarios_of(given: Scenarios | None, config: Config, env: EnvSource) -> list[Scenario]:
    if given is None:
        return [Scenario(config, env)]
    each = given.values() if isinstance(given, Mapping) else ()
    if not (each and all(isinstance(arguments, Mapping) for arguments in each)):
        raise ConfigError(
            "scenarios needs the environment's arguments by name, such as "
            f'{{"usual": {{}}, "busy": {{"demand": 1.2}}}}, not {given!r}'
        )
    found = []
    for name, arguments in given.items():
        changes = {str(key).removeprefix(_PREFIX): value for key, value in arguments.items()}
        with blaming(str(name)):
            found.append(Scenario(*_changed(config, env, changes), str(name)))
    return found


@contextlib.contextmanager
def blaming(scenario: str | None) -> Iterator[None]:
    """Say in which scenario something went wrong."""
    try:
        yield
    except Exception as error:
        if scenario is not None and isinstance(error, ConfigError | TrainingError):
            error.args = (f"in the scenario {scenario!r}, {error}",)
        elif scenario is not None:
            error.add_note(f"in the scenario {scenario!r}")
        raise


def _changed(config: Config, env: EnvSource, changes: dict[str, Any]) -> tuple[Config, EnvSource]:
    if not changes:
        return config, env
    kwargs = config.env.kwargs
    factory = find_factory(env or config.env.id) if env is None or isinstance(env, str) else env
    if is_factory(factory):
        usual = {name: x.default for name, x in inspect.signature(factory).parameters.items()}
        values = {_PREFIX + key: _like((usual | kwargs).get(key), x) for key, x in changes.items()}
        return Config.load(config, values), env
    is_simulator = isinstance(env, gymnasium.Env) or hasattr(env, "possible_agents")
    if is_simulator or not _fields(env := adapted(env, config.env.max_episode_steps)):
        raise ConfigError(
            f"{min(changes)} cannot reach an environment that is made already: pass as env= its "
            f"class, or a function that takes {min(changes)} and makes one"
        )
    rest = {key: value for key, value in kwargs.items() if key not in changes}
    return updated(config, {"env.kwargs": rest}), _replaced(env, changes)


def _fields(node: object) -> list[str]:
    kind = type(node)
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return [field.name for field in fields if field.init]


def _replaced(node: Any, changes: dict[str, Any]) -> Any:
    """Return a copy of a dataclass. A dotted key, or one that it lacks, goes on to one within."""
    fields, values = _fields(node), dict[str, Any]()
    inside = [name for name in fields if _fields(getattr(node, name))]
    wrapped = next((name for name in _INNER if name in inside), None)
    passed: dict[str, dict[str, Any]] = {}
    for key, value in changes.items():
        outer, _, rest = key.partition(".")
        if key in fields:
            values[key] = _like(getattr(node, key), value)
        elif outer in inside:
            passed.setdefault(outer, {})[rest] = value
        elif wrapped:
            passed.setdefault(wrapped, {})[key] = value
        else:
            raise ConfigError(
                f"{type(node).__name__} has no parameter {key!r}{nearest(key, fields)}: its "
                f"parameters are {', '.join(fields)}"
            )
    values |= {name: _replaced(getattr(node, name), own) for name, own in passed.items()}
    try:
        # A class's own method knows which parameters follow from others.
        return getattr(type(node), "replace", dataclasses.replace)(node, **values)
    except ValueError as error:
        raise ConfigError(str(error)) from error


def _like(usual: object, value: Any) -> Any:
    """A 2 in place of 1.5, or a list in place of an array, would need a program of its own."""
    if isinstance(usual, float) and type(value) is int:
        return float(value)
    is_array = isinstance(usual, np.ndarray | jax.Array) and usual.dtype.kind == "f"
    with contextlib.suppress(TypeError, ValueError):  # The environment says what is wrong.
        if is_array and isinstance(value, int | float | list | tuple):
            return (jax.numpy if isinstance(usual, jax.Array) else np).array(value, float)
    return value
