"""What a run gives to its callbacks and to its caller."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jaxgae.core.errors import ConfigError, require
from jaxgae.learners.state import State
from jaxgae.models.agent import Agent, Discounting, Weights
from jaxgae.policies.policy import Policy
from jaxgae.reports import tables
from jaxgae.storage.checkpoints import NO_BEST
from jaxgae.storage.folder import Row
from jaxgae.training.runner import seed_state


class Best(NamedTuple):
    """A seed at its best evaluation so far, which `row` of the log holds."""

    step: int
    row: Row
    weights: Weights
    discounting: Discounting | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """A run so far, as a callback sees it. `metrics` is the log: a row per seed and chunk."""

    steps: int
    metrics: list[Row] = dataclasses.field(repr=False)
    _agent: Agent = dataclasses.field(repr=False)
    _states: State = dataclasses.field(repr=False)
    _discounting: Discounting | None = dataclasses.field(default=None, repr=False)
    _slots: range = dataclasses.field(repr=False)
    _failures: list[str | None] = dataclasses.field(repr=False)
    _best: list[Best | None] = dataclasses.field(repr=False)

    def policy(self, seed_index: int = 0, *, step: Literal["best"] | None = None) -> Policy:
        """Return the policy of one seed: as it is now, or at its "best" evaluation."""
        if not -len(self._slots) <= seed_index < len(self._slots):
            raise IndexError(
                f"seed_index is {seed_index}, but the run has {len(self._slots)} seed(s)"
            )
        if step is None:
            learned = self._states.weights, self._discounting
            return Policy(self._agent.copy(), *seed_state(learned, self._slots[seed_index]))
        if step != "best":
            raise ConfigError(f'step must be "best", not {step!r}: load_policy takes a number too')
        if (best := self._best[seed_index]) is None:
            raise ConfigError(f"this run {NO_BEST}")
        return Policy(self._agent.copy(), best.weights, best.discounting)

    def to_pandas(self) -> Any:
        """Return `metrics` as a DataFrame, with NaN where a value does not exist."""
        pandas = require("pandas", "notebook")
        return pandas.DataFrame(self.metrics).apply(pandas.to_numeric)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Result(Report):
    """A finished run. `summary` is the content of summary.json; `run_dir` is None without `out`."""

    summary: dict[str, Any]
    run_dir: Path | None
    # For `resume`: the config, the parts, which of those were objects, and the working directory.
    # Nothing in this package looks into them.
    _config: Any = None
    _parts: Any = None
    _objects: Sequence[str] = ()
    _directory: str | None = None

    def __repr__(self) -> str:
        where = f"\nin {self.run_dir}" if self.run_dir else ""
        return tables.run_summary(self.summary) + where

    def __getstate__(self) -> dict[str, Any]:
        """A user's parts may not pickle. `resume` then asks for them, as it does for a folder."""
        return {**vars(self), "_parts": None}


Callback = Callable[[Report], object]
