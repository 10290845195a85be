import jax
import numpy as np
import pytest

import jaxgae
from jaxgae import exact
from jaxgae.envs import CrissCross, QueueingNetwork
from tests.toys import Bandit, Counter, settings

# Flows are 1.25 and 0.625, so the loads are 1 / 2 and 1 / 4, and the mean queues 1 and 1 / 3.
JACKSON = {
    "arrival_rates": [1, 0],
    "service_rates": [2.5, 2.5],
    "routing": [[0, 0.5], [0.4, 0]],
    "holding_costs": [1, 6],
}


def simulated(env, rule, runs=256, steps=4000):
    """Return the long-run cost, without the first quarter of each run."""

    def step(queues, key):
        queues, row = env.step(key, queues, rule(queues))
        return queues, (row.reward, row.duration)

    def run(seeds):
        keys = jax.random.wrap_key_data(seeds, impl="rbg")  # Quick to compile and to draw from.
        return jax.lax.scan(step, env.reset(keys[0])[0], keys)[1]

    seeds = np.random.default_rng(0).integers(2**32, size=(runs, steps, 4), dtype=np.uint32)
    rewards, durations = np.asarray(jax.jit(jax.vmap(run))(seeds))[..., steps // 4 :]
    return -rewards.sum() / durations.sum()


def least_cost(env):
    return -exact.solve(env.tables(), objective="average").reward_rate


@pytest.mark.parametrize("mean_durations", [False, True])
@pytest.mark.parametrize(
    ("numbers", "load", "cost"),
    [
        ({"arrival_rates": [3], "service_rates": [4]}, 0.75, 3),
        (JACKSON, 0.5, 1 + 6 / 3),
        # M/M/2 holds 2 r / (1 - r ** 2) jobs at a load of r.
        ({"arrival_rates": [1], "service_rates": [1], "stations": [[0, 1]]}, 0.5, 4 / 3),
    ],
)
def test_steps_and_tables_meet_the_formulas(numbers, load, cost, mean_durations):
    env = QueueingNetwork(**numbers, mean_durations=mean_durations)
    assert env.load == pytest.approx(load)
    assert least_cost(env) == pytest.approx(cost, rel=1e-4)
    assert simulated(env, env.rules()["c_mu"]) == pytest.approx(cost, rel=0.03)


def test_priorities_meet_the_formula_and_c_mu_is_optimal_at_one_station():
    env = QueueingNetwork(
        arrival_rates=[1, 1], service_rates=[4, 4], stations=[0, 0], holding_costs=[1, 4]
    )
    # The favoured class is an M/M/1 queue of 1 / 3 jobs, and both together are one of 1.
    assert simulated(env, env.priority([0, 1])) == pytest.approx(1 / 3 + 4 * 2 / 3, rel=0.03)
    assert simulated(env, env.rules()["c_mu"]) == pytest.approx(4 / 3 + 2 / 3, rel=0.03)
    assert least_cost(env) == pytest.approx(2, rel=1e-4)


def test_it_is_criss_cross_given_those_numbers():
    theirs = CrissCross(regime="BL")
    ours = QueueingNetwork(preset="criss_cross_heavy", arrival_rates=[0.3, 0, 0.3])
    assert least_cost(ours) == pytest.approx(least_cost(theirs), rel=1e-5)
    assert least_cost(ours) == pytest.approx(0.843, abs=5e-4)
    expected = simulated(theirs, lambda queues: 1)
    assert simulated(ours, ours.priority([2, 1, 0])) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("preset", "load"), [("reentrant_2", 0.9), ("reentrant_7", 0.9), ("n_model", 0.95)]
)
def test_presets_have_the_published_loads(preset, load):
    assert QueueingNetwork().replace(preset=preset).load == pytest.approx(load)


def test_each_rule_follows_its_index():
    rules = QueueingNetwork(preset="criss_cross_heavy").rules()
    queues = np.float32([[5, 0, 1], [2, 0, 3], [5, 4, 2], [0, 0, 1]])
    chosen = {name: [rule(x, None).tolist()[0] for x in queues] for name, rule in rules.items()}
    assert list(chosen.items()) == [
        ("c_mu", [0, 0, 0, 1]),
        ("max_weight", [0, 1, 0, 1]),
        ("max_pressure", [0, 1, 1, 1]),
    ]


@pytest.mark.parametrize(
    ("changes", "queues", "mask"),
    [
        ({}, [0, 0, 0], [1, 1, 1]),
        ({}, [2, 0, 0], [1, 0, 1]),
        ({"may_idle": True}, [2, 0, 0], [1, 1, 1]),
        ({"may_idle": True}, [0, 0, 2], [0, 1, 1]),
        # The first server takes the only job of class 0.
        ({"preset": "n_model"}, [1, 1], [1, 0, 1]),
        ({"preset": "n_model"}, [2, 1], [1, 1, 1]),
    ],
)
def test_the_mask_forbids_idling(changes, queues, mask):
    env = QueueingNetwork(**{"preset": "criss_cross_heavy", **changes}, max_tabulated_jobs=3)
    (state,) = np.flatnonzero((env.table_observations() == queues).all(1))
    by_station = np.split(np.array(mask, bool), env.action_space.nvec[:1])
    assert env.tables().allowed[:, state].tolist() == np.outer(*by_station).ravel().tolist()


def test_a_rule_sends_no_second_station_to_a_job_while_another_waits():
    env = QueueingNetwork(arrival_rates=[1, 1], service_rates=[[8, 2], [8, 2]])
    queues = [[1, 1], [2, 1], [0, 1], [1, 0]]
    for rule in (*env.rules().values(), env.priority([0, 1])):
        assert [rule(x).tolist() for x in queues] == [[0, 1], [0, 0], [1, 1], [0, 0]]
    with pytest.raises(ValueError, match=r"takes 2 queues, not \(2, 2\)"):
        rule(queues[:2])


def test_a_step_gives_the_mask_of_the_state_that_it_reaches():
    env = QueueingNetwork(preset="n_model", max_tabulated_jobs=4)
    queues = env.table_observations().astype(np.int32)
    step = jax.jit(jax.vmap(env.step, (0, 0, None)))
    starts = np.tile(queues[queues.sum(1) < 4], (20, 1))
    reached, row = step(jax.random.split(jax.random.key(0), len(starts)), starts, np.zeros(2, int))
    states = (np.asarray(reached)[:, None] == queues).all(-1).argmax(1)
    # The first station has no choice, so the tables' actions are those of the second.
    np.testing.assert_array_equal(row.action_mask[:, 1:], env.tables().allowed.T[states])
    assert 0 < np.mean(row.action_mask) < 1


def test_an_overload_is_warned_of():
    with pytest.warns(UserWarning, match="load is 1.25, so its queues grow"):
        QueueingNetwork(arrival_rates=[1], service_rates=[1], routing=[[0.2]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"routing": [[0, 1], [1, 0]]}, "for ever"),
        ({"routing": [[0.6, 0.6], [0, 0]]}, "row 0 of routing adds up to 1.2"),
        ({"service_rates": [1, 0]}, "above 0 for class 1"),
        ({"service_rates": [[1, 0], [1, 0]]}, "no station serves class 1"),
        ({"service_rates": [1, 1, 1]}, r"service_rates must be numbers of shape \[2\]"),
        ({"stations": [1, 2]}, "counted from 0"),
        ({"arrival_rates": [0, 0]}, "a rate above 0"),
        ({"preset": "reentrant"}, "preset must be"),
        ({"preset": "reentrant_2"}, "stations of the preset reentrant_2 .* set preset to null"),
    ],
)
def test_bad_numbers_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        QueueingNetwork(**JACKSON | changes)


def test_the_load_is_the_same_in_any_unit_of_time():
    assert QueueingNetwork(arrival_rates=[1e-10], service_rates=[4e-10]).load == pytest.approx(0.25)


def test_new_service_rates_bring_their_own_stations():
    flexible = QueueingNetwork(preset="n_model").replace(service_rates=[[1, 1], [1, 1]])
    assert flexible.action_space.nvec.tolist() == [2, 2]


def test_tables_refuse_a_large_network():
    with pytest.raises(ValueError, match="too many for tables"):
        QueueingNetwork().tables()


def test_evaluation_discards_a_warm_up():
    class Endless(Counter):
        observation_space, max_episode_steps = Bandit.observation_space, None

    config = settings("eval.warmup_steps=130", "eval.max_steps=90", "eval.episodes=2")
    scored = jaxgae.evaluate(lambda seen, mask: 0, config, env=Endless())
    assert scored.returns.tolist() == [sum(range(131, 221))] * 2
    with pytest.raises(jaxgae.ConfigError, match=r"ended within eval\.warmup_steps"):
        jaxgae.evaluate(lambda seen, mask: 0, config, env=Counter())


def test_a_warm_up_past_the_time_limit_is_refused_before_training(tmp_path):
    config = jaxgae.Config.load("job_shop", "eval.warmup_steps=100")
    with pytest.raises(jaxgae.ConfigError, match="it is 100, and the time limit 100"):
        jaxgae.train(config, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
