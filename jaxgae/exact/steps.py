"""What one step is expected to bring, under a given discount rate."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxgae.exact.tables import Tables, per_move


class Steps(NamedTuple):
    """One row for each choice, numbered action * S + state; or, under a policy, for each state."""

    probabilities: sparse.csr_array  # [row, next state]
    weights: sparse.csr_array  # the probabilities times the expected discounts
    rewards: np.ndarray  # discounted to the moment of the decision
    durations: np.ndarray

    def under(self, policy: np.ndarray) -> "Steps":
        """Mix the rows of each state by the [S, A] probabilities of `policy`."""
        states, actions = np.nonzero(policy)
        rows = actions * len(policy) + states
        mix = sparse.csr_array(
            (policy[states, actions], (states, rows)), shape=(len(policy), policy.size)
        )
        return Steps(*(mix @ table for table in self))

    def taking(self, actions: np.ndarray) -> "Steps":
        """Keep the row of one action in each state."""
        rows = actions * len(actions) + np.arange(len(actions))
        return Steps(*(table[rows] for table in self))

    def moves(self, rows: np.ndarray) -> sparse.csr_array:
        """Return [S, S], positive where one of the marked rows can lead from a state to another."""
        states = self.probabilities.shape[1]
        sources, targets = self.probabilities.tocoo().coords
        kept = rows[sources]
        links = sources[kept] % states, targets[kept]
        return sparse.csr_array((np.ones(kept.sum()), links), (states, states))

    @property
    def least_rate(self) -> float:
        """The size beside which the rounding error of a rate near 0 is judged."""
        return least(self.rewards) / (self.durations.max() or 1)


def least(numbers: np.ndarray) -> float:
    """Return the smallest size other than 0: a scale that no outlier can widen."""
    sizes = np.abs(numbers[numbers != 0])
    return float(sizes.min()) if sizes.size else 0.0


def expected_steps(tables: Tables, discount_rate: float) -> Steps:
    probabilities = sparse.vstack(tables.transitions, format="csr")
    durations = per_move(tables, "durations", tables.durations)
    discounts, reward_weights = _discounts(tables, durations, discount_rate)
    rewards = reward_weights * per_move(tables, "rewards", tables.rewards)
    return Steps(
        probabilities=probabilities,
        weights=_weighted(probabilities, discounts),
        rewards=_weighted(probabilities, rewards).sum(1),
        durations=_weighted(probabilities, durations).sum(1),
    )


def expected_figures(tables: Tables, steps: Steps) -> dict[str, np.ndarray]:
    """Return the expected amount [row] of each figure, which is never discounted."""
    return {
        key: _weighted(steps.probabilities, per_move(tables, f"info[{key!r}]", table)).sum(1)
        for key, table in tables.info.items()
    }


def _weighted(probabilities: sparse.csr_array, entries: np.ndarray) -> sparse.csr_array:
    matrix = probabilities.copy()
    matrix.data *= entries
    return matrix


def _discounts(tables: Tables, durations: np.ndarray, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each move, the expected discount and the weight of the reward."""
    ones = np.ones_like(durations)
    decay = np.multiply(rate, durations, out=np.zeros_like(durations), where=durations > 0)
    # No discounting and total discounting are the same under every law.
    if tables.duration_law == "fixed" or rate in (0, np.inf):
        discounts, lost = np.exp(-decay), -np.expm1(-decay)
    elif callable(tables.duration_law):
        given = tables.duration_law(rate)
        discounts = per_move(tables, "the result of duration_law", given, low=0, high=1)
        lost = 1 - discounts
    else:
        discounts, lost = 1 / (1 + decay), decay / (1 + decay)
    spread = np.divide(lost, decay, out=ones.copy(), where=decay > 0)
    return discounts, {"start": ones, "end": discounts, "spread": spread}[tables.reward_at]
