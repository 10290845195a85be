"""What some episodes came to, with 95% intervals."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


def half_width(standard_error: float | None, samples: int) -> float | None:
    """Return Student's half-width, or None where there is no standard error."""
    from scipy.special import stdtrit  # Slow to import.

    return None if standard_error is None else float(stdtrit(samples - 1, 0.975) * standard_error)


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
        return float(self.amounts.sum() / self.weights.sum()) if self.weights.any() else None

    @property
    def influence(self) -> np.ndarray:
        """By the delta method, the error of `value` is that of the mean of these."""
        return (self.amounts - (self.value or 0) * self.weights) / self.weights.mean()

    @property
    def error(self) -> float | None:
        return None if self.value is None else standard_error(self.influence)

    @property
    def half_width(self) -> float | None:
        return half_width(self.error, len(self.amounts))


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Plain totals [episodes]. Where `ended` is False, the episode was cut at `max_steps`.

    `figures` are by their names in a log, such as "info.late".
    """

    returns: np.ndarray
    steps: np.ndarray
    times: np.ndarray
    ended: np.ndarray
    figures: dict[str, Ratio] = dataclasses.field(default_factory=dict, repr=False)
    _terminated: np.ndarray | None = dataclasses.field(default=None, repr=False)

    @property
    def terminates(self) -> bool:
        """Whether any episode terminated, as opposed to being truncated or cut."""
        return self._terminated is not None and bool(self._terminated.any())

    @property
    def mean_return(self) -> float | None:
        """None where no episode ends. Cut episodes count, or the mean would favour short ones."""
        return float(self.returns.mean()) if self.ended.any() else None

    @property
    def return_se(self) -> float | None:
        return standard_error(self.returns) if self.ended.any() else None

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
        return Ratio(self.returns, np.ones(len(self.times)) if measure == "return" else self.times)

    def summary(self) -> dict[str, Any]:
        return {
            "return": self.mean_return,
            "return_se": self.return_se,
            "reward_rate": self.reward_rate,
            "reward_rate_se": self.reward_rate_se,
            "episodes": int(self.ended.sum()),
            "cut_episodes": int((~self.ended).sum()),
            "decisions": int(self.steps.sum()),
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
