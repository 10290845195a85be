"""The values of the Markov chain that a fixed policy leaves."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from jaxgae.exact.steps import Steps

# Factorising costs about states * bandwidth ** 2. Above this, iterating is tried first.
_LARGEST_DIRECT_COST = 1e9
_RESIDUAL = 1e-12


class Worth(NamedTuple):
    values: np.ndarray  # [S]
    rates: np.ndarray  # [S] long-run reward per unit of time from each start; 0 if discounted


def discounted_worth(chain: Steps, guess: Worth) -> Worth:
    """Solve V = r + W V."""
    if not chain.durations.all():
        _recurrent_classes(chain)  # Refuses a chain in which time stands still.
    values = _solver_for(chain)(_identity_minus(chain.weights), chain.rewards, guess.values)
    return Worth(values, np.zeros_like(values))


def average_worth(chain: Steps, guess: Worth) -> Worth:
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
    return _factorise if len(chain.rewards) * bandwidth**2 <= _LARGEST_DIRECT_COST else _iterate


def _factorise(matrix: sparse.csr_array, target: np.ndarray, guess: np.ndarray) -> np.ndarray:
    return linalg.spsolve(matrix.tocsc(), target)


def _iterate(matrix: sparse.csr_array, target: np.ndarray, guess: np.ndarray) -> np.ndarray:
    # BiCGSTAB can break down or drift from the true residual; a restart usually cures either.
    for _ in range(3):
        guess, _ = linalg.bicgstab(matrix, target, guess, rtol=_RESIDUAL, maxiter=5000)
        scale = np.linalg.norm(target) + np.linalg.norm(guess)
        if not np.isfinite(scale):
            break
        if np.linalg.norm(matrix @ guess - target) <= _RESIDUAL * scale:
            return guess
    return _factorise(matrix, target, guess)
