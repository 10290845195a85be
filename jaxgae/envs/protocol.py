"""What a JAX environment must provide and what it may, and saying what an object lacks."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import gymnasium
from gymnasium import Space

from jaxgae.core.errors import ConfigError
from jaxgae.core.names import Names
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Action, EnvSource, EnvState, Key, MeasureKind, Numbers
from jaxgae.estimators.decay import RewardAt

_SPACES = "observation_space", "action_space"
_METHODS = {"reset": ("key",), "step": ("key", "state", "action")}
_ADVICE = (
    "jaxgae takes environments of Gymnasium, PettingZoo, brax, Craftax, EnvPool, gymnax, JaxMARL, "
    "Jumanji and MuJoCo Playground, and docs/suites.md shows how to adapt any other in a few lines"
)


class Env(Protocol):
    """One environment instance: pure functions, no batch axis and no automatic reset.

    Further attributes are read where they exist:

    - `max_episode_steps`: episodes are truncated after this many steps (default: no limit).
    - `reward_at`: `"start"` (the default), `"end"` or `"spread"`: when in a step it pays.
    - `num_members`: makes it a team's environment. The spaces are then those of one member.
    - `observation_spaces`, `action_spaces`: a team's spaces by member, in place of those three.
    - `member_roles`: members share a policy only if they have the same role.
    - `critic_only`: keys of a Dict observation that the actor never sees, unless the config says.
    - `info_kinds`: by key of `info`, the kind of figure that a limit takes it for.
    - `observation_names`, `action_names`: as in the config, which overrides them.
    - `reset_pool`: each rollout draws this many starts, and restarts its episodes from those.
    - `render(state)`: returns a picture [height, width, 3] of bytes. It is never compiled.

    >>> import gymnasium, jaxgae
    >>> class Wait:
    ...     observation_space = action_space = gymnasium.spaces.Discrete(2)
    ...
    ...     def reset(self, key):
    ...         return (), jaxgae.TimeStep(observation=0)
    ...
    ...     def step(self, key, state, action):
    ...         return (), jaxgae.TimeStep(observation=0, reward=1, duration=1 + action)
    >>> jaxgae.make_algorithm(env=Wait()).steps_per_iteration
    8192
    """

    @property
    def observation_space(self) -> gymnasium.Space: ...

    @property
    def action_space(self) -> gymnasium.Space: ...

    def reset(self, key: Key) -> tuple[EnvState, TimeStep]:
        """Return the first state and its observation."""
        ...

    def step(self, key: Key, state: EnvState, action: Action) -> tuple[EnvState, TimeStep]:
        """Return the next state, and the reward, duration and observation of the step."""
        ...


@dataclasses.dataclass(frozen=True)
class Wrapper:
    """Has whatever `env` has, unless a subclass says otherwise."""

    env: EnvSource

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "env"), name)


class Declared(NamedTuple):
    """The optional attributes of an `Env`, with what their absence means."""

    max_episode_steps: int | None = None
    reward_at: RewardAt = "start"
    num_members: int | None = None
    critic_only: tuple[str, ...] = ()
    reset_pool: int = 0
    info_kinds: Mapping[str, MeasureKind] = {}


def declared(env: Env) -> Declared:
    return Declared._make(getattr(env, *entry) for entry in Declared._field_defaults.items())


def names_of(env: Env) -> Names:
    """A wrapper or a subclass may have changed a space, and then the names of that are dropped."""
    given = (getattr(env, f"{whole}_names", None) for whole in ("observation", "action"))
    return Names.fitting(env.observation_space, env.action_space, *given)


def render(env: Env, state: EnvState) -> Numbers:
    return env.render(state) if hasattr(env, "render") else None


def is_by_member(env: EnvSource) -> bool:
    return hasattr(env, "observation_spaces") and not hasattr(env, "observation_space")


def check_protocol(env: EnvSource) -> None:
    """Raise unless `env` has the spaces and methods of a JAX environment."""
    name = type(env).__name__
    # Spaces by member are checked as they are read.
    faults = {space: _space_fault(env, space) for space in _SPACES if not is_by_member(env)} | {
        f"{method}({', '.join(arguments)})": _method_fault(env, method, arguments)
        for method, arguments in _METHODS.items()
    }
    if _is_like_gymnasium(env):
        raise ConfigError(f"{name} must be a subclass of gymnasium.Env")
    if any(faults.values()):
        found = ", ".join(part for part, fault in faults.items() if not fault) or "nothing"
        missing = "; ".join(fault for fault in faults.values() if fault)
        raise ConfigError(
            f"{name} is not an environment. Recognised: {found}. But {missing}. {_ADVICE}"
        )


def _is_like_gymnasium(env: EnvSource) -> bool:
    if not callable(reset := getattr(env, "reset", None)):
        return False
    parameters = inspect.signature(reset).parameters
    # A pure environment may call its key a seed, but its step needs the state too.
    stateful = _method_fault(env, "step", ("action",)) is None
    return stateful and "key" not in parameters and "seed" in parameters


def _space_fault(env: EnvSource, name: str) -> str | None:
    if not hasattr(env, name):
        return f"it lacks {name}"
    if isinstance(space := getattr(env, name), Space):
        return None
    kind = (
        "method" if inspect.ismethod(space) else f"{type(space).__module__}.{type(space).__name__}"
    )
    return f"its {name} is a {kind}, not a space of Gymnasium"


def _method_fault(env: EnvSource, name: str, arguments: tuple[str, ...]) -> str | None:
    wanted = f"({', '.join(arguments)})"
    if not callable(method := getattr(env, name, None)):
        return f"it lacks {name}{wanted}"
    signature = inspect.signature(method)
    names = tuple(signature.parameters)
    fault = f"its {name} takes ({', '.join(names)}), not {wanted}"
    try:
        signature.bind(*arguments)
    except TypeError:
        return fault
    return fault if names != arguments and sorted(names) == sorted(arguments) else None
