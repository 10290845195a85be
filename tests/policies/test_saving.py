import io
import json
import pickle
import zipfile
from pathlib import Path

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import jaxgae
from jaxgae import ConfigError
from jaxgae.core import files
from jaxgae.policies.policy import read_policy
from tests.compatibility import cases
from tests.compatibility.test_stored_runs import RECORDED, RUNS, assert_close
from tests.policies.making import random_policy, samples

FIXTURE = Path(__file__).parents[1] / "fixtures" / "policy_1.zip"


class Narrow(nn.Module):
    width: int = 3

    @nn.compact
    def __call__(self, observation):
        return nn.Dense(self.width, param_dtype=jnp.bfloat16, name="a.b/ü")(observation)


@pytest.fixture
def saved(tmp_path):
    random_policy(Box(-1, 1, (2,)), Discrete(3)).save(path := tmp_path / "policy.zip")
    return path


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(description := json.loads(members.pop("policy.json")), members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {"policy.json": json.dumps(description), **members}.items():
            archive.writestr(name, content)


def test_a_saved_policy_is_the_same_policy_and_saves_to_the_same_bytes(tmp_path):
    space = Dict({"a.b/c": Box(-np.inf, 3, (2,)), "mode": Discrete(3, start=-1)})
    policy = random_policy(space, Dict(go=Discrete(4), speed=Box(0, 2, ())), memory="gru")
    policy.save(tmp_path / "new" / "first")
    loaded = read_policy(tmp_path / "new" / "first")
    assert (loaded.observation_space, loaded.action_space) == (space, policy.action_space)
    seen = samples(space, 4)
    chex.assert_trees_all_equal(loaded.act(seen), policy.act(seen))
    chex.assert_trees_all_equal(loaded._weights, policy._weights)
    loaded.save(str(tmp_path / "second"))
    assert (tmp_path / "second").read_bytes() == (tmp_path / "new" / "first").read_bytes()


def test_numpy_alone_reads_the_documented_contents(saved):
    with np.load(saved) as contents:
        description = json.loads(contents["policy.json"])
        assert contents["params.policy_head.kernel"].shape == (5, 3)
        kinds = {name.partition(".")[0] for name in contents}
    assert kinds == {"policy", "params", "statistics", "value_units"}
    assert (description["format"], description["format_version"]) == ("jaxgae policy", 1)


def test_an_own_network_must_be_given_again_and_must_fit(saved):
    with pytest.raises(ConfigError, match="leave network= out"):
        read_policy(saved, Narrow())
    policy = random_policy(Box(-1, 1, (2,)), Discrete(3), Narrow())
    policy.save(saved)
    chex.assert_trees_all_equal(read_policy(saved, Narrow()).params, policy.params, strict=True)
    with pytest.raises(ConfigError, match="this policy was trained with its own network"):
        read_policy(saved)
    with pytest.raises(ConfigError, match=r"does not fit this network: .* instead of \(4,\)"):
        read_policy(saved, Narrow(4))


def test_a_field_that_the_file_lacks_takes_its_default(saved):
    before = read_policy(saved)._agent.architecture
    rewrite(saved, lambda own, _: [own["architecture"].pop(x) for x in ("squash", "conventions")])
    assert read_policy(saved)._agent.architecture == before


def pickled():
    np.save(file := io.BytesIO(), np.array([print], object))
    return file.getvalue()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own, _: own.update(format_version=2), "version 2, and needs a newer jaxgae"),
        (lambda own, _: own["architecture"].update(wings=2), "'wings', and needs a newer jaxgae"),
        (lambda own, _: own.pop("format"), "not a file that policy.save wrote"),
        (lambda own, _: own.pop("action_space"), "is damaged"),
        (lambda _, arrays: arrays.pop("statistics.mean.npy"), "statistics.mean is missing"),
        (lambda _, arrays: arrays.update({"statistics.mean.npy": pickled()}), "allow_pickle=False"),
    ],
)
def test_a_newer_or_altered_file_is_refused(saved, change, message):
    rewrite(saved, change)
    with pytest.raises(ConfigError, match=message):
        read_policy(saved)


def test_a_damaged_or_shortened_file_is_refused(saved):
    whole, weights = saved.read_bytes(), read_policy(saved)._weights
    for length in range(0, len(whole), 97):
        saved.write_bytes(whole[:length])
        with pytest.raises(ConfigError, match="damaged or cut short"):
            read_policy(saved)
    refusals = 0
    for place in (places := range(0, len(whole), 131)):
        saved.write_bytes(whole[:place] + bytes([whole[place] ^ 16]) + whole[place + 1 :])
        try:
            # Some bytes of a ZIP file, such as its dates, mean nothing.
            chex.assert_trees_all_equal(read_policy(saved)._weights, weights)
        except ConfigError:
            refusals += 1
    assert refusals > len(places) / 2


def test_other_files_are_refused(tmp_path):
    (tmp_path / "pickle").write_bytes(pickle.dumps({}))
    np.savez(tmp_path / "arrays.npz", weights=np.ones(2))
    for name in ("pickle", "arrays.npz"):
        with pytest.raises(ConfigError, match=r"is not a file that policy\.save wrote"):
            read_policy(tmp_path / name)
    with pytest.raises(ConfigError, match="cannot read"):
        read_policy(tmp_path / "missing")


def test_a_failed_save_says_why_and_leaves_the_old_file(saved, monkeypatch):
    before, other = saved.read_bytes(), random_policy(Discrete(2), Discrete(2))
    for path, message in ((saved.parent, "is a folder"), (saved / "inside", "cannot write")):
        with pytest.raises(ConfigError, match=message):
            other.save(path)

    def fail(path):
        raise OSError("No space left on device")

    monkeypatch.setattr(files, "flush_to_disk", fail)
    with pytest.raises(ConfigError, match="No space left"):
        other.save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


def test_saving_keeps_a_link_and_the_permissions_of_its_file(saved):
    before, link = saved.read_bytes(), saved.with_name("current")
    link.symlink_to(saved)
    saved.chmod(0o440)
    random_policy(Discrete(2), Discrete(2)).save(link)
    assert (link.is_symlink(), saved.stat().st_mode & 0o777) == (True, 0o440)
    assert saved.read_bytes() != before


def test_two_writers_of_one_file_do_not_collide(tmp_path):
    with files.replacing(path := tmp_path / "policy") as slow:
        slow.write_bytes(b"slow")
        files.write_bytes(path, b"quick")
        assert path.read_bytes() == b"quick"
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"slow", [path])


@pytest.mark.slow
def test_the_policy_of_a_format_1_run_saves_and_acts_as_it_did(tmp_path):
    jaxgae.load_policy(RUNS / "intervals").save(tmp_path / "policy")
    found = cases.behaviour(read_policy(tmp_path / "policy"), cases.CASES["intervals"])
    assert_close(found, RECORDED["intervals"]["behaviour"][0])


def test_a_stored_file_of_version_1_opens_and_acts_as_it_did():
    """It has a GRU, masks and a previous reward. Never rewrite it or its numbers."""
    policy, memory = read_policy(FIXTURE), None
    for step in json.loads(FIXTURE.with_suffix(".json").read_text()):
        seen, previous = step["observation"], {"previous_reward": step["previous_reward"]}
        assert policy.value(seen, memory, **previous) == pytest.approx(step["value"], abs=1e-5)
        action, memory = policy.act(seen, memory, action_mask=step["action_mask"], **previous)
        assert action == pytest.approx(step["action"], abs=1e-5)


def test_a_saved_policy_goes_wherever_a_run_folder_does(tmp_path):
    policy = random_policy(Discrete(3), Discrete(2))
    policy.save(path := tmp_path / "jobs.policy")
    chex.assert_trees_all_equal(jaxgae.load_policy(path).params, policy.params)
    config = {"env": {"id": "JobSelection"}, "network": {"hidden": [5]}, "start_from": str(path)}
    algorithm = jaxgae.make_algorithm(config)
    chex.assert_trees_all_equal(jax.jit(algorithm.init)(jax.random.key(0)).params, policy.params)
    with pytest.raises(ConfigError, match="holds one policy"):
        jaxgae.load_policy(path, step="best")
