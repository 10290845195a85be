"""One real run from the command line, and everything that it must leave behind."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxgae
from jaxgae.cli import app

pytestmark = pytest.mark.slow

BRIEF = "num_seeds=2", "seed=5", "total_steps=131072", "network.hidden=[16]"


def invoke(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "größe [b] 1"
    outcome = invoke("train", "job_selection", *BRIEF, "--out", out)
    assert outcome.exit_code == 0, outcome.output
    assert "training on 2 devices: cpu" in outcome.output
    assert "100%" in outcome.output
    assert str(out) in outcome.output
    assert "seed 6: no longer improving" in outcome.output
    return out


def test_job_selection_reaches_its_optimal_rate(run):
    scores = json.loads((run / "summary.json").read_text())["eval"]
    assert scores["return"] == [None, None]
    assert min(scores["reward_rate"]) > 0.98 * 4 / 3
    assert max(scores["reward_rate_se"]) < 0.005
    assert min(scores["decisions"]) >= 128 * 10_000 / 2  # At least half of each run counts.


def test_the_run_folder(run):
    names = {"config.json", "metrics.jsonl", "checkpoints", "curves.png", "summary.json"}
    assert {path.name for path in run.glob("[!.]*")} == names
    config = json.loads((run / "config.json").read_text())
    assert (config["learner"]["clip"], config["versions"]["jax"]) == (0.2, jax.__version__)
    steps = json.loads((run / "summary.json").read_text())["steps"]
    assert [path.name for path in (run / "checkpoints").iterdir()] == [str(steps)]
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [(row["step"], row["seed"]) for row in rows[-2:]] == [(steps, 5), (steps, 6)]
    assert rows[-1]["time"] > rows[0]["time"] > 0


def test_the_policy_loads_without_an_environment(run):
    policy = jaxgae.load_policy(run, seed_index=1)
    assert policy.act([0, 1, 2])[0].tolist() == [1, 0, 0]
    rate = json.loads((run / "config.json").read_text())["time"]["discount_rate"]
    best = jaxgae.exact.solve(jaxgae.envs.JobSelection().tables(), discount_rate=rate)
    assert policy.value(0) == pytest.approx(best.values[0], rel=0.03)
    assert policy.action_space.contains(policy.act(0)[0])
    with pytest.raises(jaxgae.ConfigError, match="2 seed"):
        jaxgae.load_policy(run, seed_index=2)


def test_a_loaded_policy_refuses_bad_input_and_works_under_jit(run):
    policy = jaxgae.load_policy(run)
    assert jax.jit(policy.act)(np.arange(3))[0].tolist() == [1, 0, 0]
    assert policy.act(0, action_mask=[True, False])[0] == 0
    with pytest.raises(ValueError, match="outside its space"):
        policy.act(3)
    with pytest.raises(ValueError, match="allows nothing"):
        policy.act(0, action_mask=[False, False])
    with pytest.raises(ValueError, match="needs a key"):
        policy.act(0, explore=True)


def test_a_random_baseline_earns_the_rate_of_a_coin(run):
    score = jaxgae.evaluate(jaxgae.load_policy(run), "job_selection", explore="random")
    assert score.reward_rate == pytest.approx(2.9 / 6.75, abs=4 * score.reward_rate_se)


def test_an_existing_run_is_never_overwritten(run):
    before = (run / "metrics.jsonl").read_text()
    outcome = invoke("train", "cartpole", "--out", run)
    assert (outcome.exit_code, (run / "metrics.jsonl").read_text()) == (2, before)
    assert "already exists" in outcome.output


def test_a_checkpoint_from_a_newer_format_is_refused(run, tmp_path):
    (description,) = shutil.copytree(run, tmp_path / "copy").glob("checkpoints/*/agent.json")
    description.write_text('{"format_version": 99}')
    with pytest.raises(jaxgae.ConfigError, match="needs a newer jaxgae"):
        jaxgae.load_policy(tmp_path / "copy")


def test_a_mistake_gives_one_line_and_leaves_no_folder(tmp_path):
    outcome = invoke("train", "cartpole", "env.id=Pendulm", "--out", tmp_path / "run")
    assert (outcome.exit_code, outcome.output.count("\n")) == (2, 1)
    assert "did you mean Pendulum" in outcome.output
    assert not (tmp_path / "run").exists()


def test_compare_is_told_where_to_score_runs_whose_environments_differ(run, tmp_path):
    other = shutil.copytree(run, tmp_path / "other")
    stored = json.loads((other / "config.json").read_text())
    stored["env"]["id"] = None  # As it is after env=.
    (other / "config.json").write_text(json.dumps(stored))
    assert "differ in env.id" in invoke("compare", run, other).output
    for where in (["--config", "job_selection"], ["--config", run], ["env.id=JobSelection"]):
        outcome = invoke("compare", other, run, *where, "eval.max_steps=100")
        assert (outcome.exit_code, outcome.output.count(" seed 6")) == (0, 2), outcome.output


def test_a_rule_and_a_file_of_one_name_get_a_row_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = Path(__file__).parent / "fixtures/format_2/job_shop"
    shutil.copy(stored.with_suffix(".policy"), "spt")
    rows = invoke("compare", "rule:spt", "spt", "rule:mwkr", "--config", stored).stdout.splitlines()
    assert [row.split()[0] for row in rows[1:4]] == ["rule:spt", "spt", "mwkr"]
