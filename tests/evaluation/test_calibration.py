"""Under default settings an interval covers the truth, or there is no score."""

import dataclasses
import itertools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from scipy import stats

import jaxgae
from experiments import calibration
from jaxgae import TimeStep
from jaxgae.evaluation.scores import Ratio
from jaxgae.evaluation.tally import Tally, unsettled
from tests.toys import bare

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("case", "options", "count"),
    [
        (calibration.long_tail, {"median": 0.5}, 10),
        (calibration.queue, {"load": 0.5}, 5),
        (calibration.winner, {}, 5),
        (calibration.late_share, {"chance": 0.002}, 10),
    ],
)
def test_intervals_cover_the_exact_value(case, options, count):
    covered = sum(case(range(count), **options))
    # Fewer would happen less than once in 100 if nine intervals of ten were right.
    assert covered >= stats.binom(count, 0.9).ppf(0.01)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Scripted:
    """Step t pays -min(t, `full`) and reports t. An episode has `short` or `long` steps."""

    full: float = 0.0
    short: float = 1e9
    long: float = 1e9
    observation_space, action_space = Discrete(1), Discrete(2)

    def reset(self, key):
        return (0, jnp.where(jax.random.bernoulli(key), self.short, self.long)), TimeStep(
            observation=0
        )

    def step(self, key, state, action):
        t, end = state[0] + 1, state[1]
        paid = {"reward": -jnp.minimum(t, self.full), "info": {"t": t}}
        return (t, end), TimeStep(observation=0, terminated=t >= end, **paid)


@pytest.fixture(scope="module")
def scored():
    policy = calibration.untrained(Scripted())
    config = {"eval.episodes": 8, "env.report.t": "time_mean"}
    return lambda **numbers: jaxgae.compare({"it": policy}, config, env=Scripted(**numbers))


def test_a_run_warms_up_until_it_has_settled_or_says_that_it_does_not(scored):
    settled = scored(full=6000.0).evaluations["it"]
    assert (settled.reward_rate, settled.unscored, settled.info) == (-6000, None, {"t": None})
    growing = scored(full=1e9)
    assert (growing.table[0]["mean"], growing.table[0]["unscored"]) == (None, "does not settle")
    assert "does not settle" in repr(growing)


def test_long_episodes_are_played_out_or_there_is_no_mean(scored):
    score = scored(full=1.0, short=5000.0, long=45_000.0).evaluations["it"]
    assert {*score.returns} == {-5000, -45_000}
    assert score.mean_return == score.returns.mean()
    (row,) = scored(full=1.0, short=10.0).table
    assert (row["mean"], row["unscored"]) == (None, "has episodes that do not end")


class Walking(gymnasium.Env):
    """Action 1 takes a unit of time, and 0 takes none. The cost rises with each episode."""

    observation_space, action_space = Discrete(1), Discrete(2)
    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes, self.clock = self.episodes + 1, 0
        return 0, {}

    def step(self, action):
        self.clock += action
        return 0, -float(self.episodes * action), self.clock == 5, False, {"d_ts": float(action)}


@pytest.mark.parametrize("env", [Walking, Walking()], ids=["factory", "instance"])
def test_contestants_get_fresh_simulators_and_none_wins_by_stopping_the_clock(env):
    rules = {
        name: lambda seen, mask, name=name: int(name != "stall") for name in ("a", "b", "stall")
    }
    table = jaxgae.compare(rules, {"eval": {"episodes": 4, "max_steps": 50}}, env=env).table
    assert table[1]["gain"] == 0
    assert (table[2]["mean"], table[2]["unscored"]) == (None, "stops the clock")


def test_a_limit_on_steps_does_not_favour_long_steps():
    limit = {"env.id": "JobSelection", "env.max_episode_steps": 50, "eval.episodes": 32}
    rules = {"all": lambda offer, mask: 1, "short": lambda offer, mask: int(offer == 0)}
    comparison = jaxgae.compare(rules, limit)
    assert (comparison.measure, comparison.table[1]["gain"] > 0.7) == ("reward_rate", True)
    config = bare("total_steps=256", limit)
    assert jaxgae.sweep(config, {"env.kwargs.offer_rate": [0.1, 2.0]}).ranked_by == "reward_rate"


def test_advantages_that_miss_the_average_objectives_charge_are_refused():
    with pytest.raises(jaxgae.ConfigError, match=r"trajectory\.advantages"):
        jaxgae.make_algorithm(
            {
                "env.id": "JobSelection",
                "time.objective": "average",
                "time.lam": 1,
                "learner.entropy_weight": 0,
            },
            transform=lambda steps: steps.replace(advantage=steps.reward),
        )


def test_a_rare_termination_does_not_bring_back_the_return():
    class Rides:
        observation_space, action_space, max_episode_steps = Discrete(1), Discrete(2), 20

        def reset(self, key):
            return (), TimeStep(observation=0)

        def step(self, key, state, far):
            paid = {"reward": 8.0 + 7 * far, "duration": 10.0 + 50 * far}
            return (), TimeStep(observation=0, terminated=jax.random.bernoulli(key, 0.01), **paid)

    rules = {"near": lambda seen, mask: 0, "far": lambda seen, mask: 1}
    comparison = jaxgae.compare(rules, {"eval.episodes": 32}, env=Rides())
    assert comparison.evaluations["far"].terminates
    assert [row["mean"] for row in comparison.table] == [0.8, 0.25]


def test_a_rule_may_read_the_simulator_whatever_its_place():
    env = Walking()
    rules = {"a": lambda seen, mask: 1, "b": lambda seen, mask: int(env.clock < 5)}
    config = {"env.num_envs": 1, "eval": {"episodes": 2, "max_steps": 50}}
    assert jaxgae.compare(rules, config, env=env).table[1]["gain"] == 0


def tallied(pay, runs, rounds=1):
    """Tally a task that never ends, in which step t pays `pay(t)` and some noise."""
    rng, found = np.random.default_rng(0), []
    for first in range(0, runs * rounds, runs):
        found.append(tally := Tally(runs, None, {}, 0, 0, first))
        for start in itertools.takewhile(lambda _: not found[-1].finished, itertools.count(0, 100)):
            reward = pay(start + np.arange(100)[:, None]) + 0.1 * rng.normal(size=(100, runs))
            ones = np.ones_like(reward)
            tally.add((reward, ones, ones, 0 * ones, 0 * ones), {})
    return found


@pytest.mark.parametrize("period", [96, 288, 1440])
def test_a_daily_cycle_does_not_bias_the_rate(period):
    (tally,) = tallied(lambda t: 1 + np.sin(2 * np.pi * t / period), 16)
    rate = Ratio(*tally.totals[[0, 2]])
    assert not tally.unsettled
    assert abs(rate.value - 1) < rate.half_width


def test_single_runs_show_a_drift_together():
    assert unsettled(tallied(lambda t: 10 - t / 10_000, 1, 4)) == {"reward_rate"}
    assert not unsettled(tallied(lambda t: 10 + 0 * t, 1, 4))
