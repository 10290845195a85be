"""Howard's policy iteration, in its form for any number of closed classes."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jaxgae.exact.chains import Worth, is_narrow, worth_of
from jaxgae.exact.steps import Steps, least

# Relative differences below these are rounding error.
_SAME_VALUE = 1e-11
SAME_RATE = 1e-9


def best_policy(steps: Steps, allowed: np.ndarray, discounted: bool) -> tuple[np.ndarray, Worth]:
    """Return an action for each state that no other action beats, and what they earn."""
    moves = steps.moves(allowed.ravel())
    narrow = is_narrow(moves)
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
