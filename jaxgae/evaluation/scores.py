"""What some episodes came to, with 95% intervals."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgae.core.numbers import interval

_ROUNDING = 1e-6
# Where no event was seen, the half-width is then Poisson's exact bound of 3.69 events.
_UNSEEN = 3.69 / 1.96


def half_width(standard_error: float | None, samples: int) -> float | None:
    """Return Student's half-width, or None where there is no standard error."""
    return None if standard_error is None else float(_student(samples) * standard_error)


def _student(samples: int) -> float:
    from scipy.special import stdtrit  # Slow to import.

    return float(stdtrit(samples - 1, 0.975))


def standard_error(samples: np.ndarray) -> float | None:
    return float(samples.std(ddof=1) / math.sqrt(samples.size)) if samples.size > 1 else None


def mean_and_half_width(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    """Leave out the values that are None."""
    known = np.array([value for value in values if value is not None])
    mean = float(known.mean()) if known.size else None
    return mean, half_width(standard_error(known), known.size)


class Ratio(NamedTuple):
    """sum(amounts) / sum(weights), over independent episodes."""

    amounts: np.ndarray
    weights: np.ndarray

    @property
    def value(self) -> float | None:
        return float(self.amounts.sum() / total) if (total := self.weights.sum()) > 0 else None

    @property
    def influence(self) -> np.ndarray:
        """By the delta method, the error of `value` is that of the mean of these."""
        return (self.amounts - (self.value or 0) * self.weights) / self.weights.mean()

    @property
    def skewness(self) -> float:
        if self.value is None or (spread := self.influence.std()) <= _ROUNDING * abs(self.value):
            return 0.0
        return float((self.influence**3).mean() / spread**3)

    def voided(self) -> "Ratio":
        """Return this without a value."""
        return self._replace(weights=0 * self.weights)

    @property
    def error(self) -> float | None:
        return None if self.value is None else self.error_of(self.influence)

    @property
    def half_width(self) -> float | None:
        return half_width(self.error, len(self.amounts))

    def error_of(self, influence: np.ndarray) -> float | None:
        """Return the standard error of this value, or of its difference from another's."""
        return standard_error(influence)


class Share(Ratio):
    """A user's ratio, either of whose totals may count something rare.

    A sample that has met too few events also looks too certain. So its error is widened by about
    two events' worth, which is nothing beside that of many.
    """

    def error_of(self, influence: np.ndarray) -> float | None:
        count, informed = len(influence), int(np.count_nonzero(self.weights))
        if informed < 2 or (plain := standard_error(influence)) is None:
            return None
        event = (self.value in (0, 1)) / self.weights.mean()
        # Two policies that never differed still might, by an event of the size that this one met.
        for own in (self.influence, influence):
            if own.std() > _ROUNDING * abs(self.value or 0):
                # For a Poisson number of events, this is the size of one, or of a burst of them.
                event = (own**3).sum() / (own**2).sum()
        # Episodes with a denominator of 0 add no degrees of freedom.
        return math.hypot(plain, _UNSEEN * event / count) * _student(informed) / _student(count)


@dataclasses.dataclass(frozen=True, repr=False)
class Evaluation:
    """Plain totals [episodes]. Where `ended` is False, the episode was cut at `max_steps`.

    `figures` are by their names in a log, such as "info.late". `unscored` says why there is no
    score, if there is none: the policy "does not settle", "stops the clock" or "has episodes that
    do not end".
    """

    returns: np.ndarray
    steps: np.ndarray
    times: np.ndarray
    ended: np.ndarray
    figures: dict[str, Ratio] = dataclasses.field(default_factory=dict, repr=False)
    unscored: str | None = None
    _terminated: np.ndarray | None = dataclasses.field(default=None, repr=False)
    _void: frozenset[str] = dataclasses.field(default=frozenset(), repr=False)
    # The mean total, cut episodes and warm-ups included. It ranks a policy that never fails.
    _earned: float | None = dataclasses.field(default=None, repr=False)
    # A checksum of each round's actions.
    _actions: tuple[int, ...] = dataclasses.field(default=(), repr=False)

    def __repr__(self) -> str:
        each = {"return": self.ratio("return")} if self.ended.any() else {}
        each |= {"reward rate": self.ratio("reward_rate"), **self.figures}
        parts = [
            f"{name} {interval(x.value, x.half_width)}"
            for name, x in each.items()
            if x.value is not None
        ]
        parts += [self.unscored] if self.unscored else []
        return f"Evaluation({', '.join(parts)}; 95% intervals over {len(self.returns):,} episodes)"

    @property
    def terminates(self) -> bool:
        """Whether any episode terminated, as opposed to being truncated or cut."""
        return self._terminated is not None and bool(self._terminated.any())

    @property
    def mean_return(self) -> float | None:
        """None where no episode ends. Those that a user's `max_steps` cuts count as they are."""
        return self.ratio("return").value if self.ended.any() else None

    @property
    def return_se(self) -> float | None:
        return self.ratio("return").error if self.ended.any() else None

    @property
    def reward_rate(self) -> float | None:
        """sum(r) / sum(dt), or None if no time passed."""
        return self.ratio("reward_rate").value

    @property
    def reward_rate_se(self) -> float | None:
        return self.ratio("reward_rate").error

    @property
    def info(self) -> dict[str, float | None]:
        """Each figure of `env.report` and `constraints`, by its key."""
        return {key: ratio.value for key, ratio in self.reported.items()}

    @property
    def info_se(self) -> dict[str, float | None]:
        return {key: ratio.error for key, ratio in self.reported.items()}

    @property
    def reported(self) -> dict[str, Ratio]:
        own = (name for name in self.figures if name.startswith("info."))
        return {name.removeprefix("info."): self.figures[name] for name in own}

    def ratio(self, measure: str) -> Ratio:
        """Return the "return" or the "reward_rate"."""
        ratio = Ratio(self.returns, np.ones(len(self.times)) if measure == "return" else self.times)
        return ratio.voided() if measure in self._void else ratio

    def played_as(self, other: "Evaluation") -> bool:
        """Whether both took the very same actions, and came to the same figures."""
        is_same = bool(self._actions) and self._actions == other._actions
        return is_same and all(np.array_equal(x, other.figures[k]) for k, x in self.figures.items())

    def summary(self) -> dict[str, Any]:
        limited = np.ones_like(self.ended) if self._terminated is None else ~self._terminated
        return {
            "return": self.mean_return,
            "return_se": self.return_se,
            "reward_rate": self.reward_rate,
            "reward_rate_se": self.reward_rate_se,
            "episodes": int(self.ended.sum()),
            "cut_episodes": int((~self.ended).sum()),
            "decisions": int(self.steps.sum()),
            "terminated_episodes": int((~limited).sum()),
            "time": float(self.times[limited].mean()) if limited.any() else None,
            "earned": self._earned,
            "unscored": self.unscored,
        }


def summarize_scores(scores: Sequence[Evaluation | None]) -> dict[str, Any]:
    """Return a list over seeds for each figure, with None for a seed that has no score."""
    none = np.zeros(0, bool)
    names = Evaluation(none, none, none, none).summary()
    keys = {key: None for score in scores if score for key in score.info}
    summaries = [score.summary() if score else {} for score in scores]
    return {
        **{name: [summary.get(name) for summary in summaries] for name in names},
        "info": {key: [score and score.info[key] for score in scores] for key in keys},
        "info_se": {key: [score and score.info_se[key] for score in scores] for key in keys},
    }
