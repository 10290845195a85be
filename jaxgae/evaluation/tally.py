"""Adding up, on the host, the blocks of steps of one round of evaluation."""

import numpy as np

from jaxgae.core.errors import ConfigError
from jaxgae.core.types import PyTree
from jaxgae.learners.measures import Measures


class Tally:
    """Reward, steps, time, termination and end of an episode in each of the first environments.

    The first `warmup` rows do not count.
    Each of `figures` is an amount, a weight and the number of reports.
    """

    def __init__(self, episodes: int, max_steps: int, measures: Measures, warmup: int) -> None:
        self._max_steps, self._measures = max_steps, measures
        self._warmup, self._discarded = warmup, 0
        self.totals = np.zeros((5, episodes))
        self.figures = {name: np.zeros((3, episodes)) for name in measures}

    @property
    def share(self) -> float:
        _, steps, *_, ended = self.totals
        done = (self._discarded + steps) / (self._warmup + self._max_steps)
        return float(np.where(ended > 0, 1, done).mean())

    @property
    def finished(self) -> bool:
        _, steps, *_, ended = self.totals
        return bool(((ended > 0) | (steps >= self._max_steps)).all())

    def add(self, amounts: PyTree, figures: dict[str, PyTree]) -> None:
        episodes = self.totals.shape[1]
        rows = np.array(amounts, float)[..., :episodes]
        early = min(self._warmup - self._discarded, rows.shape[1])
        if rows[-1, :early].any():
            raise ConfigError(
                "an episode ended within eval.warmup_steps, which is for tasks that never end"
            )
        rows[:, :early], self._discarded = 0, self._discarded + early
        _, steps, *_, ended = self.totals[:, None] + rows.cumsum(1) - rows
        counted = (ended == 0) & (steps < self._max_steps)
        counted[:early] = False
        self.totals += np.where(counted, rows, 0).sum(1)
        for name, (amount, weight, value) in figures.items():
            own = np.where(
                counted, np.array([amount, weight, ~np.isnan(value)], float)[..., :episodes], 0
            )
            if self._measures[name].kind == "last":
                own[0] *= own[2].cumsum(0) == own[2].sum(0)
                self.figures[name][0] *= ~own[2].any(0)
            self.figures[name] += own.sum(1)
