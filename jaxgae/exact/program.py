"""The linear program over how often each choice is made in a unit of time."""

import math
import numbers
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import scipy
from scipy import sparse

from jaxgae.exact.steps import Steps

Constraints: TypeAlias = Mapping[str, Mapping[str, float | None]]

_INFEASIBLE, _UNBOUNDED = 2, 3
_TIGHT = {"primal_feasibility_tolerance": 1e-9, "dual_feasibility_tolerance": 1e-9}


class Limit(NamedTuple):
    """One side of a constraint: amounts @ frequencies <= most. A lower limit negates both."""

    amounts: np.ndarray  # [row]
    most: float
    key: str = ""
    side: str = "at_most"


class Optimum(NamedTuple):
    value: float  # -inf where no frequencies fit, and inf where the gains have no bound
    frequencies: np.ndarray  # [row] decisions in a unit of time
    prices: np.ndarray  # [limit] Lagrange multipliers


def read_limits(constraints: Constraints, figures: Mapping[str, np.ndarray]) -> list[Limit]:
    form = "such as {'late': {'at_most': 0.05}}"
    if not isinstance(constraints, Mapping):
        raise ValueError(f"constraints must be a dict {form}, got {constraints!r}")
    limits: list[Limit] = []
    for key, sides in constraints.items():
        if key not in figures:
            raise ValueError(f"constraints names {key!r}, but the tables' info has {list(figures)}")
        given = sides.items() if isinstance(sides, Mapping) else ()
        bounds = {side: bound for side, bound in given if bound is not None}
        if not bounds or not set(bounds) <= {"at_most", "at_least"}:
            raise ValueError(
                f"constraints[{key!r}] takes at_most, at_least or both, per unit of time, "
                f"{form}; got {sides!r}"
            )
        for side, bound in bounds.items():
            if not (isinstance(bound, numbers.Real) and math.isfinite(bound)):
                raise ValueError(f"{side} of {key!r} must be a finite number, got {bound!r}")
            sign = 1 if side == "at_most" else -1
            limits.append(Limit(sign * figures[key], sign * float(bound), key, side))
        if bounds.get("at_least", -math.inf) > bounds.get("at_most", math.inf):
            raise ValueError(f"constraints[{key!r}] has at_least above at_most: {sides!r}")
    return limits


def maximise(gains: np.ndarray, steps: Steps, rows: np.ndarray, limits: list[Limit]) -> Optimum:
    """Find frequencies of the marked rows that leave each state as often as they enter it."""
    states, columns = steps.probabilities.shape[1], np.flatnonzero(rows)
    leaving = sparse.eye_array(states, format="csr")[columns % states]
    # HiGHS's tolerances are absolute, so time and each amount are put in units of their usual size.
    time, unit = usual(steps.durations[columns]), usual(gains[columns])
    units = np.array([usual(limit.amounts[columns]) for limit in limits])
    amounts = np.reshape([limit.amounts[columns] for limit in limits], (-1, len(columns)))
    balance = (leaving - steps.probabilities[columns]).T
    result = scipy.optimize.linprog(
        -gains[columns] / unit,
        A_ub=amounts / units[:, None],
        b_ub=np.array([limit.most for limit in limits]) * time / units,
        A_eq=sparse.vstack([balance, sparse.csr_array(steps.durations[None, columns] / time)]),
        b_eq=np.append(np.zeros(states), 1),
        options=_TIGHT,
    )
    frequencies = np.zeros(len(rows))
    if result.status in (_INFEASIBLE, _UNBOUNDED):
        value = -math.inf if result.status == _INFEASIBLE else math.inf
        return Optimum(value, frequencies, np.zeros(len(limits)))
    if not result.success:
        raise ValueError(f"the linear program of the constraints was not solved: {result.message}")
    frequencies[columns] = result.x.clip(0) / time
    return Optimum(
        float(gains @ frequencies), frequencies, -result.ineqlin.marginals * unit / units
    )


def why_infeasible(steps: Steps, rows: np.ndarray, limits: list[Limit]) -> str:
    """Name a limit that is out of reach alone, or else the first that earlier ones rule out."""
    alone: list[tuple[Limit, list[Limit]]] = [(limit, []) for limit in limits]
    in_turn = [(limit, limits[:index]) for index, limit in enumerate(limits) if index]
    for limit, kept in alone + in_turn:
        nearest = -maximise(-limit.amounts, steps, rows, kept).value
        if limit.most < nearest < math.inf:
            sign = 1 if limit.side == "at_most" else -1
            others = ", ".join(dict.fromkeys(repr(other.key) for other in kept))
            return (
                f"no policy keeps {limit.key!r} {limit.side.replace('_', ' ')} "
                f"{sign * limit.most:.6g} per unit of time"
                + (f" within the limits on {others}" if kept else "")
                + f": the nearest attainable is {sign * nearest + 0:.6g}"
            )
    return "no policy meets all of the constraints"


def usual(amounts: np.ndarray) -> float:
    """Return the middle size of those that are not 0, or 1 if all are."""
    sizes = np.sort(np.abs(amounts[amounts != 0]))
    return float(sizes[(len(sizes) - 1) // 2]) if sizes.size else 1.0
