"""Ratios of two totals, as figures and as limits."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jaxgae
from jaxgae import ConfigError, TimeStep
from jaxgae.api.plan import constraints_of
from jaxgae.evaluation.scores import Evaluation, Share
from jaxgae.evaluation.verdicts import paired_table
from jaxgae.learners.ppo.constrained import _excess_of_ratio
from jaxgae.reports.logs import summarize
from tests.evaluation.test_figures import ReportingSimulator, idle
from tests.scripted import Counting, CountingTeam
from tests.toys import settings

LATE = {"env.report.share": "late / calls"}


def calling():
    """Two calls come on step 1 and six on step 2. Two of them prove late on step 4."""
    return Counting(lambda count: {1: {"calls": 2}, 2: {"calls": 6}, 4: {"late": 2}}.get(count, {}))


def desk():
    """A hasty answer pays 1, and brings three calls of which one is late. Any other brings one."""

    def model(sim, agent, rng):
        agent.report_level(queue=3)
        while True:
            hasty = yield agent.decide(0)
            agent.pay(hasty)
            for call in range(1 + 2 * hasty):
                agent.report(calls=1, late=call == 2)
            yield sim.timeout(2)

    return jaxgae.envs.from_simpy(model, spaces.Discrete(1), spaces.Discrete(2), until=40)


@pytest.mark.parametrize("env", [calling, lambda: CountingTeam(calling)])
def test_the_totals_need_not_grow_on_the_same_steps(env):
    score = jaxgae.evaluate(idle, settings(LATE), env=env)
    assert (score.info, score.info_se) == ({"share": 0.25}, {"share": 0})


def test_a_log_row_counts_a_rollout_that_has_no_denominator():
    usual = dict.fromkeys(("episodes", "terminations", "reward", "duration", "elapsed"), np.ones(2))
    figure = {"x": [0.25, np.nan], "_amount.x": [1, 2], "_weight.x": [4, 0]}
    assert summarize(usual | {name: np.array(x) for name, x in figure.items()})["x"] == 0.75


def test_a_levels_total_is_its_integral_over_time():
    config = settings({"env.report.wait": "queue / calls"})
    with pytest.raises(jaxgae.TrainingError, match=r'set env.report.queue = "time_mean"'):
        jaxgae.evaluate(idle, config, env=desk)
    config = jaxgae.Config.load(config, "env.report.queue=time_mean")
    assert jaxgae.evaluate(idle, config, env=desk).info == {"wait": 3 * 2, "queue": 3}


@pytest.mark.parametrize(
    ("ratio", "doubt"), [("lat/calls", "had no 'lat'"), ("late / cals", "'cals' did not come to")]
)
def test_a_misspelt_key_gives_no_value(ratio, doubt):
    with pytest.warns(UserWarning, match=doubt):
        score = jaxgae.evaluate(idle, settings({"env.report.share": ratio}), env=calling)
    assert score.info == {"share": None}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"env.report.x": "late / (late + done)"}, "one key of info over another"),
        ({"env.report.x": "a / b / c"}, "one key of info over another"),
        ({"env.report.x": "late /"}, "one key of info over another"),
        ({"env.report": {"x": "last / sum", "last": "last"}}, "'last' is a running total"),
        (LATE | {"constraints.share": {"at_most": 1, "per": "time"}}, "takes no per"),
    ],
)
def test_a_ratio_that_makes_no_sense(config, message):
    with pytest.raises(ConfigError, match=message):
        jaxgae.evaluate(idle, config, env=ReportingSimulator)


def test_a_key_may_hold_a_slash():
    config = jaxgae.Config.load({"env.report.x": "cost/fuel / trips"})
    assert config.env.ratios == {"x": ["cost/fuel", "trips"]}


def test_95_in_100_in_time_is_as_strict_as_5_in_100_late():
    def verdicts(side, limit, values):
        (own,) = constraints_of(settings(LATE, {f"constraints.share.{side}": limit}))
        return [own.verdict(value, 0) for value in values]

    late, in_time = (
        verdicts("at_most", 0.05, [0.052, 0.053]),
        verdicts("at_least", 0.95, [0.948, 0.947]),
    )
    assert late == in_time == ["met", "broken"]


def test_no_event_is_no_proof_and_one_episode_gives_no_interval():
    # Poisson's exact bound is 3.69 events.
    for amounts in (np.zeros(1000), np.ones(1000)):
        assert Share(amounts, np.ones(1000)).half_width == pytest.approx(0.00369, rel=0.01)
    assert Share(np.array([1.0, 0, 0]), np.array([2.0, 0, 0])).half_width is None


@pytest.mark.parametrize(
    ("chance", "calm", "most"), [(0.04, 5, 970), (0.008, 5, 980), (0.004, 5, 1000), (0.1, 0, 1000)]
)
def test_the_intervals_of_a_ratio_and_of_its_gain_hold_the_truth(chance, calm, most):
    """One day in five has 20 calls, each four times as often late. A policy saves half of those."""
    exact = chance * (0.8 * calm + 0.2 * 20 * 4) / (0.8 * calm + 0.2 * 20)
    random, hits, ones = np.random.default_rng(0), np.zeros(2), np.ones(64)
    for _ in range(1000):
        stormy = random.random(64) < 0.2
        calls = random.poisson(np.where(stormy, 20, calm))
        late = random.binomial(calls, chance * np.where(stormy, 4, 1))
        scores = {
            name: Evaluation(ones, ones, ones, ones > 0, {"info.x": Share(own, calls)})
            for name, own in (("rule", late), ("policy", random.binomial(late, 0.5)))
        }
        rule, policy = paired_table(scores, "return", [])
        hits[0] += abs(rule["info"]["x"] - exact) <= rule["info_half_width"]["x"]
        hits[1] += abs(policy["info_gain"]["x"] + exact / 2) <= policy["info_gain_half_width"]["x"]
    assert 930 <= min(hits) <= max(hits) <= most


def test_only_rules_that_act_alike_surely_have_the_same_ratio():
    def model(sim, agent, rng):
        while True:
            yield agent.decide(0)
            agent.report(calls=1, late=rng.random() < 0.2)
            yield sim.timeout(1)

    env = jaxgae.envs.from_simpy(model, spaces.Discrete(1), spaces.Discrete(2), until=10)
    rules = {"one": lambda seen, mask: 0, "twin": lambda seen, mask: 0, "other": lambda *_: 1}
    _, twin, other = jaxgae.compare(rules, {**LATE, "eval.episodes": 4}, env=env).table
    assert twin["info_gain"] == twin["info_gain_half_width"] == other["info_gain"] == {"share": 0}
    assert other["info_gain_half_width"]["share"] > 0


class Crew:
    """Each of two members may cut two corners, and each that it cuts pays 1."""

    observation_space, action_space = spaces.Discrete(1), spaces.MultiDiscrete([2, 2])
    num_members = 2

    def reset(self, key):
        return (), TimeStep(observation=jnp.zeros(2, int))

    def step(self, key, state, action):
        hasty, sloppy = action.T
        info = {"late": hasty, "calls": 1 + 2 * hasty, "good": 1 - 0.2 * sloppy, "jobs": 2}
        return (), self.reset(key)[1].replace(group_reward=action.sum(), info=info)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*the constraint is")
def test_a_team_is_held_at_a_small_share_and_at_one_near_1():
    ratios = {"share": "late / calls", "quality": "good / jobs"}
    limits = {"share": {"at_most": 0.1}, "quality": {"at_least": 0.95}}
    sizes = "env.num_envs=32", "learner.rollout_steps=32", "learner.epochs=2", "network.hidden=[]"
    config = settings(*sizes, "total_steps=262144", {"env.report": ratios, "constraints": limits})
    result = jaxgae.train(config, env=Crew)
    # p / (1 + 2 p) = 0.1, and 1 - 0.2 p = 0.95.
    chances = [float(own[1]) for own in result.policy().probabilities(0)]
    assert chances == pytest.approx([0.125, 0.25], rel=0.05)


def test_a_multiplier_rests_at_a_limit_that_most_rollouts_do_not_reach():
    """One rollout in four has a late call and no new ones, and the share is 1 in 30."""
    (limit,) = constraints_of(settings(LATE, {"constraints.share.at_most": 1 / 30}))

    def excess(recent, row):
        step = SimpleNamespace(info={"late": row[0, None], "calls": row[1, None]}, duration=1.0)
        rollout = SimpleNamespace(timestep=step, context=SimpleNamespace(real=None))
        rollout.done = rollout.log_prob = row[:1]
        return _excess_of_ratio(recent, row.sum(1), limit, rollout)

    rows = np.tile([[1.0, 0], [0, 10], [0, 10], [0, 10]], (5, 1))[..., None]
    steps = jax.lax.scan(excess, jnp.zeros(3), rows)[1]
    assert steps == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3] * 5)


@pytest.mark.slow
@pytest.mark.usefixtures("unplotted")
@pytest.mark.filterwarnings("ignore:.*the constraint is undecided")
def test_a_simpy_model_is_held_at_its_share_across_a_resumption(tmp_path):
    sizes = "env.num_envs=16", "learner.rollout_steps=16", "learner.epochs=2", "total_steps=32768"
    config = settings(*sizes, LATE, "constraints.share.at_most=0.1")
    jaxgae.train(config, env=desk, out=tmp_path, callbacks=[lambda run: run.steps > 8000])
    result = jaxgae.resume(tmp_path, env=desk)
    assert result.policy().probabilities(0)[1] == pytest.approx(0.125, rel=0.1)
    limit = result.summary["constraints"]["share"]
    assert abs(limit["value"][0] - 0.1) < 2 * limit["half_width"][0]
    assert "  share at most 0.1: " in repr(result)
