"""The values of the Markov chain that a fixed policy leaves."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from jaxgae.exact.steps import Steps, least

# Factorising costs about states * bandwidth ** 2. Above this, iterating is tried first.
_LARGEST_DIRECT_COST = 1e9
_NARROW = 100
_RESIDUAL = 1e-12
_ROUNDS = 6


class Worth(NamedTuple):
    values: np.ndarray  # [S]
    rates: np.ndarray  # [S] long-run reward per unit of time from each start; 0 if discounted


def worth_of(chain: Steps, discounted: bool, guess: Worth | None = None) -> Worth:
    guess = guess or Worth(*np.zeros((2, len(chain.rewards))))
    return _discounted_worth(chain, guess) if discounted else _average_worth(chain, guess)


def is_narrow(moves: sparse.csr_array) -> bool:
    """Whether the states can be lined up so that few moves go far: factorising is then linear."""
    links = moves + moves.T + sparse.eye_array(moves.shape[0], format="csr")
    place = np.argsort(csgraph.reverse_cuthill_mckee(links, symmetric_mode=True))
    first_link = np.minimum.reduceat(place[links.indices], links.indptr[:-1])
    # How many later states are linked to those up to each place.
    widths = np.cumsum(np.bincount(first_link, minlength=len(place)) - 1)
    return bool(np.mean(widths**2.0) <= _NARROW**2)


def _discounted_worth(chain: Steps, guess: Worth) -> Worth:
    """Solve V = r + W V."""
    if not chain.durations.all():
        _recurrent_classes(chain)  # Refuses a chain in which time stands still.
    values = _solver_for(chain)(_identity_minus(chain.weights), chain.rewards, guess.values)
    return Worth(values, np.zeros_like(values))


def _average_worth(chain: Steps, guess: Worth) -> Worth:
    """Solve g = P g and h = r - g * dt + P h, with h = 0 at each closed class's first state."""
    recurrent, classes, anchors = _recurrent_classes(chain)
    values, rates = np.zeros((2, len(chain.rewards)))
    solve = _solver_for(chain)

    # An anchor's value is known, so its column is free to carry the class's rate instead.
    count = len(recurrent)
    has_value = np.ones(count)
    has_value[anchors] = 0
    matrix = _identity_minus(chain.probabilities[recurrent][:, recurrent]) @ sparse.diags_array(
        has_value
    )
    matrix += sparse.csr_array(
        (chain.durations[recurrent], (np.arange(count), anchors[classes])), shape=(count, count)
    )
    start = np.where(has_value, guess.values[recurrent], guess.rates[recurrent])
    unknowns = solve(matrix, chain.rewards[recurrent], start)
    values[recurrent], rates[recurrent] = unknowns * has_value, unknowns[anchors[classes]]

    transient = np.delete(np.arange(len(values)), recurrent)
    if transient.size:
        leaving = chain.probabilities[transient]
        matrix = _identity_minus(leaving[:, transient])
        if len(anchors) == 1:
            rates[transient] = unknowns[anchors[0]]
        else:
            rates[transient] = solve(matrix, leaving @ rates, guess.rates[transient])
        earned = (chain.rewards - rates * chain.durations)[transient] + leaving @ values
        values[transient] = solve(matrix, earned, guess.values[transient])
    return Worth(values, rates)


def _recurrent_classes(chain: Steps) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the recurrent states, the class of each, and where in that list each class starts."""
    _, labels = csgraph.connected_components(chain.probabilities, connection="strong")
    source, target = (labels[states] for states in chain.probabilities.tocoo().coords)
    recurrent = np.flatnonzero(~np.isin(labels, source[source != target]))
    _, anchors, classes = np.unique(labels[recurrent], return_index=True, return_inverse=True)
    time = np.bincount(classes, chain.durations[recurrent])
    if not time.all():
        raise ValueError(
            f"a policy can step for ever from state {recurrent[anchors[time.argmin()]]} while "
            "no time passes: give one of those steps a positive entry in durations"
        )
    return recurrent, classes, anchors


def _identity_minus(matrix: sparse.csr_array) -> sparse.csr_array:
    return sparse.eye_array(matrix.shape[0], format="csr") - matrix


def _solver_for(chain: Steps) -> Callable[[sparse.csr_array, np.ndarray, np.ndarray], np.ndarray]:
    states, next_states = chain.probabilities.tocoo().coords
    bandwidth = float(np.abs(states - next_states).max())
    is_small = len(chain.rewards) * bandwidth**2 <= _LARGEST_DIRECT_COST
    return _factorise if is_small or is_narrow(chain.probabilities) else _iterate


def _factorise(matrix: sparse.csr_array, target: np.ndarray, guess: np.ndarray) -> np.ndarray:
    try:
        solve = linalg.splu(matrix.tocsc()).solve
    except RuntimeError:
        raise ValueError(
            "a policy leaves some states too seldom for float64 to give their values: "
            "use the discounted objective, with a discount that is not so near 1"
        ) from None
    solution = solve(target)
    # Pivoting spreads the rounding error of a huge value to other states; this takes it back.
    return solution + solve(target - matrix @ solution)


def _iterate(matrix: sparse.csr_array, target: np.ndarray, guess: np.ndarray) -> np.ndarray:
    # BiCGSTAB bounds only the norm of the residual, and can break down. So each round solves for
    # what is left in the states that are not yet right by their own scale.
    if not target.any():
        return target
    for _ in range(_ROUNDS):
        residual = target - matrix @ guess
        slack = _RESIDUAL * (abs(matrix) @ np.abs(guess) + np.abs(target) + least(target))
        if (np.abs(residual) <= slack).all():
            return guess
        residual[np.abs(residual) <= slack / 100] = 0
        if not np.isfinite(size := np.linalg.norm(residual)):
            break
        enough = max(_RESIDUAL, slack.min() / size / 2)
        change, _ = linalg.bicgstab(matrix, residual / size, rtol=enough, maxiter=5000)
        guess = guess + size * change
    return _factorise(matrix, target, guess)
