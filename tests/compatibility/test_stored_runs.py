"""Stored runs open, act as they did, and resume with their weights, optimiser and settings.

cases.py and cases_2.py say how they were made. policies.json holds more of what the last seed of
each did, while it still gave every number of format_1.json and format_2.json: the mean of 2 ** 20
`draws`, and `exported_behaviour` for format 1 or `behaviour` for format 2. Never rewrite a fixture.
cases_chosen.py describes its own runs and their records.
"""

import json
import shutil
import zipfile
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import jaxgae
from jaxgae.storage import orbax
from tests.compatibility import cases, cases_2, cases_chosen
from tests.compatibility.cases import SWEEP
from tests.folders import log

FIXTURES = Path(__file__).parents[1] / "fixtures"
RUNS = FIXTURES / "format_1"
GROUPS = {"format_1": cases, "format_2": cases_2, "chosen_defaults": cases_chosen}
SAVED = cases_2.CASES | cases_chosen.CASES
CASES = cases.CASES | SAVED
FOLDERS = {name: FIXTURES / group / name for group, own in GROUPS.items() for name in own.CASES}


def read(path):
    return json.loads(path.read_text())


CHOSEN = read(FIXTURES / "chosen_defaults.json")
RECORDED = read(FIXTURES / "format_1.json") | read(FIXTURES / "format_2.json") | CHOSEN
POLICIES = read(FIXTURES / "policies.json") | CHOSEN


@pytest.fixture(autouse=True)
def needed_library(request):
    if "nnx" in request.node.name:
        try:
            from flax import nnx  # noqa: F401
        except (ImportError, AttributeError) as error:
            pytest.skip(f"this JAX is too new: {error}")


def assert_close(found, recorded):
    """What is recorded of sampled actions is passed over, since a random stream may change."""
    names = {name for name in recorded if not name.startswith(("sample", "random", "greedy log"))}
    assert found.keys() == names
    for name in names:
        actual, desired = np.array(found[name], float), np.array(recorded[name], float)
        np.testing.assert_allclose(actual, desired, 1e-4, 1e-4, err_msg=name, strict=True)


def assert_samples_as_it_did(policy, name):
    drawn = cases.draws(policy, CASES[name], 2**14)
    error = drawn.std(0) / np.sqrt(len(drawn))
    np.testing.assert_array_less(abs(drawn.mean(0) - POLICIES[name]["draws"]), 5 * error + 1e-3)


def assert_holds(found, stored):
    """A later release may add keys, at any depth."""
    if isinstance(stored, dict):
        for key in stored:
            assert_holds(found[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(found, stored, strict=True):
            assert_holds(*pair)
    else:
        assert found == stored


def description_in(archive):
    """The order of a Dict's parts means nothing, and loading sorts them."""

    def unordered(entry):
        return entry | {"items": dict(entry["items"])} if entry.get("type") == "Dict" else entry

    return json.loads(archive.read("policy.json"), object_hook=unordered)


def assert_described_as_it_was(policy, name, tmp_path, learned=()):
    """Names and discounting change no action, so they are looked for in the policy's next file."""
    policy.save(tmp_path / "again.policy")
    with (
        zipfile.ZipFile(tmp_path / "again.policy") as new,
        zipfile.ZipFile(FOLDERS[name].with_suffix(".policy")) as old,
    ):
        assert_holds(description_in(new), description_in(old))
        for member in old.namelist():
            if member.startswith("discounting.") and member.split(".")[1] not in learned:
                rates = (np.load(each.open(member)) for each in (new, old))
                np.testing.assert_allclose(*rates, 1e-6, err_msg=member)


def load(folder, name, seed_index=0):
    network = CASES[name].arguments.get("network")
    return jaxgae.load_policy(folder, seed_index=seed_index, network=network)


def quick_for(chosen, names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name != chosen)) for name in names]


@pytest.mark.parametrize("name", quick_for("simulator", cases.CASES))
def test_a_run_of_format_1_opens_and_acts_as_it_did(name):
    for index, numbers in enumerate(RECORDED[name]["behaviour"]):
        policy = load(FOLDERS[name], name, index)
        assert_close(cases.behaviour(policy, CASES[name]), numbers)
    assert_samples_as_it_did(policy, name)
    assert_close(cases.exported_behaviour(policy, CASES[name]), POLICIES[name]["exported"])


@pytest.mark.parametrize("name", quick_for("job_shop", SAVED))
def test_a_run_of_format_2_and_its_saved_policy_open_and_act_as_they_did(name, tmp_path):
    policies = load(FOLDERS[name], name), load(FOLDERS[name].with_suffix(".policy"), name)
    chex.assert_trees_all_equal(*(policy.params for policy in policies))
    for policy in policies:
        assert_close(cases.behaviour(policy, CASES[name]), POLICIES[name]["behaviour"])
        assert_described_as_it_was(policy, name, tmp_path)
    assert_samples_as_it_did(policy, name)

    if name == "ratio_limit":  # It samples unless told not to, and its log marks a best policy.
        best = jaxgae.load_policy(FOLDERS[name], step="best")
        chex.assert_trees_all_equal(best.params, policy.params)
        observation, _, given = CASES[name].show(0)
        for policy in policies:
            keys = map(jax.random.key, range(32))
            assert len({int(policy.act(observation, key=key, **given)[0]) for key in keys}) > 1


def newest_arrays(folder):
    """Return the newest checkpoint's arrays under the names that they were written with."""
    return orbax.restore(max((folder / "checkpoints").iterdir(), key=lambda path: int(path.name)))


def adam_of(arrays, seed, prefix=""):
    """Return the weights, the count and both moments. Each vector has the optimiser's order."""
    if "state.key" in arrays:  # Format 1, where `log_std` sorts before `network`.
        params, adam = "state.weights.params.", "state.optimizer.1.0."
    else:
        params, adam = f"{prefix}params.", f"{prefix}optimizer.0."
    names = sorted((name for name in arrays if name.startswith(params)), key=lambda x: x.split("."))
    weights = np.hstack([arrays[name][seed].ravel() for name in names])
    return weights, *(arrays[adam + name][seed] for name in ("count", "mu", "nu"))


def coasted(weights, count, mu, nu, rates):
    """Return the weights and both moments after Adam's steps on a gradient of zero."""
    for number, rate in enumerate(rates, int(count) + 1):
        mu, nu = 0.9 * mu, 0.999 * nu
        size = np.sqrt(nu / (1 - 0.999**number)) + 1e-5
        weights = weights - rate * mu / (1 - 0.9**number) / size
    return weights, mu, nu


def assert_finished(result, name):
    """The log keeps its rows, and the steps and the schedule go on as they did in the release."""
    stored, recorded = log(FOLDERS[name]), RECORDED[name]["resumed"]["rows"]
    assert not any(result.summary["failures"])
    rows = log(result.run_dir)
    assert all(old.items() <= row.items() for old, row in zip(stored, rows, strict=False))
    for key in ("step", "seed", "learning_rate"):
        assert [row[key] for row in rows[len(stored) :]] == pytest.approx(recorded[key], 1e-4)
    assert result.steps == recorded["step"][-1]


@pytest.mark.usefixtures("unplotted")
@pytest.mark.filterwarnings("ignore:.*the constraint is")
@pytest.mark.parametrize("name", quick_for("random_hold", [x for x in CASES if x != SWEEP]))
def test_a_stored_run_resumes_with_its_weights_optimiser_and_settings(name, tmp_path):
    folder = shutil.copytree(FOLDERS[name], tmp_path / "run")
    # With the gradient clipped to nothing, the stored moments alone decide where the weights go.
    config = read(folder / "config.json")
    config["learner"]["max_gradient_norm"] = 1e-20
    # Evaluation is another program. These three and the sweep, which is a team's, go on to it.
    if name not in ("simulator", "intervals", "ratio_limit"):
        config["eval"]["episodes"] = 0
    (folder / "config.json").write_text(json.dumps(config))
    result = jaxgae.resume(folder, **CASES[name].arguments)

    assert_finished(result, name)
    written = read(folder / "config.json")
    assert written == {**config, "format_version": written["format_version"]}
    if name in cases_chosen.CASES:  # What was chosen is not chosen anew.
        used = result._config.model_dump(mode="json")
        assert_holds(used, {key: config[key] for key in ("time", "learner", "network")})
        assert_described_as_it_was(result.policy(), name, tmp_path, ("earned", "elapsed"))
    before, after = newest_arrays(FOLDERS[name]), newest_arrays(folder)
    rows, seeds = result.metrics[len(log(FOLDERS[name])) :], config["num_seeds"]
    assert all(np.isfinite(row["value_loss"]) and row["gradient_norm"] > 0 for row in rows)
    for seed in range(seeds):
        each = config["learner"]["epochs"] * config["learner"]["minibatches"]
        rates = np.repeat([row["learning_rate"] for row in rows[seed::seeds]], each)
        old, (weights, count, mu, nu) = adam_of(before, seed), adam_of(after, seed)
        assert count == old[1] + len(rates)

        # Format 1 has another order, so each weight is found by its value when it was stored.
        params = load(FOLDERS[name], name, seed).params
        stored = np.hstack([np.ravel(leaf) for leaf in jax.tree.leaves(params)])
        found = np.column_stack([stored, weights, mu, nu])[:, None]
        expected = np.column_stack([old[0], *coasted(*old, rates)])
        assert np.isclose(found, expected, 1e-4, [0, 1e-5, 1e-12, 1e-12]).all(2).any(1).all()
        # The folder now holds checkpoints by two versions.
        chex.assert_trees_all_equal(load(folder, name, seed).params, result.policy(seed).params)

    if name in ("padded", "ratio_limit"):  # A constraint has a critic, with an optimiser.
        old, (weights, _, *moments) = (adam_of(x, 0, "shared.critics.0.") for x in (before, after))
        chex.assert_trees_all_close((weights, *moments), coasted(*old, rates), rtol=1e-3, atol=1e-6)

    def batches(arrays):
        """The running statistics count the rollouts that they have seen."""
        return {
            int(array.max())
            for key, array in arrays.items()
            if "statistics" in key and key.endswith("batches")
        }

    assert batches(after) == {count + len(rows) // seeds for count in batches(before)}


@pytest.mark.slow
def test_a_stored_sweep_is_finished_by_running_it_again(tmp_path):
    folder = shutil.copytree(RUNS / "sweep", tmp_path / "sweep")
    with pytest.warns(UserWarning, match="this sweep"):
        ranked = jaxgae.sweep(cases.SWEEP_CONFIG, cases.SWEEP_GRID, out=folder)
    algorithms = {row["folder"]: row["settings"]["algorithm"] for row in ranked.table}
    assert algorithms == {"0": "mappo", "1": "ppo"}
    assert (folder / "sweep.json").is_file()

    results = {result.run_dir.name: result for result in ranked.results}
    assert_finished(results["0"], SWEEP)
    assert adam_of(newest_arrays(folder / "0"), 0)[1] == 8 * 4
    assert (results["1"].steps, results["1"].summary["failures"]) == (256, [None])
    begun, new = (read(folder / f"{i}/config.json") for i in "01")
    for section in ("time", "learner", "network"):
        assert begun[section].items() <= new[section].items()
