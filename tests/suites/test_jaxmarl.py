import functools
import importlib
import io
import json
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import jaxmarl
import numpy as np
import pytest
from jaxmarl.environments import MultiAgentEnv, State, spaces
from jaxmarl.environments.mabrax import mabrax_env
from jaxmarl.environments.smax import map_name_to_scenario
from jaxmarl.wrappers.baselines import JaxMARLWrapper, MPELogWrapper
from PIL import Image
from typer.testing import CliRunner

import jaxgae
from jaxgae.adapters.suites import registry
from jaxgae.api.environments import make_driver
from jaxgae.cli import app
from tests.folders import assert_same_run

CONFIGS = Path(__file__).parents[2] / "experiments/configs"
SPREAD = "MPE_simple_spread_v3"
KEY = jax.random.key(0)
SMALL = {
    "total_steps": 64,
    "max_devices": 1,
    "env": {"id": f"jaxmarl:{SPREAD}", "num_envs": 2},
    "time": {"gamma": 0.99, "lam": 0.9},
    "learner": {"rollout_steps": 32, "epochs": 1, "minibatches": 1, "entropy_weight": 0.01},
    "network": {"hidden": [8]},
    "eval": {"episodes": 2},
}
STOP = 4


def named(name, **kwargs):
    return registry.adapted(registry.make("jaxmarl", name, **kwargs))


def side_by_side(bare, count, choose=None):
    """Return our steps [count, ...], and what the bare environment gave for the same actions."""
    env = registry.adapted(bare)

    def step(states, key):
        actions = {
            name: choose(place) if choose else bare.action_space(name).sample(key)
            for place, name in enumerate(bare.agents)
        }
        ours, timestep = env.step(key, states[0], actions)
        seen, theirs, *rest = bare.step_env(key, states[1], actions)
        return (ours, theirs), (timestep, (seen, theirs, *rest))

    starts = env.reset(KEY)[0], bare.reset(KEY)[1]
    return jax.device_get(jax.lax.scan(step, starts, jax.random.split(KEY, count))[1])


def stacked(values, names):
    return np.stack([values[name] for name in names], -1)


@functools.cache
def battle():
    return jaxmarl.make("HeuristicEnemySMAX", scenario=map_name_to_scenario("3m"), max_steps=40)


@functools.cache
def battle_step():
    return jax.jit(registry.adapted(battle()).step)


def battle_from(health, step=0):
    """Return one step in which the allies stand still, far from the enemy."""
    env, health = registry.adapted(battle()), jnp.array(health, jnp.float32)
    state = env.reset(KEY)[0]
    units = state.inner.state.replace(
        unit_health=health, unit_alive=health > 0, step=jnp.array(step)
    )
    state = state.replace(inner=state.inner.replace(state=units))
    return battle_step()(KEY, state, dict.fromkeys(battle().agents, STOP))[1]


@pytest.mark.parametrize("name", [SPREAD, "MPE_simple_speaker_listener_v4"])
def test_particles_move_and_are_paid_as_in_the_bare_environment(name):
    bare = jaxmarl.make(name)
    ours, (seen, _, rewards, dones, _) = side_by_side(bare, 26)
    chex.assert_trees_all_close(ours.observation, seen, atol=1e-6)
    rewards = stacked(rewards, bare.agents)
    np.testing.assert_allclose(ours.reward + ours.group_reward[:, None], rewards, atol=1e-5)
    np.testing.assert_allclose(ours.group_reward + ours.reward.sum(-1), rewards.mean(-1), atol=1e-5)
    assert ours.truncated.tolist() == dones["__all__"].tolist() == [False] * 25 + [True]
    assert ours.present.all()
    assert not ours.terminated.any()


def test_a_battle_is_the_bare_one_and_its_reward_counts_once():
    # They shoot whoever comes into range first, and lose.
    bare, names = battle(), battle().agents
    ours, (seen, states, rewards, dones, _) = side_by_side(bare, 40, lambda place: 5 + place)
    masks = jax.vmap(bare.get_avail_actions)(states)
    for name in names:
        expected = {"observation": seen[name], "world_state": seen["world_state"]}
        chex.assert_trees_all_close(ours.observation[name], expected, atol=1e-5)
        np.testing.assert_array_equal(ours.action_mask[name], masks[name])
    assert ours.group_reward.sum() > 0
    np.testing.assert_array_equal(ours.group_reward, rewards[names[0]])
    assert not ours.reward.any()
    np.testing.assert_array_equal(ours.present, states.state.unit_alive[:, :3])
    assert (ours.present.any(-1) & ~ours.present.all(-1)).any()
    np.testing.assert_array_equal(ours.terminated, dones["__all__"])


@pytest.mark.parametrize(
    ("health", "step", "terminated", "truncated", "won"),
    [
        ([9, 0, 9, 9, 9, 9], 39, False, False, False),
        ([9, 0, 9, 9, 9, 9], 40, False, True, False),
        ([9, 0, 9, 0, 0, 0], 40, True, False, True),
        ([0, 0, 0, 9, 9, 9], 40, True, False, False),
        ([0, 0, 0, 0, 0, 0], 3, True, False, False),
    ],
)
def test_how_a_battle_ends(health, step, terminated, truncated, won):
    ours = battle_from(health, step)
    assert (ours.terminated, ours.truncated, ours.info["won"]) == (terminated, truncated, won)
    assert ours.present.tolist() == [own > 0 for own in health[:3]]
    assert ours.group_reward == won


def test_the_driver_keeps_the_final_observation_and_starts_each_episode_elsewhere():
    bare = jaxmarl.make(SPREAD, max_steps=0)
    driver = make_driver(jaxgae.Config.load(SMALL).env, MPELogWrapper(bare))

    @jax.jit
    def one_step(key):
        state, start = driver.reset(key)
        keys = jax.random.split(jax.random.key(1), (2, 2))
        actions = jnp.full((2, 3), 2)
        _, step, following = driver.receive(driver.send(state, actions, driver.noise(*keys)))
        by_name = dict(zip(bare.agents, actions.T, strict=True))
        return start, step, following, jax.vmap(bare.step_env)(keys[0], state.inner, by_name)[0]

    start, step, following, seen = one_step(KEY)
    assert step.truncated.all()
    assert not step.terminated.any()
    np.testing.assert_allclose(step.observation[:, 1], seen["agent_1"], atol=1e-6)
    places = np.concatenate([start.observation, following.observation])[..., 2]
    assert len(np.unique(places)) == 12
    assert not following.observation[..., :2].any()


def test_a_robot_that_crashes_leaves_and_one_that_runs_out_of_time_does_not():
    env = named("jaxnav", max_steps=1, evaporating=True)
    state = env.reset(KEY)[0]
    in_the_wall = state.inner.replace(pos=state.inner.pos.at[0].set(0.5))
    actions = dict.fromkeys(env.action_spaces, jnp.zeros(2))
    _, step = jax.jit(env.step)(KEY, state.replace(inner=in_the_wall), actions)
    assert (step.terminated, step.truncated) == (False, True)
    assert step.present.tolist() == [False, True]
    assert step.group_reward == 0
    assert step.reward[0] < step.reward[1]


def test_the_riddles_deadline_is_one_of_its_rules():
    ours, _ = side_by_side(jaxmarl.make("switch_riddle"), 6, lambda place: 0)
    assert ours.terminated.tolist() == [False] * 5 + [True]
    assert not ours.truncated.any()


class Queue(MultiAgentEnv):
    """A user's own, in which a member is done once it has chosen 1."""

    max_steps = 3

    def __init__(self, members=2):
        super().__init__(members)
        self.observation_spaces = dict.fromkeys(self.agents, spaces.Box(0, 9, (1,)))
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(2))

    def reset(self, key):
        return dict.fromkeys(self.agents, jnp.zeros(1)), State(jnp.array(False), jnp.array(0))

    def step_env(self, key, state, actions):
        late = state.step + 1 >= self.max_steps
        dones = {name: late | (action == 1) for name, action in actions.items()}
        dones["__all__"] = dones["agent_0"] & dones["agent_1"]
        state = State(dones["__all__"], state.step + 1)
        return self.reset(key)[0], state, dict.fromkeys(self.agents, 1.0), dones, {}


def test_a_users_own_environment():
    ours, _ = side_by_side(Queue(), 3, lambda place: place)
    assert ours.truncated.tolist() == [False, False, True]
    assert ours.present.tolist() == [[True, False]] * 3
    assert side_by_side(Queue(), 1, lambda place: 1)[0].terminated.all()


def test_a_reward_counts_once_where_those_who_have_left_are_not_paid():
    class Unpaid(Queue):
        def step_env(self, key, state, actions):
            seen, after, rewards, *rest = super().step_env(key, state, actions)
            return seen, after, rewards | {"agent_0": 1.0 * (state.step == 0)}, *rest

    ours, _ = side_by_side(Unpaid(3), 2, lambda place: int(place == 0))
    assert ours.present.tolist() == [[False, True, True]] * 2
    assert ours.group_reward.tolist() == [1, 1]
    assert not ours.reward[:, 1:].any()


def test_its_import_prints_nothing_and_leaves_a_notebook_its_streams(monkeypatch, capfd):
    def importing(*_):
        importlib.reload(mabrax_env)
        importlib.reload(jaxmarl.environments)

    monkeypatch.setattr(registry, "require", importing)
    monkeypatch.setattr(sys, "stderr", own := io.StringIO())
    registry.make("jaxmarl", "switch_riddle")
    assert sys.stderr is own
    assert not capfd.readouterr().out


def test_who_shares_a_policy():
    assert named(SPREAD).member_roles is None
    assert set(named("SMAX", scenario="3m").member_roles.values()) == {"ally", "enemy"}
    assert list(named("MPE_simple_facmac_3a_v1").action_spaces) == [
        f"adversary_{index}" for index in range(3)
    ]


@pytest.mark.parametrize(
    ("name", "kwargs", "masked"),
    [
        ("MPE_simple_facmac_3a_v1", {}, False),
        ("MPE_simple_world_comm_v3", {}, False),
        ("coin_game", {}, False),
        ("hanabi", {}, True),
        ("overcooked", {"layout": "asymm_advantages"}, False),
        ("overcooked_v2", {}, False),
    ],
)
def test_each_family_fits_its_spaces(name, kwargs, masked):
    section = jaxgae.Config(env={"id": f"jaxmarl:{name}", "kwargs": kwargs}).env
    assert make_driver(section, None).spec.masked == masked


def test_the_coin_game_ends_for_good_since_it_shows_a_new_board():
    steps, _ = side_by_side(jaxmarl.make("coin_game", num_inner_steps=2, num_outer_steps=1), 2)
    assert (steps.terminated.tolist(), steps.truncated.any()) == ([False, True], False)


def test_a_longer_time_limit_is_refused():
    with pytest.raises(jaxgae.ConfigError, match=r"env\.kwargs\.max_steps"):
        registry.adapted(jaxmarl.make(SPREAD), 100)


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("MPE_simple_spread", {}, f"did you mean {SPREAD}"),
        ("HeuristicEnemySMAX", {"scenario": "2s3y"}, "did you mean 2s3z"),
        ("HeuristicEnemySMAX", {"colour": 1}, "env.kwargs.*colour"),
        (SPREAD, {"local_ratio": 2}, "between 0.0 and 1.0"),
        ("storm_2p", {}, "not supported"),
    ],
)
def test_what_cannot_work_is_refused(name, kwargs, message):
    with pytest.raises(jaxgae.ConfigError, match=message):
        named(name, **kwargs)


def test_a_wrapper_that_would_be_skipped_is_refused():
    with pytest.raises(jaxgae.ConfigError, match="remove JaxMARLWrapper"):
        registry.adapted(JaxMARLWrapper(jaxmarl.make(SPREAD)))


def test_a_battle_is_drawn():
    env = registry.adapted(battle())
    frame = env.render(env.reset(KEY)[0])
    assert (frame == (0, 0, 255)).all(-1).any()


def test_check():
    outcome = CliRunner().invoke(app, ["check", f"jaxmarl:{SPREAD}"])
    assert "no problems found" in outcome.output
    assert "warning" not in outcome.output


def test_a_run_resumes_exactly_and_is_filmed(tmp_path):
    config = jaxgae.Config.load(SMALL, "learner.learning_rate_schedule=constant", "log_every=64")
    jaxgae.train(jaxgae.Config.load(config, "total_steps=128"), out=tmp_path / "whole")
    jaxgae.train(config, out=tmp_path / "halves")
    policy = jaxgae.resume(tmp_path / "halves", total_steps=128).policy()
    assert_same_run(tmp_path / "whole", tmp_path / "halves")
    env = jaxmarl.make(SPREAD, max_steps=3)
    jaxgae.evaluate(policy, {"eval": {"episodes": 1}}, env=env, gif=tmp_path / "film.gif")
    with Image.open(tmp_path / "film.gif") as film:
        assert film.n_frames == 4


def test_a_sweep(tmp_path):
    swept = jaxgae.sweep(SMALL, {"learner.learning_rate": [0.0, 0.1]}, out=tmp_path)
    assert len({row["mean"] for row in swept.table}) == 2


@pytest.mark.parametrize("name", ["jaxmarl_spread", "speaker_listener", "smax"])
def test_a_config_trains_through_the_command(name, tmp_path):
    short = "total_steps=1", "env.num_envs=4", "eval.episodes=2", "max_devices=1"
    arguments = ["train", str(CONFIGS / f"{name}.toml"), *short, "--out", str(tmp_path)]
    outcome = CliRunner().invoke(app, arguments)
    assert outcome.exit_code == 0, outcome.output
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["gradient_norm"] > 0
    assert json.loads((tmp_path / "summary.json").read_text())["eval"]["decisions"][0] > 0
    critic_only = jaxgae.load_policy(tmp_path)._agent.architecture.critic_only
    assert critic_only == (("world_state",) if name == "smax" else ())
