import jax
import numpy as np
import pytest
from craftax.craftax_env import make_craftax_env_from_name

import jaxgae
from jaxgae.adapters.suites.registry import adapted
from tests.suites import using

NAME = "Craftax-Classic-Symbolic-v1"
KEY = jax.random.key(0)


def test_transitions_are_the_bare_ones_and_only_death_is_a_termination():
    bare = make_craftax_env_from_name(NAME, auto_reset=False)
    params = bare.default_params.replace(max_timesteps=3)
    env = adapted((make_craftax_env_from_name(NAME, auto_reset=True), params))
    step, (state, _) = jax.jit(env.step), jax.jit(env.reset)(KEY)
    for count, key in enumerate(jax.random.split(KEY, 3), 1):
        observation, _, reward, done, _ = bare.step(key, before := state, count, params)
        state, ours = step(key, state, count)
        np.testing.assert_allclose(ours.observation, observation, atol=1e-6)
        assert (ours.reward, ours.terminated, ours.truncated) == (reward, False, done)
    assert done
    _, dying = step(key, before.replace(player_health=0 * before.player_health), 0)
    assert (dying.terminated, dying.truncated) == (True, False)


def test_episodes_restart_in_other_worlds():
    rows = using.random_rows(4, f"env.id=craftax:{NAME}", "env.kwargs.max_timesteps=1")
    assert rows.timestep.truncated.all()
    assert len(np.unique(rows.context.observation[0], axis=0)) == 4
    assert len(np.unique(rows.context.observation[1:].reshape(12, -1), axis=0)) > 4


def test_the_config_trains_and_resumes(tmp_path):
    config = "experiments/configs/craftax_classic.toml"
    using.assert_trains_and_resumes(config, tmp_path, "eval.episodes=0", "env.reset_pool=2")


@pytest.mark.parametrize(
    ("setting", "message"),
    [("day_lenght=1", "did you mean day_length"), ("day_length=long", "must be a number")],
)
def test_a_mistaken_parameter_is_named(setting, message):
    with pytest.raises(jaxgae.ConfigError, match=message):
        using.random_rows(1, f"env.id=craftax:{NAME}", f"env.kwargs.{setting}")
