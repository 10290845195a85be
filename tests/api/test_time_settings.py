"""`env.duration` and `time.horizon_decisions`."""

import json

import pytest

import jaxgae
from jaxgae import ConfigError
from tests.evaluation.test_comparing import Windy
from tests.toys import Bandit, settings


def rate_of(config, env=None):
    return jaxgae.make_algorithm(config, env=env).starts[0].hyperparameters.discount_rate


@pytest.mark.slow
@pytest.mark.parametrize("env", [Windy, jaxgae.envs.CartPole])
def test_a_fixed_duration_sets_the_time_and_the_horizon(env):
    config = settings("env.duration=5", "time.horizon_decisions=100")
    score = jaxgae.evaluate(lambda seen, mask: 0, config, env=env)
    assert score.times.tolist() == (5 * score.steps).tolist()
    assert rate_of(config, env) == pytest.approx(1 / 500)


def test_an_environments_own_durations_win():
    with pytest.warns(UserWarning, match="env.duration is not used"):
        score = jaxgae.evaluate(
            lambda seen, mask: 0, settings("env.duration=5"), env=Bandit((1,), (2,))
        )
    assert score.reward_rate == 0.5


def test_a_horizon_counts_mean_durations_under_random_actions():
    config = jaxgae.Config.load("job_selection", "time.horizon_decisions=50")
    mean = 1 + (0.5 * 1 + 0.3 * 10 + 0.2 * 40) / 2
    assert rate_of(config) == pytest.approx(1 / (50 * mean), rel=0.1)
    assert rate_of(jaxgae.Config.load(config, "time.use_durations=false")) == 1 / 50


@pytest.mark.slow
def test_a_run_stores_its_discount_and_a_sweep_measures_each(tmp_path):
    config = settings("time.horizon_decisions=10", "total_steps=256", "learner.epochs=1")
    grid = {"time.horizon_decisions": [10, 40]}
    jaxgae.sweep(config, grid, env=Bandit((1,), (3600,)), out=tmp_path)
    for folder, horizon in zip("01", grid["time.horizon_decisions"], strict=True):
        time = json.loads((tmp_path / folder / "config.json").read_text())["time"]
        assert (time["discount_rate"], time["lam_per"]) == (1 / (horizon * 3600), "decision")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"time": {"gamma": 0.9, "horizon_decisions": 9}}, "both set the discount"),
        ({"env": {"duration": 1, "clock_key": "now"}}, "duration and clock_key both give"),
        ({"env": {"duration": 0}}, "env.duration: should be greater than 0"),
        ({"time": {"horizon_decisions": 9}}, "needs decisions that take time"),
    ],
)
def test_settings_that_cannot_hold(config, message):
    with pytest.raises(ConfigError, match=message):
        rate_of(config, Bandit((1,), (0,)))
