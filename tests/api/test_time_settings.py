"""`env.duration` and `time.horizon_decisions`."""

import jax
import numpy as np
import pytest

import jaxgae
from jaxgae import ConfigError
from tests.evaluation.test_comparing import Windy
from tests.scripted import driven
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


class Telling(Bandit):
    """Its steps give their duration only in `info`."""

    key = "hours"

    def step(self, key, state, action):
        return state, jaxgae.TimeStep(
            observation=np.zeros(1), reward=1, info={self.key: 4 + action}
        )


class TellingAsRLlib(Telling):
    key = "d_ts"


@pytest.mark.parametrize(
    ("env", "setting", "duration"),
    [
        (Telling(), "env.duration_key=hours", 4),
        (Telling(), "env.duration=1", 1),
        (TellingAsRLlib(), "seed=0", 4),
    ],
)
def test_a_jax_environment_may_tell_the_time_in_info(env, setting, duration):
    with driven(env, setting, "env.hold.ticks=[2]", "env.hold.chosen_by=chance") as driver:
        keys = jax.random.split(jax.random.key(0), (3, 2))
        sent = driver.send(driver.reset(keys[0, 0])[0], np.zeros(2, int), driver.noise(*keys[1:]))
    assert sent[0][1].duration.tolist() == [2 * duration] * 2


@pytest.mark.parametrize(
    ("env", "setting", "message"),
    [
        (Telling(), "seed=0", 'set env.duration_key = "hours"'),
        (jaxgae.envs.ChosenHold(Telling()), "seed=0", "give the TimeStep a duration"),
        (Telling(), "env.duration_key=days", r"the keys of info are \['hours'\]"),
        (TellingAsRLlib(), "env.duration=5", "remove env.duration"),
        (Bandit((1,), (2,)), "env.duration=5", "remove env.duration"),
    ],
)
def test_durations_in_doubt_are_refused(env, setting, message):
    with pytest.raises(ConfigError, match=message):
        driven(env, setting)


def test_a_horizon_counts_mean_durations_under_random_actions():
    config = jaxgae.Config.load("job_selection", "time.horizon_decisions=50")
    mean = 1 + (0.5 * 1 + 0.3 * 10 + 0.2 * 40) / 2
    assert rate_of(config) == pytest.approx(1 / (50 * mean), rel=0.1)
    assert rate_of(jaxgae.Config.load(config, "time.use_durations=false")) == 1 / 50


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
