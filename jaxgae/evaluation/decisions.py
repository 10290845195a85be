"""A table with a row for each decision: what its columns are called, and how steps become rows."""

from operator import itemgetter

import jax
import numpy as np

from jaxgae.core.errors import ConfigError
from jaxgae.core.names import MOST_COLUMNS, Column
from jaxgae.core.spec import Spec
from jaxgae.core.types import Numbers, Places
from jaxgae.evaluation.recorder import Decisions, Recorded, Steps, Table, stacked_tables

_FIRST = "episode", "member", "time", "duration", "action", "reward"
_LAST = "info", "value", "advantage", "probability", "allowed"
# A spreadsheet runs a cell that starts with one of these.
_FORMULAS = "=", "+", "-", "@"


class Headers:
    """The columns of one agent, or of members with equal spaces, by their names in a table."""

    def __init__(self, spec: Spec) -> None:
        self.seen, self.taken = spec.observation_columns, spec.action_columns
        # An observation may well be called "time" or "value".
        self.observations = {
            "observation." * (x.name.partition(".")[0] in _FIRST + _LAST) + x.name: x
            for x in self.seen
        }
        self.actions = {self._of_action(x): x for x in self.taken}
        self.choices = self.taken.choices

    def by_choice(self, prefix: str, flat: Numbers) -> Table:
        """Split an array [N, choices], unless it has too many for a column each."""
        if flat is None or not self.choices:
            return {}
        if len(self.choices) > MOST_COLUMNS:
            return {prefix: flat}
        return {f"{prefix}.{name}": x for name, x in zip(self.choices, flat.T, strict=True)}

    def _of_action(self, column: Column) -> str:
        if len(self.taken) == 1:
            return "action"
        is_unnamed = column.name == "action" or column.name.startswith(("action[", "action."))
        return column.name if is_unnamed else f"action.{column.name}"


def headers_of(spec: Spec) -> dict[Places, Headers]:
    """Return those of each set of members with equal spaces. One agent is at place 0."""
    if spec.roster is None:
        return {(0,): Headers(spec)}
    return {places: Headers(spec.of_members(places)) for places in spec.roster.entries.values()}


def as_text(name: str) -> str:
    """Return a name as a CSV file holds it, where an apostrophe keeps a formula from running."""
    return "'" * name.lstrip().startswith(_FORMULAS) + name


def decision_table(recorded: Recorded, spec: Spec, advantages: Numbers) -> Table:
    """Return the columns [D], with the rows by episode, time and member."""
    steps, decided = recorded.steps, recorded.steps.decided
    step, member = np.nonzero(decided)
    duration, reward, heir = _until_next_decision(steps)
    table = {"episode": steps.episode[step]}
    if spec.roster:
        table["member"] = np.array(spec.roster.names, object)[member]
    table |= {"time": steps.time[step], "duration": duration, "reward": reward}
    for key, values in recorded.info.items():
        given = ~np.isnan(values) & (heir >= 0)
        given &= decided.any(1) | (key not in recorded.levels)
        totals, reports = (np.bincount(heir[given], x, len(step)) for x in (values[given], None))
        table[f"info.{key}"] = np.where(reports > 0, totals, np.nan)
    for name, values in {"value": steps.value, "advantage": advantages}.items():
        if values is not None:
            table[name] = np.broadcast_to(values.reshape(len(decided), -1), decided.shape)[decided]
    table |= _in_own_spaces(recorded.decisions, member, spec)

    def rank(name: str) -> int:
        start = name.partition(".")[0]
        start = "action" if start.startswith("action[") else start
        order = (*_FIRST, None, *_LAST)
        return order.index(start if start in order else None)

    return {name: table[name] for name in sorted(table, key=rank)}


def _until_next_decision(steps: Steps) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each decision's duration and reward, which run until that member's next.

    What a step pays to nobody in particular is split among those who last decided. The first of
    them is that step's heir, which is the third result [N].
    """
    decided, outcome, episode = steps.decided, steps.outcome, steps.episode
    step, _ = np.nonzero(decided)
    count = len(step)
    if outcome.context.deciding is None:
        return outcome.timestep.duration.astype(float), steps.reward, step
    if not count:
        raise ConfigError("no member made a decision in these steps: raise eval.max_steps")
    latest = np.where(decided, decided.cumsum().reshape(decided.shape) - 1, -1)
    latest = np.maximum.accumulate(latest)
    running = (latest >= 0) & (episode[step[latest]] == episode[:, None]) & outcome.context.present
    waits = np.broadcast_to(outcome.timestep.duration[:, None], decided.shape)
    own = np.where(running, outcome.timestep.reward, 0).astype(float)
    duration, reward = (np.bincount(latest[running], x[running], count) for x in (waits, own))
    # After a warm-up, a step may come before any decision, and then falls to the first.
    firsts = np.flatnonzero(np.diff(step, prepend=-1))
    group = (np.searchsorted(step[firsts], np.arange(len(decided)), "right") - 1).clip(0)
    group = (group + (episode[step[firsts[group]]] < episode)).clip(max=len(firsts) - 1)
    has_heir = episode[step[firsts[group]]] == episode
    shared = np.bincount(group, has_heir * (steps.reward - own.sum(1)), len(firsts))
    sizes = np.diff(firsts, append=count)
    return (
        duration,
        reward + np.repeat(shared / sizes, sizes),
        np.where(has_heir, firsts[group], -1),
    )


def _in_own_spaces(decisions: Decisions, member: np.ndarray, spec: Spec) -> Table:
    """Unlike members share the columns whose names are the same, and leave the others empty."""
    roster, each = spec.roster, headers_of(spec)
    if roster is None or roster.alike:
        return _columns(decisions, *each.values())
    tables, rows = [], [np.flatnonzero(np.isin(member, places)) for places in each]
    for (places, headers), own in zip(each.items(), rows, strict=True):
        flat = decisions.action_mask, decisions.probabilities
        mask, chances = jax.tree.map(itemgetter((..., roster.spans(places[0])[1])), flat)
        view = Decisions(
            observation=roster.own(places[0], decisions.observation),
            action=roster.own(places[0], decisions.action),
            action_mask=mask,
            probabilities=chances,
        )
        tables.append(_columns(jax.tree.map(itemgetter(own), view), headers))
    order = np.argsort(np.concatenate(rows))
    return {name: x[order] for name, x in stacked_tables(tables, [*map(len, rows)]).items()}


def _columns(decisions: Decisions, headers: Headers) -> Table:
    table = dict(zip(headers.observations, headers.seen.split(decisions.observation), strict=True))
    taken = headers.taken.split(decisions.action)
    for (name, column), values in zip(headers.actions.items(), taken, strict=True):
        labels = np.array([*column.labels.values()], object)
        table[name] = labels[values.astype(int) - int(column.low)] if column.labels else values
    return (
        table
        | headers.by_choice("probability", decisions.probabilities)
        | headers.by_choice("allowed", decisions.action_mask)
    )
