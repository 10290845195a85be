"""Runs of format 2, with sets, padded spaces, a constraint and several kinds, and their policies.

cases_2.py says how they were made. Never rewrite a fixture or its numbers.
"""

import json
import shutil
from pathlib import Path

import chex
import pytest

import jaxgae
from tests.compatibility.cases import new_rows
from tests.compatibility.cases_2 import CASES, behaviour
from tests.compatibility.test_stored_runs import assert_close

RUNS = Path(__file__).parents[1] / "fixtures" / "format_2"
RECORDED = json.loads(RUNS.with_suffix(".json").read_text())
STORED_STEPS, TOTAL_STEPS = 96, 128


@pytest.mark.parametrize("name", CASES)
def test_a_stored_run_and_its_saved_policy_open_and_act_as_they_did(name):
    policies = jaxgae.load_policy(RUNS / name), jaxgae.load_policy(RUNS / f"{name}.policy")
    chex.assert_trees_all_equal(*(policy.params for policy in policies))
    for policy in policies:
        assert_close(behaviour(policy, CASES[name]), RECORDED[name]["behaviour"])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_stored_run_resumes_as_it_did(name, tmp_path, as_recorded):
    case, recorded = CASES[name], RECORDED[name]["resumed"]
    folder = as_recorded(shutil.copytree(RUNS / name, tmp_path / name))
    result = jaxgae.resume(folder, **case.arguments)
    assert (result.steps, result.summary["failures"]) == (TOTAL_STEPS, [None])
    assert_close(new_rows(result.metrics, STORED_STEPS), recorded["rows"])
    assert_close(behaviour(result.policy(), case), recorded["behaviour"])
