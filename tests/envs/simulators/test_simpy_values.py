"""The discounted values of SimPy models, against closed forms."""

import contextlib
import functools
import traceback

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from typer.testing import CliRunner

import jaxgae
from jaxgae.adapters.simulators.payments import PARTS, merged
from jaxgae.api.environments import make_driver
from jaxgae.cli import app
from jaxgae.envs import from_simpy
from jaxgae.learners.timing import Timing
from tests.toys import settings

RATE = 0.25


def machine(sim, agent, rng):
    """It earns 6, then 3 an hour until it fails. A repair of 2 hours costs 1 an hour and then 2.

    The 6 puts 2% of either value several standard errors beyond the noise of the failures.
    """
    while True:
        yield agent.decide(0)
        agent.pay(6)
        agent.pay_rate(3)
        yield sim.timeout(rng.exponential(4))
        yield agent.decide(1)
        agent.pay_rate(-1)
        yield sim.timeout(2)
        agent.pay(-2)


def machine_values():
    up, down = 1 / (1 + 4 * RATE), np.exp(-2 * RATE)
    worth = 6 + 3 * (1 - up) / RATE, -(1 - down) / RATE - 2 * down
    return np.linalg.solve([[1, -up], [-down, 1]], worth)


def make_machine(until=30):
    return from_simpy(machine, Discrete(2), Discrete(2), until)


def stall(sim, agent, rng):
    """Each day of 10 hours has 100 rounds: a purchase, rent for a while, and then a sale."""
    while True:
        yield agent.decide(0)
        for _ in range(100):
            agent.pay(-4)
            agent.pay_rate(-20)
            yield sim.timeout(0.05)
            agent.pay_rate(0)
            agent.pay(6)
            yield sim.timeout(0.05)


def rows_of(env, steps, *overrides):
    with contextlib.closing(make_driver(settings("env.num_envs=2", *overrides).env, env)) as driver:
        driver.reset(jax.random.key(0))
        action = np.zeros(driver.num_envs, int)
        rows = [driver.receive(driver.send(None, action, None))[1] for _ in range(steps)]
    return jax.tree.map(lambda *x: np.array(x), *rows)


def returns(rows):
    discounts = np.exp(-RATE * (rows.duration.cumsum(0) - rows.duration))
    return (discounts * Timing(discount_rate=RATE, trace_rate=0).present_value(rows)).sum(0)


@pytest.mark.slow
def test_the_returns_of_a_model_with_sums_and_rates():
    rows = rows_of(make_machine(None), 40_000 // 8, "env.num_envs=8")
    # Every visit to a state starts afresh, so mean payments and discounts give the values.
    worth, discount = (
        np.array(Timing(discount_rate=RATE, trace_rate=0).present_value(rows)),
        np.exp(-RATE * rows.duration),
    )
    system = [[1, -discount[::2].mean()], [-discount[1::2].mean(), 1]]
    values = np.linalg.solve(system, [worth[::2].mean(), worth[1::2].mean()])
    assert values == pytest.approx(machine_values(), rel=0.02)


def test_the_return_of_a_model_with_300_payments_a_step():
    half = np.exp(-0.05 * RATE)
    value = (-4 - 20 * (1 - half) / RATE + 6 * half) / (1 - half**2)
    rows = rows_of(from_simpy(stall, Discrete(1), Discrete(1)), 6)
    np.testing.assert_allclose(rows.reward_parts.sum(-1), 100, rtol=1e-5)
    np.testing.assert_allclose(returns(rows), value, rtol=0.002)


def worth_of(amounts, offsets, spans, rate):
    weights = np.where(spans > 0, -np.expm1(-rate * spans) / np.maximum(rate * spans, 1e-300), 1)
    return amounts * np.exp(-rate * offsets) * weights


@pytest.mark.parametrize(("rate", "error"), [(0.1, 1e-4), (1, 0.002), (5, 0.02)])
def test_merged_payments_keep_their_total_and_nearly_their_worth(rate, error):
    rng = np.random.default_rng(0)
    for count in rng.integers(PARTS + 1, 60, 300):
        amounts, offsets = rng.standard_t(2, count), rng.random(count) ** rng.uniform(0.5, 3)
        spans = rng.random(count) * (1 - offsets) * (rng.random(count) < 0.3)
        fewer = np.transpose(merged(list(zip(amounts, offsets, spans, strict=True)), 1.0))
        exact = worth_of(amounts, offsets, spans, rate)
        assert len(fewer[0]) <= PARTS
        assert fewer[0].sum() == pytest.approx(amounts.sum())
        assert (fewer[1:] >= 0).all()
        assert abs(worth_of(*fewer, rate).sum() - exact.sum()) < error * abs(exact).sum()


def vector(mode, wrap=lambda env: env):
    return lambda: wrap(SyncVectorEnv([make_machine] * 2, autoreset_mode=mode))


@pytest.mark.parametrize(
    ("env", "overrides"),
    [
        (make_machine(), []),
        (make_machine, ["env.max_episode_steps=1000"]),
        pytest.param(make_machine(), ["env.workers=1"], marks=pytest.mark.slow),
        *((vector(mode), []) for mode in AutoresetMode),
    ],
)
def test_every_route_gives_the_same_payments(env, overrides):
    expected = rows_of(make_machine, 30)
    assert expected.truncated.any()
    jax.tree.map(np.testing.assert_array_equal, rows_of(env, 30, *overrides), expected)


def test_a_filler_row_pays_nothing():
    wrap = gymnasium.wrappers.vector.RecordEpisodeStatistics
    rows = rows_of(vector(AutoresetMode.NEXT_STEP, wrap), 30)
    np.testing.assert_array_equal(rows.reward_parts[1:].any(-1), ~rows.truncated[:-1])


def test_a_wrapper_that_changes_the_reward_is_refused():
    env = gymnasium.wrappers.TransformReward(make_machine(), lambda reward: reward / 2)
    with pytest.raises(jaxgae.TrainingError, match="step 1 gave a reward that is not what its"):
        rows_of(env, 1)


def test_an_exception_in_a_process_names_its_environment_and_keeps_its_cause():
    def model(sim, agent, rng):
        yield agent.decide(0)
        yield agent.decide(0)
        raise KeyError("broken")

    with pytest.raises(jaxgae.TrainingError, match="0 at its step 2 raised KeyError") as caught:
        rows_of(from_simpy(model, Discrete(1), Discrete(1)), 2)
    assert 'raise KeyError("broken")' in "".join(traceback.format_exception(caught.value))


@pytest.mark.slow
def test_a_critic_learns_the_closed_form_across_a_resume(tmp_path):
    config = functools.partial(
        settings,
        f"env.id=python:{__name__}:make_machine",
        f"time.discount_rate={RATE}",
        "env.num_envs=32",
        "eval.episodes=2",
    )
    stop = [lambda report: report.steps >= 20_000]
    jaxgae.train(config("total_steps=65536"), out=tmp_path, callbacks=stop)
    values = jaxgae.resume(tmp_path).policy().value([0, 1])
    assert values == pytest.approx(machine_values(), rel=0.02)


@pytest.mark.slow
def test_check_finds_nothing_wrong():
    arguments = f"python:{__name__}:make_machine", "env.num_envs=2", "time.lam_per=decision"
    outcome = CliRunner().invoke(app, ["check", *arguments])
    assert "no problems found" in outcome.output
    assert "warning" not in outcome.output
