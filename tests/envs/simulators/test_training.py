import itertools

import gymnasium
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxgae
from jaxgae.cli import app
from tests.scripted import Scripted
from tests.toys import bare, settings

pytestmark = pytest.mark.slow


def test_gymnasiums_frozen_lake_values_for_every_lambda():
    values = []
    for lam in (0, 0.9, 1):
        config = settings(
            "env.id=gymnasium:FrozenLake-v1",
            'env.kwargs={desc=["SF", "HG"], is_slippery=false}',
            f"time.lam={lam}",
            "env.num_envs=16",
            "learner.rollout_steps=16",
            "eval.episodes=0",
            "learner.value_weight=1",
            "learner.entropy_weight=0",
        )
        values.append(jaxgae.train(config).policy().value([0, 1]).tolist())
        assert values[-1] == pytest.approx([0.99, 1.0], abs=0.05)
    for first, second in itertools.combinations(values, 2):
        assert first == pytest.approx(second, abs=0.05)


def test_filler_rows_count_for_nothing():
    env = gymnasium.make_vec("CartPole-v1", 4, max_episode_steps=1)
    result = jaxgae.train(bare("total_steps=512", "eval.max_steps=1"), env=env)
    last = result.metrics[-1]
    assert [last[name] for name in ("reward", "return", "episode_steps")] == [1, 1, 1]
    assert last["time"] == last["step"] / 2
    assert (result.summary["eval"]["return"], result.summary["eval"]["decisions"]) == ([1], [16])


class StrictTaxi(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(
            gymnasium.make(max(filter(lambda name: "Taxi" in name, gymnasium.registry)))
        )

    def step(self, action):
        assert self.unwrapped.action_mask(self.unwrapped.s)[action]
        return super().step(action)


def test_taxi_never_takes_a_masked_action_and_callbacks_can_stop_the_run():
    config = bare("num_seeds=2", "eval.episodes=4", "learner.warmup_steps=8")
    result = jaxgae.train(
        config,
        env=StrictTaxi,
        callbacks=[lambda report: report.steps, lambda report: report.steps >= 1024],
    )
    assert result.summary["steps"] == 1024
    # A forbidden pick-up or drop-off would cost 10.
    assert min(row["reward"] for row in result.metrics) >= -1
    assert result.metrics[-1]["entropy"] != result.metrics[-2]["entropy"]


class Unruly(Scripted):
    def step(self, action):
        _, *rest = super().step(action)
        return np.random.default_rng().uniform(4, 5, 1), *rest


@pytest.mark.parametrize(
    ("arguments", "exit_code", "phrases"),
    [
        (["JobSelection"], 0, ["0 terminations", "no problems found"]),
        (["python:tests.scripted:Scripted"], 0, ["durations: 1 to 2.7", "action masks: yes"]),
        (
            ["python:tests.scripted:Scripted", "env.kwargs.failure=negative"],
            1,
            ["step 5 gave a duration"],
        ),
        (["python:tests.scripted:Scripted", "env.kwargs.failure=exits"], 1, ["sys.exit(0)"]),
        ([f"python:{__name__}:Unruly"], 1, ["lies outside its space", "runs will not repeat"]),
        (["TwoState", "time.lam_per=time"], 0, ['time.lam_per = "decision"', "1 warning(s)"]),
    ],
    ids=["JAX", "Gymnasium", "bad duration", "exits", "unruly", "time unit"],
)
def test_check_says_what_is_wrong(arguments, exit_code, phrases):
    outcome = CliRunner().invoke(app, ["check", *arguments, "env.num_envs=1", "network.hidden=[]"])
    assert outcome.exit_code == exit_code, outcome.output
    assert all(phrase in outcome.output for phrase in phrases), outcome.output
