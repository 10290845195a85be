import re
from pathlib import Path

import jax
import nbclient
import nbformat
import pytest

from experiments import stand_alone_agent

NOTEBOOKS = Path(__file__).parents[1] / "experiments/notebooks"


def test_the_stand_alone_agent_reaches_the_optimal_rate():
    tables, rates = stand_alone_agent.train(jax.random.key(0))
    assert (tables["logit"] > 0).tolist() == [True, False, False]
    assert rates[-100:].mean() == pytest.approx(4 / 3, rel=0.03)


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
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", ())]
    assert sum("image/png" in data for data in shown) == figures
    assert (
        sum(
            bool(re.match(r'<progress value="(\d+)" max="\1"', data.get("text/html", "")))
            for data in shown
        )
        == bars
    )
    assert any(re.search(answer, data.get("text/plain", ""), re.S) for data in shown)
