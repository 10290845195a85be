"""A JAX environment that gives each member its own spaces, as a team with a member axis."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax.numpy as jnp
from gymnasium import Space

from jaxgae.core import masks
from jaxgae.core.errors import ConfigError
from jaxgae.core.keys import key_shape
from jaxgae.core.programs import output_shapes
from jaxgae.core.roster import Roster
from jaxgae.core.spec import Spec
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Action, EnvSource, EnvState, Key, Mask, Numbers, Observation
from jaxgae.envs.protocol import Env, Wrapper, is_by_member


def roster_of(env: EnvSource, spec: Spec) -> Roster | None:
    """The members of a team that has one space for all are named by their places."""
    if spec.members is None:
        return None
    if is_by_member(env):
        roster = _declared_roster(env).with_action_space(spec.action_space)
    else:
        each = ([space] * spec.members for space in (spec.observation_space, spec.action_space))
        roster = Roster.of(range(spec.members), *each)
    return roster.with_roles(getattr(env, "member_roles", None))


def stacker(env: EnvSource) -> Callable[[EnvSource], Env]:
    """Return the wrapper that this environment needs, whatever values its parameters take."""
    if not is_by_member(env):
        return lambda env: env
    roster = _declared_roster(env)
    found = [roster.action_space]

    def read_masks(key: Key) -> None:
        match env.reset(key):
            case [_, TimeStep() as start]:
                found.append(roster.action_space_under(_masks(roster, start)))

    output_shapes(read_masks, key_shape())
    return functools.partial(ByMember, roster=roster.with_action_space(found[-1]))


@dataclasses.dataclass(frozen=True)
class ByMember(Wrapper):
    roster: Roster

    @property
    def observation_space(self) -> Space:
        return self.roster.observation_space

    @property
    def action_space(self) -> Space:
        return self.roster.action_space

    @property
    def num_members(self) -> int:
        return len(self.roster.names)

    def reset(self, key: Key) -> tuple[EnvState, TimeStep]:
        return self._stacked(self.env.reset(key))

    def step(self, key: Key, state: EnvState, action: Action) -> tuple[EnvState, TimeStep]:
        each = dict(zip(self.roster.names, self.roster.unstacked(action, 0), strict=True))
        if isinstance(names := self.env.action_spaces, Mapping):
            return self._stacked(
                self.env.step(key, state, {name: each[str(name)] for name in names})
            )
        return self._stacked(self.env.step(key, state, tuple(each.values())))

    def _stacked(self, result: tuple[EnvState, TimeStep]) -> tuple[EnvState, TimeStep]:
        match result:
            case [state, TimeStep() as timestep]:
                seen = self._for_each(timestep.observation, "observation")
                flat = "reward", "present", "deciding", "truncated_members"
                return state, timestep.replace(
                    observation=self.roster.stacked_observation(seen, (), jnp),
                    action_mask=self.roster.stacked_mask(_masks(self.roster, timestep), (), jnp),
                    **{field: self._numbers(getattr(timestep, field), field) for field in flat},
                )
        return result  # The driver says what is wrong with it.

    def _for_each(self, values: Observation, field: str) -> list[Observation]:
        each = self.roster.in_order(values, f"the environment's {field}")
        for name, value in zip(self.roster.names, each, strict=True):
            if value is None:
                raise ConfigError(f"the environment's {field} lacks the member {name!r}")
        return each

    def _numbers(self, values: Numbers, field: str) -> Numbers:
        return self._for_each(values, field) if isinstance(values, Mapping) else values


def _masks(roster: Roster, timestep: TimeStep) -> list[Mask]:
    given = {} if timestep.action_mask is None else timestep.action_mask
    seen = roster.in_order(timestep.observation, "the environment's observation")
    each = roster.in_order(given, "the environment's action_mask")
    return list(map(masks.given_or_observed, each, seen))


def _declared_roster(env: EnvSource) -> Roster:
    seen = env.observation_spaces
    if not (isinstance(seen, Mapping | tuple | list) and len(seen)):
        raise ConfigError(
            f"observation_spaces must be a dict by member's name, or a tuple, not {seen!r}"
        )
    by_name = seen if isinstance(seen, Mapping) else dict(enumerate(seen))
    roster = Roster.of(list(by_name), list(by_name.values()), ())
    taken = roster.in_order(getattr(env, "action_spaces", None), "action_spaces")
    for field, each in (("observation_spaces", by_name.values()), ("action_spaces", taken)):
        for name, space in zip(roster.names, each, strict=True):
            if not isinstance(space, Space):
                raise ConfigError(f"{field} needs a Gymnasium space for {name!r}, not {space!r}")
    return dataclasses.replace(roster, action_spaces=tuple(taken))
