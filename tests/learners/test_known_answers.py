"""Training must reach values and policies that are known in closed form."""

import itertools
import math

import pytest

import jaxgae
from tests.toys import Bandit, settings

pytestmark = pytest.mark.slow

OBSERVATION = [1800.0]


def test_frozen_lake_values_for_every_lambda():
    values = []
    for lam in (0, 0.9, 1):
        config = settings(f"time.lam={lam}", "learner.value_weight=1", "learner.entropy_weight=0")
        env = jaxgae.envs.FrozenLake(desc=["SF", "HG"], is_slippery=False)
        values.append(jaxgae.train(config, env=env).policy().value([0, 1]).tolist())
        assert values[-1] == pytest.approx([0.99, 1.0], abs=0.05)
    for first, second in itertools.combinations(values, 2):
        assert first == pytest.approx(second, abs=0.05)


@pytest.mark.parametrize(("duration", "value"), [(1.0, 10), (2.0, 1 / 0.19)])
def test_a_time_limit_is_not_an_ending(duration, value):
    env = Bandit(durations=(duration,), max_episode_steps=5)
    result = jaxgae.train(settings("time.gamma=0.9"), env=env)
    assert result.policy().value(OBSERVATION) == pytest.approx(value, rel=0.01)
    assert result.summary["eval"]["return"] == [5]
    assert result.metrics[-1]["episode_time"] == 5 * duration


def test_values_are_restored_from_centring_and_scaling():
    env = Bandit(rewards=(500.0,), durations=(2.0,), reward_at="end")
    result = jaxgae.train(settings("time.half_life=10", "time.center_rewards=true"), env=env)
    discount = math.exp(-2 * math.log(2) / 10)
    assert result.policy().value(OBSERVATION) == pytest.approx(
        500 * discount / (1 - discount), rel=0.01
    )


@pytest.mark.parametrize(
    ("overrides", "action", "rate"),
    [
        (("env.num_envs=1", "learner.minibatches=64", "learner.epochs=1"), 0, 1),
        (("time.objective=average",), 0, 1),
        (("time.use_durations=false",), 1, 0.2),
    ],
    ids=["discounted, in minibatches of one row", "average", "per step"],
)
def test_only_a_per_step_learner_takes_the_slow_reward(overrides, action, rate):
    env = Bandit(rewards=(1.0, 2.0), durations=(1.0, 10.0))
    result = jaxgae.train(settings("time.gamma=0.9", *overrides), env=env)
    assert result.policy().act(OBSERVATION)[0] == action
    assert result.summary["eval"]["reward_rate"] == [pytest.approx(rate)]
    assert result.summary["eval"]["return"] == [None]
