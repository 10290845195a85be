"""A finite semi-Markov decision problem, and what each of its steps is expected to bring."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from jaxgae.core.types import Info, Numbers

# Given in one form and stored in another, which a type checker cannot follow.
Transitions: TypeAlias = Annotated[Any, "[A, S, S] numbers, or A sparse [S, S] matrices"]

# Loose enough for probabilities that were computed in float32.
SUM_TOLERANCE = 1e-5


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Tables:
    """A semi-Markov decision problem with A actions and S states.

    Attributes:
        transitions: [A, S, S] probabilities by action, state and next state, or a list of A
            sparse [S, S] matrices. It is stored as the latter.
        rewards: A step's expected plain total: one number, [A, S] or [A, S, S].
        durations: A step's expected duration: one number, [A, S] or [A, S, S].
        reward_at: "start", "end", or "spread" for a steady rate of reward / expected duration.
        duration_law: How durations vary about their means, which only discounting needs:
            "fixed", "exponential", or a function from a discount rate to the table of
            E[exp(-rate * duration)].
        allowed: [A, S], True where an action may be taken. The other tables' entries for a
            forbidden action are ignored.
        info: Further figures by name, such as jobs that were late. Each is a step's expected
            amount, in one of the shapes of `rewards`.

    A machine earns 3 a day for 5 days on average, and then takes 4 days and costs 6 to repair. That
    is (15 - 6) / (5 + 4) a day:

    >>> from jaxgae import exact
    >>> tables = exact.Tables(
    ...     transitions=[[[0.8, 0.2], [1, 0]]], rewards=[[3, -6]], durations=[[1, 4]]
    ... )
    >>> tables.num_actions, tables.num_states
    (1, 2)
    >>> round(exact.solve(tables, objective="average").reward_rate, 3)
    1.0
    """

    transitions: Transitions
    rewards: Numbers
    durations: Numbers = 1.0
    reward_at: str = "start"
    duration_law: str | Callable[[float], ArrayLike] = "fixed"
    allowed: Numbers = None
    info: Info = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.reward_at not in ("start", "end", "spread"):
            raise ValueError(
                f"reward_at must be 'start', 'end' or 'spread', got {self.reward_at!r}"
            )
        if not callable(law := self.duration_law) and str(law) not in ("fixed", "exponential"):
            raise ValueError(
                f"duration_law must be 'fixed', 'exponential' or a function, got {law!r}"
            )
        if not isinstance(self.info, Mapping):
            raise ValueError(f"info must be a dict of tables by name, got {self.info!r}")
        matrices = _square_matrices(self.transitions)
        allowed = _checked_mask(self.allowed, (len(matrices), matrices[0].shape[0]))
        vars(self).update(
            allowed=allowed,
            transitions=tuple(_stochastic(m, allowed[a], a) for a, m in enumerate(matrices)),
            rewards=as_floats("rewards", self.rewards),
            durations=as_floats("durations", self.durations),
            info={key: as_floats(f"info[{key!r}]", table) for key, table in self.info.items()},
        )
        per_move(self, "rewards", self.rewards)
        per_move(self, "durations", self.durations, low=0)
        for key, table in self.info.items():
            per_move(self, f"info[{key!r}]", table)

    @property
    def num_actions(self) -> int:
        """A, the number of actions, allowed or not."""
        return self.allowed.shape[0]

    @property
    def num_states(self) -> int:
        """S, the number of states."""
        return self.allowed.shape[1]

    def per_step(self) -> "Tables":
        """Return the problem as a learner that ignores durations sees it: each step lasts 1."""
        return dataclasses.replace(self, durations=1.0, reward_at="start", duration_law="fixed")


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


def least(numbers: np.ndarray) -> float:
    """Return the smallest size other than 0: a scale that no outlier can widen."""
    sizes = np.abs(numbers[numbers != 0])
    return float(sizes.min()) if sizes.size else 0.0


def per_move(
    tables: Tables, name: str, table: ArrayLike, low: float = -np.inf, high: float = np.inf
) -> np.ndarray:
    """Check `table` and read it at each possible move, in the order `transitions` stores them."""
    table = as_floats(name, table)
    shape = (tables.num_actions, tables.num_states, tables.num_states)
    if table.shape not in ((), shape[:2], shape):
        raise ValueError(
            f"{name} must be one number, [action, state] = {shape[:2]} or "
            f"[action, state, next state] = {shape}, got shape {table.shape}"
        )
    full = np.broadcast_to(table[..., None] if table.ndim == 2 else table, shape)
    entries = []
    for action, matrix in enumerate(tables.transitions):
        states, next_states = matrix.tocoo().coords
        found = full[action, states, next_states]
        bad = np.flatnonzero(~(np.isfinite(found) & (low <= found) & (found <= high)))
        if bad.size:
            bounds = "" if low == -np.inf else f" and in [{low}, {high}]"
            raise ValueError(
                f"{name} must be finite{bounds}, got {found[bad[0]]} "
                f"for action {action} in state {states[bad[0]]}"
            )
        entries.append(found)
    return np.concatenate(entries)


def as_floats(name: str, table: ArrayLike) -> np.ndarray:
    try:
        return np.array(table, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None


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


def _square_matrices(transitions: Transitions) -> list[sparse.csr_array]:
    wanted = "transitions must be [action, state, next state], or a list of sparse square matrices"
    if sparse.issparse(transitions) or not np.iterable(transitions):
        raise ValueError(f"{wanted}, got one {type(transitions).__name__}")
    matrices = [m if sparse.issparse(m) else as_floats("transitions", m) for m in transitions]
    shapes = sorted({matrix.shape for matrix in matrices})
    if len(shapes) != 1 or len(shapes[0]) != 2 or not shapes[0][0] == shapes[0][1] > 0:
        raise ValueError(f"{wanted}, got {len(matrices)} entries with shapes {shapes}")
    return [sparse.csr_array(matrix, dtype=np.float64, copy=True) for matrix in matrices]


def _checked_mask(allowed: ArrayLike | None, shape: tuple[int, int]) -> np.ndarray:
    mask = np.ones(shape) if allowed is None else as_floats("allowed", allowed)
    if mask.shape != shape:
        raise ValueError(f"allowed must be [action, state] = {shape}, got shape {mask.shape}")
    if not np.isin(mask, (0, 1)).all():
        raise ValueError("allowed must hold only True and False")
    if not mask.any(0).all():
        raise ValueError(f"allowed leaves no action in state {mask.any(0).argmin()}")
    return mask.astype(bool)


def _stochastic(matrix: sparse.csr_array, allowed: np.ndarray, action: int) -> sparse.csr_array:
    """Empty the forbidden rows, check the others, and make them sum to 1 to full precision."""
    matrix.sum_duplicates()
    states = matrix.tocoo().row
    matrix.data[~allowed[states]] = 0
    if (bad := np.flatnonzero(~(matrix.data >= 0))).size:
        raise ValueError(
            f"transitions must be probabilities, got {matrix.data[bad[0]]} "
            f"for action {action} in state {states[bad[0]]}"
        )
    totals = np.where(allowed, matrix.sum(1), 1)
    if (bad := np.flatnonzero(np.abs(totals - 1) > SUM_TOLERANCE)).size:
        raise ValueError(
            f"transitions must sum to 1 over next states, got {totals[bad[0]]:.6g} "
            f"for action {action} in state {bad[0]}"
        )
    matrix.data /= totals[states]
    matrix.eliminate_zeros()
    return matrix
