"""What a JAX environment must provide, and reading what it may."""

from typing import NamedTuple, Protocol

import gymnasium

from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Action, EnvState, Key, Numbers
from jaxgae.estimators.decay import RewardAt


class Env(Protocol):
    """One environment instance: pure functions, no batch axis and no automatic reset.

    Further attributes are read where they exist:

    - `max_episode_steps`: episodes are truncated after this many steps (default: no limit).
    - `reward_at`: `"start"` (the default), `"end"` or `"spread"`: when in a step it pays.
    - `num_members`: makes it a team's environment. The spaces are then those of one member.
    - `observation_spaces`, `action_spaces`: a team's spaces by member, in place of those three.
    - `member_roles`: members share a policy only if they have the same role.
    - `critic_only`: keys of a Dict observation that the actor never sees, unless the config says.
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


class Declared(NamedTuple):
    """The optional attributes of an `Env`, with what their absence means."""

    max_episode_steps: int | None = None
    reward_at: RewardAt = "start"
    num_members: int | None = None
    critic_only: tuple[str, ...] = ()
    reset_pool: int = 0


def declared(env: Env) -> Declared:
    return Declared._make(getattr(env, *entry) for entry in Declared._field_defaults.items())


def render(env: Env, state: EnvState) -> Numbers:
    return env.render(state) if hasattr(env, "render") else None
