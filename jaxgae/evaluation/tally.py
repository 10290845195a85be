"""Adding up one round of evaluation on the host, and deciding how long it must go on."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxgae.core.errors import ConfigError, TrainingError
from jaxgae.core.types import PyTree
from jaxgae.evaluation.scores import Ratio, half_width, standard_error
from jaxgae.learners.metrics import Measures

# Unless a user sets it, a run has the first of these lengths, and may double up to the last.
FIRST_STEPS, _GROWING_STEPS, _MOST_STEPS = 10_000, 40_000, 160_000
# The totals are noted after every so many rows.
_STRIDE = 100
# Episodes are awaited for this many times as long as the longest that has ended.
_PATIENCE = 16
# A drift is real beyond this many half-widths, and matters beyond this share of a figure's size.
_NOISE, _NEGLIGIBLE = 1.3, 0.005
# A false alarm there costs the score, and not just more steps.
_FINAL_NOISE = 2.5
# A backlog that grows steadily doubles with the time, and one that only wanders grows by 1.4.
_GROWTH = 1.7
REWARD = "reward_rate"
WARMUP_ADVICE = "eval.warmup_steps, which is for tasks that never end: set it to 0"


class WarmupError(ConfigError, TrainingError):
    """The setting is at fault, but a run that meets this in evaluation keeps its policy."""


class Tally:
    """The totals of one episode in each of the first environments.

    `totals` are the reward, steps, time, termination and end. Each of `figures` is an amount, a
    weight and the number of reports. The first `warmup` rows count in neither.

    Without `max_steps` or a warm-up, it plays until the episodes end. If none does, it plays until
    the second eighth of the run agrees with the last three quarters, and counts most of those.
    `first` numbers its first episode among those of all rounds, and its length has had `doublings`.

    A row counts if it was `counted` in its block, and in the end lies between its episode's `ends`.
    """

    def __init__(
        self,
        episodes: int,
        max_steps: int | None,
        measures: Measures,
        warmup: int,
        time_limit: int,
        first: int = 0,
        doublings: int = 0,
    ) -> None:
        self.is_automatic = not (max_steps or warmup)
        self._length, self._measures = max(max_steps or FIRST_STEPS, time_limit), measures
        if self.is_automatic:
            doublings = max(doublings, math.ceil(math.log2(self._length / FIRST_STEPS)))
            self._length = FIRST_STEPS * 2**doublings
        self._warmup, self._discarded, self.played, self.checksum = warmup, 0, 0, 0
        self.totals = np.zeros((5, episodes))
        self.figures = {name: np.zeros((3, episodes)) for name in measures}
        self.finished, self.stalled, self.unsettled = False, False, set[str]()
        self.numbers, self._windows = first + np.arange(episodes), dict[str, tuple]()
        self.earned, self._last_moved = np.zeros(episodes), np.zeros(episodes)
        self._sizes = {name: np.zeros(episodes) for name in (REWARD, *measures)}
        self._earlier: dict[int, np.ndarray] = {}
        self.ends = np.repeat([[0], [np.inf]], episodes, 1)

    @property
    def share(self) -> float:
        _, steps, *_, ended = self.totals
        done = (self._discarded + steps) / (self._warmup + self._length)
        return float(np.where(ended > 0, 1, done).mean())

    def add(self, amounts: PyTree, figures: dict[str, PyTree]) -> None:
        episodes = self.totals.shape[1]
        rows = np.array(amounts, float)[..., :episodes]
        early = min(self._warmup - self._discarded, rows.shape[1])
        if rows[-1, :early].any():
            raise WarmupError(f"an episode ended within {WARMUP_ADVICE}")
        rows[:, :early], self._discarded = 0, self._discarded + early
        _, steps, *_, ended = self.totals[:, None] + rows.cumsum(1) - rows
        self.counted = counted = (ended == 0) & (steps < self._length)
        counted[:early] = False
        rows = np.where(counted, rows, 0)
        if self._warmup and rows[3].any():
            raise WarmupError(f"an episode terminated, so its return would lack {WARMUP_ADVICE}")
        self.totals += rows.sum(1)
        self.earned, self.played = self.totals[0].copy(), self.played + len(counted)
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
        _, steps, *_, ended = self.totals
        if self.is_automatic and not (ended.any() or self.played % _STRIDE):
            self._earlier[self.played] = np.vstack([self.totals, *self.figures.values()])
        if ((ended > 0) | (steps >= self._length)).all():
            self.stalled = bool(((ended == 0) & (2 * self._last_moved < steps)).any())
            self.finished = bool(ended.all()) or not (self.is_automatic and self._goes_on())

    def _goes_on(self) -> bool:
        """Double the length, or else leave out the warm-up of a task that never ends."""
        _, steps, *_, ended = self.totals
        if ended.any():
            is_worth_it = self._length < _PATIENCE * steps[ended > 0].max()
        else:
            moving = dict(self._drifting()) if not self.stalled else {}
            self.unsettled, is_hopeless = set(moving), all(moving.values())
            is_worth_it = bool(moving) and not (is_hopeless and self._length >= _GROWING_STEPS)
        if is_worth_it and self._length < _MOST_STEPS:
            self._length, self.unsettled = 2 * self._length, set()
            return True
        if not (ended.any() or self.stalled):
            # Each run has its own window, or all would count the same part of a daily cycle.
            start, end = (self.numbers * step % 1 / 8 for step in (2**0.5, 3**0.5))
            self.ends = np.array([[*map(self._row, x)] for x in (1 / 4 + start, 1 - end)])
            at, windows = self._earlier, enumerate(self.ends.T)
            kept = np.transpose([at[b][:, i] - at[a][:, i] for i, (a, b) in windows])
            self.totals, *figures = np.split(kept, range(5, len(kept), 3))
            self.figures = dict(zip(self.figures, figures, strict=True))
        self._earlier = {}
        return False

    def _row(self, part: float) -> int:
        return int(part * self._length) // _STRIDE * _STRIDE

    def _drifting(self) -> Iterator[tuple[str, bool]]:
        """Yield each figure that has not settled, and whether it grows without a sign of ending."""
        rows = {REWARD: [0, 2]} | {
            name: [5 + 3 * index, 6 + 3 * index]
            for index, (name, measure) in enumerate(self._measures.items())
            if not measure.per_episode
        }
        for name, pair in rows.items():
            a, b, c, d = (self._earlier[self._row(x)][pair] for x in (1 / 8, 1 / 4, 1 / 2, 1))
            early, middle, last = (Ratio(*x).value for x in (b - a, c - b, d - c))
            if early is None or middle is None or last is None:
                continue
            grows = abs(last) > _GROWTH * abs(middle) > _GROWTH**2 * abs(early)
            size = np.array([self._sizes[name], d[1]])
            self._windows[name] = b - a, d - b, size
            if _differ(b - a, d - b, size, _NOISE) if len(self.numbers) > 1 else grows:
                yield name, grows


def has_ending(tallies: Sequence[Tally]) -> bool:
    return any(tally.totals[-1].any() for tally in tallies)


def unsettled(tallies: Sequence[Tally]) -> set[str]:
    """Name the figures that drift in any round, or in all together where each has few runs."""
    found = set[str]().union(*(tally.unsettled for tally in tallies))
    if len(tallies) < 2 or has_ending(tallies):
        return found
    for name in set.intersection(*({*tally._windows} for tally in tallies)):
        early, late, size = map(np.hstack, zip(*(x._windows[name] for x in tallies), strict=True))
        if _differ(early, late, size, _FINAL_NOISE):
            found.add(name)
    return found


def _differ(early: np.ndarray, late: np.ndarray, size: np.ndarray, half_widths: float) -> bool:
    """Each array is an amount and a weight for each run."""
    first, second, usual = Ratio(*early), Ratio(*late), Ratio(*size)
    noise = half_width(standard_error(second.influence - first.influence), early.shape[1]) or 0
    drift = abs((second.value or 0) - (first.value or 0))
    return drift > max(half_widths * noise, _NEGLIGIBLE * (usual.value or 0))
