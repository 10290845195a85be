"""What the tests of brax and Playground share."""

import json

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxgae
from jaxgae.api.environments import make_driver
from jaxgae.cli import app

TINY = {
    "total_steps": 16,
    "max_devices": 1,
    # With the discount, lambda and the entropy weight given, no survey is compiled.
    "time": {"gamma": 0.99, "lam": 0.9},
    "learner": {"rollout_steps": 4, "epochs": 1, "minibatches": 1, "entropy_weight": 0.01},
    "network": {"hidden": [8]},
    "eval": {"episodes": 2},
}


def command(*arguments):
    outcome = CliRunner().invoke(app, list(map(str, arguments)))
    assert outcome.exit_code == 0, (outcome.output, outcome.exception)
    return outcome.output


def driver_of(env, **section):
    return make_driver(jaxgae.Config(env={"num_envs": 2, **section}).env, env)


def driven(driver, actions):
    """Take `actions` [T, N, ...] as a rollout does. Return the states before, steps and starts."""

    def run(key):
        keys = jax.random.split(key, (2, *actions.shape[:2]))
        own = driver.with_pool(driver.draw_pool(jax.random.fold_in(key, 1)))

        def step(state, inputs):
            action, step_keys, reset_keys = inputs
            after, *seen = own.receive(own.send(state, action, own.noise(step_keys, reset_keys)))
            return after, (state, *seen)

        return jax.lax.scan(step, own.reset(jax.random.fold_in(key, 2))[0], (actions, *keys))[1]

    return jax.jit(run)(jax.random.key(0))


def random_actions(driver, steps):
    shape = steps, driver.num_envs, *driver.spec.action_space.shape
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def assert_bare_steps(bare, states, actions, steps):
    """Every row, an episode's last too, is what the library makes of that state and action."""
    due = jax.jit(jax.vmap(jax.vmap(bare.step)))(states.inner, actions)
    assert steps.info.keys() == due.metrics.keys()
    pairs = (steps.observation, steps.reward, steps.info), (due.obs, due.reward, due.metrics)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5), *pairs)
    np.testing.assert_array_equal(steps.terminated, due.done > 0)


def assert_sweeps(env_id):
    config = {**TINY, "env": {"id": env_id, "kwargs": {"episode_length": 3}}}
    ranked = jaxgae.sweep(config, {"time.lam": [0.5, 1]}, progress=False)
    assert [np.isfinite(row["mean"]) for row in ranked.table] == [True, True]


def assert_trains_and_resumes(config, metric, folder):
    short = "env.num_envs=4", "eval.episodes=0", "env.max_episode_steps=5", "max_devices=1"
    report = f'env.report={{"{metric}" = "mean"}}'
    command("train", config, "total_steps=1", *short, report, "--out", folder)
    first = json.loads((folder / "metrics.jsonl").read_text())
    command("resume", folder, f"total_steps={2 * first['step']}")
    rows = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    assert [row["step"] for row in rows] == [first["step"], 2 * first["step"]]
    assert all(row["gradient_norm"] > 0 for row in rows)
    assert all(abs(row[f"info.{metric}"]) > 0 for row in rows)


def assert_draws_or_says_why_not(driver, states):
    """Which of the two depends on the machine's OpenGL, and on MUJOCO_GL."""
    import mujoco

    state = jax.tree.map(lambda leaf: leaf[0], states)
    try:
        mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>")).close()
    except Exception:
        with pytest.raises(jaxgae.ConfigError, match="MUJOCO_GL=egl"):
            driver.render(state)
    else:
        frame = driver.render(state)
        assert (frame.shape, frame.dtype) == ((240, 320, 3), np.uint8)
        assert frame.std() > 0
