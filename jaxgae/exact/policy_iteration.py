"""Howard's policy iteration, in its form for any number of closed classes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from jaxgae.exact.tables import Steps, least

# Relative differences below these are rounding error.
_SAME_VALUE = 1e-11
SAME_RATE = 1e-9

# Factorising costs about states * bandwidth ** 2. Above this, iterating is tried first.
_LARGEST_DIRECT_COST = 1e9
_NARROW = 100
_RESIDUAL = 1e-12
_ROUNDS = 6


class Worth(NamedTuple):
    values: np.ndarray  # [S]
    rates: np.ndarray  # [S] long-run reward per unit of time from each start; 0 if discounted


def best_policy(steps: Steps, allowed: np.ndarray, discounted: bool) -> tuple[np.ndarray, Worth]:
    """Return an action for each state that no other action beats, and what they earn."""
    moves = steps.moves(allowed.ravel())
    narrow = _is_narrow(moves)
    if narrow and not discounted:
        # Half-improved policies can split a corridor into parts that almost never meet, whose
        # relative values are beyond float64. Discounted values never are.
        policy, _ = best_policy(_slightly_discounted(steps), allowed, discounted=True)
    else:
        policy = _policy_that_takes_time(steps, allowed, moves)

    worth = None
    tried = set()
    # Only rounding error can lead back to an earlier policy, and then the two are as good.
    while (fingerprint := hash(policy.tobytes())) not in tried:
        tried.add(fingerprint)
        worth = worth_of(steps.taking(policy), discounted, worth)
        scored, policy = policy, _improve(policy, worth, steps, allowed)
        if narrow and discounted and (policy != scored).any():
            policy = _leap(policy, policy != scored, steps, moves)
    assert worth is not None
    return scored, worth


def _improve(policy: np.ndarray, worth: Worth, steps: Steps, allowed: np.ndarray) -> np.ndarray:
    """Head for a class with a higher rate if any state can; otherwise for a higher value."""
    states = np.arange(len(policy))
    values, rates = worth
    sizes = steps.probabilities @ np.abs(rates) + steps.least_rate
    best_rates = _near_best(steps.probabilities @ rates, SAME_RATE * sizes, allowed)
    if not (keep := best_rates[policy, states]).all():
        return np.where(keep, policy, best_rates.argmax(0))

    forgone = np.tile(rates, len(allowed)) * steps.durations
    scores = steps.rewards - forgone + steps.weights @ values
    sizes = np.abs(steps.rewards) + np.abs(forgone) + steps.weights @ np.abs(values)
    best = _near_best(scores, _SAME_VALUE * (sizes + least(steps.rewards)), best_rates)
    return np.where(best[policy, states], policy, best.argmax(0))


def _near_best(scores: np.ndarray, slack: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Mark the actions that no other surely beats, if each score may be off by its own slack."""
    scores = np.where(among, scores.reshape(among.shape), -np.inf)
    slack = slack.reshape(among.shape) / 2
    return scores + slack >= (scores - slack).max(0)


def _leap(
    policy: np.ndarray, changed: np.ndarray, steps: Steps, moves: sparse.csr_array
) -> np.ndarray:
    """Send states, however far away, towards one that just improved, wherever that pays.

    Improvement alone carries news back by one state an iteration. Taking each state's action from
    whichever of two policies is worth more there gives a policy at least as good as both.
    """
    values = worth_of(steps.taking(policy), discounted=True).values
    towards, nearest = head_for(changed, steps, moves)
    is_poorer = (nearest >= 0) & ~changed & (values <= values[nearest.clip(0)])
    trial = np.where(is_poorer, towards, policy)
    try:
        gains = worth_of(steps.taking(trial), discounted=True).values - values
    except ValueError:  # The trial loops in no time.
        return policy
    return np.where(gains > _SAME_VALUE * np.abs(values), trial, policy)


def head_for(
    goals: np.ndarray, steps: Steps, moves: sparse.csr_array
) -> tuple[np.ndarray, np.ndarray]:
    """Return the action likeliest to get nearer a goal, and that goal (negative if none)."""
    distances, _, nearest = csgraph.dijkstra(
        moves.T,
        indices=np.flatnonzero(goals),
        unweighted=True,
        min_only=True,
        return_predecessors=True,
    )
    entries = steps.probabilities.tocoo()
    nearer = distances[entries.col] < distances[entries.row % len(goals)]
    chances = np.bincount(entries.row, entries.data * nearer, len(steps.rewards))
    return chances.reshape(-1, len(goals)).argmax(0), nearest


def _policy_that_takes_time(
    steps: Steps, allowed: np.ndarray, moves: sparse.csr_array
) -> np.ndarray:
    """Return a start with no loop of instant steps, if there is one: such loops have no value."""
    timed = steps.durations.reshape(allowed.shape) > 0
    can_wait = np.count_nonzero(timed, axis=0) > 0
    towards, nearest = head_for(can_wait, steps, moves)
    return np.select([can_wait, nearest >= 0], [timed.argmax(0), towards], allowed.argmax(0))


def _slightly_discounted(steps: Steps) -> Steps:
    """Discount so little that a walk through all the states loses about 1%."""
    timed = steps.durations > 0
    usual = np.median(steps.durations[timed]) if timed.any() else 1
    lost = np.clip(steps.durations / usual / (100 * steps.weights.shape[1]), 1e-10, 0.5) * timed
    return steps._replace(weights=sparse.diags_array(1 - lost) @ steps.probabilities)


def worth_of(chain: Steps, discounted: bool, guess: Worth | None = None) -> Worth:
    guess = guess or Worth(*np.zeros((2, len(chain.rewards))))
    return _discounted_worth(chain, guess) if discounted else _average_worth(chain, guess)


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
    return _factorise if is_small or _is_narrow(chain.probabilities) else _iterate


def _is_narrow(moves: sparse.csr_array) -> bool:
    """Whether the states can be lined up so that few moves go far: factorising is then linear."""
    links = moves + moves.T + sparse.eye_array(moves.shape[0], format="csr")
    place = np.argsort(csgraph.reverse_cuthill_mckee(links, symmetric_mode=True))
    first_link = np.minimum.reduceat(place[links.indices], links.indptr[:-1])
    # How many later states are linked to those up to each place.
    widths = np.cumsum(np.bincount(first_link, minlength=len(place)) - 1)
    return bool(np.mean(widths**2.0) <= _NARROW**2)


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
