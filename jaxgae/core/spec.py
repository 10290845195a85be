"""What an environment of any kind has. Everything that varies with it is chosen from this."""

import dataclasses
from typing import get_args

from gymnasium import Space

from jaxgae.core.errors import ConfigError
from jaxgae.core.roster import Roster
from jaxgae.core.types import MeasureKind
from jaxgae.estimators.decay import RewardAt


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """A driver reads this once.

    Attributes:
        observation_space, action_space: For a team, one member's; see `Roster` if they differ.
        members: The size of a team, or None for one agent.
        own_clocks: A step need not be every member's decision.
        masked: The environment gives action masks.
        fillers: The row after an episode's end is spent on a reset, and so is not real.
        info: The keys of `TimeStep.info`.
        info_kinds: How those add up that the environment knows to be no plain amounts.
        max_episode_steps: The time limit, if one is known.
        reward_at: When in a step its reward is paid.
        critic_only: The keys of the observation that the environment keeps from the actor.
        roster: A team's members by name.
    """

    observation_space: Space
    action_space: Space
    members: int | None = None
    own_clocks: bool = False
    masked: bool = False
    fillers: bool = False
    info: tuple[str, ...] = ()
    info_kinds: tuple[tuple[str, MeasureKind], ...] = ()
    max_episode_steps: int | None = None
    reward_at: RewardAt = "start"
    critic_only: tuple[str, ...] = ()
    roster: Roster | None = None

    def __post_init__(self) -> None:
        if self.reward_at not in (known := get_args(RewardAt)):
            raise ConfigError(f"reward_at must be one of {known}, not {self.reward_at!r}")

    @property
    def member_shape(self) -> tuple[int, ...]:
        return () if self.members is None else (self.members,)
