import re
from pathlib import Path

import jax
import nbclient
import nbformat
import numpy as np
import pytest
import rlax

from experiments import discounts_only_agent, stand_alone_agent
from tests.toys import BRIEF_LIMITS, BRIEF_TUTORIAL

ROOT = Path(__file__).parents[1]
NOTEBOOKS = ROOT / "experiments/notebooks"
# These give the manual's shapes, whose programs are on the disk already.
SHORTER = {
    "total_steps=131072": "total_steps=65536",
    "total_steps=196_608": "total_steps=73_728",
    "num_seeds=3": "num_seeds=1",
    BRIEF_TUTORIAL[0]: BRIEF_TUTORIAL[1],
}
BRIEFLY = "; ".join(
    f"from jaxgae.api import {module}; vars({module}).update({constants})"
    for module, constants in BRIEF_LIMITS.items()
)


@pytest.fixture(scope="module")
def shown_by(preamble, tmp_path_factory):
    """Run a notebook and return the data of its outputs. They take turns in one kernel."""
    client, code = nbclient.NotebookClient(None, timeout=600), nbformat.v4.new_code_cell
    first = f"{preamble}import sys; sys.path.append({str(ROOT)!r}); {BRIEFLY}"

    def execute(cells):
        client.nb = nbformat.v4.new_notebook(cells=cells)
        client.reset_execution_trackers()
        for index, cell in enumerate(cells):
            client.execute_cell(cell, index)
        return [out.get("data", {}) for cell in cells for out in cell.get("outputs", ())]

    def run(name):
        cells = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4).cells
        for cell in cells:
            for long, short in SHORTER.items():
                cell.source = cell.source.replace(long, short)
        return execute([code("%reset -f"), *cells])

    client.nb = nbformat.v4.new_notebook()
    with client.setup_kernel(cwd=tmp_path_factory.mktemp("notebooks")):
        execute([code(first)])
        yield run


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
        ("own_environment", 1, 2, r"array\(\[1, 0\]\), \[2\.8[78]"),
        # The file that it ships scores as the policy that it trained.
        ("job_shop", 2, 0, r"^{'policy': (-\d+), 'file': \1}$"),
        # 14.9 * 0.9 ** 13.9, by the gradient and by the formula. It comes last, since after its
        # pyplot the kernel would show any figure, with or without our help.
        ("estimator", 2, 0, r"3\.444.*3\.444"),
    ],
)
def test_a_notebook_runs(name, figures, bars, answer, shown_by):
    shown = shown_by(name)
    assert sum("image/png" in data for data in shown) == figures
    # An evaluation gets a bar only if the machine is slow, so those are not counted.
    full = r'<progress value="(\d+)" max="\1"(?!.*evaluating)'
    assert sum(bool(re.match(full, data.get("text/html", ""))) for data in shown) == bars
    assert any(re.search(answer, data.get("text/plain", ""), re.S) for data in shown)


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
