"""A user's plain function for one decision, applied to batches of them and checked."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from jaxgae.core import masks, spaces
from jaxgae.core.errors import ConfigError, blamed
from jaxgae.core.programs import Program
from jaxgae.core.roster import Roster, taken
from jaxgae.core.spec import Spec
from jaxgae.core.types import Action, FlatMask, Numbers, Observation
from jaxgae.models.agent import Context
from jaxgae.policies.rule_memory import RuleMemory

RuleFunction: TypeAlias = Callable[[Observation, FlatMask], Action]

_FORM = "rule(observation, action_mask) -> action, for one environment"
# The rule saw float32, so what it works out may pass a bound by that much.
_ROUNDING = 1e-6


class Rule:
    """A jitted function runs on all rows at once. Any other is never traced: it may have state."""

    def __init__(
        self, function: RuleFunction, action_space: Space, roster: Roster | None = None
    ) -> None:
        self._function, self._space, self._roster = function, action_space, roster
        self._name = f"the rule {getattr(function, '__name__', type(function).__name__)}"
        self._sizes = masks.branch_sizes(action_space)
        is_jitted = isinstance(function, jax.stages.Wrapped)
        self._batched = Program(jax.vmap(function), None) if is_jitted else None
        self._memory = None if is_jitted else RuleMemory(function, self._name)
        self.remembers = bool(self._memory and self._memory.places)
        self._by_entry = {}
        if roster and not roster.alike:
            for entry, places in roster.entries.items():
                self._by_entry[entry] = Rule(function, roster.action_spaces[places[0]])

    def __call__(self, context: Context, steps: int = 1) -> Action:
        """Return an action for each context. Where none is decided, it is any that is valid.

        The contexts are of one step, or have a first axis of `steps`.
        """
        if self._roster and self._by_entry:
            return self._for_unlike(self._roster, context, steps)
        batch = context.first.shape
        count = math.prod(batch)
        observation, mask, decided = jax.tree.map(
            lambda x: np.asarray(x).reshape(count, *x.shape[len(batch) :]),
            (context.observation, context.action_mask, context.decided),
        )
        if mask is None and self._sizes:
            mask = np.ones((count, sum(self._sizes)), bool)
        turns = None
        if self.remembers:
            turns = np.column_stack([np.arange(count) % (count // steps), np.ravel(context.first)])
        if decided is None:
            action = self._checked(observation, mask, turns)
        else:
            action = masks.first_allowed(self._space, mask, (count,))
            # A jitted rule gets every row, or it would compile for each number of them.
            rows = np.where(decided, np.arange(count), decided.argmax())
            rows = rows if self._batched else np.flatnonzero(decided)
            if decided.any():
                chosen = self._checked(*jax.tree.map(lambda x: x[rows], (observation, mask, turns)))
                for _, every, part in spaces.leaves(self._space, action, chosen):
                    every[rows] = part

        def shaped(leaf: spaces.Leaf, rows: np.ndarray) -> np.ndarray:
            return rows.reshape(batch + leaf.shape).astype(
                jax.dtypes.canonicalize_dtype(leaf.dtype)
            )

        return spaces.map_leaves(shaped, self._space, action)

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

    def _checked(self, observation: Observation, mask: FlatMask, turns: Numbers) -> Action:
        """`turns` has each row's lane and whether it starts an episode, if the rule remembers."""
        columns, tree = jax.tree.flatten(observation)
        calls: list[Callable] = [self._function] * len(columns[0])
        if self._memory and turns is not None:
            calls = [functools.partial(self._memory, *turn) for turn in turns.tolist()]
        with blamed(self._name, _FORM):
            if self._batched:
                answers = self._batched(observation, mask)
            else:
                # Copies, since a rule may well write into what it is given.
                rows = zip(*map(np.copy, columns), strict=True)
                each = [None] * len(columns[0]) if mask is None else mask.copy()
                answers = [
                    call(jax.tree.unflatten(tree, row), allowed)
                    for call, row, allowed in zip(calls, rows, each, strict=True)
                ]
        try:
            return self._valid(answers, mask, len(columns[0]))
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
                        f"{self._name} chose {chosen}, which {fault}, for the observation "
                        f"{jax.tree.unflatten(tree, row)}"
                    ) from None
            raise ConfigError(f"{self._name} gives actions of different shapes") from None

    def _valid(self, answers: Action, mask: FlatMask, count: int) -> Action:
        def inside(leaf: spaces.Leaf, *given: Numbers) -> np.ndarray:
            values = np.array(given, float).reshape(count, *leaf.shape)
            low, high = (bound.astype(float) for bound in spaces.bounds(leaf))
            whole = leaf.dtype.kind != "f"
            nearest = values.clip(low, high)
            slack = 0 if whole else _ROUNDING * np.abs(nearest)
            finite = np.isfinite(values).all()
            if not finite or spaces.outside(values, low - slack, high + slack, whole).any():
                raise ValueError
            return nearest

        try:
            action = spaces.map_leaves(
                inside, self._space, *[answers] if self._batched else answers
            )
        except (TypeError, ValueError):
            raise _Invalid(f"is not in {self._space}") from None
        if mask is not None:
            chosen = [
                masks.to_positions(leaf, rows.reshape(count, -1).astype(int))
                for leaf, rows in spaces.leaves(self._space, action)
                if not isinstance(leaf, Box)
            ]
            places = np.cumsum([0, *self._sizes[:-1]]) + np.hstack(chosen) if chosen else None
            if places is not None and not np.take_along_axis(mask, places, 1).all():
                raise _Invalid(f"the mask {mask[0].astype(int)} forbids")
        return action


def rule_for(function: RuleFunction, spec: Spec) -> Rule:
    spaces.check_resolution(spec.action_space)
    return Rule(function, spec.action_space, spec.roster)


class _Invalid(Exception):
    pass
