"""The scripts behind the published results, at small sizes."""

import json
import re
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxgae
from experiments import common, defaults, job_shop, operations, results, rules, trees
from experiments.panel import five_queues
from experiments.panel.resources import Resources
from experiments.scheduling import queues, shops
from experiments.scheduling.reentrant import best_priority, costs
from jaxgae.cli import app
from jaxgae.envs import Admission, QueueingNetwork
from tests.policies.making import random_policy
from tests.toys import UNTUNED

ROOT = Path(__file__).parents[1]
BRIEF = ["total_steps=1", "env.num_envs=4", "learner.minibatches=1", "eval.episodes=2"]
SHORT = "total_steps=512", "max_devices=1", "eval.episodes=2"
# The smallest program, and with these given there is no survey to compile either.
PLAIN = *SHORT, "num_seeds=2", "network.hidden=[]", "learner.restarts=false"
GIVEN = "time.gamma=0.999", "time.lam=0.9", "learner.entropy_weight=0"
TINY = *SHORT, *GIVEN, "eval.episodes=0", "network.hidden=[]", "learner.restarts=false"
SIMULATED = *SHORT, "env.max_episode_steps=200"

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unplotted")]


@pytest.fixture
def table(tmp_path, monkeypatch, capsys):
    """Train in this process, which saves a worker's imports, and read the printed rows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(common, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    for module in (operations, queues, shops):
        monkeypatch.setattr(module, "SEEDS", range(2))
    return lambda: [
        re.split(r" ?\| ?", line)[1:-1] for line in capsys.readouterr().out.splitlines() if line
    ]


def test_the_control_table_is_trained_by_workers(tmp_path, monkeypatch, capsys):
    def untuned_pool(*arguments):
        pool = ProcessPoolExecutor(*arguments)
        pool.submit(exec, UNTUNED, {}).result()
        return pool

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORKERS", "1")
    monkeypatch.setattr(common, "ProcessPoolExecutor", untuned_pool)
    defaults.control(*PLAIN, *GIVEN, names=["CartPole"])
    assert "| CartPole | evidence" in capsys.readouterr().out


def test_the_other_tables_on_the_defaults(table):
    defaults.exact(*PLAIN, "eval.episodes=0", names=["TwoState"])
    alone = *PLAIN, "num_seeds=1", "eval.episodes=0"
    defaults.simpy(*alone, names=["inventory"], seeds=[0], episodes=2)
    defaults.teams(*PLAIN, "eval.max_steps=10", names=["JobCrew"], algorithms=["mappo"])
    rows = ("TwoState", "evidence"), ("inventory", "evidence"), ("JobCrew", "evidence")
    assert set(rows) <= {tuple(row[:2]) for row in table()}


@pytest.mark.parametrize("name", ["inventory", "simpy_job_shop"])
def test_a_simpy_config_trains_through_the_command(name, tmp_path):
    config = str(ROOT / f"experiments/configs/{name}.toml")
    outcome = CliRunner().invoke(app, ["train", config, *SIMULATED, "--out", str(tmp_path)])
    assert outcome.exit_code == 0, outcome.output
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["gradient_norm"] > 0
    assert json.loads((tmp_path / "summary.json").read_text())["eval"]["decisions"][0] > 0


def test_every_rule_of_the_job_shop_keeps_to_its_masks():
    config = jaxgae.Config.load(ROOT / "experiments/configs/simpy_job_shop.toml", *SIMULATED)
    table = jaxgae.compare(job_shop.RULES, config).table
    assert [row["name"] for row in table if row["mean"] < 0] == list(job_shop.RULES)


def test_the_trees_are_scored_by_the_solver_and_against_the_shops_rule(table, monkeypatch):
    monkeypatch.setattr("jaxgae.api.explanation._LEAST_DECISIONS", 1)
    monkeypatch.setattr("jaxgae.api.explanation._ROUNDS", 1)
    trees.shop(Path(), *SIMULATED)
    env = Admission()
    untrained = random_policy(env.observation_space, env.action_space)
    monkeypatch.setattr(trees, "trained", lambda *_: untrained)
    trees.exact(Path(), "eval.max_steps=100", names=["Admission"])
    assert table()[-1] == ["Admission", "optimal", "4", "100.0%", "100.00", "100.00"]


def test_the_queueing_table_has_no_policy_below_the_optimum(table, monkeypatch):
    monkeypatch.setitem(queues.SOLVED, "n_model", 12)
    queues.main(["n_model", *TINY])
    means = {row[0]: float(row[1].split()[0]) for row in table()[2:]}
    assert set(means) == {"optimum", "jaxgae", "c_mu", "max_weight", "max_pressure"}
    assert min(means.values()) == means["optimum"] > 0


def test_the_operations_tables_have_no_policy_beyond_the_optimum(table, monkeypatch):
    operations.lost_sales(*TINY, cases=[(4, 2)])
    _, _, case, mean = table()
    assert case[2] == "4.395"
    assert float(mean[3].split()[0]) > float(mean[4]) > 0

    def following_a_rule(problem, *_, **kwargs):
        rules = {Resources: lambda: Resources(**kwargs).rules()["spt"]}
        return [rules.get(problem, lambda: sys.modules[problem.__module__].BEST_RULE)()] * 2

    monkeypatch.setattr(operations, "trained", following_a_rule)
    operations.resources(names=["N system"], episodes=2, cases=10)
    optimum, ours, _, rule = (float(cell.split()[0]) for cell in table()[2][1:5])
    assert optimum < rule <= ours
    operations.maintenance()
    assert [row[1] for row in table()[2:]] == ["100.0 ± 0.0"] * 2 + ["100.0"]


def test_the_polling_table_sets_both_learners_beside_the_rules(monkeypatch, capsys):
    monkeypatch.setattr(operations, "trained", lambda *_: [five_queues.BEST_RULE] * 3)
    operations.polling(scoring={"eval": {"episodes": 2, "max_steps": 10}})
    assert "per-step, seed 2" in capsys.readouterr().out


def test_the_ambulance_table_sets_each_seed_beside_both_rules(table, monkeypatch):
    monkeypatch.setattr(operations, "SEEDS", range(1))
    operations.ambulances(*TINY, episodes=2)
    assert [row[0] for row in table()[2:]] == ["nearest vehicle", "tuned rule"]


def test_one_command_runs_every_script_that_the_results_page_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    common.RUNS.mkdir(parents=True)
    started = []
    monkeypatch.setattr(results.subprocess, "run", lambda words, check: started.append(words[2]))
    results.main(["instances"])
    page = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    named = set(re.findall(r"python -m (experiments[\w.]+)", page))
    assert named - {"experiments.results", "experiments.rules"} == set(started)
    assert not common.RUNS.exists()


def test_the_shop_tables_score_every_size_and_file(table, tmp_path):
    for number in range(1, 11):
        # One job's makespan is the sum of its times, here twice ta01's optimum.
        (tmp_path / f"ta{number:02}").write_text("1 2\n0 1231 1 1231\n")
    shops.main([".", *BRIEF, *GIVEN, "network.hidden=[]", "learner.restarts=false"], sizes=[(3, 2)])
    rows = table()
    assert rows[2][0] == "3 x 2"
    assert [row[1] for row in rows[5:]] == ["2462"] * 7
    assert [row[3] for row in rows[5:]] == [""] * 4 + ["2462"] * 3
    assert rows[-1][2] == rows[-1][4] == "100.4 ± 3.0"


@pytest.fixture
def optimised():
    """For a simulation that is long enough to repay a slower compilation."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.mark.usefixtures("optimised")
def test_the_search_finds_a_priority_well_below_the_c_mu_rule():
    line = QueueingNetwork(preset="reentrant_2", mean_durations=True)
    brief = {"eval": {"episodes": 32, "warmup_steps": 1000, "max_steps": 2000}}
    found = best_priority(line, brief, trials=36)
    ours, fastest_first = (
        np.mean(costs(line, rule, 32, 20_000, 50_000))
        for rule in (line.priority(found), line.rules()["c_mu"])
    )
    assert ours < 0.9 * fastest_first


@pytest.mark.usefixtures("optimised")
def test_the_control_variates_leave_a_lines_cost_as_the_solver_has_it():
    line = QueueingNetwork(
        arrival_rates=[1, 0, 0], service_rates=[8, 4, 6], stations=[0] * 3, routing=np.eye(3, k=1)
    ).replace(max_tabulated_jobs=25)
    rule = line.priority([0, 2, 1])
    actions = jax.vmap(rule)(line.table_observations())[:, 0]
    exact = -jaxgae.exact.evaluate(line.tables(), actions, objective="average").reward_rate
    assert np.mean(costs(line, rule, 16, 2500, 10_000)) == pytest.approx(exact, rel=0.003)
    with pytest.raises(ValueError, match="unstable"):
        costs(line, lambda queues, _: rule(queues.at[2].set(0)), 16, 2500, 10_000)


def test_tuning_finds_the_solvers_best_age(table):
    rules.against_the_solver("replacement", [0], {"eval": {"max_steps": 300}})
    assert table()[2][2:5] == ["(500,)", "(500,)", "0.00"]


@pytest.mark.parametrize("name", rules.MODELS)
def test_a_models_rule_is_tuned(name, capsys):
    rules.model(name, {"env": {"max_episode_steps": 10}, "eval": {"episodes": 1}}, trials=2)
    assert "The best of 2 trials" in capsys.readouterr().out


def test_the_polling_rule_is_tuned(capsys):
    rules.polling(steps=80, trials=2)
    assert "The best of 2 trials" in capsys.readouterr().out
