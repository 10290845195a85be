"""The best policy within constraints, from a linear program over how often each choice is made."""

import math
import numbers
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import scipy
from scipy import sparse
from scipy.sparse import csgraph

from jaxgae.core.numbers import number
from jaxgae.exact.policy_iteration import best_policy, head_for, worth_of
from jaxgae.exact.tables import Steps

Constraints: TypeAlias = Mapping[str, Mapping[str, float | None]]

_INFEASIBLE, _UNBOUNDED = 2, 3
_TIGHT = {"primal_feasibility_tolerance": 1e-9, "dual_feasibility_tolerance": 1e-9}

# Shares of all decisions, and relative differences of rates, below which the program is unsure.
_UNUSED = 1e-9
_NEGLIGIBLE = 1e-7
_SAME_RATE = 1e-6
_RARE = 1e-6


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


def constrained_policy(steps: Steps, allowed: np.ndarray, limits: list[Limit]) -> np.ndarray:
    """Return [S, A] probabilities with the best reward rate within `limits`, from every state."""
    rows = allowed.ravel()
    if not steps.durations.any():
        raise ValueError("no time passes in any step: give one a positive entry in durations")
    best = _maximise(steps.rewards, steps, rows, limits)
    if best.value == -math.inf:
        raise ValueError(_why_infeasible(steps, rows, limits))
    if best.value == math.inf:
        raise ValueError(
            "it pays to step for ever while no time passes: give one of those steps a positive "
            "entry in durations"
        )
    frequencies = _attaining(best, best.value, steps, rows, limits)
    if not frequencies.any():
        raise ValueError(_needs_a_mixture(best, steps))
    # States that cannot reach those need an optimum of their own, and a value as high.
    while (cut_off := ~_can_reach(_visited(frequencies, steps), steps.moves(rows))).any():
        theirs = rows & np.tile(cut_off, len(allowed))
        found = _maximise(steps.rewards, steps, theirs, limits)
        more = _attaining(found, best.value, steps, theirs, limits)
        if not more.any():
            raise ValueError(
                "the result depends on the starting state: no stationary policy earns the best "
                f"rate within the constraints, {number(best.value, 6)}, from state "
                f"{cut_off.argmax()}. The problem is multichain: connect its closed classes"
            )
        frequencies += more
    priced = steps.rewards - best.prices @ [limit.amounts for limit in limits]
    # In rare states the program can choose badly and hide the loss within its tolerance. If it did,
    # the prices decide there too.
    for trusted in (frequencies, frequencies * (frequencies > _RARE * frequencies.sum())):
        policy = _completed(trusted, steps._replace(rewards=priced), allowed)
        if not (
            miss := _miss(policy, trusted, steps, [Limit(-steps.rewards, -best.value), *limits])
        ):
            return policy
    raise ValueError(miss)


def _maximise(gains: np.ndarray, steps: Steps, rows: np.ndarray, limits: list[Limit]) -> Optimum:
    """Find frequencies of the marked rows that leave each state as often as they enter it."""
    states, columns = steps.probabilities.shape[1], np.flatnonzero(rows)
    leaving = sparse.eye_array(states, format="csr")[columns % states]
    # HiGHS's tolerances are absolute, so time and each amount are put in units of their usual size.
    time, unit = _usual(steps.durations[columns]), _usual(gains[columns])
    units = np.array([_usual(limit.amounts[columns]) for limit in limits])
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


def _attaining(
    found: Optimum, value: float, steps: Steps, rows: np.ndarray, limits: list[Limit]
) -> np.ndarray:
    """Return frequencies of which each closed class earns `value` within the limits, or zeros.

    The program may divide time between classes, which a stationary policy cannot. Among ties there
    may still be one class that is as good: mixing optima either joins the classes, or shows that
    any such class lies inside one of them.
    """
    frequencies = found.frequencies
    if found.value < value - _slack(steps.rewards, frequencies, steps):
        return np.zeros_like(frequencies)
    as_good = [*limits, Limit(-steps.rewards, -found.value)]
    mixed = 1
    while len(classes := _classes(frequencies, steps)) > 1:
        unused = 1.0 * (rows & ~_used(frequencies))
        # The cap stops a loop of instant steps from being taken without end.
        other = _maximise(unused, steps, rows, [*as_good, Limit(unused, frequencies.sum())])
        if other.value <= _NEGLIGIBLE * frequencies.sum():
            inside = [(_maximise(steps.rewards, steps, part, limits), part) for part in classes]
            return np.sum(
                [_attaining(best, value, steps, part, limits) for best, part in inside], 0
            )
        frequencies = (mixed * frequencies + other.frequencies) / (mixed + 1)
        mixed += 1
    return frequencies * classes[0]


def _classes(frequencies: np.ndarray, steps: Steps) -> list[np.ndarray]:
    """Mark the rows in use in each group of states that never meets another."""
    used = _used(frequencies)
    _, labels = csgraph.connected_components(steps.moves(used), connection="weak")
    labels = np.tile(labels, len(used) // len(labels))
    shares = np.bincount(labels, frequencies) / frequencies.sum()
    return [used & (labels == label) for label in np.flatnonzero(shares > _NEGLIGIBLE)]


def _completed(frequencies: np.ndarray, priced: Steps, allowed: np.ndarray) -> np.ndarray:
    """Where the optimum never goes, do what is best at the limits' prices, if that leads to it."""
    visited = _visited(frequencies, priced)
    choices = np.eye(len(allowed))
    weights = frequencies.reshape(allowed.shape).T.copy()
    if not visited.all():
        weights[~visited] = choices[best_policy(priced, allowed, discounted=False)[0][~visited]]
        arrives = _can_reach(visited, priced.moves(weights.T.ravel() > 0))
        towards, _ = head_for(arrives, priced, priced.moves(allowed.ravel()))
        weights[~arrives] = choices[towards[~arrives]]
    return weights / weights.sum(1, keepdims=True)


def _miss(policy: np.ndarray, frequencies: np.ndarray, steps: Steps, limits: list[Limit]) -> str:
    """Score the policy without the program, which cannot see very rare moves, and name any miss."""
    for limit in limits:
        rates = worth_of(steps._replace(rewards=limit.amounts).under(policy), False).rates
        if not rates.max() <= limit.most + _slack(limit.amounts, frequencies, steps):
            name = repr(limit.key) if limit.key else "the reward"
            return (
                f"the linear program's policy misses its rate of {name} by "
                f"{rates.max() - limit.most:.3g}: some states matter that are visited too seldom "
                f"for its precision, which is about {_UNUSED:g} of all decisions"
            )
    return ""


def _needs_a_mixture(best: Optimum, steps: Steps) -> str:
    states = steps.probabilities.shape[1]
    shares = " and ".join(
        f"{steps.durations[part] @ best.frequencies[part]:.3g} of the time around state "
        f"{part.argmax() % states}"
        for part in _classes(best.frequencies, steps)
    )
    return (
        f"no stationary policy attains the best rate within the constraints, "
        f"{number(best.value, 6)}. That optimum is multichain: it spends {shares}, and never moves "
        "between them"
    )


def _used(frequencies: np.ndarray) -> np.ndarray:
    return frequencies > _UNUSED * frequencies.sum()


def _visited(frequencies: np.ndarray, steps: Steps) -> np.ndarray:
    return (frequencies > 0).reshape(-1, steps.probabilities.shape[1]).sum(0) > 0


def _can_reach(goals: np.ndarray, moves: sparse.csr_array) -> np.ndarray:
    return np.isfinite(csgraph.dijkstra(moves.T, indices=np.flatnonzero(goals), min_only=True))


def _slack(amounts: np.ndarray, frequencies: np.ndarray, steps: Steps) -> float:
    """Return how far the program's rate of `amounts` may be from the true one."""
    size = np.abs(amounts) @ frequencies
    return _SAME_RATE * size + _NEGLIGIBLE * _usual(amounts) / _usual(steps.durations)


def _why_infeasible(steps: Steps, rows: np.ndarray, limits: list[Limit]) -> str:
    """Name a limit that is out of reach alone, or else the first that earlier ones rule out."""
    alone: list[tuple[Limit, list[Limit]]] = [(limit, []) for limit in limits]
    in_turn = [(limit, limits[:index]) for index, limit in enumerate(limits) if index]
    for limit, kept in alone + in_turn:
        nearest = -_maximise(-limit.amounts, steps, rows, kept).value
        if limit.most < nearest < math.inf:
            sign = 1 if limit.side == "at_most" else -1
            others = ", ".join(dict.fromkeys(repr(other.key) for other in kept))
            return (
                f"no policy keeps {limit.key!r} {limit.side.replace('_', ' ')} "
                f"{number(sign * limit.most, 6)} per unit of time"
                + (f" within the limits on {others}" if kept else "")
                + f": the nearest attainable is {number(sign * nearest, 6)}"
            )
    return "no policy meets all of the constraints"


def _usual(amounts: np.ndarray) -> float:
    """Return the middle size of those that are not 0, or 1 if all are."""
    sizes = np.sort(np.abs(amounts[amounts != 0]))
    return float(sizes[(len(sizes) - 1) // 2]) if sizes.size else 1.0
