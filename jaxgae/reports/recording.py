"""What `record` returns: a table of decisions, to print, to hand to pandas or to write as CSV."""

import csv
import dataclasses
import os
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgae.core import files
from jaxgae.core.errors import ConfigError, require
from jaxgae.core.numbers import number
from jaxgae.core.spec import Spec
from jaxgae.evaluation.decisions import as_text
from jaxgae.evaluation.recorder import Table, cells
from jaxgae.reports import tables, timeline

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN_ROWS, _SHOWN_COLUMNS, _SHOWN_ACTIONS = 5, 10, 8
_CELLS_AT_ONCE = 200_000


@dataclasses.dataclass(frozen=True, eq=False)
class Recording:
    """The decisions of some episodes. `columns` has the table as NumPy arrays, by name."""

    columns: Table
    _spec: Spec
    _time: float

    def __len__(self) -> int:
        return len(self.columns["episode"])

    def __repr__(self) -> str:
        columns, count = self.columns, len(np.unique(self.columns["episode"]))
        lines = [
            f"Recording of {count:,} episode{'s' * (count != 1)}: {len(self):,} decisions earned "
            f"{number(columns['reward'].sum())} in {number(self._time)} units of time"
        ]
        if "action" in columns and all(x.is_choice for x in self._spec.action_columns):
            common = Counter(columns["action"].tolist()).most_common(_SHOWN_ACTIONS)
            shares = [f"{_shown(action)} {times / len(self):.1%}" for action, times in common]
            lines.append(tables.aligned([["actions:", *shares]]))
        names = list(columns)[:_SHOWN_COLUMNS]
        rows = zip(*(map(_shown, columns[name][:_SHOWN_ROWS]) for name in names), strict=True)
        lines.append(tables.aligned([names, *rows]))
        if len(self) > _SHOWN_ROWS or len(columns) > _SHOWN_COLUMNS:
            lines.append(f"to_pandas() has all {len(self):,} rows and {len(columns):,} columns")
        return "\n".join(lines)

    def to_pandas(self) -> Any:
        """Return a DataFrame with a row for each decision. A picture is an array in one cell."""
        flat = {name: cells(x) if x.ndim > 1 else x for name, x in self.columns.items()}
        return require("pandas", "notebook").DataFrame(flat)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the table without its pictures. A name that would be a formula gets a ' first."""
        kept = {name: x for name, x in self.columns.items() if not timeline.has_arrays(x)}
        size = max(_CELLS_AT_ONCE // len(kept), 1)
        try:
            with (
                files.replacing(files.local(path).expanduser()) as partial,
                partial.open("w", encoding="utf-8", newline="") as file,
            ):
                writer = csv.writer(file)
                writer.writerow(map(as_text, kept))
                for start in range(0, len(self), size):
                    texts = (_written(x[start : start + size]) for x in kept.values())
                    writer.writerows(zip(*texts, strict=True))
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error}") from None

    def plot(
        self,
        episode: int = 0,
        *,
        start: float | None = None,
        stop: float | None = None,
        columns: Sequence[str] | None = None,
    ) -> "Figure":
        """Draw one episode's actions, observations and rewards along its time.

        It shows the time from `start` to `stop`, and without a `stop` up to 200 decisions.
        `columns` are drawn under the actions, in place of the usual ones.
        """
        return timeline.draw(self.columns, self._spec, episode, start, stop, columns)


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"array {value.shape}"
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else number(value)
    return str(value)


def _written(column: np.ndarray) -> list:
    """A float32 takes the fewest digits that give it back."""
    if column.dtype.kind == "O":
        return [as_text(x) if isinstance(x, str) else "" if x != x else x + 0 for x in column]
    if column.dtype.kind != "f" or ((column % 1 == 0) & (abs(column) < 2**53)).all():
        return column.astype(np.int64).tolist()
    if column.dtype == np.float64 and not np.isnan(column).any():
        return column.tolist()
    return np.where(np.isnan(column), "", column.astype(str)).tolist()
