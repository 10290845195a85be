import jax
import numpy as np
import pytest

from jaxgae.api.environments import make_driver
from tests.toys import settings

gymnax = pytest.importorskip("gymnax")


@pytest.mark.slow
def test_a_truncation_keeps_the_final_observation():
    config = settings("env.id=gymnax:Pendulum-v1", "env.kwargs.max_steps_in_episode=1")
    envs = make_driver(config.env, None)
    keys = jax.random.split(jax.random.key(0), (3, 4))
    state, _ = envs.reset(keys[0, 0])
    torque = np.ones((4, 1), np.float32)
    _, timestep, seen = envs.receive(envs.send(state, torque, envs.noise(keys[1], keys[2])))

    env, params = gymnax.make("Pendulum-v1")
    final, _, reward, *_ = jax.vmap(env.step_env, (0, 0, 0, None))(keys[1], state, torque, params)
    np.testing.assert_allclose(timestep.observation, final, atol=1e-6)
    np.testing.assert_allclose(timestep.reward, reward, rtol=1e-6)
    assert timestep.truncated.all()
    assert not timestep.terminated.any()
    assert (seen.observation != timestep.observation).all()


def test_a_longer_time_limit_replaces_gymnaxs_own():
    limits = "env.kwargs.max_steps_in_episode=2", "env.max_episode_steps=5"
    config = settings("env.id=gymnax:Pendulum-v1", *limits)
    assert make_driver(config.env, None).bare.params.max_steps_in_episode == 5
