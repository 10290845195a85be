"""Each recipe against an answer that is known."""

import ast
import inspect
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxgae
from experiments.recipes import (
    curriculum,
    dqn,
    duration_head,
    memory_core,
    muon,
    population,
    randomised,
    subsidy,
    surrogate,
)
from jaxgae.cli import app
from tests.folders import assert_same_run

pytestmark = pytest.mark.slow

OPTIMUM = jaxgae.exact.solve(jaxgae.envs.JobSelection().tables(), discount_rate=0.02)
BEST = OPTIMUM.policy.tolist()
# As many iterations as the shipped config has, of a quarter of its size.
SMALLER = "env.num_envs=16", "total_steps=131072", "max_devices=1"
Q_LAMBDA = (
    "learner.id=python:experiments.recipes.q_lambda:QLambda",
    "eval.max_steps=100",
    "learner.kwargs.epsilon=0.3",
)


@pytest.mark.parametrize("path", sorted(Path(inspect.getfile(muon)).parent.glob("*.py")))
def test_a_recipe_uses_only_public_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        assert not getattr(node, "module", "").startswith("jaxgae")
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")
            assert getattr(node.value, "id", "") != "jaxgae" or node.attr in jaxgae.__all__


def test_muon():
    assert muon.main() == BEST


def test_the_quadratic_surrogate():
    slope = jax.grad(surrogate.quadratic_surrogate)
    assert_allclose([slope(1.2, 3.0, 0.2), slope(0.8, -3.0, 0.2)], 0, atol=1e-5)
    assert surrogate.main() == BEST


def test_the_duration_head():
    # The wait for an offer is 1, after work of 1, 10 or 40.
    assert_allclose(duration_head.main(), [[1, 2], [1, 11], [1, 41]], rtol=0.1)


@pytest.mark.usefixtures("unplotted")
def test_the_memory_core(tmp_path):
    assert memory_core.main(tmp_path) == 1
    policy = jaxgae.load_policy(tmp_path, model=memory_core.GatedAverage())
    program, memory, packed = policy.export(), None, np.zeros((2, 18), np.float32)
    for observation in ([0, 1], [2, 2], [2, 2], [2, 2]):
        action, memory = policy.act(observation, memory)
        exported, packed = program.call(np.int32(observation), memory=packed)
    assert action.tolist() == exported.tolist() == [0, 1]


def test_the_curriculum():
    length, metrics = curriculum.main()
    assert (length, metrics["return"]) == (40, 1)
    assert metrics["episode_steps"] == pytest.approx(40, rel=0.05)
    # A random walk covers 40 in 50 steps less than once in 100,000 episodes.
    assert curriculum.main(first_length=40)[1]["return"] == 0


def test_the_population():
    assert min(population.main()) > 0.95 * 4 / 3


@pytest.mark.parametrize("objective", ["discounted", "average"])
def test_q_lambda_reaches_the_optimum(objective, tmp_path):
    arguments = (
        "train",
        "job_selection",
        *Q_LAMBDA,
        *SMALLER,
        f"time.objective={objective}",
        "time.discount_rate=0.02",
        "--out",
    )
    outcome = CliRunner().invoke(app, [*arguments, str(tmp_path)])
    assert outcome.exit_code == 0, outcome.output
    policy = jaxgae.load_policy(tmp_path)
    assert policy.act([0, 1, 2])[0].tolist() == BEST
    if objective == "discounted":
        assert_allclose(policy.value([0, 1, 2]), OPTIMUM.values, rtol=0.05)


@pytest.mark.usefixtures("unplotted")
def test_q_lambda_resumes_bit_for_bit(tmp_path):
    config = jaxgae.Config.load(
        "job_selection", *Q_LAMBDA, *SMALLER, "total_steps=16384", "learner.kwargs.epsilon=1.0"
    )
    whole = jaxgae.train(config, out=tmp_path / "whole").run_dir
    stopped = jaxgae.train(config, out=tmp_path / "run", callbacks=[lambda report: True]).run_dir
    assert CliRunner().invoke(app, ["resume", str(stopped)]).exit_code == 0
    assert_same_run(stopped, whole)


@pytest.mark.parametrize("objective", ["discounted", "average"])
def test_double_dqn_reaches_the_optimum_and_its_values(objective):
    time = {"objective": objective, "discount_rate": 0.02}
    config = jaxgae.Config.load("job_selection", *SMALLER, "eval.episodes=0", {"time": time})
    policy = jaxgae.train(config, learner=dqn.DoubleDQN).policy()
    assert policy.act([0, 1, 2])[0].tolist() == BEST
    values = policy.value([0, 1, 2])
    if objective == "discounted":
        assert_allclose(values, OPTIMUM.values, rtol=0.02)
    else:  # A short job pays 4, and takes 1 at the best rate of 4 / 3.
        assert_allclose(values[0] - values[1:], 4 - 4 / 3, rtol=0.1)


@pytest.mark.parametrize("objective", ["discounted", "average"])
def test_a_transforms_own_advantages_count_time(objective):
    pay = jaxgae.envs.JobSelection().pay + np.array([0, subsidy.SUBSIDY, 0])
    tables = jaxgae.envs.JobSelection(pay=pay).tables()
    rate = {"discount_rate": 0.005} if objective == "discounted" else {"objective": objective}
    best = jaxgae.exact.solve(tables, **rate).policy.tolist()
    assert best == [1, 1, 0]
    assert (
        subsidy.main(
            f"time.objective={objective}", "time.discount_rate=0.005", "learner.restarts=false"
        )
        == best
    )


def test_parameters_drawn_for_each_episode():
    tables = (
        jaxgae.envs.JobSelection(offer_rate=rate).tables()
        for rate in (randomised.SLOWEST, randomised.FASTEST)
    )
    best = [jaxgae.exact.solve(each, discount_rate=0.005).policy.tolist() for each in tables]
    assert randomised.main() == best == [[1, 1, 1], [1, 0, 0]]
