"""Constrained training, against optima that are known."""

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jaxgae
from jaxgae import ConfigError, TimeStep, exact
from jaxgae.api.plan import constraints_of
from jaxgae.evaluation.scores import Evaluation, Ratio
from jaxgae.evaluation.verdicts import describe_misses, paired_table, summarize_constraints
from jaxgae.reports import tables
from tests.toys import settings

# Each kind of figure reports on an action of its own. Each limit allows it on 30% of the steps.
LIMITS = {
    "rate": {"at_most": 0.15},
    "time_mean": {"at_most": 0.3},
    "mean": {"at_most": 0.3},
    "sum": {"at_most": 1.2, "per": "episode"},
    "last": {"at_least": 0.4, "at_most": 1.2},
}


class Tempting:
    """Episodes of four steps, which last 2 each. Each action that is taken pays 1 and reports 1."""

    observation_space, action_space = spaces.Discrete(1), spaces.MultiDiscrete([2] * len(LIMITS))
    max_episode_steps = 4

    def reset(self, key):
        return 0, TimeStep(observation=0)

    def step(self, key, taken, action):
        taken += action[-1]
        info = dict(zip(LIMITS, (*action[:-1], taken), strict=True))
        return taken, TimeStep(observation=0, reward=1 + action.sum(), duration=2, info=info)


class TemptedTeam(Tempting):
    num_members, action_space = 2, spaces.Discrete(2)

    def reset(self, key):
        return (), TimeStep(observation=jnp.zeros(2, int))

    def step(self, key, state, action):
        return (), self.reset(key)[1].replace(group_reward=action.sum(), info={"x": action})


def trained(*overrides, env=Tempting, **keywords):
    sizes = "env.num_envs=32", "learner.rollout_steps=32", "learner.epochs=2", "total_steps=131072"
    return jaxgae.train(settings(*sizes, "eval.episodes=512", *overrides), env=env, **keywords)


def limited_to(limits):
    return {"constraints": limits, "env.report": {kind: kind for kind in limits}}


@pytest.mark.slow
@pytest.mark.usefixtures("tuned")
def test_constrained_job_selection_reaches_the_optimum_on_five_seeds():
    tables = jaxgae.envs.JobSelection().tables()
    config = jaxgae.Config.load("constrained_jobs", "num_seeds=5", "eval.max_steps=2000")
    result = jaxgae.train(config)
    for index in range(5):
        chances = result.policy(index).probabilities([0, 1, 2])
        score = exact.evaluate(tables, chances, objective="average")
        assert score.reward_rate == pytest.approx(2.225 / 1.875, rel=0.02)
        assert score.info["accepted_2"] == pytest.approx(0.02, rel=0.05)
        sampled = result.summary["eval"]["info"]["accepted_2"][index]
        assert sampled == pytest.approx(score.info["accepted_2"], rel=0.05)
    assert result.summary["constraints"]["accepted_2"]["met"] == [True] * 5


@pytest.mark.slow
def test_every_kind_of_figure_is_held_at_its_limit():
    chances = trained(limited_to(LIMITS), "total_steps=262144").policy().probabilities(0)
    taken = {kind: float(own[1]) for kind, own in zip(LIMITS, chances, strict=True)}
    assert taken == pytest.approx(dict.fromkeys(LIMITS, 0.3), rel=0.05)


TEAM = "constraints.x.at_most=0.6", "algorithm=poca", "max_devices=2", "env.num_envs=64"
TEAM += "network.memory=gru", "network.memory_size=4", "learner.sequence_length=4"
TEAM += "network.hidden=[16]", "network.shared=true", "learner.minibatches=4"
TEAM += "network.attention_size=4", "network.attention_heads=1"


@pytest.mark.slow
def test_a_team_with_memory_on_two_devices_is_held_at_its_limit():
    result = trained(*TEAM, "total_steps=196608", env=TemptedTeam)
    assert result.summary["constraints"]["x"]["value"] == pytest.approx([0.6], rel=0.05)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*not met")
def test_a_team_with_memory_on_two_devices_resumes_as_if_it_had_not_stopped(tmp_path):
    short = *TEAM, "total_steps=8192", "eval.every=4096"
    whole = trained(*short, env=TemptedTeam)
    assert trained(*short, env=TemptedTeam, out=tmp_path, callbacks=[lambda _: True]).steps == 2048
    resumed = jaxgae.resume(tmp_path, env=TemptedTeam)
    assert resumed.metrics[-1]["multiplier.x"] == whole.metrics[-1]["multiplier.x"] > 0


@pytest.mark.slow
def test_a_slack_limit_costs_nothing_and_one_out_of_reach_is_reported():
    limits = {kind: {**limit, "at_most": 99} for kind, limit in LIMITS.items()}
    limits["last"]["at_least"] = 8
    with pytest.warns(UserWarning, match="not met: last at least 8 .*came to (4|3.9)"):
        result = trained(limited_to(limits), "total_steps=65536")
    found, last = result.summary["constraints"], result.metrics[-1]
    for kind in ("rate", "time_mean", "mean", "sum"):
        assert (found[kind]["met"], last[f"multiplier.{kind}"]) == ([True], 0)
    assert found["last"]["met"] == [False]
    assert np.isfinite(last["multiplier.last"])
    config = settings("constraints.rate.at_least=0.9")
    comparison = jaxgae.compare({"ppo": result.policy()}, config, env=Tempting)
    assert "breaks the limit on rate" in str(comparison)


def test_a_miss_is_described_with_its_unit():
    constraints, ones = constraints_of(settings("constraints.x.at_least=0.9")), np.ones(2)
    score = Evaluation(ones, ones, ones, ones > 0, {"constraint.x": Ratio(ones, 2 * ones)})
    (miss,) = describe_misses(constraints, score)
    assert "not met: x at least 0.9 per unit of time came to 0.5" in miss


@pytest.mark.parametrize(
    ("limit", "amounts", "verdict", "text"),
    [
        ({"at_most": 1}, [1.01, 1.02, 1.03], "met", ""),
        ({"at_most": 1}, [0, 0, 36], "undecided", "may break the limit on x"),
        ({"at_most": 1}, [0, 0, 2], "undecided", "may break the limit on x"),
        ({"at_most": 1}, [0], "undecided", "may break the limit on x"),
        ({"at_least": 1}, [0.5, 0.6, 0.7], "broken", "breaks the limit on x"),
        ({"at_least": 1, "at_most": 2}, [2.9, 3, 3.1], "broken", "breaks the limit on x"),
    ],
)
def test_a_verdict_goes_by_the_whole_interval(limit, amounts, verdict, text):
    constraints, ones = constraints_of(settings({"constraints.x": limit})), np.ones(len(amounts))
    score = Evaluation(ones, ones, ones, ones > 0, {"constraint.x": Ratio(np.array(amounts), ones)})
    summary = summarize_constraints(constraints, [score, None])["x"]
    assert (summary["verdict"], summary["met"]) == ([verdict, None], [verdict == "met", None])
    table = paired_table({"a": score}, "return", constraints)
    assert table[0]["unmet"] == ["x"] * (verdict != "met")
    assert tables.comparison(table, "return", 3, {}).splitlines()[1].endswith(text)


def test_a_built_in_problem_says_which_figures_are_levels_and_running_totals():
    def limited(env, key, *overrides):
        config = settings(f"constraints.{key}.at_most=1", *overrides)
        return jaxgae.make_algorithm(config, env=env).measures[f"constraint.{key}"].kind

    queue = jaxgae.envs.QueueingNetwork(arrival_rates=[0.1], service_rates=[0.2])
    assert limited(jaxgae.envs.RandomHold(queue), "queue_1") == "time_mean"
    assert limited(jaxgae.envs.JobShop(num_jobs=2, num_machines=2), "makespan") == "last"
    with pytest.raises(ConfigError, match=r'set env.report.jobs = "time_mean"'):
        limited(queue, "jobs", "env.report.jobs=rate")


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        (0.05, r"should be a table such as \{ at_most = 0.05 \}"),
        ({"max": 1}, "a constraint has at_most, at_least and per"),
        ({"per": "episode"}, "needs at_most or at_least"),
        ({"at_most": 1, "at_least": 2}, "at_least is above at_most"),
    ],
)
def test_a_limit_that_makes_no_sense(limit, message):
    with pytest.raises(ConfigError, match=message):
        jaxgae.Config.load({"constraints": {"x": limit}})


def test_an_own_learner_would_ignore_constraints():
    with pytest.raises(ConfigError, match="constraints cannot go with learner"):
        trained("constraints.x.at_most=1", learner=jaxgae.Learner)
