"""The panel's optima, its environments against their tables, and the models in other units."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgae
from experiments import ambulance, inventory, job_shop
from experiments.panel import five_queues, production, scores
from experiments.panel.base_stock import BaseStock, best_base_stock, best_capped_base_stock
from experiments.panel.base_stock import main as base_stock_table
from experiments.panel.batch_server import BatchServer
from experiments.panel.five_queues import FiveQueues
from experiments.panel.lost_sales import LostSales
from experiments.panel.polling import Polling, exhaustive
from experiments.panel.production import Production
from experiments.panel.resources import A_ON_1, B_ON_1, VALUE_ITERATION, WAIT, Resources
from experiments.panel.units import InUnits
from jaxgae import envs, exact


def as_policy(rule):
    return types.SimpleNamespace(act=lambda observation, action_mask: (rule(observation), None))


def at_least(count):
    return lambda observation: (observation[..., -1] >= count).astype(int)


base_stock = BaseStock(level=29, cap=6)


def always(action):
    return lambda observation: np.full(len(observation), action)


def simulated_rate(env, rule, instances=64, steps=2000, warm_up=100):
    """Return the reward rate and its standard error."""

    def step(carry, key):
        state, timestep = env.step(key, carry[0], rule(*carry[1:]))
        return (state, timestep.observation, timestep.action_mask), (
            timestep.reward,
            timestep.duration,
        )

    def totals(key):
        keys = jax.random.split(key, warm_up + steps + 1)
        state, timestep = env.reset(keys[0])
        start = state, timestep.observation, timestep.action_mask
        _, figures = jax.lax.scan(step, start, keys[1:])
        return [each[warm_up:].sum() for each in figures]

    rewards, times = jax.jit(jax.vmap(totals))(jax.random.split(jax.random.key(0), instances))
    rewards, times = np.array(rewards, float), np.array(times, float)
    return rewards.sum() / times.sum(), (rewards / times).std() / instances**0.5


def episode(env, rule):
    """Return the observations and the total reward of one seeded episode."""
    (observation, info), done, seen, total = env.reset(seed=0), [False], [], 0.0
    while not any(done):
        observation, reward, *done, info = env.step(rule(observation, info["action_mask"]))
        seen.append(observation)
        total += reward
    return np.array(seen), total


# A short queue keeps the tables small, and makes its lost arrivals count.
SMALL_POLLING = Polling(capacity=4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "optimum"),
    [
        (Polling(), -4.4659),
        (LostSales(), -6.836),
        (LostSales(penalty=19, lead_time=2, cap=None), -7.664),
        (Production(), 0.03418),
        (BatchServer(), -5.7715),
    ],
)
def test_optima(env, optimum):
    assert scores.optimal_rate(env) == pytest.approx(optimum, rel=1e-4)


@pytest.mark.parametrize(
    ("env", "rule", "rate"),
    [(Polling(), exhaustive, -4.882), (Production(), at_least(7), 0.03047)],
)
def test_rates_of_rules(env, rule, rate):
    assert scores.reward_rate(env, as_policy(rule)) == pytest.approx(rate, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("env", [SMALL_POLLING, Production(), BatchServer()])
def test_the_best_policy_per_decision_is_not_the_best(env):
    actions = exact.solve(env.tables().per_step(), objective="average").policy
    assert scores.share_of_optimum(env, as_policy(lambda _: actions)) < 97


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "rule"),
    [
        (SMALL_POLLING, exhaustive),
        (LostSales(cap=10), base_stock),
        (LostSales(cap=None), base_stock),
        (LostSales(cap=None), BaseStock(level=28)),  # It reaches tens of thousands of states.
        (Production(), at_least(5)),
        (BatchServer(), at_least(4)),
    ],
)
def test_simulation_agrees_with_the_tables(env, rule):
    rate, error = simulated_rate(env, lambda observation, _: rule(observation))
    assert error < 0.01 * abs(rate)
    assert rate == pytest.approx(scores.reward_rate(env, as_policy(rule)), abs=4 * error)


def test_lost_sales_shortcuts_agree_with_the_solver():
    env = LostSales(lead_time=2, cap=20)
    tables, actions = env.tables(), base_stock(env.table_observations())
    assert env.optimal_rate() == pytest.approx(exact.solve(tables, objective="average").reward_rate)
    scored = exact.evaluate(tables, actions, objective="average")
    assert env.rate_of(base_stock) == pytest.approx(scored.reward_rate)


@pytest.mark.slow
def test_the_base_stock_searches_find_the_best_of_a_grid():
    env = LostSales(lead_time=2, cap=24)
    grid = [BaseStock(level, cap) for level in range(16, 23) for cap in (5, 6, 7, 8, 15)]
    rates = {rule: env.rate_of(rule) for rule in grid}
    plain = max((rule for rule in grid if rule.cap == 15), key=rates.get)
    assert best_base_stock(env) == (plain, rates[plain])
    assert best_capped_base_stock(env) == max(rates.items(), key=lambda each: each[1])


def test_the_table_of_base_stock_rules_lies_above_the_optimum(capsys):
    base_stock_table(penalties=(19,), lead_times=(2,))
    row = capsys.readouterr().out.splitlines()[2].strip("| ").split(" | ")
    assert 7.664 < float(row[6]) < float(row[3]) < 1.05 * 7.664


def test_the_stored_production_rule_has_the_best_threshold():
    others = (functools.partial(production.maintain_after, parts=parts) for parts in (4, 6))
    best = scores.reward_rate(Production(), production.BEST_RULE)
    assert all(best > scores.reward_rate(Production(), rule) for rule in others)


def test_stock_that_runs_away_scores_nothing():
    assert scores.share_of_optimum(LostSales(lead_time=2, cap=None), as_policy(always(6))) == 0


def test_a_policy_with_several_closed_classes_is_scored():
    # A server that only waits stays at either queue for ever, while both fill.
    assert scores.reward_rate(SMALL_POLLING, as_policy(always(2))) == pytest.approx(-20)


@pytest.mark.parametrize(
    "env", [envs.TwoState(), envs.Replacement(), envs.JobSelection(), envs.Admission()]
)
def test_the_best_policy_scores_100_in_any_units(env):
    best = exact.solve(env.tables(), objective="average").policy
    assert scores.share_of_optimum(InUnits(env), as_policy(lambda _: best)) == pytest.approx(100)


@pytest.mark.slow
def test_resources_match_the_published_optimum_and_their_own_tables():
    env = Resources("N system")
    best = scores.optimal_rule(env)
    drained, half_width = scores.drained_cycle_time(env, best, episodes=200)
    published, their_half_width = VALUE_ITERATION[env.scenario]
    assert drained == pytest.approx(published, abs=half_width + their_half_width)
    assert scores.share_of_optimum(env, best) == pytest.approx(100, rel=1e-4)


@pytest.mark.slow
def test_resources_in_series_agree_with_their_exact_rate():
    env = Resources("low utilisation")
    rule = env.rules()["spt"]
    rate, error = simulated_rate(env, rule, instances=128, warm_up=300)
    assert error < 0.02 * abs(rate)
    assert rate == pytest.approx(scores.reward_rate(env, rule), abs=4 * error)


def on_one_resource(observation, mask):
    return jnp.select([mask[B_ON_1], mask[A_ON_1]], [B_ON_1, A_ON_1], WAIT)


def test_a_lone_case_takes_the_time_of_its_two_activities():
    drained = scores.drained_cycle_time(Resources("slow server"), on_one_resource, 2, cases=1)
    assert drained == pytest.approx((1.4 + 1.6, 0))


def test_resources_that_wait_whenever_they_may_score_nothing():
    def idle(observation, mask):
        return jnp.where(mask[WAIT], WAIT, mask.argmax())

    env = Resources("low utilisation")
    assert scores.cycle_time(env, jax.jit(idle)) == np.inf
    # All 300 cases have come, in 600 units of time, before the first of them ends.
    assert scores.drained_cycle_time(env, idle, episodes=4, cases=300)[0] > 300


def never_skipping(observation, mask):
    return jnp.where(mask[five_queues.SERVE], five_queues.SERVE, (observation["position"] + 1) % 5)


@pytest.mark.slow
def test_five_queues_obey_the_pseudo_conservation_law():
    # Boxma and Groenendijk's, for exhaustive service and a round of five exponential switches.
    loads, load, mean_round, mean_square = five_queues.ARRIVAL_RATES, 0.75, 5 * 0.5, 30 * 0.5**2
    waiting = load**2 / (1 - load) + load * mean_square / (2 * mean_round)
    waiting += mean_round * (load**2 - (loads**2).sum()) / (2 * (1 - load))
    env = FiveQueues(switch_time=0.5, holding_costs=(1.0,) * 5)
    rate, error = simulated_rate(env, never_skipping, instances=256, steps=4000, warm_up=400)
    assert error < 0.01 * abs(rate)
    assert -rate == pytest.approx(waiting + load, abs=4 * error)


@pytest.mark.slow
def test_five_queues_with_instant_switches_obey_cobhams_formula():
    loads = five_queues.ARRIVAL_RATES
    waits = loads.sum() / ((1 - loads.cumsum()) * (1 - loads.cumsum() + loads))
    env = FiveQueues(switch_time=0.0)
    rate, error = simulated_rate(env, five_queues.c_mu, instances=256, warm_up=400)
    assert error < 0.01 * abs(rate)
    assert -rate == pytest.approx(five_queues.HOLDING_COSTS * loads @ (waits + 1), abs=4 * error)


@pytest.mark.slow
def test_the_tuned_index_rule_beats_cyclic_service():
    (tuned, error), (cyclic, other_error) = (
        simulated_rate(FiveQueues(), five_queues.RULES[name])
        for name in ("tuned index", "cyclic exhaustive")
    )
    assert tuned > cyclic + 2 * np.hypot(error, other_error)


def test_units_scale_times_and_money_alone():
    given = jaxgae.TimeStep(
        observation=1,
        reward=3.0,
        duration=2.0,
        action_mask=jnp.array([True, False]),
        reward_parts=jnp.array([1.0, 2.0]),
        reward_offsets=jnp.array([0.0, 1.0]),
        group_reward=4.0,
    )
    env = InUnits(types.SimpleNamespace(step=lambda *_: ((), given), reward_at="end"), 60, 10)
    expected = given.replace(
        reward=30.0,
        duration=120.0,
        reward_parts=jnp.array([10.0, 20.0]),
        reward_offsets=jnp.array([0.0, 60.0]),
        group_reward=40.0,
    )
    jax.tree.map(np.testing.assert_array_equal, env.step(None, (), 0)[1], expected)
    assert env.reward_at == "end"


def test_the_job_shop_is_the_same_in_seconds():
    seen, total = episode(job_shop.make_env(), job_shop.patient_atcs)
    in_seconds = episode(job_shop.make_env(3600), job_shop.in_unit(job_shop.patient_atcs, 3600))
    np.testing.assert_allclose(in_seconds[0], job_shop.rescaled(seen, 3600), rtol=1e-5, atol=1e-5)
    assert in_seconds[1] == pytest.approx(total)


def test_the_inventory_is_the_same_in_seconds():
    rule = inventory.reorder_rule(8, 3)
    _, total = episode(inventory.make_env(), rule)
    assert episode(inventory.make_env(86_400), rule)[1] == pytest.approx(total)


def test_the_ambulance_rule_beats_the_first_allowed_action():
    seen, total = episode(ambulance.make_env(), ambulance.rule)
    assert seen.shape[1] == len(ambulance.FEATURES)
    assert total > episode(ambulance.make_env(), lambda _, mask: int(np.argmax(mask)))[1]
