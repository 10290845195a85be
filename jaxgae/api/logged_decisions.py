"""Reading the decisions to imitate from a recording, a DataFrame or a CSV file."""

import dataclasses
import hashlib
import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from jaxgae.core import files, masks, spaces
from jaxgae.core.errors import ConfigError, nearest, require
from jaxgae.core.names import MOST_COLUMNS, Column
from jaxgae.core.roster import Roster, blank
from jaxgae.core.spec import Spec
from jaxgae.core.types import Action, FlatMask, Numbers, Observation, Places
from jaxgae.evaluation.decisions import Headers, as_text, headers_of
from jaxgae.learners.demonstrations import Demonstrations, Logged
from jaxgae.models.agent import Agent
from jaxgae.models.kinds import KindsAgent
from jaxgae.reports.recording import Recording

# What was worked out in float32 may pass a bound by this much.
_ROUNDING = 1e-6
_MOST_LISTED = 12


def is_log(origin: object) -> bool:
    if isinstance(origin, str | os.PathLike):
        return os.fspath(origin).lower().endswith(".csv") and not os.path.isdir(origin)
    return isinstance(origin, Recording) or (hasattr(origin, "columns") and hasattr(origin, "iloc"))


def digest(origin: Any) -> str:
    """Tell one recording or DataFrame from another, which may print alike."""
    found = hashlib.sha256()
    for name, column in _columns_of(origin, ()).items():
        found.update(name.encode())
        for part in column if column.dtype.kind == "O" else [column]:
            found.update(part.tobytes() if isinstance(part, np.ndarray) else str(part).encode())
    return found.hexdigest()


def read_log(origin: Any, spec: Spec, agent: Agent) -> Demonstrations:
    try:
        if isinstance(origin, Recording):
            for name in ("observation_space", "action_space"):
                old, new = getattr(origin._spec, name), getattr(spec, name)
                if not spaces.interchangeable(old, new):
                    raise ConfigError(f"the recording's {name} is {old}, but this run's is {new}")
            spec = dataclasses.replace(spec, names=origin._spec.names)
        named = [
            name for own in headers_of(spec).values() for name, x in own.actions.items() if x.labels
        ]
        return _demonstrations(_columns_of(origin, ["member", *named]), spec, agent)
    except ConfigError as error:
        raise ConfigError(f"start_from: {error}") from None


def _columns_of(origin: Any, texts: Sequence[str]) -> dict[str, np.ndarray]:
    if isinstance(origin, Recording):
        return origin.columns
    frame = _read_csv(origin, texts) if isinstance(origin, str | os.PathLike) else origin
    names = [str(name).strip() for name in frame.columns]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ConfigError(f"the log has two columns {twice[0]!r}")
    return {name: frame.iloc[:, place].to_numpy() for place, name in enumerate(names)}


def _read_csv(path: str | os.PathLike[str], texts: Sequence[str]) -> Any:
    pandas = require("pandas", "notebook")
    options = {"index_col": False, "keep_default_na": False, "na_values": [""], "low_memory": False}
    try:
        # It would only warn of rows with more cells than the header, and drop those cells.
        with warnings.catch_warnings(action="error", category=pandas.errors.ParserWarning):
            file = files.local(path).expanduser()
            frame = pandas.read_csv(file, dtype=dict.fromkeys(texts, str), **options)
    except (OSError, ValueError, pandas.errors.ParserWarning) as error:
        raise ConfigError(
            f"cannot read {path} as UTF-8 text with commas and one row of names: {error}".strip()
        ) from None
    return frame.dropna(how="all")


def _demonstrations(table: Mapping[str, np.ndarray], spec: Spec, agent: Agent) -> Demonstrations:
    if not (count := len(next(iter(table.values()), ()))):
        raise ConfigError("the log has no rows")
    everyone, roster = _Rows(table, np.arange(count)), spec.roster
    if roster and "reward" in agent.architecture.previous:
        raise ConfigError(
            "a team's log lacks the rewards that members saw: take those out of network.previous"
        )
    remembers = agent.has_memory or bool(agent.architecture.previous)
    kinds: dict[Places, Agent] = {tuple(range(spec.members or 1)): agent}
    members = episodes = np.zeros(count, int)
    if isinstance(agent, KindsAgent):
        kinds = {kind.places: kind.agent for kind in agent.kinds}
        members = everyone.choices("member", dict(enumerate(agent.roster.names)), "the members")
    elif roster and remembers:
        members = everyone.groups("member", "to tell whose memory a row belongs to")
    if remembers:
        episodes = everyone.groups("episode", "to tell where a memory starts afresh")
    order = np.lexsort((episodes, members))
    first: Numbers = np.diff([members[order], episodes[order]], prepend=-1).any(0)
    parts, rows, done = [], dict[int, np.ndarray](), 0
    for places, own in kinds.items():
        chosen = np.isin(members[order], places) | (len(kinds) == 1)
        if roster and not chosen.any():
            raise ConfigError(f"the log has no decision of {[roster.names[x] for x in places]}")
        headers = Headers(spec.of_members(places) if roster else spec)
        logged = _Rows(table, order[chosen]).logged(headers, own, first[chosen], spec.masked)
        parts.append(_in_team(logged, roster, places[0]) if roster and not roster.alike else logged)
        size = len(logged.first)
        turns = np.arange(size) if agent.has_memory else np.random.default_rng(0).permutation(size)
        rows |= dict.fromkeys(places, done + turns)
        done += size
    joined = jax.tree.map(lambda *each: np.concatenate(each), *parts)
    return Demonstrations(joined, [rows[place] for place in sorted(rows)])


def _in_team(logged: Logged, roster: Roster, place: int) -> Logged:
    """Put the rows of unlike members in the team's spaces, with blanks in the others' entries."""
    batch, entry, mask = logged.first.shape, roster.entry_of[place], None
    if logged.action_mask is not None:
        mask = masks.flatten(roster.action_space, {entry: logged.action_mask}, batch, np)
    return logged.replace(
        observation=blank(roster.observation_space, batch) | {entry: logged.observation},
        action=masks.first_allowed(roster.action_space, None, batch) | {entry: logged.action},
        action_mask=mask,
    )


@dataclasses.dataclass
class _Rows:
    """Some rows of a table, read with errors that name the cell."""

    table: Mapping[str, np.ndarray]
    rows: np.ndarray

    def logged(self, headers: Headers, agent: Agent, first: np.ndarray, masked: bool) -> Logged:
        architecture = agent.architecture
        observation = self._observation(headers, architecture.critic_only)
        action = self._action(headers)
        outcomes = {
            name: self.numbers(self._found([name], "for network.previous")).astype(np.float32)
            if name in architecture.previous
            else np.zeros(len(first), np.float32)
            for name in ("reward", "duration")
        }
        mask = self._mask(headers, observation, action) if masked else None
        return Logged(
            observation=observation, action_mask=mask, action=action, first=first, **outcomes
        )

    def groups(self, name: str, purpose: str) -> np.ndarray:
        """Number the column's distinct values."""
        values = self.table[self._found([name], purpose)][self.rows]
        return np.unique(values.astype(str), return_inverse=True)[1]

    def choices(self, name: str, labels: Mapping[int, str], what: str) -> np.ndarray:
        """Read names, or else their numbers, unless some name could be taken for a number."""
        name = self._found([name], f"to tell {what} apart")
        known = {form(label).strip(): x for x, label in labels.items() for form in (as_text, str)}
        is_plain = all(_number(label) in (None, value) for value, label in labels.items())

        def read(value: object) -> int | None:
            if isinstance(value, str) and value.strip() in known:
                return known[value.strip()]
            return int(x) if is_plain and (x := _number(value)) in labels else None  # type: ignore[arg-type]

        values = self.table[name][self.rows].tolist()
        if {list, np.ndarray} & set(map(type, values)):
            values = [x if np.isscalar(x) else None for x in values]
        meanings = {value: read(value) for value in values}
        if None in meanings.values():
            index = next(i for i, value in enumerate(values) if meanings[value] is None)
            hint = nearest(str(values[index]), labels.values())
            numbers = f"numbered from {min(labels)}" if is_plain else "which must come as text"
            self._refuse(
                name, index, f"{hint}, but {what} are {_listed([*labels.values()])}, {numbers}"
            )
        return np.array([meanings[value] for value in values])

    def numbers(self, name: str, shape: tuple[int, ...] = ()) -> np.ndarray:
        values = self.table[name][self.rows]
        if values.dtype.kind not in "biuf":
            try:
                values = np.array(
                    values.tolist() if values.dtype.kind in "OU" else [], None if shape else float
                )
            except (TypeError, ValueError):
                values = np.zeros(0)
        if values.shape != (len(self.rows), *shape) or values.dtype.kind not in "biuf":
            given = self.table[name][self.rows]
            fits = (np.shape(x) == shape if shape else _number(x) is not None for x in given)
            index = next((index for index, good in enumerate(fits) if not good), 0)
            self._refuse(
                name, index, f", which is no {f'array of shape {shape}' if shape else 'number'}"
            )
        if values.dtype.kind == "f":
            self._check(name, ~(abs(values) <= np.finfo(np.float32).max), "is no finite number")
        return values

    def _observation(self, headers: Headers, critic_only: Sequence[str]) -> Observation:
        """The actor never sees what is `critic_only`, so a log need not have that."""
        space, hidden = headers.seen.space, tuple(f"{key}." for key in critic_only)
        forms = {
            name: [name, x.name] if x.name != "action" else [name]
            for name, x in headers.observations.items()
            if not f"{x.part}.".startswith(hidden)
        }
        if missing := [name for name, own in forms.items() if not self._present(own)]:
            self._lacks(missing, "for the observation, as env.observation_names or its keys say")
        blanks = headers.seen.split(blank(space, (len(self.rows),)))
        values = [
            self._inside(self._present(forms[name])[0], column, column.is_whole)
            if name in forms
            else filler
            for (name, column), filler in zip(headers.observations.items(), blanks, strict=True)
        ]
        return spaces.map_leaves(
            lambda leaf, x: x.astype(spaces.observed_dtype(leaf)),
            space,
            headers.seen.joined(values),
        )

    def _action(self, headers: Headers) -> Action:
        values = []
        for name, column in headers.actions.items():
            name = self._found(
                [name, *{column.name} - headers.observations.keys()], "for the action"
            )
            values.append(
                self.choices(name, column.labels, "the actions")
                if column.labels
                else self._inside(name, column, True).clip(column.low, column.high)
            )
        return spaces.map_leaves(
            lambda leaf, x: x.astype(jax.dtypes.canonicalize_dtype(leaf.dtype)),
            headers.taken.space,
            headers.taken.joined(values),
        )

    def _mask(self, headers: Headers, observation: Observation, action: Action) -> FlatMask:
        """Without its masks, a log teaches the same choices, and only takes longer to learn."""
        space, size, batch = headers.taken.space, len(headers.choices), (len(self.rows),)
        names = ["allowed"] if size > MOST_COLUMNS else [f"allowed.{x}" for x in headers.choices]
        if not self._present(names):
            mask = masks.flatten(space, masks.given_or_observed(None, observation), batch, np)
        else:
            shape = (size,) * (size > MOST_COLUMNS)
            each = [self.numbers(self._found([x], "for the mask"), shape) > 0 for x in names]
            mask = np.column_stack(each)
        chosen = [
            masks.to_positions(leaf, part.reshape(*batch, -1).astype(int))
            for leaf, part in spaces.leaves(space, action)
            if masks.branch_sizes(leaf)
        ]
        if chosen:
            places = np.cumsum([0, *masks.branch_sizes(space)[:-1]]) + np.hstack(chosen)
            if not (is_allowed := np.take_along_axis(mask, places, 1).all(1)).all():
                row = self.rows[is_allowed.argmin()]
                raise ConfigError(
                    f"in row {row}, counted from 0, the log's mask forbids its action"
                )
        return mask

    def _inside(self, name: str, column: Column, is_bounded: bool) -> np.ndarray:
        values, margin = self.numbers(name, column.shape), _ROUNDING * (not column.is_whole)
        low, high = (
            x + sign * margin * min(abs(x), 1e30)
            for x, sign in ((column.low, -1), (column.high, 1))
        )
        if is_bounded:
            kind = "whole number" if column.is_whole else "number"
            bad = spaces.outside(values, low, high, column.is_whole and values.dtype.kind == "f")
            self._check(name, bad, f"is no {kind} from {column.low:g} to {column.high:g}")
        return values

    def _present(self, names: Sequence[str]) -> list[str]:
        forms = (form for name in names for form in (name.strip(), as_text(name).strip()))
        return [form for form in forms if form in self.table]

    def _found(self, names: Sequence[str], purpose: str) -> str:
        return (self._present(names) or self._lacks(names[:1], purpose))[0]

    def _lacks(self, names: Sequence[str], purpose: str) -> NoReturn:
        raise ConfigError(
            f"the log needs the column{'s' * (len(names) > 1)} {_listed(names)} {purpose}"
            f"{nearest(names[0], self.table)}, but has {_listed([*self.table])}"
        )

    def _check(self, name: str, bad: np.ndarray, fault: str) -> None:
        if bad.any():
            self._refuse(name, bad.reshape(len(bad), -1).any(1).argmax(), f", which {fault}")

    def _refuse(self, name: str, index: Numbers, reason: str) -> NoReturn:
        value = self.table[name][row := self.rows[index]]
        shown = "an array" if np.ndim(value) else repr(value) if isinstance(value, str) else value
        raise ConfigError(f"in row {row}, counted from 0, {name!r} is {shown}{reason}")


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError):
        return None


def _listed(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_LISTED
    return ", ".join(map(repr, names[:_MOST_LISTED])) + f" and {rest:,} more" * (rest > 0)
