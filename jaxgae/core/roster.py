"""A team's members by name, and the one map between their values and the team's arrays.

The rest of the package knows one observation space and one action space for a team. Where members'
spaces differ, each of those is a Dict with an *entry* for every set of members with equal spaces,
under the name of the first. A member's rows count in its own entry, and are blanks in the others.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, Self, TypeAlias

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict

from jaxgae.core import masks, spaces
from jaxgae.core.errors import ConfigError, nearest
from jaxgae.core.types import FlatMask, Mask, Numbers, Observation, Places, PyTree

Roles: TypeAlias = Mapping[Any, str] | Sequence[str] | None


@dataclasses.dataclass(frozen=True)
class Roster:
    """Each field has an item for each member, in the order of the member axis."""

    names: tuple[str, ...]
    observation_spaces: tuple[Space, ...]
    action_spaces: tuple[Space, ...]
    roles: tuple[str | None, ...]

    @classmethod
    def of(cls, names: Sequence[object], seen: Sequence[Space], taken: Sequence[Space]) -> Self:
        return cls(tuple(map(str, names)), tuple(seen), tuple(taken), (None,) * len(names))

    def with_roles(self, roles: Roles, source: str = "member_roles") -> Self:
        """A dict may leave members out, who then have no role. None changes nothing."""
        if roles is None:
            return self
        given = self.in_order(roles, source)
        for role in given:
            if not isinstance(role, str | None):
                raise ConfigError(f"a role in {source} must be a string, not {role!r}")
        return dataclasses.replace(self, roles=tuple(given))

    def with_action_space(self, team: Space) -> Self:
        """Take over what the masks have shown of the team's action space."""
        each = tuple(self.own(place, team) for place in range(len(self.names)))
        return dataclasses.replace(self, action_spaces=each)

    def action_space_under(self, given: Sequence[Mask]) -> Space:
        """Return the team's action space, with what the members' masks show to be joint marked."""
        space = self.action_space
        for place, mask in enumerate(given):
            space = masks.with_joints(space, self.mask_row(place, mask), ())
        return space

    def in_order(self, values: PyTree, what: str) -> list[PyTree]:
        """List a value for each member, from a dict by name or a sequence; None if left out."""
        if isinstance(values, Mapping):
            by_name = {str(name): value for name, value in values.items()}
            for name in by_name.keys() - set(self.names):
                hint = nearest(name, list(self.names))
                raise ConfigError(f"{what} names {name!r}{hint}, but the members are {self.names}")
            return [by_name.get(name) for name in self.names]
        if not isinstance(values, tuple | list) or len(values) != len(self.names):
            raise ConfigError(
                f"{what} must be a dict by member, or have an item for each of {self.names} in a "
                f"tuple, but is {values!r}"
            )
        return list(values)

    @functools.cached_property
    def entries(self) -> dict[str, Places]:
        """The members that have equal spaces."""
        return self._grouped(list(zip(self.observation_spaces, self.action_spaces, strict=True)))

    @functools.cached_property
    def kinds(self) -> dict[str, Places]:
        """The members that share a policy: those with equal spaces and the same role."""
        return self._grouped(list(zip(self.entry_of, self.roles, strict=True)))

    @functools.cached_property
    def entry_of(self) -> tuple[str, ...]:
        found = {place: name for name, places in self.entries.items() for place in places}
        return tuple(found[place] for place in range(len(self.names)))

    @property
    def alike(self) -> bool:
        return len(self.entries) == 1

    @functools.cached_property
    def observation_space(self) -> Space:
        return self._joined(self.observation_spaces)

    @functools.cached_property
    def action_space(self) -> Space:
        return self._joined(self.action_spaces)

    def own(self, place: int, tree: PyTree) -> PyTree:
        """Take a member's entry out of a tree like the team's spaces."""
        return tree if self.alike else tree[self.entry_of[place]]

    def observation_row(self, place: int, observation: Observation) -> Observation:
        return observation if self.alike else {**self._blanks, self.entry_of[place]: observation}

    def mask_row(self, place: int, mask: Mask) -> Mask:
        return mask if self.alike else {self.entry_of[place]: mask}

    def spans(self, place: int) -> tuple[slice, slice]:
        """Return where a member's entry lies among the action's leaves, and its flat choices."""
        return self._spans[self.entry_of[place]]

    def map(self, function: Callable[[int, Any], Any], each: Sequence, intro: str) -> list:
        """Call `function(place, value)` for each member. An error names it, after `intro`."""
        found = []
        for place, value in enumerate(each):
            try:
                found.append(function(place, value))
            except ConfigError as error:
                raise ConfigError(f"{intro} {self.names[place]!r}, {error}") from None
        return found

    def stacked_observation(
        self, seen: Sequence[Observation], batch: tuple[int, ...], xp: ModuleType
    ) -> Observation:
        """Return the team's [*batch, A, ...], made by `xp`. A member that gives None is blank."""

        def checked(leaf: spaces.Leaf, value: Numbers) -> Numbers:
            if value is None:
                raise ConfigError(f"a part is None, but its space is {leaf}")
            array = xp.asarray(value)
            if (found := spaces.batch_of(leaf, array.shape)) != batch:
                raise ConfigError(
                    f"an array has shape {array.shape}, and so the batch shape {found}, but all "
                    f"members must share one batch shape, {batch}"
                )
            return array

        def row(place: int, given: Observation) -> Observation:
            if given is None:
                return None
            given = spaces.map_leaves(checked, self.observation_spaces[place], given)
            return (
                given if self.alike else dict.fromkeys(self.entries) | {self.entry_of[place]: given}
            )

        def stacked(leaf: spaces.Leaf, filler: Numbers, *each: Numbers) -> Numbers:
            filler = np.broadcast_to(filler, batch + leaf.shape) if batch else filler
            return xp.stack([filler if x is None else x for x in each], len(batch))

        rows = self.map(row, seen, "in the observation of")
        return spaces.map_leaves(stacked, self.observation_space, self._blanks, *rows)

    def stacked_mask(
        self, each: Sequence[Mask], batch: tuple[int, ...], xp: ModuleType
    ) -> FlatMask:
        """Return [*batch, A, choices], in which a member without a mask may choose anything."""
        if all(mask is None for mask in each):
            return None
        total = max(choices.stop for _, choices in self._spans.values())

        def row(place: int, mask: Mask) -> FlatMask:
            span = self.spans(place)[1]
            before, after = (xp.ones((*batch, n), bool) for n in (span.start, total - span.stop))
            flat = masks.flatten(self.action_spaces[place], mask, batch, xp)
            return xp.concatenate([before, flat, after], -1)

        return xp.stack(self.map(row, each, "for"), len(batch))

    def unstacked(self, tree: PyTree, axis: int, by_entry: bool = True) -> list[PyTree]:
        """List each member's row of the team's arrays, or of a tree like the team's spaces."""
        import jax  # Not above, since a simulator's worker starts sooner without it.

        return [
            jax.tree.map(
                operator.itemgetter((slice(None),) * axis + (place,)),
                self.own(place, tree) if by_entry else tree,
            )
            for place in range(len(self.names))
        ]

    def described(self, groups: Mapping[str, Places]) -> list[list[str]]:
        return [[self.names[place] for place in places] for places in groups.values()]

    @functools.cached_property
    def _blanks(self) -> Observation:
        return blank(self.observation_space)

    @functools.cached_property
    def _spans(self) -> dict[str, tuple[slice, slice]]:
        found, leaves, choices = {}, slice(0, 0), slice(0, 0)
        for entry, places in sorted(self.entries.items()):
            space = self.action_spaces[places[0]]
            leaves = slice(leaves.stop, leaves.stop + len(spaces.leaves(space)))
            choices = slice(choices.stop, choices.stop + sum(masks.branch_sizes(space)))
            found[entry] = leaves, choices
        return found

    def _joined(self, each: Sequence[Space]) -> Space:
        if self.alike:
            return each[0]
        return Dict({name: each[places[0]] for name, places in self.entries.items()})

    def _grouped(self, marks: list[tuple]) -> dict[str, Places]:
        # Spaces have no hash.
        distinct: list[tuple] = []
        groups: list[list[int]] = []
        for place, mark in enumerate(marks):
            if mark not in distinct:
                distinct.append(mark)
                groups.append([])
            groups[distinct.index(mark)].append(place)
        return {self.names[places[0]]: tuple(places) for places in groups}


def blank(space: Space, batch: tuple[int, ...] = ()) -> PyTree:
    """Return a member of a space, so that nothing takes a filler for a stray."""

    def least_odd(leaf: spaces.Leaf) -> np.ndarray:
        low, high = spaces.bounds(leaf)
        inside = np.clip(0, low, high) if isinstance(leaf, Box) else low
        return np.full(batch + leaf.shape, inside, spaces.observed_dtype(leaf))

    return spaces.map_leaves(least_odd, space)
