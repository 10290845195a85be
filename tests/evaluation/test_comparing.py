"""Rules, and comparing on the same episodes."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats
from typer.testing import CliRunner

import jaxgae
from jaxgae import ConfigError, TimeStep
from jaxgae.cli import app
from jaxgae.evaluation.scores import Evaluation
from jaxgae.evaluation.verdicts import paired_table, usual_measure
from jaxgae.models.agent import Context
from jaxgae.policies.rules import Rule
from tests.scripted import Scripted, ScriptedJax
from tests.toys import Everything, settings

JOBS = jaxgae.Config.load("job_selection", "eval.max_steps=200", "eval.episodes=64")


def short_only(offer, action_mask):
    return int(offer == 0)


def accept_all(offer, action_mask):
    return 1


class Windy(gymnasium.Env):
    """One step, which pays much luck. Action 1 adds a little, with a little luck of its own."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        luck, own = self.np_random.normal(size=2)
        return 0, 100 * luck + action * (1 + own), True, False, {"$cost": luck + action}


def test_rules_earn_their_exact_rates():
    tables = jaxgae.envs.JobSelection().tables()
    rules = {"all": accept_all, "short": jax.jit(lambda offer, mask: offer == 0)}
    comparison = jaxgae.compare(rules, JOBS)
    exact = [
        jaxgae.exact.evaluate(tables, own, objective="average").reward_rate
        for own in ([1, 1, 1], [1, 0, 0])
    ]
    assert comparison.measure == "reward_rate"
    for row, rate in zip(comparison.table, exact, strict=True):
        assert abs(row["mean"] - rate) < 2 * row["half_width"] < 0.1 * rate
    assert abs(row["gain"] - (exact[1] - exact[0])) < 2 * row["gain_half_width"]


@pytest.mark.slow
def test_a_rule_and_a_policy_that_act_alike_meet_the_very_same_episodes():
    algorithm = jaxgae.make_algorithm(JOBS)
    policy = algorithm.policy(jax.jit(algorithm.init)(jax.random.key(0)))
    actions = policy.act([0, 1, 2])[0]
    comparison = jaxgae.compare(
        {"policy": policy, "rule": lambda offer, mask: actions[offer]}, JOBS
    )
    first, second = comparison.evaluations.values()
    assert first.times.tolist() == second.times.tolist()
    assert (comparison.table[1]["gain"], comparison.table[1]["within_noise"]) == (0, True)
    assert "within noise" in str(comparison)


def test_pairing_finds_a_gain_that_luck_hides_and_names_stay_text(tmp_path):
    rules = {"_$a$": lambda seen, mask: 0, "b\n<i>": lambda seen, mask: 1}
    config = {"env": {"report": {"$cost": "sum"}}, "eval": {"episodes": 40}}
    comparison = jaxgae.compare(rules, config, env=Windy)
    before, after = (own.returns for own in comparison.evaluations.values())
    low, high = stats.ttest_rel(after, before).confidence_interval()
    row = comparison.table[1]
    assert list(row)[:5] == ["name", "mean", "half_width", "gain", "gain_half_width"]
    assert (row["gain"], row["gain_half_width"]) == pytest.approx(
        ((low + high) / 2, (high - low) / 2)
    )
    assert row["half_width"] > 10 * row["gain"]
    assert not row["within_noise"]
    assert row["info_gain"] == pytest.approx({"$cost": 1})
    assert len(str(comparison).splitlines()) == 4
    assert comparison.to_pandas()["info.$cost"][1] == row["info"]["$cost"]
    figure = comparison.plot()
    figure.savefig(tmp_path / "gains.png")
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == list(rules)


def test_the_interval_of_a_gain_in_rate_holds_the_truth_95_times_in_100():
    random, hits = np.random.default_rng(0), 0
    for _ in range(1000):
        times, ended = random.exponential(5, 60) + 1, np.zeros(60, bool)
        luck, longer = random.normal(size=60), times + random.exponential(1, 60)
        scores = {
            "a": Evaluation(2 * times + 5 * luck, ended, times, ended),
            "b": Evaluation(3 * longer + 4 * luck, ended, longer, ended),
        }
        row = paired_table(scores, "reward_rate", [])[1]
        hits += abs(row["gain"] - 1) <= row["gain_half_width"]
    assert 930 <= hits <= 970


@pytest.mark.parametrize("env", [Scripted, ScriptedJax])
def test_a_rule_sees_one_observation_and_its_mask(env):
    seen = []

    def last_allowed_but_one(observation, action_mask):
        seen.append((observation.tolist(), action_mask.tolist()))
        observation[:], action_mask[:] = -5, False
        return 0

    score = jaxgae.evaluate(
        last_allowed_but_one, {"eval": {"episodes": 1}, "env": {"num_envs": 1}}, env=env
    )
    assert seen[:2] == [([0], [True, True, True]), ([1], [True, True, False])]
    assert (score.mean_return, score.times[0]) == pytest.approx((2 + 3 + 4, 3 * 2.7))


def test_a_rule_over_nested_spaces():
    def rule(observation, action_mask):
        assert observation["image"].shape == (9, 9, 1)
        assert action_mask.shape == (5,)
        return {"branches": [0, 1], "force": [4, -2.0]}

    assert jaxgae.evaluate(rule, settings(), env=Everything()).ended.all()


class Shifts:
    """Member 0 always decides, and member 1 on every other step. Each earns its action."""

    observation_space, action_space = spaces.Discrete(2), spaces.Box(0, 9, ())
    num_members, max_episode_steps = 2, 4

    def reset(self, key):
        return 0, TimeStep(observation=jnp.arange(2), deciding=jnp.ones(2, bool))

    def step(self, key, count, action):
        deciding = jnp.array([True, count % 2 == 1])
        return count + 1, TimeStep(observation=jnp.arange(2), reward=action, deciding=deciding)


@pytest.mark.parametrize("wrap", [lambda rule: rule, jax.jit])
def test_a_rule_is_asked_for_each_member_that_decides(wrap):
    score = jaxgae.evaluate(wrap(lambda member, mask: 1.0 + 2 * member), settings(), env=Shifts())
    assert score.mean_return == pytest.approx(4 * (1 + 3))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda seen, mask: 2, r"chose 2, which is not in Discrete\(3, start=-1\)"),
        (lambda seen, mask: 0.5, "chose 0.5, which is not in"),
        (lambda seen, mask: None, "chose None, which is not in"),
        (lambda seen, mask: [0, 0], r"chose \[0, 0\], which is not in"),
        (lambda seen, mask: int(seen[0]), r"chose 1, which the mask \[1 1 0\] forbids.* \[1.\]"),
        (lambda seen: 0, r"raised TypeError.*rule\(observation, action_mask\)"),
        ("runs/first", "not a str: use load_policy"),
    ],
)
def test_a_bad_rule_is_named_before_its_action_reaches_the_simulator(rule, message):
    with pytest.raises(ConfigError, match=message):
        jaxgae.evaluate(rule, env=Scripted)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda seen, mask: int(seen[0]), r"forbids \(it allows 'slow', 'fast', but not 'quit'\)"),
        (lambda seen, mask: "fast", "chose 'fast', .*a number: -1 is 'slow', 0 is 'fast', 1 is"),
    ],
)
def test_a_bad_action_is_told_in_the_users_names(rule, message):
    with pytest.raises(ConfigError, match=message):
        jaxgae.evaluate(rule, {"env.action_names": ["slow", "fast", "quit"]}, env=Scripted)


@pytest.mark.parametrize("env", [Scripted, Scripted(), ScriptedJax()])
def test_an_environment_in_the_place_of_the_config_is_named(env):
    with pytest.raises(ConfigError, match="pass it as env="):
        jaxgae.evaluate(accept_all, env)


@pytest.mark.parametrize("bad", [np.inf, np.nan, 1 - 1e-5])
def test_a_rule_may_pass_a_bound_only_by_rounding_and_is_never_infinite(bad):
    space = spaces.Box(1, np.inf, ())
    blank = {"action_mask": None, "memory": None, "previous": {}}
    context = Context(observation=np.arange(2), first=np.ones(2, bool), **blank)
    chosen = Rule(lambda seen, mask: [1 - 5e-7, 2.0**100][seen], space)(context)
    assert chosen.tolist() == [1, 2.0**100]
    with pytest.raises(ConfigError, match=r"is not in Box.* observation 1$"):
        Rule(lambda seen, mask: [2, bad][seen], space)(context)


@pytest.mark.slow
def test_the_command(tmp_path, monkeypatch):
    def run(*arguments):
        return CliRunner().invoke(app, arguments)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxgae.cli.process.tune_cpu_backend", lambda: None)
    monkeypatch.setattr("jaxgae.cli.process.keep_compiled_programs", lambda: None)
    (tmp_path / "job_rules.py").write_text("def every(offer, action_mask):\n    return 1\n")
    sizes = "total_steps=65536", "eval.every=32768", "eval.max_steps=200", "num_seeds=2"
    trained = run("train", "job_selection", *sizes, "env.report.accepted_1=rate", "--out", "a=b")
    assert "at the best step" in trained.output
    assert "info.accepted_1" in trained.output
    jaxgae.load_policy("a=b").save("one.policy")
    compared = run(
        "compare",
        "python:job_rules:every",
        "a=b",
        "one.policy",
        "eval.episodes=9",
        "--step",
        "best",
        "--out",
        "gains.png",
    )
    _, rule, *policies, note, endless, _ = compared.stdout.splitlines()
    assert endless.startswith("None of them ended")
    assert rule.startswith("job_rules:every")
    assert "over 9 episodes" in note
    assert [line.split("  ")[0] for line in policies] == ["a=b seed 0", "a=b seed 1", "one.policy"]
    assert all("better" in line for line in policies)
    assert (tmp_path / "gains.png").stat().st_size
    assert "mean: reward rate" in run("eval", "a=b", "--step", "65536").output
    assert "give --config" in run("compare", "python:job_rules:every").output
    assert "no run folder" in run("compare", "missing").output
    assert (
        run("export", "a=b", "--step", "best", "--seed-index", "1", "--out", "p.onnx").exit_code
        == 0
    )
    assert (tmp_path / "p.onnx").stat().st_size


def errands(until=None):
    """Each of six errands pays 2 and takes 2 hours, or pays 7 and takes 9 and is late."""

    def model(sim, agent, rng):
        for _ in range(6):
            far = yield agent.decide(0)
            yield sim.timeout(9 if far else 2)
            agent.pay(7 if far else 2)
            if far:
                agent.report(late=1)

    return jaxgae.envs.from_simpy(model, spaces.Discrete(1), spaces.Discrete(2), until)


ERRANDS = {"near": lambda seen, mask: 0, "far": lambda seen, mask: 1}


def test_returns_of_cut_episodes_are_doubted():
    config = {"eval": {"max_steps": 3, "episodes": 4}}
    with pytest.warns(UserWarning, match=r"4 of the 4 episodes of 'near'.*eval\.max_steps"):
        jaxgae.compare(ERRANDS, config, env=errands(until=10), measure="return")


@pytest.mark.parametrize(("limit", "measure"), [("time", "return"), ("steps", "reward_rate")])
@pytest.mark.parametrize("rivals", [2, 30])
def test_luck_does_not_choose_the_measure(limit, measure, rivals):
    """Equally good rules take about 60 units of time, of which the last one or two are luck."""
    random, ended = np.random.default_rng(0), np.ones(16, bool)

    def summary():
        times = 60 + random.exponential(1.5, 16)
        steps = random.poisson(45, 16) if limit == "time" else 45 * ended
        return Evaluation(-2.5 * times + random.normal(0, 12, 16), steps, times, ended).summary()

    found = {usual_measure([summary() for _ in range(rivals)]) for _ in range(40)}
    assert found == {measure}


def test_a_verdict_does_not_rest_on_longer_episodes():
    near, far = jaxgae.compare(ERRANDS, env=errands(until=10)).table
    assert (near["mean"], far["mean"]) == (1, 7 / 9)
    with pytest.warns(UserWarning, match="'far' is the opposite.* 18 on average.* 10:"):
        near, far = jaxgae.compare(ERRANDS, env=errands(until=10), measure="return").table
    assert (near["mean"], far["mean"]) == (10, 14)


@pytest.mark.filterwarnings("error")
def test_a_limit_is_shown_in_its_own_unit_and_a_key_that_one_rule_reports_is_not_misspelt():
    config = {"env": {"report": {"late": "sum"}}, "constraints": {"late": {"at_most": 0.1}}}
    comparison = jaxgae.compare(ERRANDS, config, env=errands())
    heading, _, far, _ = str(comparison).splitlines()
    assert heading.endswith("late at most 0.1 per unit of time")
    assert far.endswith("breaks the limit on late")
    assert " 0.1111 " in far
    assert comparison.to_pandas()["unmet"].tolist() == [[], ["late"]]
