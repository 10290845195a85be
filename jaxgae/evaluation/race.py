"""Choosing the best of many trials, by giving more episodes to those that are close."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxgae.evaluation.scores import Evaluation, Ratio
from jaxgae.evaluation.verdicts import MEASURES, paired
from jaxgae.learners.metrics import Constraint

# A trial drops out this many half-widths behind. It is over 1, as a race looks many times.
_NOISE = 1.5
# A stage spends up to one part in this many of what is left.
_PARTS = 3
# Trials that have fared exactly alike in this many batches are taken for the same rule.
_TWINS_AFTER = 4
_ROUNDING = 1e-6


@dataclasses.dataclass(eq=False)
class Trial:
    """`scores` have one entry for each call of the evaluator, and came to so many `batches`."""

    number: int
    settings: dict[str, Any]
    scores: list[Evaluation] = dataclasses.field(default_factory=list)
    batches: int = 0

    def ratio(self, name: str) -> Ratio:
        """Pool a measure or a figure. It has no value if any of its parts was denied one."""
        parts = [ratio_of(score, name) for score in self.scores]
        pooled = type(parts[0])(*map(np.hstack, zip(*parts, strict=True)))
        return pooled.voided() if any(name in score._void for score in self.scores) else pooled


def ratio_of(score: Evaluation, name: str) -> Ratio:
    return score.ratio(name) if name in MEASURES else score.figures[name]


@dataclasses.dataclass(frozen=True)
class Race:
    """All trials have played the same episodes, or the first of them."""

    trials: Sequence[Trial]
    measure: str
    constraints: Sequence[Constraint]

    def run(self, budget: int, play: Callable[[Trial, int], None]) -> None:
        """Double the contenders' episodes until one is left, or `budget` batches are spent."""
        field, played = list(self.trials), 1
        while len(field := self._contenders(field, max(budget // (_PARTS * played), 2))) > 1:
            if not (more := min(played, budget // len(field))):
                return
            for trial in field:
                play(trial, more)
            budget, played = budget - more * len(field), played + more

    def ranked(self) -> list[Trial]:
        """The winner comes first. Among those that keep the limits, it stayed in the longest."""

        def badness(trial: Trial) -> tuple[float, ...]:
            mean, shortfall = self.mean(trial), self.shortfall(trial)
            faults = mean is None, shortfall > 0, bool(self.unmet(trial))
            return *faults, -trial.batches, shortfall, -(mean or 0)

        return sorted(self.trials, key=badness)

    def mean(self, trial: Trial) -> float | None:
        return trial.ratio(self.measure).value

    def gain(self, trial: Trial, other: Trial) -> tuple[float | None, float | None]:
        """Return the paired gain on another, and its half-width, in the episodes that both met."""
        found = paired(trial.ratio(self.measure), other.ratio(self.measure))
        return found["gain"], found["gain_half_width"]

    def shortfall(self, trial: Trial, half_widths: float = 0.0) -> float:
        """Return how far a trial is past the limits, less that many half-widths of its figures.

        A verdict's tolerance is not for a search to use up: it is left for the fresh episodes.
        """
        total = 0.0
        for limit in self.constraints:
            figure = trial.ratio(limit.name)
            if (value := figure.value) is None:
                return np.inf
            excess = limit.excess(value) - half_widths * (figure.half_width or 0)
            total += max(excess / (limit.size or 1) - _ROUNDING, 0)
        return total

    def unmet(self, trial: Trial, half_widths: float = 1.0) -> list[str]:
        """Return the keys whose limits are broken or undecided."""
        found = {}
        for limit in self.constraints:
            figure = trial.ratio(limit.name)
            margin = figure.half_width and half_widths * figure.half_width
            if limit.verdict(figure.value, margin) != "met":
                found[limit.measure.key] = True
        return [*found]

    def _contenders(self, field: list[Trial], room: int) -> list[Trial]:
        """Only one that surely keeps the limits puts others out. The best that keeps them stays."""
        field = [x for x in field if self.mean(x) is not None and not self.shortfall(x, _NOISE)]
        field.sort(key=lambda trial: (self.shortfall(trial), -(self.mean(trial) or 0)))
        safe = [x for x in field if not (self.shortfall(x) or self.unmet(x))]
        if leader := next((x for x in safe if not self.unmet(x, _NOISE)), None):
            field = [x for x in field if not self._is_behind(x, leader)]
        names = self.measure, *(limit.name for limit in self.constraints)
        distinct: dict[bytes, Trial] = {}
        twins = []
        for trial in field:
            outcome = np.array([trial.ratio(name) for name in names]).tobytes()
            if distinct.setdefault(outcome, trial) is not trial and trial.batches < _TWINS_AFTER:
                twins.append(trial)
        kept = [*distinct.values(), *twins][:room]
        return [*kept[:-1], safe[0]] if safe and safe[0] not in kept else kept

    def _is_behind(self, trial: Trial, leader: Trial) -> bool:
        gain, margin = self.gain(trial, leader)
        return gain is not None and margin is not None and -gain > _NOISE * margin
