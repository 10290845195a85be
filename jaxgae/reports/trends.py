"""Whether a run was still improving when it ended, in plain words."""

from collections.abc import Sequence

import numpy as np

from jaxgae.storage.folder import Row

_FEWEST_ROWS, _STANDARD_ERRORS = 12, 3
# A change counts from this share of the score, or of all that training gained if that is less.
_NOTABLE = 0.05


def describe_trend(rows: Sequence[Row], can_terminate: bool = False) -> str:
    """Judge one seed's log by its last quarter, against the one before and against its start.

    `can_terminate` is whether an episode terminated in evaluation.
    """
    terminates = any(row.get("terminations", can_terminate) for row in rows)
    key, name = ("return", "return") if terminates else ("reward_rate", "reward rate")
    scores = np.array([row[key] for row in rows if row[key] is not None])
    if len(scores) < _FEWEST_ROWS:
        return f"too short to tell whether it was still improving: the log has {len(scores)} scores"
    if can_terminate and not terminates:
        return (
            "blind to how episodes end: they terminate in evaluation, but none did in training, "
            "so raise total_steps or set learner.restarts = false"
        )
    quarter = len(scores) // 4
    before, last = scores[-2 * quarter : -quarter], scores[-quarter:]
    # From neighbours, so that a steady rise does not count as noise.
    noise = np.sqrt(np.mean(np.diff(scores[-2 * quarter :]) ** 2) / 2)
    gain, change = last.mean() - scores[0], last.mean() - before.mean()
    least = max(
        _STANDARD_ERRORS * noise * np.sqrt(2 / quarter),
        _NOTABLE * min(abs(gain), abs(last.mean())),
    )
    lately = f"its {name} in training went from {before.mean():.4g} to {last.mean():.4g}"
    if change > least:
        return f"still improving: {lately} in the last quarter, so raise total_steps"
    if change < -least:
        return f"getting worse: {lately} in the last quarter, so set eval.every to keep the best"
    overall = f"its {name} in training began at {scores[0]:.4g} and ended at {last.mean():.4g}"
    if -gain > max(_STANDARD_ERRORS * noise, _NOTABLE * abs(scores[0])):
        return f"worse than at the start: {overall}"
    if gain <= _STANDARD_ERRORS * noise:
        return f"no clear improvement at any time: {overall}"
    return f"no longer improving: {overall}, and had levelled off by the last quarter"
