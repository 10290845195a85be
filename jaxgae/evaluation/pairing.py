"""Several policies' scores on the same episodes, each beside the first's."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxgae.evaluation.confidence import half_width, standard_error
from jaxgae.evaluation.scores import Evaluation, Ratio
from jaxgae.evaluation.verdicts import keeps
from jaxgae.learners.constraints import Constraint

COLUMNS = "mean", "half_width", "gain", "gain_half_width"
MEASURES = "return", "reward_rate"


def paired_table(
    scores: Mapping[str, Evaluation], measure: str, constraints: Sequence[Constraint]
) -> list[dict[str, Any]]:
    first, table = next(iter(scores.values())), []
    for name, score in scores.items():
        row: dict[str, Any] = {"name": name, **_paired(score.ratio(measure), first.ratio(measure))}
        row["within_noise"] = _within_noise(row)
        figures = {key: _paired(own, first.reported[key]) for key, own in score.reported.items()}
        for column in COLUMNS:
            label = "info" if column == "mean" else f"info_{column}"
            row[label] = {key: own[column] for key, own in figures.items()}
        row["unmet"] = [own.measure.key for own in constraints if not keeps(own, score)]
        table.append(row)
    return table


def doubts_about_returns(scores: Mapping[str, Evaluation]) -> Iterator[str]:
    """Totals are comparable only over whole episodes, or over equal times."""
    for name, score in scores.items():
        if cut := int((~score.ended).sum()):
            yield (
                f"{cut} of the {len(score.ended)} episodes of {name!r} were cut short, so their "
                "returns are incomplete: raise eval.max_steps"
            )
    if any(own._terminated is None or own._terminated.any() for own in scores.values()):
        return
    first = next(iter(scores.values()))
    for name, score in scores.items():
        total, rate = (_paired(score.ratio(by), first.ratio(by)) for by in MEASURES)
        if not _within_noise(total) and (total["gain"] or 0) * (rate["gain"] or 0) < 0:
            yield (
                f"the verdict on {name!r} is the opposite for each unit of time, because its "
                f"episodes were stopped after {score.times.mean():.4g} on average and the first's "
                f'after {first.times.mean():.4g}: consider measure="reward_rate"'
            )


def _within_noise(row: Mapping[str, float | None]) -> bool:
    gain, margin = row["gain"], row["gain_half_width"]
    return gain is None or margin is None or abs(gain) <= margin


def _paired(own: Ratio, first: Ratio) -> dict[str, float | None]:
    """What both met in an episode cancels in the gain, so its interval is much the narrower."""
    row = {"mean": own.value, "half_width": own.half_width, "gain": None, "gain_half_width": None}
    # A policy under which no episode ends has played fewer of them.
    count = min(len(own.amounts), len(first.amounts))
    own, first = (Ratio(each.amounts[:count], each.weights[:count]) for each in (own, first))
    if own.value is None or first.value is None:
        return row
    margin = half_width(standard_error(own.influence - first.influence), count)
    return {**row, "gain": own.value - first.value, "gain_half_width": margin}
