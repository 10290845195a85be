"""The solver against closed forms and exhaustive search."""

import itertools
import math

import numpy as np
import pytest
from scipy import sparse

from jaxgae.exact import Tables, evaluate, policy_iteration, solve
from jaxgae.exact.policy_iteration import worth_of

AVERAGE = {"objective": "average"}


def one_state(rewards, durations, **options):
    return Tables(
        transitions=np.ones((len(rewards), 1, 1)),
        rewards=np.c_[rewards],
        durations=np.c_[durations],
        **options,
    )


def moves(next_states, **options):
    """Tables in which [action][state] names the one next state."""
    return Tables(transitions=np.eye(len(next_states[0]))[next_states], **options)


def test_durations_reverse_the_choice():
    tables = one_state([1, 2], [1, 10])
    best = solve(tables, gamma=0.9)
    assert (best.policy[0], best.values[0], best.reward_rate) == (0, pytest.approx(10), None)
    per_step = solve(tables.per_step(), gamma=0.9).policy
    assert per_step == [1]
    assert evaluate(tables, per_step, gamma=0.9).values == pytest.approx(2 / (1 - 0.9**10))


@pytest.mark.parametrize(
    ("law", "discount"),
    [
        ("fixed", math.exp(-0.2)),
        ("exponential", 1 / 1.2),
        (lambda rate: (1 + math.exp(-4 * rate)) / 2, (1 + math.exp(-0.4)) / 2),
    ],
)
def test_reward_timings_under_each_duration_law(law, discount):
    expected = {"start": 6 / (1 - discount), "end": 6 * discount / (1 - discount), "spread": 30}
    for reward_at, value in expected.items():
        tables = one_state([6], [2], reward_at=reward_at, duration_law=law)
        assert solve(tables, discount_rate=0.1).values == pytest.approx(value)
        assert solve(tables, **AVERAGE).reward_rate == pytest.approx(3)


@pytest.mark.parametrize("reward_at", ["start", "end", "spread"])
def test_gamma_zero_still_counts_instant_steps(reward_at):
    tables = moves([[1, 1]], rewards=[[5, 2]], durations=[[0, 1]], reward_at=reward_at)
    later = 2 if reward_at == "start" else 0
    assert solve(tables, gamma=0).values == pytest.approx([5 + later, later])


def test_a_stochastic_policy_earns_mean_reward_over_mean_time():
    scored = evaluate(one_state([1, 2], [1, 10]), np.float32([[0.3, 0.7]]), **AVERAGE)
    assert scored.reward_rate == pytest.approx(1.7 / 7.3)


def test_a_forbidden_action_is_ignored_whatever_its_entries():
    tables = Tables(
        transitions=[[[np.nan]], [[1]], [[1]]],
        rewards=[[np.nan], [-1], [9]],
        allowed=[[False], [True], [False]],
    )
    assert solve(tables, gamma=0.5).values == pytest.approx(-2)
    assert solve(tables, **AVERAGE).policy == [1]
    with pytest.raises(ValueError, match="action 2 in state 0, where it is not allowed"):
        evaluate(tables, [2], gamma=0.5)


def test_transient_states_and_a_periodic_class():
    tables = moves([[1, 2, 1]], rewards=[[10, 1, 5]], durations=[[3, 2, 1]])
    solution = solve(tables, **AVERAGE)
    assert solution.reward_rate == pytest.approx(2)
    assert solution.values == pytest.approx([0, -4, -1])


def test_the_search_passes_through_multichain_policies():
    # Staying put everywhere is the first policy tried, and its classes earn 1 and 2.
    solution = solve(moves([[0, 1], [1, 0]], rewards=[[1, 2], [-50, 0]]), **AVERAGE)
    assert (list(solution.policy), solution.reward_rate) == ([1, 0], 2)


def test_a_rate_that_depends_on_the_start_is_refused():
    tables = moves([[0, 1]], rewards=[[1, 2]])
    with pytest.raises(ValueError, match="depends on the starting state"):
        solve(tables, **AVERAGE)
    with pytest.raises(ValueError, match="depends on the starting state"):
        evaluate(tables, [0, 0], **AVERAGE)
    assert solve(tables, gamma=0.5).values == pytest.approx([2, 4])


@pytest.mark.parametrize("objective", [AVERAGE, {"gamma": 0.5}])
def test_instant_loops_are_avoided_if_they_cost_and_refused_if_they_pay(objective):
    def tables(switch):
        return moves([[1, 0], [0, 1]], rewards=[[switch] * 2, [1, 9]], durations=[[0, 0], [1, 1]])

    assert list(solve(tables(-1), **objective).policy) == [0, 1]
    with pytest.raises(ValueError, match="no time passes"):
        solve(tables(1), **objective)


@pytest.mark.parametrize("seed", range(10))
def test_no_policy_beats_the_solution(seed):
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet(np.ones(3), (3, 3))
    rewards, durations = rng.normal(size=(3, 3, 3)), rng.exponential(3, (3, 3, 3))
    values, rates = [], []
    for policy in itertools.product(range(3), repeat=3):
        p, r, dt = (table[policy, range(3)] for table in (transitions, rewards, durations))
        values.append(np.linalg.solve(np.eye(3) - p * 0.9**dt, (p * 0.9**dt * r).sum(1)))
        visits = np.linalg.matrix_power(p, 4096)[0]
        rates.append(visits @ (p * r).sum(1) / (visits @ (p * dt).sum(1)))

    tables = Tables(transitions=transitions, rewards=rewards, durations=durations, reward_at="end")
    assert solve(tables, gamma=0.9).values == pytest.approx(np.max(values, axis=0))
    assert solve(tables, **AVERAGE).reward_rate == pytest.approx(max(rates))


def test_a_long_sparse_queue_has_its_closed_form_length():
    # M/M/1 at load 0.8, uniformised. Dense tables would take gigabytes.
    size, up = 20_000, 0.8 / 1.8
    matrix = sparse.diags_array([up, 1 - up], offsets=[1, -1], shape=(size, size)).tolil()
    matrix[0, 0], matrix[-1, -1] = 1 - up, up
    tables = Tables(transitions=[matrix], rewards=[np.arange(size)])
    assert solve(tables, **AVERAGE).reward_rate == pytest.approx(4)


def test_a_long_cycle_that_defeats_iteration_is_still_solved():
    size = 3000
    ring = sparse.eye_array(size, k=1) + sparse.eye_array(size, k=1 - size)
    tables = Tables(transitions=[ring], rewards=np.eye(1, size), durations=0.5)
    assert solve(tables, **AVERAGE).reward_rate == pytest.approx(2 / size)


GOOD = {"transitions": [[[0.5, 0.5], [0, 1]]], "rewards": [[1, 2]]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transitions": np.eye(2)}, r"transitions must be \[action"),
        ({"transitions": sparse.eye_array(2)}, r"transitions must be \[action"),
        ({"transitions": []}, r"transitions must be \[action"),
        ({"transitions": np.ones((2, 1, 2)) / 2}, r"transitions must be \[action"),
        ({"transitions": [[[1], [0, 1]]]}, "transitions must be a rectangular"),
        ({"transitions": [[[1, 0], [0.5, 0.4]]]}, "sum to 1.*0.9 for action 0 in state 1"),
        ({"transitions": [[[2, -1], [0, 1]]]}, "transitions must be probabilities"),
        ({"transitions": [[[np.nan, 1], [0, 1]]]}, "transitions must be probabilities"),
        ({"rewards": [1, 2]}, "rewards must be one number"),
        ({"rewards": [[1], [2]]}, "rewards must be one number"),
        ({"rewards": [[1, np.inf]]}, "rewards must be finite.*state 1"),
        ({"durations": [[-1, 1]]}, "durations must be finite and in.*state 0"),
        ({"reward_at": "middle"}, "reward_at"),
        ({"duration_law": "normal"}, "duration_law"),
        ({"duration_law": np.ones((1, 2))}, "duration_law"),
        ({"duration_law": lambda rate: 1.5}, "duration_law"),
        ({"allowed": [[True, False]]}, "no action in state 1"),
        ({"allowed": [True, True]}, r"allowed must be \[action"),
        ({"allowed": [[1, 0.5]]}, "allowed must hold only"),
    ],
)
def test_malformed_tables(changes, message):
    with pytest.raises(ValueError, match=message):
        solve(Tables(**GOOD | changes), gamma=0.9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one"),
        ({"gamma": 0.9, "discount_rate": 0.1}, "exactly one"),
        ({"gamma": 1}, "gamma must be.*average"),
        ({"discount_rate": 0}, "discount_rate must be"),
        ({"objective": "average", "gamma": 0.9}, "neither"),
        ({"objective": "total"}, "objective"),
        (AVERAGE | {"policy": [0]}, "policy must be"),
        (AVERAGE | {"policy": [0, -1]}, "actions from 0 to 0.*state 1"),
        (AVERAGE | {"policy": [[1], [0.5]]}, "sum to 1.*state 1"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        evaluate(Tables(**GOOD), **{"policy": [0, 0]} | arguments)


@pytest.mark.parametrize("penalty", [-1e9, -1e30])
@pytest.mark.parametrize("objective", [AVERAGE, {"gamma": 0.9}])
def test_a_huge_penalty_hides_no_small_gain(penalty, objective):
    # State 0 can earn 2 or 2.001 for ever, or step into state 1, which is ruinous to leave.
    rewards = [[2, penalty], [2.001, penalty], [penalty, penalty]]
    assert solve(moves([[0, 0], [0, 0], [1, 0]], rewards=rewards), **objective).policy[0] == 1


def test_a_ruinous_class_hides_no_better_rate():
    # States 1 and 2 keep rates of 1 and 1.5 unless they move on. State 3 must be left at once.
    tables = moves([[1, 1, 2, 3], [2, 0, 2, 0]], rewards=[[0, 1, 1.5, -1e12], [-9, -9, 0, -1e12]])
    assert solve(tables, **AVERAGE).reward_rate == pytest.approx(1.5)


def test_a_huge_penalty_spoils_no_value_of_a_problem_too_wide_to_factorise():
    size, rng = 3000, np.random.default_rng(0)
    rows = np.repeat(np.arange(size), 4)
    matrices = [
        sparse.csr_array((np.full(4 * size, 0.25), (rows, rng.integers(1, size, 4 * size))))
        for _ in range(2)
    ]
    rewards = rng.normal(size=(2, size))
    plain = solve(Tables(transitions=matrices, rewards=rewards), gamma=0.9)
    rewards[:, 0] = -1e15  # Nothing leads to state 0.
    trapped = solve(Tables(transitions=matrices, rewards=rewards), gamma=0.9)
    assert trapped.values[1:] == pytest.approx(plain.values[1:], abs=1e-9)


def corridor(size, slip=0.0, back=1, **options):
    """Action 0 goes back and action 1 forward, unless they slip. Only the far end pays."""
    states = np.arange(size)
    left, right = (
        sparse.csr_array((np.ones(size), (states, np.clip(to, 0, size - 1))), shape=(size, size))
        for to in (states - back, states + 1)
    )
    transitions = [(1 - slip) * left + slip * right, (1 - slip) * right + slip * left]
    return Tables(transitions=transitions, rewards=[0 * states, states == size - 1], **options)


@pytest.mark.parametrize("objective", [AVERAGE, {"gamma": 0.9999}])
@pytest.mark.parametrize(("slip", "back"), [(0, 1), (0.1, 1), (0, 20_000)])
def test_a_long_corridor_takes_a_few_evaluations(slip, back, objective, monkeypatch):
    budget = iter(range(12))

    def counted(*arguments, **options):
        assert next(budget, None) is not None
        return worth_of(*arguments, **options)

    monkeypatch.setattr(policy_iteration, "worth_of", counted)
    assert solve(corridor(20_000, slip, back), **objective).policy.all()


def test_a_slippery_corridor_has_its_closed_form_rate():
    # The share of time at the far end of a walk with odds of 9 to 1.
    assert solve(corridor(100, slip=0.1), **AVERAGE).reward_rate == pytest.approx(8 / 9)


def test_halves_that_almost_never_meet_are_refused():
    with pytest.raises(ValueError, match="discounted objective"):
        evaluate(corridor(100, slip=0.1), np.arange(100) >= 30, **AVERAGE)
