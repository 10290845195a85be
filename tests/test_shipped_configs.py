import json
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

import jaxgae
from jaxgae.cli import app
from jaxgae.envs import QueueingNetwork

CONFIGS = Path(__file__).parents[1] / "configs"
SHIPPED = sorted(path.stem for path in CONFIGS.glob("*.toml"))
# The longest line stands for the others.
SHORTER = [f"reentrant_{stations}" for stations in range(2, 7)]
# These learn, or at least train, in the tests of the command, teams, docs and experiments.
ELSEWHERE = [
    *("cartpole", "job_selection", "job_crew", "sacrifice", "constrained_jobs"),
    *("two_state", "n_model", "job_shop"),
]


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ELSEWHERE)
def test_a_shipped_config_brings_no_warning(name):
    assert jaxgae.make_algorithm(name).steps_per_iteration > 0


@pytest.mark.parametrize("name", SHORTER)
def test_the_reentrant_lines_differ_only_in_their_network(name):
    config = jaxgae.Config.load(name)
    assert config == jaxgae.Config.load("reentrant_7", f"env.kwargs.preset={name}")
    assert len(QueueingNetwork(**config.env.kwargs).action_space.nvec) == int(name[-1])


@pytest.mark.slow
@pytest.mark.usefixtures("unplotted")
@pytest.mark.parametrize("name", [name for name in SHIPPED if name not in SHORTER + ELSEWHERE])
def test_a_shipped_config_trains_through_the_command(name, tmp_path):
    # Evaluation is another program, so it is run only where the config has settings for it.
    is_scored = "eval" in tomllib.loads((CONFIGS / f"{name}.toml").read_text("utf-8"))
    scoring = f"eval.episodes={2 * is_scored}", "eval.max_steps=10", "eval.warmup_steps=0"
    short = "total_steps=1", "max_devices=1", *scoring
    outcome = CliRunner().invoke(app, ["train", name, *short, "--out", str(tmp_path)])
    assert outcome.exit_code == 0, outcome.output
    assert "warning" not in outcome.output
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["gradient_norm"] > 0
    if is_scored:
        assert json.loads((tmp_path / "summary.json").read_text())["eval"]["decisions"][0] > 0
