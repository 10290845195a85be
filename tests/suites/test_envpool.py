import contextlib

import chex
import envpool
import gymnasium
import jax
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import jaxgae
from jaxgae.adapters.suites.envpool import Pool
from jaxgae.api.environments import make_driver
from jaxgae.cli import app
from tests.folders import arrays

SMALL = {
    "total_steps": 64,
    "max_devices": 1,
    "env": {"id": "envpool:CartPole-v1"},
    "learner": {"rollout_steps": 16, "epochs": 1, "minibatches": 1},
    "network": {"hidden": [8]},
    "eval": {"episodes": 4},
}


def opened(*overrides, env=None):
    return contextlib.closing(make_driver(jaxgae.Config.load(SMALL, *overrides).env, env))


def play(driver, count, seed=0, action=0):
    """Return the start, and for each step its outcome and what the next decision sees."""
    _, start = driver.reset(jax.random.key(seed))
    actions = np.full((driver.num_envs, *driver.spec.action_space.shape), action)
    steps = [driver.receive(driver.send(None, actions, None))[1:] for _ in range(count)]
    return start, *jax.tree.map(lambda *rows: np.stack(rows), *steps)


@pytest.fixture
def seeds(monkeypatch):
    """Those of each pool that is built."""
    seen, build = [], Pool._built

    def noting(self, seed):
        pool = build(self, seed)
        seen.append(pool.config["env_seed"])
        return pool

    monkeypatch.setattr(Pool, "_built", noting)
    return seen


def test_transitions_are_the_bare_pools_without_its_steps_spent_on_resets(seeds):
    with opened("env.num_envs=3") as driver:
        start, steps, following = play(driver, 40)
    assert steps.terminated.sum(0).min() >= 3
    assert not steps.truncated.any()
    for index, seed in enumerate(seeds[-1]):
        bare, push = envpool.make_gymnasium("CartPole-v1", seed=seed), np.zeros(1, int)
        np.testing.assert_array_equal(start.observation[index], bare.reset()[0][0])
        for row in range(40):
            seen, reward, ended, _, _ = bare.step(push)
            np.testing.assert_array_equal(steps.observation[row, index], seen[0])
            assert (steps.reward[row, index], steps.terminated[row, index]) == (reward, ended)
            seen = bare.step(push)[0] if ended else seen
            np.testing.assert_array_equal(following.observation[row, index], seen[0])


@pytest.mark.parametrize("key", ["env.max_episode_steps", "env.kwargs.max_episode_steps"])
def test_a_time_limit_is_a_truncation_with_the_true_final_observation(key):
    with opened() as driver:
        _, unlimited, _ = play(driver, 4)
    with opened(f"{key}=4") as driver:
        start, steps, following = play(driver, 8)
        assert driver.spec.max_episode_steps == 4
    assert steps.truncated.T.tolist() == [[False, False, False, True] * 2] * 4
    assert not steps.terminated.any()
    np.testing.assert_array_equal(steps.observation[3], unlimited.observation[3])
    starts = np.concatenate([start.observation, *following.observation[[3, 7]]])
    assert np.abs(starts).max() <= 0.05 < np.abs(steps.observation[3]).max()
    assert len(np.unique(starts, axis=0)) == 12


def test_a_fall_on_the_last_step_is_still_a_termination():
    with opened() as driver:
        fall = play(driver, 20)[1].terminated[:, 0].argmax()
    with opened(f"env.max_episode_steps={fall + 1}") as driver:
        assert play(driver, fall + 1)[1].terminated[fall, 0]


def test_the_limit_may_be_longer_than_the_tasks_own():
    with opened("env.id=envpool:Pendulum-v1", "env.max_episode_steps=210") as driver:
        assert np.flatnonzero(play(driver, 220)[1].truncated[:, 0]).tolist() == [209]


def test_the_seed_decides_the_episodes():
    with opened() as driver:
        first, other, again = (play(driver, 30, seed) for seed in (0, 1, 0))
    chex.assert_trees_all_equal(first, again)
    assert not np.isin(first[0].observation, other[0].observation).any()


def test_an_asynchronous_pool_gives_the_same_rows_and_is_left_as_it_was():
    theirs, twin = (envpool.make_gymnasium("CartPole-v1", num_envs=6, batch_size=2) for _ in "ab")
    with opened(env=theirs) as by_object, opened("env.num_envs=6") as by_name:
        chex.assert_trees_all_equal(play(by_object, 30), play(by_name, 30))
    with opened("env.num_envs=3", env=theirs) as driver:
        assert driver.num_envs == 3
    pair = np.arange(2)
    np.testing.assert_array_equal(*(np.sort(own.reset(pair)[0], 0) for own in (theirs, twin)))


def test_spaces_that_envpool_misdescribes_are_put_right():
    with opened("env.id=envpool:CartpoleBalance-v1") as driver:
        assert (driver.spec.observation_space["velocity"].low == -np.inf).all()
    with opened("env.id=envpool:Minesweeper-v0") as driver:
        assert driver.spec.action_space.nvec.tolist() == [10, 10]
        assert driver.spec.masked


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.id=envpool:CartPol-v1", "did you mean CartPole-v1"),
        ("env.id=envpool:Go9x9-v1", "2 players"),
        ("env.kwargs.seed=3", "remove seed"),
        ("env.kwargs.colour=3", "env.kwargs.*colour"),
        ("env.workers=2", "threads of its own"),
    ],
)
def test_a_mistaken_config_is_refused(override, message):
    with pytest.raises(jaxgae.ConfigError, match=message):
        opened(override)


def test_pools_that_cannot_be_rebuilt_are_refused():
    wrapped = gymnasium.vector.VectorWrapper(envpool.make_gymnasium("CartPole-v1"))
    with pytest.raises(jaxgae.ConfigError, match="remove VectorWrapper"):
        opened(env=wrapped)
    with pytest.raises(jaxgae.ConfigError, match="dm_env"):
        opened(env=envpool.make_dm("CartPole-v1"))


def test_a_task_that_does_not_render_says_so(tmp_path):
    config = jaxgae.Config.load(SMALL, "env.id=envpool:Taxi-v3")
    with pytest.raises(jaxgae.ConfigError, match="cannot render"):
        jaxgae.evaluate(lambda seen, mask: 0, config, gif=tmp_path / "film.gif")


def test_check():
    outcome = CliRunner().invoke(app, ["check", "envpool:CartPole-v1"])
    assert "no problems found" in outcome.output
    assert "warning" not in outcome.output


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_run_repeats_resumes_and_is_filmed(tmp_path):
    config = jaxgae.Config.load(SMALL, "num_seeds=2", "eval.every=64")
    jaxgae.train(config, out=tmp_path / "named")
    pool = envpool.make_gymnasium("CartPole-v1", num_envs=4)
    jaxgae.train(jaxgae.Config.load(config, "env.id=null"), env=pool, out=tmp_path / "given")
    chex.assert_trees_all_equal(arrays(tmp_path / "named"), arrays(tmp_path / "given"))
    result = jaxgae.resume(tmp_path / "named", total_steps=128)
    assert result.summary["steps"] == 128
    jaxgae.evaluate(result.policy(), SMALL, gif=tmp_path / "film.gif")
    with Image.open(tmp_path / "film.gif") as film:
        assert film.n_frames > 3


def test_a_sweep(tmp_path):
    swept = jaxgae.sweep(SMALL, {"env.max_episode_steps": [3, 5]}, out=tmp_path, rank_by="return")
    assert [row["mean"] for row in swept.table] == [5, 3]
