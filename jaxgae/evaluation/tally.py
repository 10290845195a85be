"""Adding up one round of evaluation on the host, and deciding how long it must go on."""

from collections.abc import Iterator

import numpy as np

from jaxgae.core.errors import ConfigError
from jaxgae.core.types import PyTree
from jaxgae.evaluation.scores import Ratio, half_width, standard_error
from jaxgae.learners.metrics import Measures

# Unless a user sets it, a run has the first of these lengths, and may double up to the last.
_FIRST_STEPS, _GROWING_STEPS, _MOST_STEPS = 10_000, 40_000, 160_000
# The totals are noted here, which is at an eighth, a quarter and a half of any such length.
_MARKS = 1200, *(_FIRST_STEPS // 4 * 2**power for power in range(24))
# Episodes are awaited for this many times as long as the longest that has ended.
_PATIENCE = 16
# A drift is real beyond this many half-widths, and matters beyond this share of a figure's size.
_NOISE, _NEGLIGIBLE = 1.3, 0.005
# A backlog that grows steadily doubles with the time, and one that only wanders grows by 1.4.
_GROWTH = 1.7
REWARD = "reward_rate"


class Tally:
    """The totals of one episode in each of the first environments.

    `totals` are the reward, steps, time, termination and end. Each of `figures` is an amount, a
    weight and the number of reports. The first `warmup` rows count in neither.

    Without `max_steps` or a warm-up, it plays until the episodes end. If none does, it plays until
    the second eighth of the run agrees with the last three quarters, and counts those alone.
    """

    def __init__(
        self, episodes: int, max_steps: int | None, measures: Measures, warmup: int, time_limit: int
    ) -> None:
        self.is_automatic = not (max_steps or warmup)
        self._length, self._measures = max(max_steps or _FIRST_STEPS, time_limit), measures
        if self.is_automatic:
            self._length = next(mark for mark in _MARKS if mark >= self._length)
        self._warmup, self._discarded, self._played = warmup, 0, 0
        self.totals = np.zeros((5, episodes))
        self.figures = {name: np.zeros((3, episodes)) for name in measures}
        self.finished, self.unsettled = False, set[str]()
        self.earned, self._last_moved = np.zeros(episodes), np.zeros(episodes)
        self._sizes = {name: np.zeros(episodes) for name in (REWARD, *measures)}
        self._earlier: dict[int, tuple[np.ndarray, dict[str, np.ndarray]]] = {}

    @property
    def share(self) -> float:
        _, steps, *_, ended = self.totals
        done = (self._discarded + steps) / (self._warmup + self._length)
        return float(np.where(ended > 0, 1, done).mean())

    @property
    def stalled(self) -> bool:
        """Whether an episode was cut after the clock had stood still for most of it."""
        _, steps, *_, ended = self.totals
        return bool(((ended == 0) & (2 * self._last_moved < steps)).any())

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
        counted = (ended == 0) & (steps < self._length)
        counted[:early] = False
        rows = np.where(counted, rows, 0)
        self.totals += rows.sum(1)
        self.earned, self._played = self.totals[0].copy(), self._played + len(counted)
        self._last_moved = np.maximum(self._last_moved, ((rows[2] > 0) * (steps + 1)).max(0))
        self._sizes[REWARD] += abs(rows[0]).sum(0)
        for name, (amount, weight, value) in figures.items():
            block = np.array([amount, weight, ~np.isnan(value)], float)[..., :episodes]
            block = np.where(counted, block, 0)
            if self._measures[name].kind == "last":
                block[0] *= block[2].cumsum(0) == block[2].sum(0)
                self.figures[name][0] *= ~block[2].any(0)
            self.figures[name] += block.sum(1)
            self._sizes[name] += abs(block[0]).sum(0)
        if self._played in _MARKS:
            self._earlier[self._played] = (
                self.totals.copy(),
                {k: x.copy() for k, x in self.figures.items()},
            )
        _, steps, *_, ended = self.totals
        if ((ended > 0) | (steps >= self._length)).all():
            self.finished = ended.all() or not (self.is_automatic and self._goes_on())

    def _goes_on(self) -> bool:
        """Double the length, or else leave out the warm-up of a task that never ends."""
        _, steps, *_, ended = self.totals
        if ended.any():
            is_worth_it = self._length < _PATIENCE * steps[ended > 0].max()
        else:
            moving = dict(self._drifting()) if not self.stalled else {}
            self.unsettled = set(moving)
            is_worth_it = bool(moving) and (
                self._length < _GROWING_STEPS or not all(moving.values())
            )
        if is_worth_it and self._length < _MOST_STEPS:
            self._length, self.unsettled = 2 * self._length, set()
            return True
        if not (ended.any() or self.stalled):
            totals, figures = self._earlier[self._length // 4]
            self.totals -= totals
            self._last_moved -= totals[1]
            self.figures = {name: x - figures[name] for name, x in self.figures.items()}
        return False

    def _drifting(self) -> Iterator[tuple[str, bool]]:
        """Yield each figure that has not settled, and whether it grows without a sign of ending."""
        marks = [mark for mark in _MARKS if mark <= self._length][-4:]
        for name in (
            REWARD,
            *(k for k, measure in self._measures.items() if not measure.per_episode),
        ):
            sums = [
                totals[[0, 2]] if name == REWARD else figures[name][:2]
                for totals, figures in map(self._earlier.__getitem__, marks)
            ]
            early, middle, last, late = (
                Ratio(*sums[b] - sums[a]) for a, b in ((0, 1), (1, 2), (2, 3), (1, 3))
            )
            if (
                early.value is None
                or middle.value is None
                or last.value is None
                or late.value is None
            ):
                continue
            grows = abs(last.value) > _GROWTH * abs(middle.value) > _GROWTH**2 * abs(early.value)
            noise = half_width(standard_error(late.influence - early.influence), len(late.amounts))
            least = _NEGLIGIBLE * self._sizes[name].sum() / sums[3][1].sum()
            if (
                grows
                if noise is None
                else abs(late.value - early.value) > max(_NOISE * noise, least)
            ):
                yield name, grows
