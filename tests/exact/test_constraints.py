"""Constrained optima against closed forms, mixtures of all deterministic policies, and duality."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from scipy import sparse

from jaxgae.envs import Admission, JobCrew, JobSelection
from jaxgae.exact import Tables, evaluate, solve


def within(tables, **constraints):
    return solve(tables, objective="average", constraints=constraints)


def moves(next_states, **options):
    """Tables in which [action][state] names the one next state."""
    return Tables(transitions=np.eye(len(next_states[0]))[next_states], **options)


@pytest.mark.parametrize("unit", [1, 1e-9, 1e9])
def test_constrained_job_selection_in_any_unit_of_time(unit):
    tables = JobSelection().tables()
    tables = dataclasses.replace(tables, durations=tables.durations * unit)
    best = within(tables, accepted_2={"at_least": 0.02 / unit})
    np.testing.assert_allclose(best.policy, [[0, 1], [7 / 8, 1 / 8], [1, 0]], atol=1e-7)
    assert best.reward_rate * unit == pytest.approx(2.225 / 1.875)
    assert np.array(list(best.info.values())) * unit == pytest.approx([0.5 / 1.875, 0.02, 0])


@pytest.mark.parametrize(
    ("sides", "rate"), [((0.1, 0.2), 0.2), ((0.25, 0.25), 0.25), ((0.1, 5), 1 / 3)]
)
def test_both_sides_at_once(sides, rate):
    best = within(JobSelection().tables(), accepted_1={"at_least": sides[0], "at_most": sides[1]})
    # Time not spent on type 1 is worth giving to type 2 only while the rate is below 6 / 10.
    assert best.info["accepted_1"] == pytest.approx(rate)
    spare = (1 - 3 * rate) / 10
    assert best.reward_rate == pytest.approx(4 * rate + 6 * min(spare, 0.3 * (1 - rate) / 4))


@pytest.mark.parametrize("objective", [{"objective": "average"}, {"gamma": 0.9}])
def test_any_solution_gives_the_figures_rates(objective):
    tables = JobSelection().tables()
    assert solve(tables, **objective).info["accepted_1"] == pytest.approx(1 / 3)
    shares = np.array([0.5, 0.3, 0.2])
    for problem, duration in ((tables, 12.5), (tables.per_step(), 1)):
        rates = evaluate(problem, [1, 1, 1], **objective).info
        assert list(rates.values()) == pytest.approx(shares / duration)


def test_a_figure_that_depends_on_the_start_is_nan():
    tables = moves([[0, 1]], rewards=1, info={"here": [[1, 0]], "steps": 1})
    info = solve(tables, objective="average").info
    assert np.isnan(info["here"])
    assert info["steps"] == 1


@pytest.mark.parametrize("seed", range(10))
def test_the_best_mixture_of_deterministic_policies(seed):
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet(np.ones(3), (3, 3))
    rewards, costs = rng.normal(size=(2, 3, 3, 3))
    durations = rng.exponential(3, (3, 3, 3))
    points = []
    for policy in itertools.product(range(3), repeat=3):
        p, *tables = (table[policy, range(3)] for table in (transitions, rewards, costs, durations))
        reward, cost, time = (np.linalg.matrix_power(p, 4096)[0] @ (p * x).sum(1) for x in tables)
        points.append((reward / time, cost / time))
    limit = rng.uniform(min(cost for _, cost in points), max(points)[1] + 0.01)
    below = [point for point in points if point[1] <= limit]
    mixed = [np.interp(limit, (c, d), (r, s)) for r, c in below for s, d in points if d >= c]

    info = {"cost": costs}
    tables = Tables(transitions=transitions, rewards=rewards, durations=durations, info=info)
    best = within(tables, cost={"at_most": limit})
    assert best.reward_rate == pytest.approx(max(mixed))
    assert best.info["cost"] <= limit + 1e-9


def assert_no_duality_gap(tables, best, key, most):
    """Policy iteration at any price bounds the optimum from above; the least bound must meet it."""
    low, high = 0.0, 1024.0
    for _ in range(40):
        price = (low + high) / 2
        priced = dataclasses.replace(tables, rewards=tables.rewards - price * tables.info[key])
        free = solve(priced, objective="average")
        low, high = (price, high) if free.info[key] > most else (low, price)
    assert best.reward_rate == pytest.approx(free.reward_rate + price * most)
    assert best.info[key] == pytest.approx(most)


def test_admission_has_no_duality_gap():
    tables = Admission().tables()
    best = within(tables, admitted_1={"at_most": 0.4})
    assert_no_duality_gap(tables, best, "admitted_1", 0.4)


def test_a_queue_whose_far_states_are_too_rare_for_the_program():
    # Action 0 serves more slowly than jobs arrive, and would fill the queue if taken out there.
    size = 300
    states, transitions = np.arange(size), []
    for down in (0.2, 0.7):
        chances = np.repeat([0.3, down, 0.7 - down], size)
        targets = np.concatenate([states + 1, states - 1, states]).clip(0, size - 1)
        transitions.append(sparse.csr_array((chances, (np.tile(states, 3), targets))))
    fast = np.outer([0, 1], np.ones(size))
    tables = Tables(transitions=transitions, rewards=[-states, -states], info={"fast": fast})
    best = within(tables, fast={"at_most": 0.25})
    assert_no_duality_gap(tables, best, "fast", 0.25)
    assert best.policy[50:-50, 1].all()


def test_two_constraints_that_both_bind():
    # In a unit of time 0.01 and 0.005 jobs take 0.3. Of the rest, a third goes on short jobs.
    both = {"accepted_2": {"at_least": 0.01}, "accepted_3": {"at_least": 0.005}}
    best = within(JobSelection().tables(), **both)
    assert best.reward_rate == pytest.approx(0.06 + 0.05 + 4 * 0.7 / 3)


def test_states_that_the_optimum_never_visits_lead_to_it():
    # State 1 pays well but breaks the limit for ever. State 2 has a dear and a cheap way home.
    tables = moves(
        [[0, 1, 0], [0, 0, 0], [0, 1, 2]],
        rewards=[[1, 9, -50], [1, -5, -1], [0, 0, 0]],
        allowed=[[1, 1, 1], [0, 1, 1], [0, 0, 1]],
        info={"risk": [[0, 1, 0], [0, 0, 0], [0, 0, 0]]},
    )
    best = within(tables, risk={"at_most": 0})
    assert (best.reward_rate, best.info) == (1, {"risk": 0})
    np.testing.assert_array_equal(best.policy, np.eye(3)[[0, 1, 1]])


def two_rooms(toll, **options):
    """Action 0 stays and action 1 changes rooms. Room 1 pays, and time there is counted."""
    info = {"inside": [[0, 1], [0, 1]]}
    return moves([[0, 1], [1, 0]], rewards=[[0, 1], [-toll, 1 - toll]], info=info, **options)


def test_an_optimum_that_needs_two_closed_classes_is_refused():
    with pytest.raises(
        ValueError, match=r"no stationary.*0\.25\..*0\.75 of the time around state 0"
    ):
        within(two_rooms(toll=1), inside={"at_most": 0.25})


def test_classes_are_joined_where_that_costs_nothing():
    best = within(two_rooms(toll=0), inside={"at_most": 0.25})
    assert (best.reward_rate, best.info["inside"]) == pytest.approx((0.25, 0.25))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_one_class_that_ties_with_a_mixture_is_found(order):
    level = np.array([0, 0.5, 1])[list(order)]
    rewards, info = [level, np.full(3, -9)], {"level": [level, level]}
    best = within(moves([[0, 1, 2], [1, 2, 0]], rewards=rewards, info=info), level={"at_most": 0.5})
    assert best.reward_rate == pytest.approx(0.5)
    np.testing.assert_array_equal(best.policy[:, 0], level == 0.5)


def test_separate_classes_must_each_attain_the_optimum():
    def apart(pay):
        return moves([[0, 1], [0, 1]], rewards=[[0, 0], pay], info={"work": [[0, 0], [1, 1]]})

    best = within(apart([2, 2]), work={"at_most": 0.25})
    np.testing.assert_allclose(best.policy, [[0.75, 0.25]] * 2)
    with pytest.raises(ValueError, match="multichain"):
        within(apart([2, 1]), work={"at_most": 0.25})
    with pytest.raises(ValueError, match=r"depends on the starting state.*from state 1"):
        within(apart([2, 1]), work={"at_most": 1})


def test_loops_in_no_time():
    instant = {"durations": [[1, 1], [0, 0]]}
    assert within(two_rooms(toll=1, **instant), inside={"at_most": 1}).reward_rate == 1
    with pytest.raises(ValueError, match="no time passes"):
        within(two_rooms(toll=0, **instant), inside={"at_least": 0})
    with pytest.raises(ValueError, match="no time passes"):
        within(two_rooms(toll=1, durations=0), inside={"at_least": 0})


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ({"accepted_2": {"at_least": 0.1}}, r"'accepted_2' at least 0\.1 .*attainable is 0\.075$"),
        ({"accepted_1": {"at_most": -1}}, r"at most -1 per unit of time: .* is 0$"),
        (
            {"accepted_2": {"at_least": 0.05}, "accepted_1": {"at_least": 0.3}},
            r"'accepted_1'.*limits on 'accepted_2'.* is 0\.166667$",
        ),
        ({"late": {"at_most": 1}}, "names 'late'.*accepted_1"),
        ({"accepted_1": 0.1}, "takes at_most, at_least or both"),
        ({"accepted_1": {}}, "takes at_most, at_least or both"),
        ({"accepted_1": {"at_most": 1, "per": "episode"}}, "per unit of time"),
        ({"accepted_1": {"at_most": np.nan}}, "finite number"),
        ({"accepted_1": {"at_most": "1"}}, "finite number"),
        ({"accepted_1": {"at_most": 0.1, "at_least": 0.2}}, "at_least above at_most"),
        (["accepted_1"], "must be a dict"),
    ],
)
def test_constraints_that_are_malformed_or_out_of_reach(constraints, message):
    with pytest.raises(ValueError, match=message):
        solve(JobSelection().tables(), objective="average", constraints=constraints)


def test_a_discount_and_malformed_figures_are_refused():
    with pytest.raises(ValueError, match="need objective='average'"):
        solve(JobSelection().tables(), gamma=0.9, constraints={"accepted_1": {"at_most": 1}})
    with pytest.raises(ValueError, match=r"info\['late'\] must be one number"):
        moves([[0, 1]], rewards=1, info={"late": [1, 2]})
    with pytest.raises(ValueError, match="info must be a dict"):
        moves([[0, 1]], rewards=1, info=[[1, 2]])


@pytest.mark.parametrize("env", [JobSelection(), Admission()], ids=lambda env: type(env).__name__)
def test_steps_report_the_figures_of_the_tables(env):
    step = jax.vmap(jax.vmap(env.step, (None, 0, None)), (None, None, 0))
    _, timestep = jax.jit(step)(jax.random.key(0), env.table_observations(), np.arange(2))
    np.testing.assert_equal(jax.device_get(timestep.info), env.tables().info)
    # So a time step can be the carry of a scan.
    assert jax.eval_shape(env.reset, jax.random.key(0))[1].info.keys() == timestep.info.keys()


def test_a_crew_counts_only_its_deciding_members():
    env, key = (
        JobCrew(num_members=3, server=JobSelection(probabilities=[0, 1, 0])),
        jax.random.key(0),
    )
    state, _ = jax.jit(env.reset)(key)
    step = jax.jit(env.step)
    state, first = step(key, state, np.array([1, 1, 0]))
    _, second = step(key, state, np.array([1, 1, 1]))
    assert (first.info["accepted_2"], second.info["accepted_2"], first.info["accepted_1"]) == (
        2,
        1,
        0,
    )
