"""The scripts behind the published results, at small sizes."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from experiments import common, defaults, job_shop, job_shop_against_rules
from experiments.scheduling import queues, shops
from experiments.scheduling.simulating import best_priority, costs
from jaxgae.envs import QueueingNetwork

ROOT = Path(__file__).parents[1]
BRIEF = ["total_steps=1", "env.num_envs=4", "learner.minibatches=1", "eval.episodes=2"]
SHORT = "total_steps=512", "num_seeds=2", "eval.episodes=2"

pytestmark = pytest.mark.slow


@pytest.fixture
def table(tmp_path, monkeypatch, capsys):
    """Train in this process, which saves a worker's imports, and read the printed rows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(common, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    for module in (queues, shops):
        monkeypatch.setattr(module, "SEEDS", range(2))
    return lambda: [
        re.split(r" ?\| ?", line)[1:-1] for line in capsys.readouterr().out.splitlines() if line
    ]


def test_the_control_table_is_trained_by_workers(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    plain = "network.hidden=[]", "learner.restarts=false", "max_devices=1"
    defaults.control(*SHORT, *plain, names=["CartPole"])
    assert "| CartPole | evidence" in capsys.readouterr().out


def test_the_other_tables_on_the_defaults(table):
    defaults.exact(*SHORT, names=["TwoState"])
    defaults.simpy(*SHORT, "num_seeds=1", names=["ambulances"], seeds=[0], episodes=2)
    defaults.teams(*SHORT, "eval.max_steps=10", names=["JobCrew"], algorithms=["mappo"])
    rows = ("TwoState", "evidence"), ("ambulances", "chosen on"), ("JobCrew", "evidence")
    assert set(rows) <= {tuple(row[:2]) for row in table()}


def test_the_job_shop_experiment_prints_its_tables(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    short = "total_steps=128", "env.num_envs=2", "eval.episodes=2", "learner.imitation_steps=512"
    job_shop_against_rules.main(*short, "learner.rollout_steps=64", seeds=[0])
    printed = capsys.readouterr().out
    assert "| PPO from scratch, seed 0 | never |" in printed
    assert "  640 steps: " in printed
    assert all(f"\n{name} " in printed for name in [*job_shop.RULES, "PPO from the rule, seed 0"])


def test_the_queueing_table_has_no_policy_below_the_optimum(table, monkeypatch):
    monkeypatch.setitem(queues.SOLVED, "n_model", 12)
    queues.main(["n_model", *BRIEF, "eval.warmup_steps=100", "eval.max_steps=100"])
    each = {row[1]: row[3] for row in table()}
    assert {"PPO", "c_mu", "max_weight", "max_pressure"} <= set(each)
    assert min(map(float, each["PPO, exactly"].split(","))) >= float(each["optimum"]) > 0


def test_the_shop_tables_score_every_size_and_file(table, tmp_path):
    for number in range(1, 11):
        # One job's makespan is the sum of its times, here twice ta01's optimum.
        (tmp_path / f"ta{number:02}").write_text("1 2\n0 1231 1 1231\n")
    shops.main([".", *BRIEF], sizes=[(3, 2)])
    rows = table()
    assert rows[2][0] == "3 x 2"
    assert [row[1] for row in rows[5:]] == ["2462"] * 6


def test_the_search_finds_a_priority_well_below_the_c_mu_rule():
    line = QueueingNetwork(preset="reentrant_2", mean_durations=True)
    found = best_priority(line, rounds=[(8, 20_000, 4), (16, 50_000, 1)])
    ours, fastest_first = (
        np.mean(costs(line, rule, 32, 20_000, 50_000))
        for rule in (line.priority(found), line.rules()["c_mu"])
    )
    assert ours < 0.9 * fastest_first
