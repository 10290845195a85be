import functools

import chex
import jax
import jax.numpy as jnp
import pytest

import jaxgae
from jaxgae.training import resources
from jaxgae.training.placement import Placement, Shares
from jaxgae.training.runner import CompiledRunner
from tests.toys import Wage, bare, settings


class Hollow:
    """A pendulum whose state holds an empty array, as MuJoCo's states do."""

    inner = jaxgae.envs.Pendulum()
    observation_space, action_space = inner.observation_space, inner.action_space

    def reset(self, key):
        state, timestep = self.inner.reset(key)
        return (state, jnp.zeros(0)), timestep

    def step(self, key, state, action):
        following, timestep = self.inner.step(key, state[0], action)
        return (following, state[1]), timestep


@functools.cache
def learned(seeds, devices, threads=1):
    """Return the states and the log after two iterations."""
    # Unclipped, Adam's first moment is the raw gradient, so a wrong factor would show there.
    config = settings(
        "network.hidden=[]",
        "learner.restarts=false",
        "env.max_episode_steps=20",
        "time.center_rewards=true",
        "learner.epochs=1",
        "learner.max_gradient_norm=1e9",
    )
    algorithm = jaxgae.make_algorithm(config, env=Hollow())
    runner = CompiledRunner(algorithm, range(3, 3 + seeds), jax.devices()[:devices], 0, threads)
    states, metrics = runner.iterate(runner.start(), 2)
    assert len(states.iteration.devices()) == devices
    return jax.device_get(states.replace(key=None)), metrics


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [1, 4])
def test_devices_do_not_change_the_result(seeds):
    shared, alone = jax.tree.map(lambda x: x[0], (learned(seeds, 2), learned(1, 1)))
    chex.assert_trees_all_close(shared, alone, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("seeds", "num_envs", "grid"), [(1, 4, (1, 2)), (2, 4, (2, 1)), (3, 4, (1, 2)), (3, 3, (1, 1))]
)
def test_seeds_are_split_first_and_only_evenly(seeds, num_envs, grid):
    algorithm = jaxgae.make_algorithm(settings("env.id=CartPole", f"env.num_envs={num_envs}"))
    assert Placement.choose(algorithm, seeds, jax.devices()).mesh.devices.shape == grid


@pytest.mark.usefixtures("tuned")
@pytest.mark.parametrize(("env", "devices"), [("CartPole", 1), ("Acrobot", 2)])
def test_only_a_costly_environment_is_split(env, devices):
    algorithm = jaxgae.make_algorithm(settings(f"env.id={env}"))
    assert Placement.choose(algorithm, 1, jax.devices(), 1).mesh.size == devices


def test_a_small_minibatch_is_not_split():
    algorithm = jaxgae.make_algorithm(settings("env.id=CartPole", "learner.rollout_steps=128"))
    sizes = [Placement.choose(algorithm, 1, jax.devices(), rows).mesh.size for rows in (64, 65)]
    assert sizes == [2, 1]


@pytest.mark.parametrize(
    ("seeds", "threads", "shares"),
    [(16, 2, (2, 8)), (5, 2, (2, 3)), (1, 8, (1, 1)), (6, 4, (3, 2)), (101, 2, (2, 51))],
)
def test_threads_take_equal_shares_of_the_seeds(seeds, threads, shares):
    chosen = Shares.choose(seeds, threads)
    assert (chosen.threads, chosen.size) == shares


@pytest.mark.slow
def test_threads_with_an_unfilled_share_give_what_devices_give():
    threads, devices = (
        (states.params, log["value_loss"]) for states, log in (learned(3, 1, 2), learned(4, 2))
    )
    devices = jax.tree.map(lambda x: x[:3], devices)
    chex.assert_trees_all_close(threads, devices, rtol=1e-5, atol=1e-7)


@pytest.mark.slow
@pytest.mark.usefixtures("unplotted")
def test_a_resumed_run_keeps_its_threads_whatever_the_cores(monkeypatch, tmp_path):
    asked, choose = [], Shares.choose
    monkeypatch.setattr(Shares, "choose", lambda *sizes: asked.append(sizes[1]) or choose(*sizes))
    monkeypatch.setattr(resources, "cores", lambda: 3)
    sizes = "num_seeds=3", "env.num_envs=1", "total_steps=64", "eval.episodes=0"
    config = bare(*sizes).model_copy(update={"max_devices": None})
    jaxgae.train(config, env=Wage(), out=tmp_path)
    monkeypatch.setattr(resources, "cores", lambda: 1)
    jaxgae.resume(tmp_path, env=Wage(), total_steps=128)
    assert asked == [3, 3]
