"""What decides an agent's shape besides its spaces, and what its actor may not see."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from gymnasium import Space
from gymnasium.spaces import Dict

from jaxgae.core.errors import ConfigError, nearest
from jaxgae.core.types import Numbers, Observation


@dataclasses.dataclass(frozen=True)
class Conventions:
    """How observations and actions are encoded. A stored policy keeps those that it learned with.

    Attributes:
        padded_choices: As features, each discrete entry is as wide as the widest.
        unit_free: Normalisation adds no constant to a variance, and leaves out outliers.
        inside_bounds: A half-bounded action starts inside its range, and a whole one is exact.
        reward_unit, duration_unit: A reward or duration that is an input counts in these.
    """

    padded_choices: bool = False
    unit_free: bool = True
    inside_bounds: bool = True
    reward_unit: float = 1.0
    duration_unit: float = 1.0


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The `[network]` section, and what the environment and the algorithm add to it."""

    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    precision: str = "auto"
    shared: bool = False
    critic_only: tuple[str, ...] = ()
    channels: tuple[int, ...] = (16, 32, 32)
    # For each leaf of the observation, "channels_last", "channels_first" or "flat".
    images: tuple[str, ...] = ()
    # The leaves of the observation that are encoded as counts, by dotted path.
    counts: tuple[str, ...] = ()
    # For each set, its leaves by dotted path.
    sets: tuple[tuple[str, ...], ...] = ()
    # The set whose rows are the action's first choices, and how many choices follow them.
    choose_from: int | None = None
    other_choices: int = 0
    set_hidden: tuple[int, ...] = (32, 32)
    set_attention: int = 0
    message_steps: int = 2
    memory: str = "none"
    memory_size: int = 64
    previous: tuple[str, ...] = ()
    squash: bool = False
    initial_std: float = 1.0
    normalize_observations: bool = True
    compress: bool = False
    masked: bool = False
    members: int | None = None
    own_clocks: bool = False
    # "own" values each member's view; "central" the team; "counterfactual" adds POCA's baseline.
    critic: Literal["own", "central", "counterfactual"] = "own"
    attention_size: int = 64
    attention_heads: int = 4
    # Only its sampled actions keep the limits that it was trained under.
    constrained: bool = False
    conventions: Conventions = Conventions()

    @property
    def member_shape(self) -> tuple[int, ...]:
        return () if self.members is None else (self.members,)

    @property
    def towers(self) -> tuple[str, ...]:
        return ("shared",) if self.shared else ("actor", "critic")


def actor_space(space: Space, architecture: Architecture) -> Space:
    """Return what the actor needs of the observation, or say why it cannot be split so."""
    if not (keys := architecture.critic_only):
        return space
    if not isinstance(space, Dict):
        raise ConfigError(f"network.critic_only needs a Dict observation, but this one is {space}")
    if unknown := [key for key in keys if key not in space.spaces]:
        known = list(map(str, space.spaces))
        raise ConfigError(
            f"network.critic_only names {unknown[0]!r}{nearest(unknown[0], known)}, but the "
            f"observation's keys are {known}"
        )
    if architecture.shared:
        raise ConfigError(
            f"network.shared would show the actor {list(keys)}, which only the critic may see: "
            "turn it off, or set network.critic_only = []"
        )
    if not (rest := {key: part for key, part in space.items() if key not in keys}):
        raise ConfigError("network.critic_only leaves the actor nothing to see")
    return Dict(rest)


def without_parts(
    observation: Observation,
    keys: Sequence[str],
    blank: Callable[[jax.Array], Numbers] = jnp.zeros_like,
) -> Observation:
    """Blank the parts under `keys`. With zeros, a user's module still finds every key."""
    if not keys:
        return observation
    return {**observation, **{key: jax.tree.map(blank, observation[key]) for key in keys}}
