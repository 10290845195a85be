"""Whether a policy keeps its constraints, and how it stands beside others."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

import numpy as np

from jaxgae.core.numbers import number
from jaxgae.evaluation.scores import Evaluation, Ratio, half_width
from jaxgae.learners.metrics import Constraint, Verdict
from jaxgae.storage.folder import Row

COLUMNS = "mean", "half_width", "gain", "gain_half_width"
INFO_COLUMNS = "info", "info_half_width", "info_gain", "info_gain_half_width"
MEASURES = "return", "reward_rate"
# Where a limit leaves the return as the measure, that gives way only to this much more time.
_MUCH_LONGER = 1.1
_ROUNDING, _STANDARD_ERRORS = 1e-6, 2


def verdicts_on(constraints: Sequence[Constraint], score: Evaluation) -> dict[str, Verdict]:
    """Return each key's verdict. That of a range is the worse of its two sides'."""
    found: dict[str, Verdict] = {}
    for constraint in constraints:
        key, figure = constraint.measure.key, score.figures[constraint.name]
        verdict = constraint.verdict(figure.value, figure.half_width)
        found[key] = max(verdict, found.get(key, "met"), key=get_args(Verdict).index)
    return found


def summarize_constraints(
    constraints: Sequence[Constraint], scores: Sequence[Evaluation | None]
) -> dict[str, dict[str, Any]]:
    """Return each key's limits, and by seed its `value`, `half_width`, `verdict` and `met`."""
    summary: dict[str, dict[str, Any]] = {}
    for constraint in constraints:
        figures = [score and score.figures[constraint.name] for score in scores]
        sides = [other for other in constraints if other.name == constraint.name]
        key = constraint.measure.key
        verdicts = [score and verdicts_on(sides, score)[key] for score in scores]
        summary[key] = {
            **{own.side: own.limit for own in sides},
            "per": constraint.per,
            "value": [figure and figure.value for figure in figures],
            "half_width": [figure and figure.half_width for figure in figures],
            "verdict": verdicts,
            "met": [verdict and verdict == "met" for verdict in verdicts],
        }
    return summary


def describe_misses(constraints: Sequence[Constraint], score: Evaluation) -> Iterator[str]:
    for constraint in constraints:
        figure = score.figures[constraint.name]
        verdict = constraint.verdict(figure.value, figure.half_width)
        found = f"{constraint} came to {number(figure.value)}"
        if figure.value is None:
            yield f"the constraint is undecided: {constraint} could not be measured"
        elif verdict == "undecided":
            yield f"the constraint is undecided: {found}, within noise of it. Raise eval.episodes"
        elif verdict == "broken":
            yield f"the constraint is not met: {found}. It may be out of reach, or need more steps"


def as_row(score: Evaluation, episodic: bool) -> Row:
    """Return an evaluation's part of a log row. If `episodic`, cut episodes have returns."""
    measures = {"return": score._earned if episodic else score.mean_return}
    measures |= {"reward_rate": score.reward_rate}
    measures |= {name: figure.value for name, figure in score.figures.items()}
    return {
        f"eval.{name}": value if value is not None and math.isfinite(value) else None
        for name, value in measures.items()
    }


def is_better(row: Row, than: Row, constraints: Sequence[Constraint], by_rate: bool) -> bool:
    """Keeping the constraints comes first. In a tie, the one that has trained longer is better."""
    by_rate = by_rate or row["eval.return"] is than["eval.return"] is None

    def rank(own: Row) -> tuple[float, float]:
        shortfall = sum(each.shortfall(own[f"eval.{each.name}"]) for each in constraints)
        score = own["eval.reward_rate" if by_rate else "eval.return"]
        return -shortfall, -math.inf if score is None else score

    return rank(row) >= rank(than)


def usual_measure(summaries: Sequence[Mapping[str, Any]]) -> str:
    """Return "return" or "reward_rate", by how the environment's episodes end.

    Only a return shows what a termination forgoes. A limit on steps would favour long steps. One on
    time gives all the same, but for an overshoot, which counts only where it is no matter of luck.
    """
    scored = [each for each in summaries if each["episodes"] is not None]
    if any(each["terminated_episodes"] for each in scored):
        times = [
            each["time"] for each in scored if 2 * each["terminated_episodes"] < each["episodes"]
        ]
        return "reward_rate" if times and max(times) > _MUCH_LONGER * min(times) else "return"
    if not scored or any(each["return"] is None for each in scored):
        return "reward_rate"
    times = [each["time"] for each in scored]
    if math.isclose(min(times), max(times), rel_tol=_ROUNDING) or not min(times):
        return "return"
    steps = {each["decisions"] / (each["episodes"] + each["cut_episodes"]) for each in scored}
    limits_steps = len(steps) == 1 and min(steps).is_integer()
    is_unfair = limits_steps or max(times) > _MUCH_LONGER * min(times) or _wins_by_time(scored)
    return "reward_rate" if is_unfair else "return"


def _wins_by_time(summaries: Sequence[Mapping[str, Any]]) -> bool:
    """Whether one has clearly the higher return than another, and yet the lower rate."""
    names = "return", "return_se", "reward_rate"
    totals, errors, rates = each = np.array([[x[name] or 0 for x in summaries] for name in names])
    return any(
        ((total - totals > _STANDARD_ERRORS * np.hypot(error, errors)) & (rate < rates)).any()
        for total, error, rate in each.T
    )


def paired_table(
    scores: Mapping[str, Evaluation], measure: str, constraints: Sequence[Constraint]
) -> list[dict[str, Any]]:
    first, table = next(iter(scores.values())), []
    for name, score in scores.items():
        row: dict[str, Any] = {"name": name, **paired(score.ratio(measure), first.ratio(measure))}
        row["within_noise"] = _within_noise(row)
        no_end = "has episodes that do not end" if measure == "return" else "takes no time"
        row["unscored"] = (score.unscored or no_end) if row["mean"] is None else None
        base = score if score.played_as(first) else first
        figures = {key: paired(own, base.reported[key]) for key, own in score.reported.items()}
        for column, label in zip(COLUMNS, INFO_COLUMNS, strict=True):
            row[label] = {key: own[column] for key, own in figures.items()}
        row["verdicts"] = verdicts_on(constraints, score)
        row["unmet"] = [key for key, verdict in row["verdicts"].items() if verdict != "met"]
        table.append(row)
    return table


def doubts_about_returns(scores: Mapping[str, Evaluation]) -> Iterator[str]:
    """Totals are comparable only over whole episodes, or over equal times."""
    for name, score in scores.items():
        if (cut := int((~score.ended).sum())) and score.ratio("return").value is not None:
            yield (
                f"{cut} of the {len(score.ended)} episodes of {name!r} were cut short, so their "
                "returns are incomplete: raise eval.max_steps"
            )
    if any(own._terminated is None or own._terminated.any() for own in scores.values()):
        return
    first = next(iter(scores.values()))
    for name, score in scores.items():
        total, rate = (paired(score.ratio(by), first.ratio(by)) for by in MEASURES)
        if not _within_noise(total) and (total["gain"] or 0) * (rate["gain"] or 0) < 0:
            yield (
                f"the verdict on {name!r} is the opposite for each unit of time, because its "
                f"episodes were stopped after {number(score.times.mean())} on average and the "
                f'first\'s after {number(first.times.mean())}: consider measure="reward_rate"'
            )


def doubts_about_scenarios(
    names: Sequence[str | None], scores: Sequence[Sequence[Evaluation]]
) -> Iterator[str]:
    """A factory that takes any keyword may have ignored a misspelt one."""
    first: dict[bytes, str | None] = {}
    for name, own in zip(names, scores, strict=True):
        totals: list[Any] = [
            x for each in own for x in (each.returns, each.times, *each.figures.values())
        ]
        if (twin := first.setdefault(np.concatenate(totals, None).tobytes(), name)) != name:
            yield (
                f"the scenario {name!r} played exactly as {twin!r} did: check that the environment "
                "uses its arguments"
            )


def _within_noise(row: Mapping[str, float | None]) -> bool:
    gain, margin = row["gain"], row["gain_half_width"]
    return gain is None or margin is None or abs(gain) <= margin


def paired(own: Ratio, first: Ratio) -> dict[str, float | None]:
    """What both met in an episode cancels in the gain, so its interval is much the narrower."""
    row = {"mean": own.value, "half_width": own.half_width, "gain": None, "gain_half_width": None}
    # A policy under which no episode ends has played fewer of them.
    count, is_first = min(len(own.amounts), len(first.amounts)), own is first
    own, first = (type(each)(each.amounts[:count], each.weights[:count]) for each in (own, first))
    if own.value is None or first.value is None:
        return row
    # A ratio that rests on one episode has no interval, and so a gain on it has none.
    margin = (
        None
        if first.error is None
        else half_width(own.error_of(own.influence - first.influence), count)
    )
    margin = 0.0 if is_first and margin else margin
    return {**row, "gain": own.value - first.value, "gain_half_width": margin}
