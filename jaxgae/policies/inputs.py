"""From the raw arguments of a policy's methods to an agent's context, or to a clear error.

A deployed policy pays for the Python here at every decision. So `Reader` only makes arrays and
checks their values, and all that depends on shapes alone waits for `context_of`, which is compiled.
"""

import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict
from jax.typing import DTypeLike

from jaxgae.core import masks, padding, spaces
from jaxgae.core.errors import ConfigError
from jaxgae.core.records import is_traced
from jaxgae.core.roster import blank
from jaxgae.core.types import Flags, FlatMask, Mask, Memory, Numbers, Observation, PyTree
from jaxgae.models.agent import Agent, Context
from jaxgae.models.kinds import Kind, KindsAgent

Batch = tuple[int, ...]


class Given(NamedTuple):
    """The arguments as arrays, with the observation's parts in a list, or None if not given."""

    parts: list[Numbers]
    memory: Memory
    reward: Numbers
    duration: Numbers
    present: Flags
    deciding: Flags
    action_mask: FlatMask


class Reader:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._parts = [_Part(*named) for named in spaces.named_leaves(agent.observation_space)]
        self._needed = {name for name, _ in spaces.named_leaves(agent.actor_space)}
        sizes = agent.actions.branches.sizes
        self._first_choices = sizes.cumsum() - sizes

    def __call__(
        self,
        observation: Observation,
        memory: Memory = None,
        previous_reward: Numbers = None,
        previous_duration: Numbers = None,
        present: Flags = None,
        deciding: Flags = None,
        action_mask: Mask = None,
        chooses: bool = True,
    ) -> tuple[Batch, Given]:
        """Return the batch shape too. Only what `chooses` needs a mask."""
        if hasattr(observation, "_asdict") and isinstance(self._agent.observation_space, Dict):
            observation = observation._asdict()
        batch, arrays = self._arrays(observation, chooses)
        if self._agent.architecture.members:
            present = _per_row("present", True if present is None else present, bool, batch)
            deciding = (
                present
                if deciding is None
                else present & _per_row("deciding", deciding, bool, batch)
            )
        elif present is not None or deciding is not None:
            raise ValueError("present and deciding are for a team's policy")
        for index, part in enumerate(self._parts):
            if (array := arrays[index]) is None:
                continue
            if isinstance(array, np.ndarray) and not isinstance(present, jax.core.Tracer):
                part.check(array if present is None else array[present])
            arrays[index] = array.astype(part.dtype)
        return batch, Given(
            arrays,
            memory,
            None if previous_reward is None else _array(previous_reward, np.float32),
            None if previous_duration is None else _array(previous_duration, np.float32),
            present,
            deciding,
            self._mask(action_mask, observation, batch, deciding) if chooses else None,
        )

    def _arrays(self, observation: Observation, chooses: bool) -> tuple[Batch, list[Numbers]]:
        """Return the batch shape that all parts share, and the parts. The critic's may be None."""
        batches = set()
        arrays: list[Numbers] = []
        optional = self._agent.architecture.critic_only if chooses else ()
        if optional and isinstance(observation, Mapping):
            observation = {**dict.fromkeys(optional), **observation}
        for leaf, value in spaces.leaves(self._agent.observation_space, observation):
            if type(value) is not np.ndarray:
                if value is None and chooses and self._parts[len(arrays)].path not in self._needed:
                    arrays.append(None)
                    continue
                if isinstance(value, Mapping):
                    raise ValueError(
                        f"observation is a dict, but its space is {leaf}: stack its values"
                    )
                value = _array(value)
            split = value.ndim - len(leaf.shape)
            if split < 0 or value.shape[split:] != leaf.shape:
                raise ValueError(f"observation has shape {value.shape}, but its space is {leaf}")
            batches.add(value.shape[:split])
            arrays.append(value)
        if len(batches) != 1:
            raise ValueError(f"the parts of observation have different batch shapes: {batches}")
        return batches.pop(), arrays

    def _mask(
        self, mask: Mask, observation: Observation, batch: Batch, deciding: Flags
    ) -> FlatMask:
        actions, mask = self._agent.actions, masks.given_or_observed(mask, observation)
        if mask is None and self._agent.architecture.masked:
            warnings.warn(
                "this policy was trained with action masks, so without action_mask= it may choose "
                "what is forbidden. (An export takes a mask only with masked=True.)",
                stacklevel=4,
            )
        if mask is None or not actions.num_choices:
            return None
        if type(mask) is list and all(type(entry) in (bool, int) for entry in mask):
            flat = np.array(mask)
        else:
            flat = mask
        is_flat = type(flat) is np.ndarray and flat.shape == (*batch, actions.num_choices)
        if is_flat and flat.dtype.kind in "biuf":
            flat = flat > 0
        else:
            flat = masks.flatten(actions.space, mask, batch, jnp if is_traced(mask) else np)
        if deciding is not None:
            flat = flat | ~deciding[..., None]
        if isinstance(flat, np.ndarray) and not _all(
            np.logical_or.reduceat(flat, self._first_choices, -1)
        ):
            raise ValueError("action_mask allows nothing: True marks an allowed action")
        return flat


class _Part:
    """One leaf of the observation's space."""

    def __init__(self, name: str, leaf: spaces.Leaf) -> None:
        self._name, self._leaf, self.dtype = spaces.part(name), leaf, spaces.observed_dtype(leaf)
        self.path, self._is_box = name, isinstance(leaf, Box)
        if not self._is_box:
            sizes, starts = (x.reshape(leaf.shape) for x in spaces.categories(leaf))
            self._range = (
                (starts, starts + sizes) if leaf.shape else (int(starts), int(starts + sizes))
            )

    def check(self, rows: np.ndarray) -> None:
        if not self._is_box:
            if not self._are_choices(rows):
                raise ValueError(f"{self._name} holds a value outside its space, {self._leaf}")
        elif not _all(np.isfinite(rows)):
            raise ValueError(f"{self._name} holds a value that is not finite")
        elif self.dtype.itemsize == 1 and not (
            rows.dtype == self.dtype or _all(rows == rows.astype(self.dtype))
        ):
            warnings.warn(
                f"{self._name} is changed by the cast to its space's {self.dtype}: "
                f"give it as the environment does, inside {self._leaf}",
                stacklevel=4,
            )

    def _are_choices(self, rows: np.ndarray) -> bool:
        start, stop = self._range
        if not rows.ndim:
            return start <= (value := rows.item()) < stop and value % 1 == 0
        inside = _all((rows >= start) & (rows < stop))
        return inside and (rows.dtype.kind in "biu" or _all(rows % 1 == 0))


def context_of(agent: Agent, batch: Batch, given: Given) -> Context:
    """Return the context with the batch merged into [N], or a team's [N, A]."""
    architecture, memory = agent.architecture, given.memory
    members = (batch[-1] if batch else 1,) if architecture.members else ()
    shape = (math.prod(batch) // max(math.prod(members), 1), *members)

    def merged(array: Numbers) -> Numbers:
        return array.reshape(*shape, *array.shape[len(batch) :])

    def previous(name: str, value: Numbers) -> Numbers:
        if value is None and memory is not None and name in architecture.previous:
            raise ValueError(f"this policy was trained on previous_{name}: pass it")
        return merged(
            _per_row(f"previous_{name}", 0 if value is None else value, np.float32, batch)
        )

    reward, duration = previous("reward", given.reward), previous("duration", given.duration)
    arrays, present, deciding, mask = jax.tree.map(
        merged, (given.parts, given.present, given.deciding, given.action_mask)
    )
    if memory is None:
        first = jnp.ones(shape, bool)
        recalled, sample = agent.model.initial_memory(shape), agent.actions.zeros(shape)
    else:
        if any(leaf.shape[: len(batch)] != batch for leaf in jax.tree.leaves(memory)):
            raise ValueError(f"memory comes from a batch of another shape than {batch}")
        recalled, kept, *undecided = jax.tree.map(merged, memory)
        sample = agent.actions.recalled(kept)
        first = undecided[0] | ~present if members else jnp.zeros(shape, bool)
    parts = iter(arrays)

    def part(leaf: spaces.Leaf) -> Numbers:
        array = next(parts)
        return (
            jnp.zeros(shape + leaf.shape, spaces.observed_dtype(leaf)) if array is None else array
        )

    return Context(
        observation=spaces.map_leaves(part, agent.observation_space),
        action_mask=mask,
        first=first,
        memory=recalled,
        previous=agent.previous(sample, reward, duration),
        present=present,
        deciding=deciding,
    ).blanked()


def _array(value: Numbers, dtype: DTypeLike | None = None) -> Numbers:
    plain = isinstance(value, int | float | np.generic | np.ndarray) or not is_traced(value)
    return np.asarray(value, dtype) if plain else jnp.asarray(value, dtype)


def _per_row(name: str, value: Numbers, dtype: DTypeLike, batch: Batch) -> Numbers:
    array = _array(value, dtype)
    if array.shape == batch:
        return array
    try:
        return (np if isinstance(array, np.ndarray) else jnp).broadcast_to(array, batch)
    except ValueError:
        raise ValueError(f"{name} has shape {array.shape}, but the batch {batch}") from None


def _all(flags: np.ndarray) -> bool:
    """For a few flags, this is several times as quick as `flags.all()`."""
    return b"\0" not in flags.tobytes()


# What a dict means by leaving a member out.
_LEFT_OUT = {"previous_reward": 0.0, "previous_duration": 0.0, "present": False, "deciding": False}


class Call:
    """One call of a policy's method. `arguments` has the keywords for each kind."""

    def __init__(
        self, agent: KindsAgent, observation: Observation, memory: Memory, given: dict[str, PyTree]
    ) -> None:
        if unknown := given.keys() - {*_LEFT_OUT, "action_mask"}:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        if not (
            memory is None or (type(memory) is dict and memory.keys() == agent.roster.kinds.keys())
        ):
            raise ValueError("memory must be None, or what this policy's last call returned")
        self._roster, self._kinds = agent.roster, agent.kinds
        self._names = list(observation) if isinstance(observation, Mapping) else None
        self._xp = jnp if is_traced((observation, given)) else np
        self._seen = self._roster.in_order(observation, "observation")
        self._seen = list(map(padding.padded, self._roster.observation_spaces, self._seen))
        self._batch = self._batch_shape()
        mask = given.get("action_mask")
        each = self._roster.in_order({} if mask is None else mask, "action_mask")
        self._masks = list(map(masks.given_or_observed, each, self._seen))
        numbers = {
            name: self._numbers(name, given[name])
            for name in _LEFT_OUT
            if given.get(name) is not None
        }
        here = np.array([own is not None for own in self._seen])
        numbers["present"] = self._xp.logical_and(numbers.get("present", True), here)
        self.arguments = [
            {
                "observation": self._observation(kind),
                "memory": memory and memory[kind.name],
                **self._mask(kind),
                **{name: own[..., np.array(kind.places)] for name, own in numbers.items()},
            }
            for kind in self._kinds
        ]

    def by_member(self, each: Sequence[PyTree]) -> PyTree:
        """Split each kind's result by member, in the form in which the observation came."""
        found, batch = {}, (slice(None),) * len(self._batch)
        for kind, result in zip(self._kinds, each, strict=True):
            for index, place in enumerate(kind.places):
                own = jax.tree.map(lambda x, index=index: x[(*batch, index)], result)
                found[self._roster.names[place]] = None if self._seen[place] is None else own
        if self._names is None:
            return tuple(found[name] for name in self._roster.names)
        return {name: found[str(name)] for name in self._names}

    def _batch_shape(self) -> tuple[int, ...]:
        batches = set()
        for kind in self._kinds:
            for place in kind.places:
                name, own = self._roster.names[place], self._completed(kind, place)
                try:
                    parts = spaces.leaves(kind.agent.observation_space, own)
                except ConfigError as error:
                    raise ValueError(f"in the observation of {name!r}, {error}") from None
                for leaf, value in (part for part in parts if part[1] is not None):
                    shape = self._xp.asarray(value).shape
                    split = len(shape) - len(leaf.shape)
                    if split < 0 or shape[split:] != leaf.shape:
                        raise ValueError(
                            f"{name!r} has an observation of shape {shape}, but the space {leaf}"
                        )
                    batches.add(shape[:split])
        if len(batches) != 1:
            raise ValueError(f"the members' observations must share one batch shape, not {batches}")
        return batches.pop()

    def _completed(self, kind: Kind, place: int) -> Observation:
        """A part that is for the critic only may be left out, and is then None."""
        own, optional = self._seen[place], kind.agent.architecture.critic_only
        return {**dict.fromkeys(optional), **own} if isinstance(own, Mapping) else own

    def _observation(self, kind: Kind) -> Observation:
        space, xp = kind.agent.observation_space, self._xp
        here = [self._seen[place] is not None for place in kind.places]

        def stacked(leaf: spaces.Leaf, filler: Numbers, *each: Numbers) -> Numbers:
            if any(own is None and given for own, given in zip(each, here, strict=True)):
                return None
            filler = np.broadcast_to(filler, self._batch + leaf.shape)
            arrays = [xp.asarray(filler if own is None else own) for own in each]
            return xp.stack(arrays, len(self._batch))

        each = map(functools.partial(self._completed, kind), kind.places)
        return spaces.map_leaves(stacked, space, blank(space), *each)

    def _mask(self, kind: Kind) -> dict[str, Flags]:
        """If any mask is given, a member without one may choose anything."""
        if all(mask is None for mask in self._masks):
            return {}
        space, rows = kind.agent.actions.space, []
        for place in kind.places:
            try:
                rows.append(masks.flatten(space, self._masks[place], self._batch, self._xp))
            except ConfigError as error:
                raise ValueError(f"for {self._roster.names[place]!r}, {error}") from None
        return {"action_mask": self._xp.stack(rows, len(self._batch))}

    def _numbers(self, name: str, values: Numbers) -> Numbers:
        """Return [..., A], from that, one number for all, or a dict or a tuple by member."""
        xp, shape = self._xp, (*self._batch, len(self._roster.names))
        try:
            if not isinstance(values, Mapping | tuple):
                return xp.broadcast_to(xp.asarray(values), shape)
            each = [
                _LEFT_OUT[name] if x is None else x for x in self._roster.in_order(values, name)
            ]
            return xp.stack([xp.broadcast_to(xp.asarray(own), self._batch) for own in each], -1)
        except ValueError as error:
            raise ValueError(
                f"{name} must fit the shape {shape}, or be by member: {error}"
            ) from None
