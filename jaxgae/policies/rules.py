"""A user's plain function for one decision, applied to batches of them and checked."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from jaxgae.core import masks, spaces
from jaxgae.core.errors import ConfigError, blamed
from jaxgae.core.names import UNNAMED, Columns, Names
from jaxgae.core.programs import Program
from jaxgae.core.records import taken
from jaxgae.core.roster import Roster
from jaxgae.core.spec import Spec
from jaxgae.core.types import Action, FlatMask, Numbers, Observation, PyTree
from jaxgae.models.agent import Context
from jaxgae.policies.rule_memory import RuleMemory

RuleFunction: TypeAlias = Callable[[Observation, FlatMask], Action]

_FORM = "rule(observation, action_mask) -> action, for one environment"
# The rule saw float32, so what it works out may pass a bound by that much.
_ROUNDING = 1e-6


class Rule:
    """A jitted function runs on all rows at once. Any other is never traced: it may have state.

    The action's `names` are for errors.
    """

    def __init__(
        self,
        function: RuleFunction,
        action_space: Space,
        roster: Roster | None = None,
        names: Names = UNNAMED,
    ) -> None:
        self._function, self._space, self._roster = function, action_space, roster
        self._names = names.action
        self._name = f"the rule {getattr(function, '__name__', type(function).__name__)}"
        self._sizes = masks.branch_sizes(action_space)
        is_jitted = isinstance(function, jax.stages.Wrapped)
        self._batched = Program(jax.vmap(function), None) if is_jitted else None
        self._memory = None if is_jitted else RuleMemory(function, self._name)
        self.remembers = bool(self._memory and self._memory.places)
        self._parts = [_Part(leaf) for (leaf,) in spaces.leaves(action_space)]
        self._firsts = np.cumsum([0, *self._sizes[:-1]])
        # Where nothing is decided, a context's mask allows everything.
        idle = masks.first_allowed(action_space, None, (1,))
        self._idle = jax.tree.leaves(idle)
        self._tree: PyTree = jax.tree.structure(idle)
        self._by_entry = {}
        if roster and not roster.alike:
            for entry, places in roster.entries.items():
                space = roster.action_spaces[places[0]]
                self._by_entry[entry] = Rule(function, space, names=names.under(entry))

    def __call__(self, context: Context, steps: int = 1) -> Action:
        """Return an action for each context. Where none is decided, it is any that is valid.

        The contexts are of one step, or have a first axis of `steps`.
        """
        if self._roster and self._by_entry:
            return self._for_unlike(self._roster, context, steps)
        batch = context.first.shape
        count = math.prod(batch)

        def flat(array: Numbers) -> np.ndarray:
            return np.asarray(array).reshape(count, *array.shape[len(batch) :])

        columns, tree = jax.tree.flatten(context.observation)
        columns, turns = list(map(flat, columns)), None
        mask = None if context.action_mask is None else flat(context.action_mask)
        if self.remembers:
            turns = np.column_stack([np.arange(count) % (count // steps), flat(context.first)])
        if context.decided is None:
            parts = self._checked(tree, columns, mask, turns)
        else:
            parts, decided = [idle.repeat(count, 0) for idle in self._idle], flat(context.decided)
            rows = np.flatnonzero(decided)
            if rows.size and self._batched:  # It would compile for each number of rows.
                rows = np.where(decided, np.arange(count), rows[0])
            if rows.size:
                given = jax.tree.map(lambda x: x[rows], (columns, mask, turns))
                for every, chosen in zip(parts, self._checked(tree, *given), strict=True):
                    every[rows] = chosen
        return self._tree.unflatten(
            rows.reshape(batch + part.leaf.shape).astype(part.dtype)
            for part, rows in zip(self._parts, parts, strict=True)
        )

    def _for_unlike(self, roster: Roster, context: Context, steps: int) -> Action:
        """Ask each member in its own spaces."""
        context = jax.device_get(context.replace(memory=None, previous={}))
        action, mask = (
            masks.first_allowed(self._space, None, context.first.shape),
            context.action_mask,
        )
        axis = context.first.ndim - 1
        for entry, places in roster.entries.items():
            choices = roster.spans(places[0])[1]
            is_masked = mask is not None and choices.stop > choices.start
            view = context.replace(
                observation=context.observation[entry],
                action_mask=mask[..., choices] if is_masked else None,
            )
            chosen = self._by_entry[entry](taken(view, places, axis), steps)
            for every, part in zip(*map(jax.tree.leaves, (action[entry], chosen)), strict=True):
                every[(slice(None),) * axis + (np.array(places),)] = part
        return jax.tree.map(lambda x: x.astype(jax.dtypes.canonicalize_dtype(x.dtype)), action)

    def _checked(
        self, tree: PyTree, columns: list[np.ndarray], mask: FlatMask, turns: Numbers
    ) -> list[np.ndarray]:
        """Return the action's parts for rows of the observation's, which make up a `tree`.

        `turns` has each row's lane and whether it starts an episode, if the rule remembers.
        """
        count, allowed = len(columns[0]), mask
        if mask is None and self._sizes:
            allowed = np.ones((count, sum(self._sizes)), bool)
        with blamed(self._name, _FORM):
            if self._batched:
                answers = self._batched(tree.unflatten(columns), allowed)
            else:
                answers = self._one_by_one(tree, columns, allowed, turns)
        try:
            return self._valid(answers, mask, count)
        except _Invalid:
            for index, row in enumerate(zip(*columns, strict=True)):
                at = slice(index, index + 1)
                one = (
                    jax.tree.map(lambda x, at=at: x[at], answers) if self._batched else answers[at]
                )
                try:
                    self._valid(one, None if mask is None else mask[at], 1)
                except _Invalid as fault:
                    chosen = (
                        jax.tree.map(lambda x: np.asarray(x[0]), one) if self._batched else one[0]
                    )
                    raise ConfigError(
                        f"{self._name} chose {repr(chosen) if isinstance(chosen, str) else chosen}"
                        f", which {fault}, for the observation {tree.unflatten(row)}"
                    ) from None
            raise ConfigError(f"{self._name} gives actions of different shapes") from None

    def _one_by_one(
        self, tree: PyTree, columns: list[np.ndarray], mask: FlatMask, turns: Numbers
    ) -> list[Action]:
        # Copies, since a rule may well write into what it is given.
        copies, function, memory = [x.copy() for x in columns], self._function, self._memory
        is_bare = tree.num_nodes == 1
        seen = copies[0] if is_bare else map(tree.unflatten, zip(*copies, strict=True))
        rows = zip(seen, [None] * len(copies[0]) if mask is None else mask.copy(), strict=True)
        if memory and turns is not None:
            return [memory(*turn, *row) for turn, row in zip(turns.tolist(), rows, strict=True)]
        return [function(observation, allowed) for observation, allowed in rows]

    def _valid(self, answers: Action, mask: FlatMask, count: int) -> list[np.ndarray]:
        try:
            given = spaces.leaves(self._space, *[answers] if self._batched else answers)
            pairs = zip(self._parts, given, strict=True)
            parts = [part.inside(values[1:], count) for part, values in pairs]
        except (TypeError, ValueError):
            raise _Invalid(f"is not in {self._space}{self._legend()}") from None
        if mask is not None and self._sizes:
            chosen = [
                masks.to_positions(part.leaf, rows.reshape(count, -1).astype(int))
                for part, rows in zip(self._parts, parts, strict=True)
                if not isinstance(part.leaf, Box)
            ]
            flags = self._firsts + np.concatenate(chosen, 1)
            if not mask[np.arange(count)[:, None], flags].all():
                raise _Invalid(self._forbidding(mask[0], flags[0]))
        return parts

    def _legend(self) -> str:
        columns = Columns(self._space, self._names, "action")
        named = [f"{value} is {name!r}" for own in columns for value, name in own.labels.items()]
        return f" (give a number: {', '.join(named)})" if named else ""

    def _forbidding(self, mask: np.ndarray, flags: np.ndarray) -> str:
        text = f"the mask {mask.astype(int)} forbids"
        if not self._names:
            return text
        choices = np.array(Columns(self._space, self._names, "action").choices)
        refused, allowed = (
            ", ".join(map(repr, choices[x].tolist())) for x in (flags[~mask[flags]], mask)
        )
        return f"{text} (it allows {allowed}, but not {refused})"


class _Part:
    """One leaf of the action's space, with all that its check needs worked out beforehand."""

    def __init__(self, leaf: spaces.Leaf) -> None:
        self.leaf, self.dtype = leaf, jax.dtypes.canonicalize_dtype(leaf.dtype)
        self._is_whole = leaf.dtype.kind != "f"
        self._bounds = np.array(spaces.bounds(leaf), float)
        low, high = np.nan_to_num(self._bounds)
        share = 0 if self._is_whole else _ROUNDING
        with np.errstate(over="ignore"):  # These are finite, so they keep infinities out as well.
            self._least, self._most = np.nan_to_num(
                [low - share * abs(low), high + share * abs(high)]
            )

    def inside(self, answers: Sequence[Numbers], count: int) -> np.ndarray:
        """Return the answers as one array, or raise a ValueError if any lies outside."""
        values = np.array(answers, float).reshape(count, *self.leaf.shape)
        good = (self._least <= values) & (values <= self._most)
        if not (good & (values == np.floor(values)) if self._is_whole else good).all():
            raise ValueError
        return values if self._is_whole else values.clip(*self._bounds)


def rule_for(function: RuleFunction, spec: Spec) -> Rule:
    spaces.check_resolution(spec.action_space)
    return Rule(function, spec.action_space, spec.roster, spec.names)


class _Invalid(Exception):
    pass
