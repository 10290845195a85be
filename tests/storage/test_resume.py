"""Stopping and resuming in one process. test_processes.py does it with signals."""

import json
import shutil
from pathlib import Path

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgae
from jaxgae.api.run_config import describe, stored_config
from jaxgae.storage import checkpoints, store
from jaxgae.storage.folder import RunFolder, as_json
from tests.folders import arrays, assert_same_run, log, steps_saved
from tests.scripted import Scripted
from tests.toys import Bandit, Wage, bare, settings

pytestmark = pytest.mark.slow

CONFIG = settings(
    "env.id=Pendulum",
    "env.max_episode_steps=50",
    "total_steps=2048",
    "log_every=512",
    "checkpoint_every=768",
    "num_seeds=2",
    "learner.epochs=1",
    "learner.entropy_schedule=cosine",
    "network.memory=gru",
    "network.memory_size=2",
    "network.shared=true",
)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return jaxgae.train(CONFIG, out=tmp_path_factory.mktemp("whole")).run_dir


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "größe [1]")


def test_checkpoints_and_rows_fall_on_their_multiples(whole):
    assert steps_saved(whole) == [768, 1536, 2048]
    assert [row["step"] for row in log(whole)[::2]] == [512, 768, 1024, 1536, 2048]


def test_resuming_past_damage_gives_the_run_that_never_stopped(whole, copy):
    (copy / "checkpoints/2048/agent.json").write_text("{")
    shutil.rmtree(copy / "checkpoints/1536/arrays")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 25')
    (private := copy.with_name("private")).write_text("A link in a folder is not followed.")
    (copy / "curves.png").unlink()
    (copy / "curves.png").symlink_to(private)
    with pytest.warns(UserWarning, match="step 768") as told:
        result = jaxgae.resume(copy)
    assert sum("is damaged" in str(warning.message) for warning in told) == 2
    assert_same_run(copy, whole)
    assert len(result.metrics) == 10
    assert private.read_text().startswith("A link")
    assert (copy / "damaged-checkpoint-2048/arrays").is_dir()


def test_a_changed_byte_in_any_file_never_loads_as_other_numbers(whole, copy):
    good = checkpoints.last_good(RunFolder(whole))
    files = [path for path in (copy / "checkpoints/2048").rglob("*") if path.is_file()]
    caught = 0
    for path in files:
        original = path.read_bytes()
        spoiled = bytearray(original or b"0")
        spoiled[len(spoiled) // 2] ^= 1
        path.write_bytes(spoiled)
        try:
            chex.assert_trees_all_equal(store._read(copy / "checkpoints/2048")[1], good.arrays)
        except AssertionError:
            raise
        except Exception:
            caught += 1
        path.write_bytes(original)
    assert caught >= 2


@pytest.mark.usefixtures("unplotted")
def test_a_finished_run_extends_on_another_number_of_devices(whole, copy):
    result = jaxgae.resume(copy, total_steps=3072, max_devices=2)
    assert len(result._states.iteration.devices()) == 2
    assert (result.steps, log(copy)[:10]) == (3072, log(whole))
    # The schedule is now that of the longer run, at iteration 8 of 12.
    assert log(copy)[10]["learning_rate"] == pytest.approx(3e-3 / 3)
    assert json.loads((copy / "config.json").read_text())["total_steps"] == 3072


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"total_steps": 100}, "already at 2,048"),
        ({"total_steps": "many"}, "total_steps: expected a number"),
        ({"transform": abs}, "without a transform"),
        ({"env": jaxgae.envs.CartPole()}, "does not fit this run"),
    ],
)
def test_a_refused_resume_changes_nothing(whole, copy, arguments, message):
    with pytest.raises(jaxgae.ConfigError, match=message):
        jaxgae.resume(copy, **arguments)
    for name in ("config.json", "metrics.jsonl", "summary.json"):
        assert (copy / name).read_bytes() == (whole / name).read_bytes()


def test_only_damaged_checkpoints_are_an_error_and_stay(copy):
    for description in copy.glob("checkpoints/*/agent.json"):
        description.write_text(description.read_text().replace("relu", "tanh"))
    with pytest.raises(jaxgae.ConfigError, match=r"checksum.*no good one"):
        jaxgae.resume(copy)
    assert steps_saved(copy) == [768, 1536, 2048]


def test_a_finished_run_without_checkpoints_is_not_overwritten(copy):
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(jaxgae.ConfigError, match="are gone"):
        jaxgae.resume(copy)


def test_a_failed_start_removes_only_its_own_files(tmp_path):
    class Crashing(Scripted):
        def step(self, action):
            (tmp_path / "dump.txt").touch()
            raise RuntimeError

    with pytest.raises(jaxgae.TrainingError):
        jaxgae.train(bare(), env=Crashing, out=tmp_path)
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["dump.txt"]


def test_environment_arguments_come_back_with_their_types():
    def stored(**kwargs):
        config = jaxgae.Config.load({"env": {"id": "python:a:b", "kwargs": kwargs}})
        return json.loads(as_json(describe(config, [])))

    kwargs = {"rates": np.int8([1, 2]), "sizes": [(3, 4.5)], "deep": {"x": jnp.ones(1), "y": None}}
    kwargs["file"] = Path("shop.txt")
    assert repr(stored_config(stored(**kwargs)).env.kwargs) == repr(kwargs)
    with pytest.raises(jaxgae.ConfigError, match="held a set"):
        stored_config(stored(names={1}), env=Bandit)
    assert stored_config(stored(names={1}), env=Bandit()).env.kwargs == {}


def test_a_folder_that_is_not_a_run(tmp_path):
    with pytest.raises(jaxgae.ConfigError, match="not a run folder"):
        jaxgae.resume(tmp_path / "missing")
    assert not list(tmp_path.iterdir())


def test_loading_unpickles_nothing(whole, monkeypatch):
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(f"pickle.{name}", None)
    assert checkpoints.last_good(RunFolder(whole)).step == 2048


def test_the_format_1_fixture_resumes(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/run_v1", tmp_path / "run")
    before = log(folder)
    jaxgae.resume(folder, total_steps=768)
    assert log(folder)[:-2] == before
    assert arrays(folder)["iteration"].tolist() == [3, 3]


@pytest.mark.usefixtures("unplotted")
def test_a_simulators_run_keeps_what_it_learned_and_restarts_its_episodes(tmp_path):
    config = settings(
        "total_steps=1024", "checkpoint_every=256", "keep_checkpoints=2", "network.hidden=[]"
    )
    jaxgae.train(config, env=Scripted, out=tmp_path, callbacks=[lambda r: r.steps == 512])
    assert arrays(tmp_path)["optimizer.0.count"] == 80
    with pytest.raises(jaxgae.ConfigError, match="given as env="):
        jaxgae.resume(tmp_path)
    jaxgae.resume(tmp_path, env=Scripted)
    assert [row["step"] for row in log(tmp_path)] == [256, 512, 768, 1024]
    assert steps_saved(tmp_path) == [768, 1024]
    assert arrays(tmp_path)["optimizer.0.count"] == 160


class Unlucky(Bandit):
    """A reward is NaN once in 2,000 steps."""

    def step(self, key, state, action):
        state, timestep = super().step(key, state, action)
        return state, timestep.replace(reward=jnp.where(jax.random.bernoulli(key, 5e-4), np.nan, 1))


def test_one_bad_seed_does_not_take_the_others_with_it(tmp_path):
    config = settings("total_steps=1280", "num_seeds=16", "learner.epochs=1", "network.hidden=[]")
    with pytest.warns(UserWarning, match="stopped at its last good state.* reward that is not"):
        result = jaxgae.train(config, env=Unlucky(), out=tmp_path)
    summary = result.summary
    in_training = [bool(text) and "evaluation" not in text for text in summary["failures"]]
    assert 0 < sum(in_training) < 16
    assert summary["eval"]["reward_rate"] == [None if text else 1 for text in summary["failures"]]
    rows = [sum(row["seed"] == seed for row in result.metrics) for seed in range(16)]
    assert [count < 5 for count in rows] == in_training
    saved = checkpoints.last_good(RunFolder(tmp_path))
    assert saved.arrays["iteration"].tolist() == rows
    assert list(map(bool, saved.failures)) == in_training
    chex.assert_tree_all_finite(saved.arrays)
    with pytest.warns(UserWarning, match="a seed that failed"):
        jaxgae.load_policy(tmp_path, seed_index=in_training.index(True))


@pytest.mark.usefixtures("unplotted")
def test_a_lone_seed_that_diverges_keeps_its_last_good_state(tmp_path):
    class Exploding(Bandit):
        def reset(self, key):
            return 0, super().reset(key)[1]

        def step(self, key, count, action):
            timestep = super().step(key, (), action)[1]
            return count + 1, timestep.replace(reward=jnp.where(count < 128, 1, 1e30))

    config = bare()
    with pytest.raises(jaxgae.TrainingError, match="value_loss stopped being finite at step 768"):
        jaxgae.train(config, env=Exploding(), out=tmp_path)
    assert steps_saved(tmp_path) == [512]
    assert np.isfinite(jaxgae.load_policy(tmp_path).value([1800.0]))


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("env.num_envs=1e10", "env.num_envs"),
        ("network.hidden=[1e6, 1e6]", "network.hidden"),
        ("eval.episodes=1e12", "eval.episodes"),
    ],
)
def test_a_run_too_large_for_memory_is_refused(override, key, tmp_path):
    with pytest.raises(jaxgae.ConfigError, match=rf"needs at least [\d,.]+ GB.*lower .*{key}"):
        jaxgae.train(settings("env.id=gymnasium:CartPole-v1", override), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("out", [None, "run"])
@pytest.mark.usefixtures("unplotted")
def test_a_relative_path_leads_to_the_same_file_from_another_directory(out, tmp_path, monkeypatch):
    def make(file, mode):
        assert mode == "train"
        return Wage(float(Path(file).read_text()))

    for pay in "12":
        (tmp_path / pay / "train").mkdir(parents=True)
        (tmp_path / pay / "pay.txt").write_text(pay)
    monkeypatch.chdir(tmp_path / "1")
    config = bare("total_steps=256", "env.kwargs.file=pay.txt", "env.kwargs.mode=train")
    result = jaxgae.train(config, env=make, out=out)
    monkeypatch.chdir(tmp_path / "2")
    assert jaxgae.resume(result).summary["eval"]["reward_rate"] == [1]
    (tmp_path / "1/pay.txt").unlink()
    assert jaxgae.resume(result).summary["eval"]["reward_rate"] == [2]


class Stamped(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, False, False, {"duration": 5.0}


class JaxStamped:
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, key):
        return (), jaxgae.TimeStep(observation=0)

    def step(self, key, state, action):
        return (), jaxgae.TimeStep(observation=0, reward=1.0, info={"duration": 5.0, "d_ts": 3.0})


@pytest.mark.parametrize("env", [Stamped, JaxStamped])
def test_a_run_of_an_earlier_release_keeps_its_time_whatever_its_info_holds(env):
    config = jaxgae.Config.load({"eval": {"episodes": 1, "max_steps": 10}})
    stored = json.loads(as_json(describe(config, [])))
    del stored["directory"]
    assert (
        jaxgae.evaluate(lambda seen, mask: 0, stored_config(stored, env=env), env=env).reward_rate
        == 1
    )
