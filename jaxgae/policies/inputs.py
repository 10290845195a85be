"""From the raw arguments of a policy's methods to an agent's context, or to a clear error.

A deployed policy pays for the Python here at every decision. So `Reader` only makes arrays and
checks their values, and all that depends on shapes alone waits for `context_of`, which is compiled.
"""

import math
from collections.abc import Mapping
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
from jaxgae.models.kinds import KindsAgent
from jaxgae.models.sets import by_path

Batch = tuple[int, ...]

# What a dict by member means by leaving one out.
_LEFT_OUT = {"previous_reward": 0.0, "previous_duration": 0.0, "present": False, "deciding": False}


class Arguments(NamedTuple):
    """What the user passed."""

    observation: Observation
    memory: Memory = None
    action_mask: Mask = None
    previous_reward: Numbers = None
    previous_duration: Numbers = None
    present: Flags = None
    deciding: Flags = None


class Given(NamedTuple):
    """The arguments as arrays, with the observation's parts in a list, or None if not given."""

    parts: list[Numbers]
    memory: Memory
    action_mask: FlatMask
    reward: Numbers
    duration: Numbers
    present: Flags
    deciding: Flags


class Reader:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._parts = [_Part(*named) for named in spaces.named_leaves(agent.observation_space)]
        self._needed = {name for name, _ in spaces.named_leaves(agent.actor_space)}
        sizes = agent.actions.branches.sizes
        self._first_choices = sizes.cumsum() - sizes

    def __call__(self, arguments: Arguments, chooses: bool) -> Given:
        """A call that `chooses` needs a mask, and none of the parts that only the critic sees."""
        observation, memory, mask, reward, duration, present, deciding = arguments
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
        return Given(
            arrays,
            memory,
            self._mask(mask, observation, batch, deciding) if chooses else None,
            None if reward is None else _array(reward, np.float32),
            None if duration is None else _array(duration, np.float32),
            present,
            deciding,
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
            try:
                batches.add(spaces.batch_of(leaf, value.shape))
            except ConfigError as error:
                raise ValueError(f"in the observation, {error}") from None
            arrays.append(value)
        if len(batches) != 1:
            raise ValueError(f"the parts of observation have different batch shapes: {batches}")
        return batches.pop(), arrays

    def _mask(
        self, mask: Mask, observation: Observation, batch: Batch, deciding: Flags
    ) -> FlatMask:
        actions, mask = self._agent.actions, masks.given_or_observed(mask, observation)
        if mask is None and self._agent.needs_mask and self._may_be_forbidden(deciding):
            raise ValueError(
                "this policy was trained with action masks, and without one it may choose what is "
                "forbidden: pass action_mask=, and export it without masked=False"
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

    def _may_be_forbidden(self, deciding: Flags) -> bool:
        """A team needs a mask only if a member with discrete choices decides."""
        if not isinstance(deciding, np.ndarray):
            return True
        if isinstance(agent := self._agent, KindsAgent):
            kinds = [kind for kind in agent.kinds if kind.agent.needs_mask]
            return any(deciding[..., kind.places].any() for kind in kinds)
        return bool(deciding.any())


class _Part:
    """One leaf of the observation's space."""

    def __init__(self, name: str, leaf: spaces.Leaf) -> None:
        self._name, self._leaf, self.dtype = spaces.part(name), leaf, spaces.observed_dtype(leaf)
        self.path, self._is_box = name, isinstance(leaf, Box)
        # Python compares its own numbers far more quickly than NumPy does.
        self._bounds = [bound if leaf.shape else bound.item() for bound in spaces.bounds(leaf)]

    def check(self, rows: np.ndarray) -> None:
        """A Box may pass its bounds, as it may in training."""
        if not self._is_box:
            (low, high), has_fractions = self._bounds, rows.dtype.kind not in "biu"
            found = spaces.outside(rows if rows.ndim else rows.item(), low, high, has_fractions)
            if _any(found) if rows.ndim else found:
                raise ValueError(f"{self._name} holds a value outside its space, {self._leaf}")
        elif not _all(np.isfinite(rows)):
            raise ValueError(f"{self._name} holds a value that is not finite")
        elif self.dtype.itemsize == 1 and not (
            rows.dtype == self.dtype or _all(rows == rows.astype(self.dtype))
        ):
            raise ValueError(
                f"{self._name} is changed by the cast to its space's {self.dtype}: "
                f"give it as the environment does, inside {self._leaf}"
            )


class Members:
    """One call for a team with several kinds, whose arguments and answers are by member.

    `stacked` has the arguments as the team's arrays. A member without an observation is absent.
    """

    def __init__(self, agent: KindsAgent, arguments: Arguments, chooses: bool) -> None:
        roster, observation, mask = agent.roster, arguments.observation, arguments.action_mask
        self._roster, self._xp = roster, jnp if is_traced(arguments._replace(memory=None)) else np
        self._names = list(observation) if isinstance(observation, Mapping) else None
        seen = roster.in_order(observation, "observation")
        self._seen = seen = list(map(padding.padded, roster.observation_spaces, seen))
        agents = {place: kind.agent for kind in agent.kinds for place in kind.places}
        self._batch = batch = self._batch_shape(agents)
        if chooses:
            seen = [
                _with_critics_parts(agents[place], given, batch) for place, given in enumerate(seen)
            ]
        each = roster.in_order({} if mask is None else mask, "action_mask")
        each = list(map(masks.given_or_observed, each, self._seen))
        passed = {name: getattr(arguments, name) for name in _LEFT_OUT}
        numbers = {name: self._numbers(name, x) for name, x in passed.items() if x is not None}
        here = np.array([given is not None for given in seen])
        numbers["present"] = self._xp.logical_and(numbers.get("present", True), here)
        self.stacked = Arguments(
            roster.stacked_observation(seen, batch, self._xp),
            arguments.memory,
            roster.stacked_mask(each, batch, self._xp),
            **numbers,
        )

    def unstacked(self, tree: PyTree, by_entry: bool = True) -> PyTree:
        """Split an answer by member, in the form in which the observation came."""
        each = self._roster.unstacked(tree, len(self._batch), by_entry)
        each = [None if seen is None else row for seen, row in zip(self._seen, each, strict=True)]
        if self._names is None:
            return tuple(each)
        by_name = dict(zip(self._roster.names, each, strict=True))
        return {name: by_name[str(name)] for name in self._names}

    def _batch_shape(self, agents: Mapping[int, Agent]) -> Batch:
        """The first member that is present sets it."""
        first = next((place for place, given in enumerate(self._seen) if given is not None), None)
        if first is None:
            raise ValueError("observation must hold that of at least one member")

        def batch(place: int, given: Observation) -> Batch | None:
            if place != first:
                return None
            leaf, value = spaces.leaves(agents[place].actor_space, given)[0]
            return spaces.batch_of(leaf, self._xp.asarray(value).shape)

        return self._roster.map(batch, self._seen, "in the observation of")[first]

    def _numbers(self, name: str, values: Numbers) -> Numbers:
        """Return [..., A], from that, one number for all, or a dict or a tuple by member."""
        xp, shape = self._xp, (*self._batch, len(self._roster.names))
        try:
            if not isinstance(values, Mapping | tuple):
                return xp.broadcast_to(xp.asarray(values), shape)
            each = [
                _LEFT_OUT[name] if x is None else x for x in self._roster.in_order(values, name)
            ]
            return xp.stack([xp.broadcast_to(xp.asarray(x), self._batch) for x in each], -1)
        except ValueError as error:
            raise ValueError(
                f"{name} must fit the shape {shape}, or be by member: {error}"
            ) from None


def row_counts(agent: Agent, observation: Observation) -> tuple[int, ...]:
    """Count the rows of each set. A shape that makes no sense is left for `Reader` to name."""
    space = agent.observation_space
    if isinstance(observation, Mapping):
        observation = {**dict.fromkeys(agent.architecture.critic_only), **observation}
    given, leaves = by_path(space, observation), dict(spaces.named_leaves(space))
    counts = []
    for table, usual in zip(agent.tables, agent.row_counts, strict=True):
        shape, axes = np.shape(given[table.paths[0]]), len(leaves[table.paths[0]].shape)
        if len(shape) >= axes and not shape[-axes]:
            raise ValueError(f"{spaces.part(table.paths[0])} has no rows: give a row of zeros")
        counts.append(shape[-axes] if len(shape) >= axes else usual)
    return tuple(counts)


def context_of(agent: Agent, given: Given) -> tuple[Batch, Context]:
    """Return the batch shape, and the context with it merged into [N], or a team's [N, A]."""
    pairs = zip(spaces.leaves(agent.observation_space), given.parts, strict=True)
    batch = next(spaces.batch_of(leaf, x.shape) for (leaf,), x in pairs if x is not None)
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

    arrays, present, deciding, mask = jax.tree.map(
        merged, (given.parts, given.present, given.deciding, given.action_mask)
    )
    first = jnp.ones(shape, bool)
    recalled, sample = agent.model.initial_memory(shape), agent.actions.zeros(shape)
    if memory is not None:
        _check_memory(memory, batch, len(jax.tree.leaves((recalled, sample))) + len(members))
        recalled, kept, *undecided = jax.tree.map(merged, memory)
        sample = agent.actions.recalled(kept)
        first = undecided[0] | ~present if members else jnp.zeros(shape, bool)
    reward, duration = previous("reward", given.reward), previous("duration", given.duration)
    parts = iter(arrays)

    def part(leaf: spaces.Leaf) -> Numbers:
        array = next(parts)
        return (
            jnp.zeros(shape + leaf.shape, spaces.observed_dtype(leaf)) if array is None else array
        )

    return batch, Context(
        observation=spaces.map_leaves(part, agent.observation_space),
        action_mask=mask,
        first=first,
        memory=recalled,
        previous=agent.previous(sample, reward, duration),
        present=present,
        deciding=deciding,
    ).blanked()


def _check_memory(memory: Memory, batch: Batch, arrays: int) -> None:
    leaves = jax.tree.leaves(memory)
    match memory:
        case [_, [*_], *_] if len(leaves) == arrays:
            if any(leaf.shape[: len(batch)] != batch for leaf in leaves):
                raise ValueError(f"memory comes from a batch of another shape than {batch}")
        case _:
            raise ValueError(
                "memory must be None, or what this policy's last call returned. A mask is passed "
                "as action_mask="
            )


def _with_critics_parts(agent: Agent, observation: Observation, batch: Batch) -> Observation:
    """Fill in blanks for those that are left out."""
    if not (
        isinstance(observation, Mapping) and isinstance(space := agent.observation_space, Dict)
    ):
        return observation
    lacking = [key for key in agent.architecture.critic_only if observation.get(key) is None]
    return {**observation, **{key: blank(space[key], batch) for key in lacking}}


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


def _any(flags: np.ndarray) -> bool:
    return b"\1" in flags.tobytes()
