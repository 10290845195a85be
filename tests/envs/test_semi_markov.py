"""The solver against published optima, and each simulator against the solver."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgae.envs import Admission, CrissCross, JobSelection, Maintenance, Replacement, TwoState
from jaxgae.exact import evaluate, solve


def reward_rate(tables, policy):
    return evaluate(tables, policy, objective="average").reward_rate


def rounds_to(figure):
    """Match a figure given as text to within half a unit of its last digit."""
    return pytest.approx(float(figure), abs=0.5 * 10.0 ** -len(figure.partition(".")[2]))


def best_admissions():
    short, long, arrival = Admission().table_observations().T
    return (arrival == 0) | ((long == 0) & (short <= 2))


@pytest.mark.parametrize(
    ("env", "discount_rate", "value", "best", "best_rate", "per_step", "per_step_rate"),
    [
        (TwoState(), 0.01, "211.003", [0, 1], "2.104478", [1, 0], "0.179592"),
        (Replacement(), 1e-4, "-33.992", 4, "-0.0034625", 0, "-0.010135"),
        (JobSelection(), 0.02, "69.564", [1, 0, 0], "1.33333333", 1, "0.46400000"),
        (Admission(), 0.01, "106.402", best_admissions(), "1.035562", 1, "0.541794"),
    ],
    ids=["TwoState", "Replacement", "JobSelection", "Admission"],
)
def test_known_optima(env, discount_rate, value, best, best_rate, per_step, per_step_rate):
    tables = env.tables()
    average = solve(tables, objective="average")
    discounted = solve(tables, discount_rate=discount_rate)
    assert average.reward_rate == rounds_to(best_rate)
    assert discounted.values[0] == rounds_to(value)
    np.testing.assert_array_equal(average.policy, best)
    np.testing.assert_array_equal(discounted.policy, best)
    for gamma in (0, 0.9, 0.9999):
        policy = solve(tables.per_step(), gamma=gamma).policy
        np.testing.assert_array_equal(policy, per_step)
        assert reward_rate(tables, policy) == rounds_to(per_step_rate)


def test_replacement_on_a_fine_grid_of_ages():
    env = Replacement(ages=np.arange(450, 550))
    solution = solve(env.tables(), objective="average")
    assert env.ages[solution.policy[0]] == 493
    assert solution.reward_rate == rounds_to("-0.003462")


def test_maintenance_gains_nothing_from_durations():
    tables = Maintenance().tables()
    assert solve(tables, objective="average").reward_rate == rounds_to("-0.433790")
    per_step = solve(tables.per_step(), gamma=0.99).policy
    assert reward_rate(tables, per_step) == rounds_to("-0.433790")


@pytest.mark.parametrize(
    ("regime", "optimum", "class_1_first"),
    [
        ("IL", "-0.671", "-0.679"),
        ("BL", "-0.843", "-0.857"),
        ("IM", "-2.084", "-2.167"),
        ("BM", "-2.829", "-3.000"),
    ],
)
def test_criss_cross_optima(regime, optimum, class_1_first):
    tables = CrissCross(regime=regime).tables()
    assert solve(tables, objective="average").reward_rate == rounds_to(optimum)
    assert reward_rate(tables, np.zeros(tables.num_states)) == rounds_to(class_1_first)


def test_criss_cross_regimes_supply_the_missing_rates():
    env = CrissCross(regime="BH", arrival_rates=[0.1, 0.2])
    assert (list(env.arrival_rates), list(env.service_rates)) == ([0.1, 0.2], [2, 1, 2])
    assert list(CrissCross().replace(regime="BM").arrival_rates) == [0.6, 0.6]
    with pytest.raises(ValueError, match="max_tabulated_jobs"):
        CrissCross(arrival_rates=[1, 1]).tables()


def simulate(env, policy, runs, steps):
    """Return [steps, runs] table states, rewards and durations under [S, A] probabilities."""
    observations = env.table_observations().astype(int)
    observations = observations.reshape(len(observations), -1)
    position = np.full(observations.max(0) + 1, -1)
    position[tuple(observations.T)] = np.arange(len(observations))

    def step(carry, inputs):
        (state, observation), (key, uniform) = carry, inputs
        index = jnp.asarray(position)[tuple(observation.reshape(-1).astype(int))]
        action = jnp.sum(jnp.asarray(policy.cumsum(1)[:, :-1])[index] <= uniform)
        state, timestep = env.step(key, state, action)
        return (state, timestep.observation), (index, timestep.reward, timestep.duration)

    def run(keys, uniforms):
        state, first = env.reset(keys[0])
        return jax.lax.scan(step, (state, first.observation), (keys[1:], uniforms))[1]

    keys = jax.random.split(jax.random.key(0), (runs, steps + 1))
    uniforms = np.random.default_rng(0).random((runs, steps))
    states, rewards, durations = jax.jit(jax.vmap(run, out_axes=1))(keys, uniforms)
    assert states.min() >= 0
    return np.asarray(states), np.asarray(rewards, float), np.asarray(durations, float)


def assert_mean_is_zero(residuals):
    """Bellman residuals are uncorrelated with mean 0, so a true one fails once in 16,000."""
    assert abs(residuals.mean()) <= 4 * residuals.std() / np.sqrt(residuals.size)


@pytest.mark.parametrize(
    ("env", "discount_rate"),
    [
        (TwoState(), 0.01),
        (Replacement(), 1e-3),
        (JobSelection(offer_rate=2), 0.1),
        (Admission(), 0.2),
        (
            Admission(
                servers=2, arrival_rates=[1, 3, 2], service_rates=[0.3, 2, 1], pay=[4, 1, -1]
            ),
            0.2,
        ),
        (Maintenance(repair_times=[0.5, 1, 3, 2]), 0.1),
        (CrissCross(regime="BM"), 0.2),
        (CrissCross(arrival_rates=[0.5, 0.2], service_rates=[3, 1.2, 0.8]), 0.2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_simulation_agrees_with_the_tables(env, discount_rate):
    tables = env.tables()
    assert all(env.observation_space.contains(row) for row in env.table_observations()[:50])
    # Mostly optimal, so that both the good states and every action are tried.
    best = np.eye(tables.num_actions)[solve(tables, objective="average").policy]
    policy = 0.7 * best + 0.3 / tables.num_actions
    states, rewards, durations = simulate(env, policy, runs=200, steps=2000)
    now, later, rewards, durations = states[:-1], states[1:], rewards[:-1], durations[:-1]

    average = evaluate(tables, policy, objective="average")
    gains = rewards - average.reward_rate * durations
    assert_mean_is_zero(gains[200:].mean(0))  # Independent runs, once they have settled.
    assert_mean_is_zero(gains + average.values[later] - average.values[now])

    values = evaluate(tables, policy, discount_rate=discount_rate).values
    decay = discount_rate * np.maximum(durations, 1e-12)
    weight = {"start": 1, "end": np.exp(-decay), "spread": -np.expm1(-decay) / decay}
    residuals = weight[env.reward_at] * rewards + np.exp(-decay) * values[later] - values[now]
    for state in np.flatnonzero(np.bincount(now.ravel()) > 10_000):
        assert_mean_is_zero(residuals[now == state])
    assert_mean_is_zero(residuals)
