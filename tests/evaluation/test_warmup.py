"""A warm-up would cut the start off the return of an episode that terminates."""

import pytest

import jaxgae
from tests.scripted import Counting
from tests.toys import settings

pytestmark = pytest.mark.slow

CONFIG = settings("total_steps=256", "learner.epochs=1", "eval.warmup_steps=2")


def test_a_run_whose_random_episodes_terminate_is_refused_before_it_trains(tmp_path):
    with pytest.raises(jaxgae.ConfigError, match=r"returns would lack eval\.warmup_steps"):
        jaxgae.train(CONFIG, env=Counting(length=5), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_run_that_meets_a_termination_only_in_evaluation_keeps_its_policy():
    env = Counting(length=90)
    with pytest.warns(UserWarning, match=r"trained, but has no score.*lack eval\.warmup_steps"):
        result = jaxgae.train(CONFIG, env=env)
    assert result.summary["eval"]["return"] == [None]
    whole = jaxgae.Config.load(CONFIG, "eval.warmup_steps=0")
    assert jaxgae.evaluate(result.policy(), whole, env=env).mean_return == 90
