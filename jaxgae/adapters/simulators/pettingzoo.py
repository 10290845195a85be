"""PettingZoo's parallel environments as a group of teams."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any

import gymnasium
import numpy as np

from jaxgae.adapters.simulators.groups import LocalGroup
from jaxgae.adapters.simulators.steps import (
    Misreport,
    Reader,
    Step,
    TimeKeys,
    named_numbers,
    stacked_infos,
)
from jaxgae.adapters.simulators.wrappers import attribute, padded
from jaxgae.core import masks, spaces
from jaxgae.core.errors import ConfigError
from jaxgae.core.info_keys import DEFAULT_DURATION_KEY
from jaxgae.core.padding import Limits, is_ragged, padded_space
from jaxgae.core.roster import Roster, blank
from jaxgae.core.types import Action, EnvSource, Mask, Numbers


@dataclasses.dataclass(frozen=True)
class TeamKeys:
    """Keys of the members' `info`. Where one is None, its default is used if it is there."""

    time: TimeKeys
    group_reward: str | None
    deciding: str | None
    limits: Limits = dataclasses.field(default_factory=Limits)


@dataclasses.dataclass(frozen=True)
class Roll:
    """What a reset or step said of each possible member. An absent one has blanks."""

    names: list[Any]
    observations: list[Any]
    # The same in the team's space, which is another where the members' spaces differ.
    rows: list[Any]
    rewards: list[Any]
    infos: list[Mapping[str, Any]]
    present: np.ndarray
    # Who was truncated while others go on.
    truncated: np.ndarray
    # The entries of `infos` that are no member's.
    common: Mapping[str, Any]


class ParallelTeam(gymnasium.Env):
    """A parallel environment in Gymnasium's form, so that it can be copied, limited and sent.

    Its observation is a `Roll`, and its `info` holds what the members say of the whole team.
    """

    def __init__(self, env: Any, keys: TeamKeys) -> None:
        if hasattr(env, "agent_iter"):
            raise ConfigError(
                "this PettingZoo environment takes turns: use its parallel_env(), or "
                "pettingzoo.utils.aec_to_parallel"
            )
        self.parallel, self.keys, self.names = env, keys, list(env.possible_agents)
        self.render_mode = getattr(env.unwrapped, "render_mode", None)
        self.reward_at = attribute(env, "reward_at", "start")
        seen, taken = ([*map(of, self.names)] for of in (env.observation_space, env.action_space))
        self._ragged = any(map(is_ragged, seen))
        seen = [padded_space(space, keys.limits) for space in seen]
        self.roster = Roster.of(self.names, seen, taken).with_roles(attribute(env, "member_roles"))
        self.observation_space = self.roster.observation_space
        self.action_space = self.roster.action_space
        self._blanks = [blank(space) for space in seen]
        self._latest: dict[Any, Any] = {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Roll, dict]:
        observations, infos = self.parallel.reset(seed=seed)
        self._latest = {}
        return self._roll(observations, {}, infos, self.parallel.agents, []), self._team_info(infos)

    def step(self, action: Action) -> tuple[Roll, float, bool, bool, dict]:
        env = self.parallel
        rows = enumerate(spaces.unstack(self.action_space, action))
        actions = {self.names[place]: self.roster.own(place, row) for place, row in rows}
        actions = {name: actions[name] for name in env.agents}
        observations, rewards, terminations, truncations, infos = env.step(actions)
        involved = [name for name in self.names if name in actions or name in env.agents]
        for name, reward in rewards.items():
            if name not in involved and reward != 0:
                raise Misreport(
                    f"paid {reward} to {name!r}, who is not in the team: credit members that "
                    'have left through info["group_reward"]'
                )
        staying = [name for name in env.agents if not terminations.get(name)]
        cut = [name for name in involved if truncations.get(name) and not terminations.get(name)]
        over = all(name in cut for name in staying)
        present = cut if over else [name for name in staying if name not in cut]
        roll = self._roll(observations, rewards, infos, present, [] if over else cut)
        return roll, 0.0, over and not cut, over and bool(cut), self._team_info(infos)

    def render(self) -> Numbers:
        return self.parallel.render()

    def close(self) -> None:
        self.parallel.close()

    def _roll(self, given: dict, rewards: dict, infos: dict, present: list, cut: list) -> Roll:
        """A member that is busy and gives no observation keeps its last."""
        observations = {name: x for name, x in given.items() if x is not None}
        for name in (*present, *cut):
            if name not in self.names:
                raise Misreport(f"has a member {name!r} that is not among its possible_agents")
            if name not in observations:
                if infos.get(name, {}).get(key := self.keys.deciding or "deciding", True):
                    raise Misreport(
                        f"gave no observation for {name!r}: if it is busy, set {key!r} to False in "
                        "its info"
                    )
                if name in self._latest:
                    observations[name] = self._latest[name]
        self._latest = observations
        seen = list(map(observations.get, self.names, self._blanks))
        if self._ragged:
            seen = list(map(padded, self.roster.observation_spaces, seen))
        return Roll(
            names=self.names,
            observations=seen,
            rows=[self.roster.observation_row(place, x) for place, x in enumerate(seen)],
            rewards=[rewards.get(name, 0.0) for name in self.names],
            infos=[infos.get(name, {}) for name in self.names],
            present=np.array([name in present for name in self.names]),
            truncated=np.array([name in cut for name in self.names]),
            common={key: value for key, value in infos.items() if key not in self.names},
        )

    def _team_info(self, infos: dict) -> dict:
        time = self.keys.time
        merged: dict[str, Any] = {}
        agreed = (
            time.clock or time.duration or DEFAULT_DURATION_KEY,
            self.keys.group_reward or "group_reward",
        )
        for name, info in infos.items():
            for key, value in info.items() if isinstance(info, Mapping) else [(name, info)]:
                if key in agreed and key in merged and merged[key] != value and value == value:
                    raise Misreport(
                        f"gave members different values of {key!r}, which is the whole team's: "
                        f"{merged[key]} and {value}"
                    )
                merged[key] = value
        return merged


class TeamGroup(LocalGroup):
    """A `LocalGroup` of `ParallelTeam`s."""

    _own_clocks: bool | None = None
    _masked: bool | None = None

    def describe(self, masked: bool) -> dict[str, Any]:
        fields = super().describe(masked)
        return fields | {
            "members": len(self._roster.entry_of),
            "own_clocks": bool(self._own_clocks),
            "roster": self._roster.with_action_space(fields["action_space"]),
        }

    @property
    def _keys(self) -> TeamKeys:
        team: Any = self._envs[0].unwrapped
        return team.keys

    @functools.cached_property
    def _roster(self) -> Roster:
        team: Any = self._envs[0].unwrapped
        return team.roster

    @functools.cached_property
    def _masked_entries(self) -> dict[str, bool]:
        """Whether members with given spaces give masks, as the first of them to decide showed."""
        return dict.fromkeys(self._roster.entries, bool(self._masked)) if self._roster.alike else {}

    def _wrapped(self, env: EnvSource) -> EnvSource:
        return env.unwrapped.parallel

    def _reset(self, slot: int, seed: int | None) -> Step:
        roll, info = self._envs[slot].reset(seed=seed)
        self._readers[slot].start_episode(info)
        self._mask_methods[slot] = _by_name(self._stacks[slot].mask_method(), self._envs[slot])
        if self._own_clocks is None:
            self._own_clocks = bool(self._keys.deciding) or "deciding" in info
            given = self._masks(slot, roll, roll.present)
            self._masked = any(mask is not None for mask in given)
            for reader in self._readers:
                reader.action_space = self._roster.action_space_under(given)
        deciding = self._deciding(roll, over=False)
        return Step.first(roll.rows, self._mask(slot, roll, deciding))._replace(
            reward=roll.rewards,
            attendance=(roll.present, deciding, roll.truncated, roll.present, deciding),
            group_reward=0.0,
        )

    def _step(self, slot: int, action: Action) -> Step:
        reader = self._readers[slot]
        reader.steps += 1
        roll, _, terminated, truncated, info = self._envs[slot].step(action)
        if (key := self._keys.group_reward) and key not in info:
            raise Misreport(f"gave no {key!r} in info, whose keys are {list(info)}")
        shared = reader.reward(info.get(key or "group_reward", 0.0))
        rewards = _for_each(roll, reader.reward, roll.rewards)
        outcome = rewards, reader.duration(info), terminated, truncated
        reported = _by_member(roll, reader) if reader.kept else None, shared
        deciding = self._deciding(roll, over=terminated or truncated)
        now = roll.present, deciding, roll.truncated
        if not (terminated or truncated):
            deciding = deciding & roll.present
            following = roll.rows, self._mask(slot, roll, deciding)
            return Step(roll.rows, *outcome, *following, *reported, (*now, roll.present, deciding))
        final, start = copy.deepcopy(roll.rows), self._reset(slot, None)
        assert start.attendance is not None
        attendance = (*now, *start.attendance[3:])
        return Step(final, *outcome, start.observation, start.next_mask, *reported, attendance)

    def _deciding(self, roll: Roll, over: bool) -> np.ndarray:
        key = self._keys.deciding or "deciding"
        given = np.array([key in info for info in roll.infos])
        if not self._own_clocks and given.any():
            raise Misreport(f"gave {key!r} in a step's info, but not in reset's")
        if self._own_clocks and not over and (roll.present & ~given).any():
            raise Misreport(f"gave no {key!r} in the info of a member that is present")
        due = np.array([bool(info.get(key, True)) for info in roll.infos])
        return (roll.present | roll.truncated) & due

    def _mask(self, slot: int, roll: Roll, deciding: np.ndarray) -> bytes | None:
        reader, given = self._readers[slot], self._masks(slot, roll, deciding)
        for entry, mask in compress(zip(self._roster.entry_of, given, strict=True), deciding):
            has_one = mask is not None
            if has_one != self._masked_entries.setdefault(entry, has_one and bool(self._masked)):
                raise Misreport(
                    "gave an action mask only sometimes: give one on reset, and on every step to "
                    "each member that must decide"
                )
        if not self._masked:
            return None
        due = [
            self._roster.mask_row(i, mask) if deciding[i] else None for i, mask in enumerate(given)
        ]
        return b"".join(_for_each(roll, reader.flat_mask, due))

    def _masks(self, slot: int, roll: Roll, due: np.ndarray) -> list[Mask]:
        given = [
            masks.given_or_observed(info.get("action_mask"), observation)
            for info, observation in zip(roll.infos, roll.observations, strict=True)
        ]
        method = self._mask_methods[slot]
        if method is None or all(mask is not None for mask in compress(given, due)):
            return given
        if (found := method()) is None:
            return given
        if not isinstance(found, Mapping):
            if len(found) != len(roll.names) or any(map(np.isscalar, found)):
                raise Misreport(
                    "gave action_masks without a row for each of its possible_agents: return a "
                    "dict by member"
                )
            found = dict(zip(roll.names, found, strict=True))
        pairs = zip(roll.names, given, strict=True)
        return [found.get(name) if mask is None else mask for name, mask in pairs]


def _by_name(method: Callable[..., Mask] | None, env: EnvSource) -> Callable[[], Mask] | None:
    """A team's `action_masks` returns a dict by member, or takes a member's name."""
    if not inspect.isroutine(method) or not inspect.signature(method).parameters:
        return method
    return lambda: {name: method(name) for name in env.unwrapped.parallel.agents}


def _for_each(roll: Roll, read: Callable[[Any], Any], values: list[Any]) -> list[Any]:
    results = []
    for name, value in zip(roll.names, values, strict=True):
        try:
            results.append(read(value))
        except Misreport as error:
            raise Misreport(f"{error}, for {name!r}") from None
    return results


def _by_member(roll: Roll, reader: Reader) -> dict[str, np.ndarray]:
    """Return [A, ...] for each number that a member reports, with NaN for those that do not.

    A named key at the top of `infos` is the whole team's. It takes the first slot, to count once.
    """
    assert reader.kept is not None
    each = _for_each(roll, reader.info, roll.infos)
    arrays = stacked_infos(each, {k: np.shape(x) for one in each for k, x in one.items()})
    for key, value in named_numbers(roll.common, reader.kept.named).items():
        arrays[key] = np.array([value] + [np.nan] * (len(each) - 1), np.float32)
    return arrays
