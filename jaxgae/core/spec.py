"""What an environment of any kind has. Everything that varies with it is chosen from this."""

import dataclasses
from typing import get_args

from gymnasium import Space

from jaxgae.core.errors import ConfigError
from jaxgae.core.names import UNNAMED, Columns, Names
from jaxgae.core.roster import Roster
from jaxgae.core.types import MeasureKind, Places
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
        names: What the config, or else the environment, calls observations and actions.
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
    names: Names = UNNAMED

    def __post_init__(self) -> None:
        if self.reward_at not in (known := get_args(RewardAt)):
            raise ConfigError(f"reward_at must be one of {known}, not {self.reward_at!r}")

    @property
    def member_shape(self) -> tuple[int, ...]:
        return () if self.members is None else (self.members,)

    @property
    def observation_columns(self) -> Columns:
        return Columns(self.observation_space, self.names.observation, "observation")

    @property
    def action_columns(self) -> Columns:
        return Columns(self.action_space, self.names.action, "action")

    def of_members(self, places: Places) -> "Spec":
        """Return the spec of a team of just these members, whose spaces are equal."""
        roster = self.roster
        assert roster
        return dataclasses.replace(
            self,
            observation_space=roster.observation_spaces[places[0]],
            action_space=roster.action_spaces[places[0]],
            members=len(places),
            roster=None,
            names=self.names if roster.alike else self.names.under(roster.entry_of[places[0]]),
        )
