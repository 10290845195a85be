"""Runs stored by the release open, act and go on learning as they did there.

cases.py says how they were made. Never rewrite a fixture or its numbers.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxgae
from tests.compatibility import cases
from tests.compatibility.cases import CASES, SWEEP

RUNS = Path(__file__).parents[1] / "fixtures" / "format_1"
RECORDED = json.loads(RUNS.with_suffix(".json").read_text())
STORED_STEPS, TOTAL_STEPS = 192, 256

# Rounding moves the losses by less than 1e-6, and losing Adam's moments or count by more than 1e-3.
TOLERANCE = 1e-4


def assert_close(found, recorded):
    assert found.keys() == recorded.keys()
    for name, numbers in recorded.items():
        actual, desired = np.array(found[name], float), np.array(numbers, float)
        np.testing.assert_allclose(actual, desired, TOLERANCE, TOLERANCE, err_msg=name, strict=True)


def load(folder, case, seed_index):
    return jaxgae.load_policy(folder, seed_index=seed_index, network=case.arguments.get("network"))


def assert_resumed(result, name):
    case, recorded = CASES[name], RECORDED[name]["resumed"]
    assert result.steps == TOTAL_STEPS
    assert not any(result.summary["failures"])
    stored = list(map(json.loads, (RUNS / name / "metrics.jsonl").read_text().splitlines()))
    for old, row in zip(stored, result.metrics[: len(stored)], strict=True):
        assert old.items() <= row.items()
    assert_close(cases.new_rows(result.metrics, STORED_STEPS), recorded["rows"])
    for index, numbers in enumerate(recorded["behaviour"]):
        assert_close(cases.behaviour(result.policy(index), case), numbers)
        # The folder now holds checkpoints by two versions.
        assert_close(cases.behaviour(load(result.run_dir, case, index), case), numbers)


@pytest.mark.parametrize("name", CASES)
def test_a_stored_run_opens_and_acts_as_it_did(name):
    case, recorded = CASES[name], RECORDED[name]
    for index, numbers in enumerate(recorded["behaviour"]):
        policy = load(RUNS / name, case, index)
        assert_close(cases.behaviour(policy, case), numbers)
    assert_close(cases.exported_behaviour(policy, case), recorded["exported"])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name != SWEEP])
def test_a_stored_run_resumes_as_it_did(name, tmp_path, as_recorded):
    folder = as_recorded(shutil.copytree(RUNS / name, tmp_path / name))
    assert_resumed(jaxgae.resume(folder, **CASES[name].arguments), name)


@pytest.mark.slow
def test_a_stored_sweep_is_finished_by_running_it_again(tmp_path, as_recorded):
    folder = shutil.copytree(RUNS / "sweep", tmp_path / "sweep")
    as_recorded(folder / "0")
    with pytest.warns(UserWarning, match="this sweep"):
        ranked = jaxgae.sweep(cases.SWEEP_CONFIG, cases.SWEEP_GRID, out=folder)
    algorithms = {row["folder"]: row["settings"]["algorithm"] for row in ranked.table}
    assert algorithms == {"0": "mappo", "1": "ppo"}
    assert (folder / "sweep.json").is_file()

    results = {result.run_dir.name: result for result in ranked.results}
    assert_resumed(results["0"], SWEEP)
    # The second is a new run, whose numbers are not promised.
    assert (results["1"].steps, results["1"].summary["failures"]) == (TOTAL_STEPS, [None])
    begun, new = (json.loads((folder / f"{i}/config.json").read_text()) for i in "01")
    for section in ("time", "learner", "network"):
        assert begun[section].items() <= new[section].items()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["clocks_ppo", "simulator"])
def test_a_stored_run_goes_on_under_todays_rules_with_its_own_settings(name, tmp_path):
    folder = shutil.copytree(RUNS / name, tmp_path / name)
    result = jaxgae.resume(folder, **CASES[name].arguments)
    assert (result.steps, any(result.summary["failures"])) == (TOTAL_STEPS, False)
    # The first new rollout is that of the stored policy.
    found, recorded = (
        cases.new_rows(result.metrics, STORED_STEPS),
        RECORDED[name]["resumed"]["rows"],
    )
    assert found["reward"][0] == pytest.approx(recorded["reward"][0], rel=TOLERANCE)
    before, after = (json.loads((own / "config.json").read_text()) for own in (RUNS / name, folder))
    assert after == {**before, "format_version": after["format_version"]}
