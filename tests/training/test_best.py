"""Periodic evaluation, the best policy, and skipping the final evaluation."""

import itertools
import os
import signal

import jax
import numpy as np
import optax
import pytest

import jaxgae
from jaxgae import ConfigError
from jaxgae.evaluation.verdicts import is_better
from jaxgae.learners.metrics import Constraint, Measure
from jaxgae.reports import progress
from tests.evaluation.test_comparing import Windy
from tests.toys import Bandit, settings

SHORT = "learner.rollout_steps=32", "learner.epochs=2", "log_every=128"


def turning(learning_rate):
    """Learns for two iterations of 8 steps, and then unlearns."""
    return optax.chain(
        optax.sgd(learning_rate), optax.scale_by_schedule(lambda n: jax.numpy.where(n < 16, 9, -9))
    )


@pytest.mark.slow
def test_the_best_outlives_retention_and_a_resume(tmp_path):
    config = settings(
        *SHORT,
        "total_steps=1280",
        "eval.every=128",
        "checkpoint_every=128",
        "keep_checkpoints=1",
        "learner.learning_rate_schedule=constant",
    )
    parts = {"env": Bandit((0.0, 1.0), (1.0, 1.0), terminates=True), "optimizer": turning}
    result = jaxgae.train(config, **parts, out=tmp_path)
    good = [row["step"] for row in result.metrics if row["eval.return"] == 1]
    assert result.summary["best"]["step"] == good[-1:] != [1280]
    assert (result.summary["best"]["return"], result.summary["eval"]["return"]) == ([1], [0])

    longer = jaxgae.resume(tmp_path, **parts, total_steps=1536)
    assert {int(path.name) for path in (tmp_path / "checkpoints").iterdir()} == {good[-1], 1536}
    assert longer.summary["best"] == result.summary["best"]
    bests = [own.policy(step="best") for own in (result, longer)]
    bests += [jaxgae.load_policy(tmp_path, step=step) for step in ("best", good[-1])]
    assert len({float(policy.probabilities([1800])[1]) for policy in bests}) == 1
    assert [policy.act([1800])[0] for policy in (bests[0], jaxgae.load_policy(tmp_path))] == [1, 0]
    with pytest.raises(ConfigError, match=f"no checkpoint of step 7; its steps: {good[-1]}, 1536"):
        jaxgae.load_policy(tmp_path, step=7)


@pytest.mark.slow
def test_evaluating_leaves_a_simulators_training_alone_and_the_best_is_scored_afresh(tmp_path):
    config = settings(*SHORT, "total_steps=384")
    plain = jaxgae.train(config, env=Windy, out=tmp_path)
    watched = jaxgae.train(jaxgae.Config.load(config, "eval.every=256"), env=Windy)
    assert [row["return"] for row in watched.metrics] == [row["return"] for row in plain.metrics]
    assert [row["step"] for row in watched.metrics if "eval.return" in row] == [256, 384]
    (score,) = watched.summary["best"]["return"]
    # It has the luck of the final episodes, and not that of those on which it was chosen.
    assert abs(score - watched.summary["eval"]["return"][0]) < 2
    assert all(abs(score - row.get("eval.return", np.inf)) > 2 for row in watched.metrics)
    for find in (plain.policy, lambda step: jaxgae.load_policy(tmp_path, step=step)):
        with pytest.raises(ConfigError, match=r"set eval\.every"):
            find(step="best")


def test_keeping_a_constraint_comes_before_earning():
    def row(earned, late, rate=0):
        return {"eval.return": earned, "eval.reward_rate": rate, "eval.constraint.late": late}

    limits = [Constraint(Measure("late", "rate"), "at_most", 1)]
    ascending = row(9, 3), row(8, 2), row(1, 0.5), row(2, 1.01)
    for worse, better in itertools.pairwise(ascending):
        assert is_better(better, worse, limits, False)
        assert not is_better(worse, better, limits, False)
    assert is_better(row(1, 0, rate=2), row(5, 0, rate=1), limits, by_rate=True)


class Interrupting(Windy):
    """Presses Ctrl-C once training has ended."""

    armed = False

    def step(self, action):
        if Interrupting.armed:
            Interrupting.armed = False
            os.kill(os.getpid(), signal.SIGINT)
        return super().step(action)


@pytest.mark.slow
def test_the_final_evaluation_can_be_skipped(tmp_path):
    config = settings(*SHORT, "total_steps=128")
    skipped = jaxgae.train(jaxgae.Config.load(config, "eval.episodes=0"), env=Windy)
    with pytest.warns(UserWarning, match="final evaluation is skipped"):
        pressed = jaxgae.train(
            config,
            env=Interrupting,
            out=tmp_path,
            callbacks=[lambda report: setattr(Interrupting, "armed", True)],
        )
    for result in (skipped, pressed):
        assert (result.steps, result.summary["eval"]["return"]) == (128, [None])
    assert (tmp_path / "summary.json").exists()


def test_only_a_long_evaluation_shows_progress(monkeypatch, capsys):
    def shown():
        jaxgae.evaluate(lambda seen, mask: 0, settings(), env=Windy, progress=True)
        return capsys.readouterr().err.split()

    monkeypatch.setattr(progress, "_SECONDS_UNANNOUNCED", np.inf)
    assert shown() == []
    monkeypatch.setattr(progress, "_SECONDS_UNANNOUNCED", -1)
    assert shown()[::2] == ["25%", "50%", "75%", "100%"]
