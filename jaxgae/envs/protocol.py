"""What a JAX environment must provide."""

from typing import Any, Protocol

import gymnasium
import jax

from jaxgae.records import PyTree, TimeStep


class Env(Protocol):
    """One environment instance: pure functions, no batch axis and no automatic reset.

    Further attributes are read where they exist:

    - `max_episode_steps`: episodes are truncated after this many steps (default: no limit).
    - `reward_at`: `"start"` (the default), `"end"` or `"spread"`: when in a step it pays.
    - `num_members`: makes it a team's environment. The spaces are then those of one member.
    - `render(state)`: returns a picture [height, width, 3] of bytes. It is never compiled.
    """

    @property
    def observation_space(self) -> gymnasium.Space: ...

    @property
    def action_space(self) -> gymnasium.Space: ...

    def reset(self, key: jax.Array) -> tuple[PyTree, TimeStep]:
        """Return the first state and its observation."""
        ...

    def step(self, key: jax.Array, state: PyTree, action: PyTree) -> tuple[PyTree, TimeStep]:
        """Return the next state, and the reward, duration and observation of the step."""
        ...


def render(env: Env, state: PyTree) -> Any:
    return env.render(state) if hasattr(env, "render") else None
