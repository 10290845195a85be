"""A result that has no folder is resumed, started from and printed as one that has."""

import pickle

import chex
import pytest

import jaxgae
from tests.toys import Bandit, settings

pytestmark = pytest.mark.slow

CONFIG = settings("total_steps=1024", "num_seeds=2", "learner.epochs=1", "eval.every=256")
PARTS = {
    "env": Bandit(rewards=(1.0, 2.0), durations=(1.0, 3.0), max_episode_steps=10),
    "transform": lambda steps: steps.replace(reward=2 * steps.reward),
}


@pytest.fixture(scope="module")
def stopped():
    return jaxgae.train(CONFIG, **PARTS, callbacks=[lambda report: report.steps == 512])


def test_a_result_resumes_bit_for_bit_and_stays_as_it_was(stopped):
    whole = jaxgae.train(CONFIG, **PARTS)
    for _ in range(2):
        resumed = jaxgae.resume(stopped)
        for seed, step in ((0, None), (1, None), (1, "best")):
            chex.assert_trees_all_equal(
                *(x.policy(seed, step=step).params for x in (resumed, whole))
            )
        assert [row["time"] for row in resumed.metrics] == [row["time"] for row in whole.metrics]
        assert (stopped.steps, len(stopped.metrics)) == (512, 4)
    assert jaxgae.resume(resumed, total_steps=1280).steps == 1280
    with pytest.raises(jaxgae.ConfigError, match="already at 512"):
        jaxgae.resume(stopped, total_steps=256)


def test_a_result_with_a_folder_goes_on_in_it(tmp_path):
    first = jaxgae.train(CONFIG, **PARTS, out=tmp_path, callbacks=[lambda report: True])
    assert jaxgae.resume(first).run_dir == tmp_path
    assert (tmp_path / "checkpoints" / "1024").is_dir()


def test_a_pickled_result_asks_for_its_parts(stopped):
    copy = pickle.loads(pickle.dumps(stopped))
    with pytest.raises(jaxgae.ConfigError, match="given as env="):
        jaxgae.resume(copy)
    with pytest.raises(jaxgae.ConfigError, match="pass transform= again"):
        jaxgae.resume(copy, env=PARTS["env"])
    assert jaxgae.resume(copy, **PARTS).steps == 1024


def test_the_seeds_of_a_result_start_those_of_a_new_run(stopped):
    config = jaxgae.Config.load(CONFIG, "learner.learning_rate=0", "seed=7")
    started = jaxgae.train(config, **PARTS, start_from=stopped)
    for seed in range(2):
        chex.assert_trees_all_equal(started.policy(seed).params, stopped.policy(seed).params)


def test_a_result_and_an_algorithm_say_what_they_are(stopped):
    assert "seed 1: return" in repr(stopped)
    assert "512 steps a seed" in repr(stopped)
    assert repr(jaxgae.make_algorithm(CONFIG, env=PARTS["env"])) == (
        "Algorithm(PPO, discounted objective: a step takes 64 steps of 4 environments, from "
        "Box(-inf, inf, (1,), float32) to Discrete(2))"
    )
