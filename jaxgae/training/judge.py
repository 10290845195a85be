"""Evaluating a run's seeds: now and then to find each one's best, and at the end."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jaxgae.core.errors import TrainingError
from jaxgae.evaluation.evaluator import Episodes, Evaluator, without_unheard
from jaxgae.evaluation.scores import Evaluation, summarize_scores
from jaxgae.evaluation.verdicts import (
    as_row,
    describe_misses,
    is_better,
    summarize_constraints,
)
from jaxgae.learners.metrics import Constraint, Measures
from jaxgae.models.agent import Weights
from jaxgae.reports.logs import describe_trend
from jaxgae.storage.folder import Row
from jaxgae.training.journal import Journal

# Which of a seed's policies is scored, and why.
Occasion = Literal["periodic", "last", "best"]
Case = tuple[Journal, int, Weights]


@dataclasses.dataclass
class Judge:
    """Without an evaluator, nothing is scored."""

    evaluator: Evaluator | None
    constraints: Sequence[Constraint]
    measures: Measures

    def __post_init__(self) -> None:
        self._last: dict[tuple[int, int], Evaluation] = {}
        self._best: dict[tuple[int, int], Evaluation] = {}
        self._ahead: dict[tuple[int, int, Occasion], Evaluation] = {}

    def rehearse(self, journal: Journal, weights: Weights) -> None:
        if self.evaluator:
            self.evaluator.rehearse(weights, journal.starts[0].env_parameters)

    def score_ahead(
        self, occasion: Occasion, cases: Sequence[Case], rows: int, show: Callable[[float], None]
    ) -> None:
        """Score seeds in batches of about `rows` rows, for `periodic` and `final` to pick up."""
        if not (self.evaluator and self.evaluator.has_one_round):
            return
        if (size := rows // self.evaluator.rows_per_block) < 2:
            return
        for first in range(0, len(cases), size):
            batch = cases[first : first + size]
            each = [(weights, journal.starts[0].env_parameters) for journal, _, weights in batch]
            episodes = [_episodes(seed, occasion) for _, seed, _ in batch]
            weights, parameters = jax.tree.map(lambda *own: np.array(own), *each)

            def show_all(share: float, done: int = first) -> None:
                show(min((done + share * size) / len(cases), 1))

            scores = self.evaluator.together(weights, parameters, episodes, show_all)
            for index, score in scores.items():
                journal, seed, _ = batch[index]
                self._ahead[journal.slots[0], seed, occasion] = score

    def periodic(self, journal: Journal, seed: int, weights: Weights, chunk: Row) -> Row:
        """Return what the log's row gains. Always the same episodes, so that luck cancels."""
        score = self._score(journal, seed, weights, "periodic", lambda share: None)
        log = chunk, *journal.rows
        episodic = any(own["episodes"] for own in log)
        by_rate = not (score.terminates or any(own.get("terminations") for own in log))
        row = as_row(score, episodic)
        best = journal.best.get(seed)
        improved = not best or is_better(row, best.row, self.constraints, by_rate)
        return {**row, "eval.best": int(improved)}

    def final(
        self, journal: Journal, seed: int, weights: Weights, step: int, show: Callable
    ) -> TrainingError | None:
        """Score a seed's last policy, and its best, on episodes that neither was chosen on."""
        if not self.evaluator:
            return None
        place, best = (journal.slots[0], seed), journal.best.get(seed)
        earlier = best is not None and best.step != step
        try:
            last = self._score(journal, seed, weights, "last", lambda x: show(x / (1 + earlier)))
            self._last[place] = last
            if best and earlier:
                last = self._score(journal, seed, best.weights, "best", lambda x: show((1 + x) / 2))
        except TrainingError as error:
            self._last.pop(place, None)
            return error
        if best:
            self._best[place] = last
        for miss in describe_misses(self.constraints, self._last[place]):
            warnings.warn(f"with seed {seed}, {miss}", stacklevel=2)
        return None

    def trend(self, journal: Journal, seed: int) -> str:
        score = self._last.get((journal.slots[0], seed))
        rows = [row for row in journal.rows if row["seed"] == seed]
        return describe_trend(rows, score is not None and score.terminates)

    def summary(self, journal: Journal) -> dict[str, Any]:
        def scored(scores: dict[tuple[int, int], Evaluation]) -> tuple[dict[str, Any], ...]:
            own = [scores.get((journal.slots[0], seed)) for seed in journal.seeds]
            limits = summarize_constraints(self.constraints, own)
            return summarize_scores(own), {"constraints": limits} if limits else {}

        scores, limits = scored(self._last)
        summary = {"eval": scores, **limits}
        if journal.best:
            steps = [best and best.step for best in map(journal.best.get, journal.seeds)]
            scores, limits = scored(self._best)
            summary["best"] = {"step": steps, **scores, **limits}
        return summary

    def _score(
        self, journal: Journal, seed: int, weights: Weights, occasion: Occasion, show: Callable
    ) -> Evaluation:
        assert self.evaluator
        self.evaluator.heard |= {x for name, x in self.measures.items() if journal.has_value(name)}
        if (score := self._ahead.pop((journal.slots[0], seed, occasion), None)) is None:
            parameters = journal.starts[0].env_parameters
            score = self.evaluator(weights, parameters, _episodes(seed, occasion), show)
        return without_unheard(score, self.measures, self.evaluator.heard)


def _episodes(seed: int, occasion: Occasion) -> Episodes:
    return Episodes(seed, "periodic" if occasion == "periodic" else "final")
