import json
import re
from pathlib import Path

import jax
import nbclient
import nbformat
import numpy as np
import pytest
import rlax
from typer.testing import CliRunner

from experiments import discounts_only_agent, job_shop, job_shop_rules, stand_alone_agent
from jaxgae.cli import app
from tests.toys import UNTUNED

ROOT = Path(__file__).parents[1]
NOTEBOOKS = ROOT / "experiments/notebooks"


def shown_by(notebook, folder, first):
    """Run a notebook in a kernel, after some code, and return the data of its outputs."""
    notebook.cells.insert(0, nbformat.v4.new_code_cell(first))
    nbclient.execute(notebook, cwd=folder, timeout=600)
    return [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", ())]


@pytest.mark.slow
def test_the_stand_alone_agent_reaches_the_optimal_rate():
    tables, rates = stand_alone_agent.train(jax.random.key(0))
    assert (tables["logit"] > 0).tolist() == [True, False, False]
    assert rates[-100:].mean() == pytest.approx(4 / 3, rel=0.03)


def test_the_agent_with_only_discounts_agrees_with_rlax_and_finds_the_best_size():
    rewards, discounts, values = np.random.default_rng(0).random((3, 9), np.float32)
    rows = rewards[:-1], discounts[:-1] * (discounts[:-1] > 0.3)
    np.testing.assert_allclose(
        discounts_only_agent.estimate(*rows, values, lam=0.8)[0],
        rlax.truncated_generalized_advantage_estimation(*rows, 0.8, values),
        atol=1e-6,
    )
    tables = discounts_only_agent.train(jax.random.key(0))
    assert (tables["logit"] > 0).tolist() == [False, True, True]
    assert tables["value"][0] == pytest.approx(2.7, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "figures", "bars", "answer"),
    [
        ("tour", 2, 3, r"array\(\[1, 0, 0\]\)"),
        # 14.9 * 0.9 ** 13.9, by the gradient and by the formula.
        ("estimator", 2, 0, r"3\.444.*3\.444"),
        ("own_environment", 1, 2, r"array\(\[1, 0\]\), \[2\.8[78]"),
    ],
)
def test_a_notebook_runs(name, figures, bars, answer, tmp_path):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    # The tour is long enough to repay a user's slower compilation.
    shown = shown_by(notebook, tmp_path, "" if name == "tour" else UNTUNED)
    assert sum("image/png" in data for data in shown) == figures
    # An evaluation gets a bar only if the machine is slow, so those are not counted.
    full = r'<progress value="(\d+)" max="\1"(?!.*evaluating)'
    assert sum(bool(re.match(full, data.get("text/html", ""))) for data in shown) == bars
    assert any(re.search(answer, data.get("text/plain", ""), re.S) for data in shown)


@pytest.mark.slow
def test_the_job_shop_notebook_ships_the_policy_that_it_trained(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(NOTEBOOKS / "job_shop.ipynb", as_version=4)
    brief = '"env.num_envs=4", "total_steps=256", "eval.episodes=4", "learner.imitation_steps=4096"'
    (cell,) = [cell for cell in notebook.cells if "config = " in cell.source]
    cell.source += f"\nconfig = jaxgae.Config.load(config, {brief})"
    shown = shown_by(notebook, tmp_path, UNTUNED)
    assert sum("image/png" in data for data in shown) == 2
    assert re.fullmatch(r"{'policy': (-\d+), 'file': \1}", shown[-1]["text/plain"])


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_stored_with_clean_outputs(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [out for cell in cells for out in cell.outputs]
    assert any("image/png" in out.get("data", {}) for out in outputs)
    assert not any(out.output_type == "error" or out.get("name") == "stderr" for out in outputs)
    texts = [out.get("text") or out.data.get("text/plain", "") for out in outputs]
    assert not any(re.search(r"(?<!\w)/\w+/", text) for text in texts), "an absolute path"
    assert path.stat().st_size < 300_000


@pytest.mark.slow
@pytest.mark.parametrize("name", ["simpy_job_shop", "inventory"])
def test_a_simpy_config_trains_through_the_command(name, tmp_path):
    config = str(ROOT / f"experiments/configs/{name}.toml")
    short = "total_steps=1", "env.num_envs=2", "eval.episodes=2", "max_devices=1"
    outcome = CliRunner().invoke(app, ["train", config, *short, "--out", str(tmp_path)])
    assert outcome.exit_code == 0, outcome.output
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["gradient_norm"] > 0
    assert json.loads((tmp_path / "summary.json").read_text())["eval"]["decisions"][0] > 0


def test_tuning_keeps_the_cheaper_constant_and_leaves_the_model_alone(monkeypatch):
    # With so large a scale ATCS ignores set-ups, and pays for many more.
    monkeypatch.setattr(job_shop_rules, "GRID", {"SET_UP_SCALE": (1e6, 0.4)})
    before = job_shop.SET_UP_SCALE
    assert job_shop_rules.tune("atcs", episodes=2) == {"SET_UP_SCALE": 0.4}
    assert before == job_shop.SET_UP_SCALE
