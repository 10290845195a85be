"""Several policies' scores on the same episodes, each beside the first's."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxgae.evaluation.confidence import half_width, standard_error
from jaxgae.evaluation.scores import Evaluation, Ratio
from jaxgae.evaluation.verdicts import keeps
from jaxgae.learners.constraints import Constraint

COLUMNS = "mean", "half_width", "gain", "gain_half_width"


def paired_table(
    scores: Mapping[str, Evaluation], measure: str, constraints: Sequence[Constraint]
) -> list[dict[str, Any]]:
    first, table = next(iter(scores.values())), []
    for name, score in scores.items():
        row: dict[str, Any] = {"name": name, **_paired(score.ratio(measure), first.ratio(measure))}
        gain, margin = row["gain"], row["gain_half_width"]
        row["within_noise"] = gain is None or margin is None or abs(gain) <= margin
        figures = {key: _paired(own, first.reported[key]) for key, own in score.reported.items()}
        for column in COLUMNS:
            label = "info" if column == "mean" else f"info_{column}"
            row[label] = {key: own[column] for key, own in figures.items()}
        row["unmet"] = [own.measure.key for own in constraints if not keeps(own, score)]
        table.append(row)
    return table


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
