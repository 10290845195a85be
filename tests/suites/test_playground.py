import numpy as np
import pytest
from brax.envs.wrappers import training
from mujoco_playground import registry, wrapper

import jaxgae
from jaxgae.adapters.suites import brax
from jaxgae.adapters.suites.registry import adapted
from tests.suites import physics
from tests.suites.physics import driven, driver_of, random_actions

TASK = "PendulumSwingup"


def load(**overrides):
    return registry.load(TASK, config_overrides={"impl": "jax", **overrides})


@pytest.fixture(scope="module")
def pendulum():
    driver = driver_of(wrapper.wrap_for_brax_training(load(), episode_length=4))
    actions = random_actions(driver, 24)
    return driver, actions, *driven(driver, actions)


def test_transitions_are_those_of_the_bare_environment(pendulum):
    _, actions, states, steps, _ = pendulum
    physics.assert_bare_steps(load(), states, actions, steps)


def test_a_time_limit_is_a_truncation_with_the_final_observation(pendulum):
    *_, steps, seen = pendulum
    np.testing.assert_array_equal(steps.truncated[:, 0], np.arange(24) % 4 == 3)
    assert not steps.terminated.any()
    assert (steps.observation[3::4] != seen.observation[3::4]).all()


def test_episodes_of_one_environment_start_differently(pendulum):
    assert len(np.unique(pendulum[-1].observation[3::4, 0], axis=0)) > 3


def test_it_draws_or_says_why_not(pendulum):
    physics.assert_draws_or_says_why_not(pendulum[0], pendulum[2])


def test_the_tasks_config_gives_the_limit_unless_a_wrapper_does():
    env = brax.make_playground(TASK, episode_length=12, action_repeat=3)
    assert brax.adapt(env).max_episode_steps == 4
    assert adapted(training.VmapWrapper(env)).max_episode_steps == 4
    assert brax.adapt(wrapper.wrap_for_brax_training(env, 10, 2)).max_episode_steps == 5


def test_nested_settings_take_tables_and_dotted_names():
    kwargs = {"vision_config": {"nworld": 2}, "vision_config.use_shadows": True}
    nested = brax.make_playground("CartpoleBalance", **kwargs)._config.vision_config
    assert (nested.nworld, nested.use_shadows, nested.cam_res) == (2, True, (64, 64))


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("CartpoleBalanse", {}, "did you mean CartpoleBalance"),
        (TASK, {"episode_lenght": 5}, "did you mean episode_length"),
        (TASK, {"episode_length": "long"}, "env.kwargs: .*episode_length"),
        (TASK, {"impl": "warp"}, 'impl="warp" is not supported'),
        ("CartpoleBalance", {"vision": True}, "vision tasks are not supported"),
    ],
)
def test_bad_settings_are_explained(name, kwargs, message):
    with pytest.raises(jaxgae.ConfigError, match=message):
        driver_of(f"playground:{name}", kwargs=kwargs)


def test_domain_randomization_is_refused():
    env = wrapper.wrap_for_brax_training(load(), randomization_fn=lambda model: (model, None))
    with pytest.raises(jaxgae.ConfigError, match="randomization_fn"):
        driver_of(env)


def test_sweep():
    physics.assert_sweeps(f"playground:{TASK}")


def test_the_shipped_config_trains_and_resumes(tmp_path):
    physics.assert_trains_and_resumes(
        "experiments/configs/playground_swingup.toml", "reward/upright", tmp_path
    )
