"""Whether a policy keeps its constraints, and which of two evaluations is the better."""

import math
from collections.abc import Sequence
from typing import Any

from jaxgae.evaluation.scores import Evaluation
from jaxgae.learners.constraints import Constraint
from jaxgae.storage.folder import Row


def keeps(constraint: Constraint, score: Evaluation) -> bool:
    figure = score.figures[constraint.name]
    return constraint.shortfall(figure.value, figure.half_width) == 0


def summarize_constraints(
    constraints: Sequence[Constraint], scores: Sequence[Evaluation | None]
) -> dict[str, dict[str, Any]]:
    """Return each key's limits, and by seed its `value`, `half_width` and whether it is `met`."""
    summary: dict[str, dict[str, Any]] = {}
    for constraint in constraints:
        figures = [score and score.figures[constraint.name] for score in scores]
        sides = [other for other in constraints if other.name == constraint.name]
        summary[constraint.measure.key] = {
            **{own.side: own.limit for own in sides},
            "per": constraint.per,
            "value": [figure and figure.value for figure in figures],
            "half_width": [figure and figure.half_width for figure in figures],
            "met": [score and all(keeps(own, score) for own in sides) for score in scores],
        }
    return summary


def describe_miss(constraint: Constraint, score: Evaluation) -> str:
    value = score.figures[constraint.name].value
    found = "could not be measured" if value is None else f"came to {value:.4g}"
    return f"the constraint is not met: {constraint} {found}"


def as_row(score: Evaluation, episodic: bool) -> Row:
    """Return an evaluation's part of a log row. If `episodic`, cut episodes have returns."""
    measures = {"return": score.ratio("return").value if episodic else score.mean_return}
    measures |= {"reward_rate": score.reward_rate}
    measures |= {name: figure.value for name, figure in score.figures.items()}
    return {
        f"eval.{name}": value if value is not None and math.isfinite(value) else None
        for name, value in measures.items()
    }


def is_better(row: Row, than: Row, constraints: Sequence[Constraint], by_rate: bool) -> bool:
    """Keeping the constraints comes first. In a tie, the one that has trained longer is better."""
    by_rate = by_rate or None in (row["eval.return"], than["eval.return"])

    def rank(own: Row) -> tuple[float, float]:
        shortfall = sum(each.shortfall(own[f"eval.{each.name}"]) for each in constraints)
        score = own["eval.reward_rate" if by_rate else "eval.return"]
        return -shortfall, -math.inf if score is None else score

    return rank(row) >= rank(than)
