import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax import envs
from brax.envs.wrappers import training
from brax.io import mjcf

import jaxgae
from jaxgae.adapters.suites.registry import adapted
from tests.suites import physics
from tests.suites.physics import command, driven, driver_of, random_actions


class Doubled(envs.Wrapper):
    def step(self, state, action):
        state = self.env.step(state, action)
        return state.replace(reward=2 * state.reward)


class Ending(envs.Env):
    """Ends on its first step, with `value` as its observation, reward and metric."""

    observation_size, action_size, backend = 1, 1, "none"

    def __init__(self, value=1.0, done=1.0):
        self.value, self.done = jnp.float32(value), jnp.float32(done)

    def reset(self, rng):
        zero = jnp.zeros(())
        return envs.State(None, jnp.full(1, 7.0), zero, zero, {"height": zero})

    def step(self, state, action):
        state.metrics.update(height=self.value)
        return state.replace(obs=self.value[None], reward=self.value, done=self.done)


def first_step(env):
    ours, key = adapted(env), jax.random.key(0)
    return ours.step(key, ours.reset(key)[0], jnp.zeros(1))[1]


@pytest.fixture(scope="module")
def pendulum():
    """Random pushes topple it in some episodes, and the limit ends others."""
    driver = driver_of(envs.create("inverted_pendulum", episode_length=5, batch_size=3))
    actions = random_actions(driver, 30)
    return driver, actions, *driven(driver, actions)


def test_transitions_are_those_of_the_bare_environment(pendulum):
    _, actions, states, steps, _ = pendulum
    bare = envs.get_environment("inverted_pendulum")
    physics.assert_bare_steps(bare, states, actions, steps)
    assert steps.terminated.any()


def test_a_time_limit_is_a_truncation_with_the_final_observation(pendulum):
    _, _, states, steps, seen = pendulum
    np.testing.assert_array_equal(steps.truncated, states.steps == 4)
    cut = steps.truncated & ~steps.terminated
    assert cut.any()
    assert (steps.observation[cut] != seen.observation[cut]).all()


def test_episodes_of_one_environment_start_differently(pendulum):
    *_, steps, seen = pendulum
    starts = seen.observation[(steps.terminated | steps.truncated)[:, 0], 0]
    assert len(np.unique(starts, axis=0)) > len(starts) / 2 >= 3


def test_it_draws_or_says_why_not(pendulum):
    physics.assert_draws_or_says_why_not(pendulum[0], pendulum[2])


def test_length_and_repeat_mean_what_they_do_in_brax():
    theirs = training.EpisodeWrapper(Doubled(envs.get_environment("fast")), 10, 3)
    driver = driver_of(training.AutoResetWrapper(theirs))
    _, steps, _ = driven(driver, np.ones((4, 2, 1), np.float32))
    state, step = theirs.reset(jax.random.PRNGKey(0)), jax.jit(theirs.step)
    for row in range(4):
        state = step(state, jnp.ones(1))
        np.testing.assert_allclose(steps.reward[row], state.reward, rtol=1e-6)
        np.testing.assert_allclose(steps.observation[row, 0], state.obs, rtol=1e-6)
        assert steps.truncated[row, 0] == state.info["truncation"] == (row == 3)


def test_the_limit_is_that_of_create_unless_another_is_given():
    def limit(env, **section):
        return driver_of(env, **section).spec.max_episode_steps

    assert limit("brax:fast") == limit(envs.get_environment("fast")) == 1000
    assert limit("brax:fast", kwargs={"episode_length": 20, "action_repeat": 2}) == 10
    assert limit("brax:fast", max_episode_steps=2000) == 2000
    assert limit(training.EvalWrapper(training.wrap(envs.get_environment("fast"), 30))) == 30
    assert limit(envs.create("fast", episode_length=None)) is None


def test_metrics_become_info():
    assert first_step(Ending(3)).info == {"height": 3}


def test_figures_count_every_repeat():
    env = training.EpisodeWrapper(Ending(3), 8, 4)
    config = {"env": {"report": {"height": "sum"}}, "eval": {"episodes": 2}}
    score = jaxgae.evaluate(lambda seen, mask: [0.0], config, env=env)
    assert (score.mean_return, score.info) == (12, {"height": 12})


def test_nan_is_mended_only_where_the_task_ends_the_episode_for_it():
    step = first_step(Ending(np.nan))
    assert (step.observation, step.reward, step.info) == (7, 0, {"height": 0})
    assert np.isnan(first_step(Ending(np.nan, done=0)).reward)


def test_the_actor_does_not_need_the_privileged_state():
    env = envs.create("fast", 3, asymmetric_obs=True, obs_mode="dict_state")
    policy = jaxgae.train(physics.TINY, env=env, progress=False).policy()
    assert policy.act({"state": np.zeros(2, np.float32)})[0].shape == (1,)


def test_a_wrapper_that_is_a_gymnasium_env_goes_that_way():
    class Gym(envs.Wrapper, gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return 0, {}

    driver = driver_of(Gym(envs.get_environment("fast")), num_envs=1)
    assert not driver.compiled
    driver.close()


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda env: Doubled(training.wrap(env)), "Doubled would be lost"),
        (type("Own", (training.AutoResetWrapper,), {}), "Own would be lost"),
        (lambda env: training.wrap(training.EpisodeWrapper(env, 5, 1)), "two EpisodeWrappers"),
        (lambda env: training.wrap(env, randomization_fn=lambda _: (0, 0)), "randomization_fn"),
    ],
)
def test_wrappers_that_cannot_be_honoured_are_refused(wrap, message):
    env = Ending()
    env.sys = None
    with pytest.raises(jaxgae.ConfigError, match=message):
        driver_of(wrap(env))


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("hoper", {}, "did you mean hopper"),
        ("reacher", {"backend": "sprung"}, "did you mean spring"),
        ("reacher", {"speed": 2}, "env.kwargs: .*speed"),
        ("swimmer", {"backend": "spring"}, "cannot make swimmer: Unsupported backend"),
        ("swimmer", {}, "does not work with JAX .* playground:SwimmerSwimmer6"),
        ("fast", {"action_repeat": 0}, "action_repeat must be a whole number"),
    ],
)
def test_bad_settings_are_explained(name, kwargs, message):
    with pytest.raises(jaxgae.ConfigError, match=message):
        driver_of(f"brax:{name}", kwargs=kwargs)


def test_brax_still_checks_its_models():
    env, validate = envs.get_environment("inverted_pendulum"), mjcf.validate_model
    env.sys.mj_model.opt.impratio = 2
    with pytest.raises(NotImplementedError, match="impratio"):
        adapted(env)
    assert mjcf.validate_model is validate


def test_a_backend_that_the_installed_mujoco_breaks_is_explained(monkeypatch):
    env = envs.get_environment("inverted_pendulum")
    monkeypatch.setattr(mjcf, "validate_model", lambda model: model.removed_field)
    with pytest.raises(jaxgae.ConfigError, match=r"does not work with mujoco .*removed_field"):
        adapted(env)


def test_check_and_sweep():
    output = command("check", "brax:fast", "env.kwargs.episode_length=10", "env.num_envs=4")
    assert "0 terminations, 400 truncations" in output
    physics.assert_sweeps("brax:fast")


def test_the_shipped_config_trains_and_resumes(tmp_path):
    physics.assert_trains_and_resumes(
        "experiments/configs/brax_reacher.toml", "reward_dist", tmp_path
    )
