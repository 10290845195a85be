"""What a user does with an environment of any suite."""

import json

import jax
from PIL import Image
from typer.testing import CliRunner

import jaxgae
from jaxgae.api.environments import make_driver
from jaxgae.cli import app
from jaxgae.evaluation.check import random_rollouts
from jaxgae.models.agent import bare_agent

SMALL = [
    *("total_steps=32", "env.num_envs=2", "learner.rollout_steps=16", "learner.minibatches=1"),
    *("network.hidden=[8]", "eval.episodes=2", "eval.max_steps=10", "max_devices=1"),
]


def random_rows(steps, *overrides, env=None):
    driver = make_driver(jaxgae.Config.load({}, *overrides).env, env)
    return jax.device_get(random_rollouts(driver, bare_agent(driver.spec), steps)())


def command(*arguments):
    outcome = CliRunner().invoke(app, list(map(str, arguments)))
    assert outcome.exit_code == 0, outcome.output
    return outcome.output


def assert_trains_and_resumes(config, folder, *overrides):
    command("train", config, *SMALL, *overrides, "--out", folder)
    command("resume", folder, "total_steps=64")
    rows = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    assert [row["step"] for row in rows] == [32, 64]
    assert all(row["gradient_norm"] > 0 for row in rows)


def assert_films(folder):
    command("eval", folder, "--gif", folder / "episode.gif")
    with Image.open(folder / "episode.gif") as film:
        assert min(film.size) > 100
        assert film.n_frames > 1
