import json
import shutil

import chex
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxgae
from jaxgae.api.sweeps import by_program
from jaxgae.cli import app
from jaxgae.config.sources import parse_axis, with_values
from tests.folders import arrays
from tests.toys import BARE, Bandit, Wage, settings

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unplotted")]

CONFIG = settings("total_steps=2048", "num_seeds=2", "learner.restarts=false", "max_devices=null")
ENV = Bandit(rewards=(1.0, 2.0), durations=(1.0, 10.0))
GRID = {"time.gamma": np.array([0.0, 0.9]), "learner.learning_rate": [1e30, 3e-3]}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    with pytest.warns(UserWarning, match="stopped at its last good state"):
        return jaxgae.sweep(CONFIG, GRID, env=ENV, out=tmp_path_factory.mktemp("sweep"))


def test_the_ranking(swept):
    # With no future, the agent takes the larger reward, which is ten times slower.
    table = swept.to_pandas()
    assert table["time.gamma"].tolist()[:2] == [0.9, 0]
    assert table["mean"].tolist()[:2] == [1, 0.2]
    assert table["failed_seeds"].tolist() == [0, 0, 2, 2]
    root = swept.results[0].run_dir.parent
    assert json.loads((root / "sweep.json").read_text()) == {
        "ranked_by": "reward_rate",
        "table": swept.table,
    }
    assert (root / "sweep.png").stat().st_size > 0


def test_a_member_gets_the_result_that_it_would_get_alone(swept, tmp_path):
    alone = jaxgae.train(with_values(CONFIG, swept.table[0]["settings"]), env=ENV, out=tmp_path)
    member = swept.results[0]
    chex.assert_trees_all_close(arrays(member.run_dir), arrays(tmp_path), rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(*(run.policy(1).value([1800.0]) for run in (member, alone)), 1e-3)


def test_running_it_again_finishes_it(swept, tmp_path):
    root = shutil.copytree(swept.results[0].run_dir.parent, tmp_path / "copy")
    shutil.rmtree(root / "3")
    with pytest.raises(jaxgae.ConfigError, match="a different sweep"):
        jaxgae.sweep(CONFIG, {"seed": [1, 2]}, env=ENV, out=root)
    with pytest.raises(jaxgae.ConfigError, match="another environment"):
        jaxgae.sweep(CONFIG, GRID, env=Bandit(rewards=(1.0, 2.1), durations=(1.0, 10.0)), out=root)
    with pytest.warns(UserWarning, match="failed earlier|holds this sweep"):
        assert jaxgae.sweep(CONFIG, GRID, env=ENV, out=root).table == swept.table
    assert len(jaxgae.plot(root).axes[0].lines) == 2


def wages(grid, **options):
    """The discount is left to the survey."""
    sizes = {"total_steps": 512, "max_devices": 1, "eval": {"episodes": 2, "max_steps": 10}}
    return jaxgae.sweep(jaxgae.Config.load(sizes, BARE), grid, **options)


def stored_times(root):
    return [json.loads((root / name / "config.json").read_text())["time"] for name in "01"]


def test_a_sweep_over_a_parameter_is_one_program_with_its_own_evaluation():
    ranked = wages({"env.kwargs.pay": [1.0, 3.0]}, env=Wage)
    assert [row["mean"] for row in ranked.table] == [3, 1]
    assert [result.metrics[0]["reward"] for result in ranked.results] == [3, 1]
    assert len({result.summary["compile_seconds"] for result in ranked.results}) == 1


def test_a_sweep_measures_each_environment_and_is_still_one_program(tmp_path):
    found = wages({"env.kwargs.lasts": [64.0, 1.0]}, env=Wage, out=tmp_path)
    slow, fast = stored_times(tmp_path)
    assert fast["discount_rate"] == pytest.approx(64 * slow["discount_rate"])
    assert len({result.summary["compile_seconds"] for result in found.results}) == 1


def test_a_run_stores_the_discount_that_its_horizon_comes_to(tmp_path):
    wages({"time.horizon_decisions": [10, 40]}, env=Wage(lasts=3600.0), out=tmp_path)
    for time, horizon in zip(stored_times(tmp_path), (10, 40), strict=True):
        assert (time["discount_rate"], time["lam_per"]) == (1 / (horizon * 3600), "decision")


def test_only_what_changes_the_program_starts_another():
    changes = [
        {},
        {"seed": 7, "time.half_life": 3, "time.lam": 0, "learner.clip": 0.1},
        {"network.hidden": [8]},
        {"learner.target_kl": 0.1},
        {"learner.target_kl": 0.2},
        {"env.kwargs.force": 5},
        {"env.kwargs.max_episode_steps": 5},
        {"learner.optimizer": "lion"},
    ]
    configs = [jaxgae.Config.load(with_values(CONFIG, values)) for values in changes]
    assert by_program(configs, "CartPole") == [[0, 1, 3, 4, 5], [6], [2], [7]]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-3, .5,null", [1e-3, 0.5, None]),
        ("[8, 8],[4]", [[8, 8], [4]]),
        ("a,'b,c'", ["a", "b,c"]),
    ],
)
def test_commas_split_values_but_not_lists_or_text(text, values):
    assert parse_axis(f"key={text}") == ("key", values)


@pytest.mark.parametrize("axis", ["time.lam=0.9,1.5", "algorithm=ppo,mappo"])
def test_the_command_checks_every_combination_before_it_trains(axis, tmp_path):
    arguments = ["sweep", "cartpole", axis, "--out", str(tmp_path / "sweep")]
    outcome = CliRunner().invoke(app, arguments)
    assert (outcome.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert axis.split(",")[1] in outcome.output


def test_the_command_ranks_two_programs(tmp_path):
    grid = "time.use_durations=false,true", "total_steps=65536", "eval.max_steps=500"
    grid += "network.hidden=[32]", "learner.restarts=false"
    outcome = CliRunner().invoke(app, ["sweep", "job_selection", *grid, "--out", str(tmp_path)])
    assert outcome.exit_code == 0, outcome.output
    header, best, worst = (line.split() for line in outcome.output.splitlines()[-4:-1])
    assert (header, best[:2]) == (["folder", "time.use_durations", "reward_rate"], ["1", "True"])
    assert (float(best[2]), float(worst[2])) == pytest.approx((4 / 3, 0.464), rel=0.05)
