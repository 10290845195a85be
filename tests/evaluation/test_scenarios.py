"""Comparing in several scenarios."""

import dataclasses

import pytest
from gymnasium import spaces
from typer.testing import CliRunner

import jaxgae
from jaxgae import ConfigError
from jaxgae.api.scenarios import scenarios_of
from jaxgae.cli import app
from jaxgae.cli.contestants import scenarios_named
from jaxgae.envs import CrissCross, JobSelection, RandomHold
from tests.evaluation.test_comparing import ERRANDS, JOBS, Windy, accept_all, short_only

RULES = {"all": accept_all, "short": short_only}
OFFERS = {"usual": {}, "busy": {"offer_rate": 4}, "rich": {"pay": [8, 6, 10]}}


def errands(hours=9):
    """Each of six errands pays 2 and takes 2 hours, or pays 7 and is late after 10."""

    def model(sim, agent, rng):
        for _ in range(6):
            far = yield agent.decide(0)
            yield sim.timeout(hours if far else 2)
            agent.pay(7 if far else 2)
            agent.report(errands=1, **{"late": 1} if far and hours > 10 else {})

    return jaxgae.envs.from_simpy(model, spaces.Discrete(1), spaces.Discrete(2))


@pytest.mark.parametrize("env", [None, JobSelection()], ids=["kwargs", "parameters"])
def test_each_scenario_earns_its_exact_rate_with_no_new_program(env, compilations):
    alone = jaxgae.compare(RULES, JOBS, env=env)
    compilations.clear()
    comparison = jaxgae.compare(RULES, JOBS, env=env, scenarios=OFFERS)
    assert not compilations
    order = [(scenario, name) for scenario in OFFERS for name in RULES]
    assert [(row["scenario"], row["name"]) for row in comparison.table] == order
    assert list(comparison.evaluations) == order
    assert comparison.table[:2] == [{"scenario": "usual"} | row for row in alone.table]
    for arguments, row in zip(OFFERS.values(), comparison.table[1::2], strict=True):
        tables = JobSelection(**arguments).tables()
        first, own = (
            jaxgae.exact.evaluate(tables, x, objective="average").reward_rate
            for x in ([1, 1, 1], [1, 0, 0])
        )
        assert abs(row["mean"] - own) < 2 * row["half_width"] < 0.1 * own
        assert abs(row["gain"] - (own - first)) < 2 * row["gain_half_width"] < 0.1 * own


@pytest.mark.filterwarnings("error")
def test_a_factorys_scenarios_as_a_table_and_a_plot(tmp_path):
    config = {"env": {"kwargs": {"hours": 14}, "report": {"late": "late / errands"}}}
    scenarios = {"_$dry$": {"hours": 7}, "[b]\nwet": {}}
    options = {"env": errands, "scenarios": scenarios, "measure": "reward_rate"}
    comparison = jaxgae.compare(ERRANDS, config, **options)
    assert [row["gain"] for row in comparison.table] == [0, 0, 0, -0.5]
    # Nothing is late in the first scenario, but the second shows that the key is spelt rightly.
    assert comparison.to_pandas()["info_gain.late"].tolist() == [0, 0, 0, 1]
    _, dry, _, wet, far, _ = str(comparison).splitlines()
    assert (dry.split()[:2], wet.split()[:2]) == (["_$dry$", "near"], [r"'[b]\nwet'", "near"])
    assert far.split()[:8] == ["far", "0.5", "±", "0", "-0.5", "±", "0", "worse"]
    figure = comparison.plot()
    figure.savefig(tmp_path / "scenarios.png")
    assert figure.axes[0].get_yticklabels()[1].get_text() == "_$dry$: far"


@pytest.mark.parametrize(
    ("env", "scenarios", "message"),
    [
        (errands, {"a": {}, "b": {"huors": 3}}, "scenario 'b', .*'huors'.*parameters: hours"),
        (errands, {"a": {"huors": 3}}, "scenario 'a', .*'huors'"),
        (lambda **given: errands(**given), {"a": {}, "b": {"huors": 3}}, "'b', .*'huors'"),
        (errands(), {"a": {}, "b": {"hours": 3}}, "hours cannot reach .* made already"),
        (JobSelection(), {"a": {}, "b": {"offer_rat": 2}}, "'b', .*did you mean offer_rate"),
        (JobSelection(), {"a": {}, "b": {"offer_rate": -1}}, "'b', offer_rate must be positive"),
        (errands, {"hours": 3}, "scenarios needs"),
        (errands, [{"hours": 3}], "scenarios needs"),
        (errands, {}, "scenarios needs"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_played(env, scenarios, message):
    asked = []
    with pytest.raises(ConfigError, match=message):
        jaxgae.compare({"it": lambda *seen: asked.append(seen)}, env=env, scenarios=scenarios)
    assert not asked


def test_an_argument_that_is_ignored_is_doubted():
    with pytest.warns(UserWarning, match="'gale' played exactly as 'calm'"):
        jaxgae.compare(ERRANDS, env=lambda **_: Windy(), scenarios={"calm": {}, "gale": {"x": 9}})


def test_a_parameter_is_found_within_a_wrapper_and_brings_those_that_follow_from_it():
    def changed(env, **arguments):
        return scenarios_of({"it": arguments}, jaxgae.Config(), env)[0].env

    held = changed(RandomHold(CrissCross(regime="IL")), regime="BH", decision_cost=2)
    assert (held.env.arrival_rates.tolist(), held.decision_cost) == ([0.9, 0.9], 2)
    assert changed(held, **{"env.regime": "IL"}).env.arrival_rates.tolist() == [0.3, 0.3]
    plain = dataclasses.make_dataclass("Plain", ["pay"])(1.5)
    assert (repr(changed(plain, pay=2).pay), plain.pay) == ("2.0", 1.5)


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxgae.cli.process.tune_cpu_backend", lambda: None)
    monkeypatch.setattr("jaxgae.cli.process.keep_compiled_programs", lambda: None)
    rules = (f"python:{rule.__module__}:{rule.__name__}" for rule in RULES.values())
    command = "compare", *rules, "--config=job_selection", "eval.max_steps=200", "--episodes=64"
    given = "--scenario=usual", "--scenario=busy:offer_rate=4,pay=[8, 6, 10]"
    outcome = CliRunner().invoke(app, [*command, *given, f"--out={tmp_path / 'a.png'}"])
    _, usual, _, busy, short, *_ = outcome.stdout.splitlines()
    assert (usual.split()[0], busy.split()[0]) == ("usual", "busy")
    assert float(short.split()[1]) == pytest.approx(4 / (0.25 + 0.5), rel=0.02)
    assert (tmp_path / "a.png").stat().st_size


def test_how_the_command_reads_scenarios():
    assert scenarios_named(["a", "x=1", "b:path='c:d,e'"]) == {
        "a": {},
        "x=1": {"env.kwargs.x": 1},
        "b": {"env.kwargs.path": "c:d,e"},
    }
    for texts in (["b:demand=1,2"], ["b:demand"], ["b:x=1", "b:y=2"], ["b:x=1,x=2"]):
        with pytest.raises(ConfigError, match="scenario"):
            scenarios_named(texts)
