"""A program written against release 0.1.0, which uses every name that its manual documents.

The expected numbers are closed forms, or the manual's own. Add to this file, but never adapt it to
a change: whatever it needs, somebody's program needs too.
"""

import functools
import json
import re
import runpy
import shutil
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import jaxgae
from jaxgae import TimeStep, envs, exact
from jaxgae.api.run_config import with_earlier_defaults

pytestmark = pytest.mark.slow

close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
equal = np.testing.assert_array_equal

# Estimators

ROWS = [1, 3, 3], [1, 2, 4], [2, 8, 6]
TIMING = {
    "durations": [2, 1, 3],
    "terminated": [False, False, False],
    "truncated": [False, True, False],
    "reward_at": "start",
    "time_axis": 0,
    "method": "scan",
    "stop_gradient": True,
}
HALVING = {"gamma": 0.5}, {"discount_rate": np.log(2)}


@pytest.mark.parametrize("discount", HALVING, ids=str)
def test_estimators(discount):
    rewards, _, next_values = ROWS
    given = {**TIMING, **discount}
    advantages, targets = estimates = jaxgae.gae(*ROWS, **given, lam=0.5, lam_per="time")
    close([advantages, estimates.advantages], [[0.8125, 5, -0.25]] * 2)
    close([targets, estimates.targets], [[1.8125, 7, 3.75]] * 2)
    close(jaxgae.lambda_returns(*ROWS, **given, lam=0.5, lam_per="decision"), [2.125, 7, 3.75])
    close(jaxgae.td_errors(*ROWS, **given), [0.5, 5, -0.25])
    close(jaxgae.discounted_returns(rewards, next_values, **given), [2.75, 7, 3.75])

    clips = {"clip_rho": 1.5, "clip_c": 1.0, "clip_pg_rho": 2.0}
    weighted = jaxgae.vtrace(*ROWS, np.log([4, 0.5, 1]), **given, **clips, lam=1, lam_per="time")
    close(weighted.advantages, [2.25, 2.5, -0.25])
    close(weighted.targets, [2.375, 4.5, 3.75])

    sums = jaxgae.discounted_cumsum([1, 2, 4], [1, 2], **discount, time_axis=0, method="auto")
    close(sums, [2.5, 3, 4])


def test_other_options_of_the_estimators():
    for reward_at, weight in (("end", 0.25), ("spread", 0.75 / np.log(4))):
        close(jaxgae.td_errors([1], [0], [0], durations=2, gamma=0.5, reward_at=reward_at), weight)

    def first_advantage(lam):
        options = {"method": "associative", "time_axis": -1, "stop_gradient": False}
        return jaxgae.gae([[1, 3]], [[1, 2]], [[2, 8]], gamma=0.5, lam=lam, **options)[0][0, 0]

    close(jax.jit(jax.value_and_grad(first_advantage))(0.5), [2.25, 2.5])


def test_other_layouts():
    close(jaxgae.shift_values([1, 2, 4], last_value=6, time_axis=0), [2, 4, 6])
    joined = jaxgae.join_episodes(
        rewards=[[1, 3], [3]],
        values=[[1, 2, 8], [4, 6]],
        durations=[[2, 1], [3]],
        terminated=[True, False],
    )
    first, second = joined.split(jaxgae.gae(**joined.arrays, gamma=0.5, lam=0.5).advantages)
    close(first, [0.5625, 1])
    close(second, [-0.25])


# Training


class Errands:
    """Four errands, each paying 1 for a day's work (0) or 2 for ten days' (1)."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(2)
    max_episode_steps = 4
    reward_at = "start"

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, key):
        return jnp.int32(0), TimeStep(observation=0)

    def step(self, key, done, action):
        reward = self.pay * (1 + action)
        return done + 1, TimeStep(observation=0, reward=reward, duration=1.0 + 9 * action)

    def render(self, done):
        return np.full((4, 4, 3), 50 * done, np.uint8)


class Features(nn.Module):
    @nn.compact
    def __call__(self, observation):
        return nn.tanh(nn.Dense(4)(observation))


def charge_for_time(trajectory):
    return trajectory.replace(reward=trajectory.reward - 0.5 * trajectory.duration)


OWN = {"env": Errands(), "network": Features(), "transform": charge_for_time}
SETTINGS = f"""
total_steps = 2560
log_every = 640
num_seeds = 2
seed = 5
max_devices = 1
env.id = "python:{__name__}:Errands"
time.gamma = 0.8
network.hidden = [4]
eval.episodes = 64

[learner]
rollout_steps = 16
minibatches = 1
learning_rate = 0.03
learning_rate_schedule = "constant"
"""
LOGGED = {
    *("step", "time", "wall_time", "seed", "return", "episode_steps", "episode_time", "episodes"),
    *("reward", "duration", "reward_rate", "policy_loss", "value_loss", "entropy", "approx_kl"),
    *("clip_fraction", "explained_variance", "gradient_norm", "parameter_norm", "learning_rate"),
    "steps_per_second",
}


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def config_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("settings") / "errands.toml"
    path.write_text(SETTINGS)
    return path


@pytest.fixture(scope="module")
def trained(config_file, tmp_path_factory):
    """A run that a callback stopped after three quarters, and the reports that it saw."""
    reports = []
    callbacks = [reports.append, lambda report: report.steps == 1920]
    out = tmp_path_factory.mktemp("run")
    config = jaxgae.Config.load(config_file)
    return jaxgae.train(config, **OWN, out=out, callbacks=callbacks, progress=False), reports


@pytest.fixture(scope="module")
def result(trained):
    return trained[0]


def test_configs_and_their_errors(config_file):
    config = jaxgae.Config.load("cartpole", "time.lam=0.9", "network.hidden=[32, 32]")
    assert isinstance(config, jaxgae.Config)
    assert (config.env.id, config.time.lam, *config.network.hidden) == ("CartPole", 0.9, 32, 32)
    assert jaxgae.Config.load(config, "seed=3").time.lam == 0.9
    assert jaxgae.Config.load({"env": {"id": "Acrobot"}}).total_steps == 2**22
    assert jaxgae.Config.load(config_file, "max_devices=null").max_devices is None
    with pytest.raises(jaxgae.ConfigError, match="lam"):
        jaxgae.Config.load(config, "time.lam=2")


def test_a_result_and_its_folder(result):
    summary, folder = result.summary, result.run_dir
    assert result.steps == summary["steps"] == 1920
    assert (summary["seeds"], summary["failures"]) == ([5, 6], [None, None])
    assert min(summary["steps_per_second"], summary["compile_seconds"]) > 0
    # Logs and evaluation keep the untransformed rewards.
    scores = {"return": 4, "return_se": 0, "reward_rate": 1, "reward_rate_se": 0}
    for name, number in {**scores, "episodes": 64, "cut_episodes": 0, "decisions": 256}.items():
        close(summary["eval"][name], [number, number], err_msg=name)

    places = [(row["step"], row["seed"]) for row in result.metrics]
    assert places == [(step, seed) for step in (640, 1280, 1920) for seed in (5, 6)]
    row = result.metrics[0]
    assert row.keys() >= LOGGED
    close([row["episodes"], row["episode_steps"], row["learning_rate"]], [160, 4, 0.03])
    close([row["return"], row["episode_time"]], [4 * row["reward"], 4 * row["duration"]])
    close([row["duration"], row["time"]], [9 * row["reward"] - 8, 640 * row["duration"]])
    close(row["reward_rate"], row["reward"] / row["duration"])
    assert result.to_pandas()["seed"].tolist() == [5, 6] * 3

    assert read(folder / "summary.json") == summary
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == result.metrics
    assert (folder / "curves.png").is_file()
    stored = read(folder / "config.json")
    assert (stored["env"]["id"], "transform" in stored["given_parts"]) == (None, True)
    assert stored.keys() >= {"format_version", "versions", "device", "num_devices", "kwargs_types"}
    agent = read(folder / "checkpoints" / "1920" / "agent.json")
    assert (agent["step"], agent["num_seeds"], agent["own_network"]) == (1920, 2, True)


def test_reports(trained):
    result, reports = trained
    assert [report.steps for report in reports] == [640, 1280, 1920]
    assert reports[0].metrics == result.metrics[:2]
    assert reports[1].to_pandas()["step"].tolist() == [640, 640, 1280, 1280]
    close(reports[-1].policy(seed_index=1).value(0), result.policy(seed_index=1).value(0))


def test_a_policy(result):
    policy = jaxgae.load_policy(result.run_dir, seed_index=1, network=Features())
    close(policy.value(0), result.policy(1).value(0))
    # Half a unit is left of each day's pay, for ever: truncation does not end the future.
    close(policy.value(0), 0.5 / (1 - 0.8), rtol=0.1)
    action, memory = policy.act(0)
    assert isinstance(action, np.generic | np.ndarray)
    assert action == policy.act(0, memory, previous_reward=1.0, previous_duration=1.0)[0] == 0
    assert policy.act(0, action_mask=[False, True])[0] == 1

    many, key = np.zeros(200, np.int32), jax.random.key(0)
    greedy = jax.jit(policy.choose)(many)
    assert not np.any([greedy.action, greedy.log_prob])
    sampled = policy.choose(many, greedy.memory, explore=True, key=key)
    equal(sampled.action, policy.act(many, explore=True, key=key)[0])
    assert sampled.action.mean() < 0.1
    assert np.all((sampled.log_prob > np.log(0.9)) == (sampled.action == 0))
    uniform = policy.choose(many, explore="random", key=key)
    close(uniform.log_prob, np.log(0.5))
    assert 0.35 < uniform.action.mean() < 0.65


def test_an_exported_policy(result):
    policy, observations = result.policy(), np.zeros(2, np.int32)
    program = jax.export.deserialize(bytearray(policy.export().serialize()))
    assert len(program.in_avals) == 1
    equal(program.call(observations), [0, 0])
    program = policy.export(explore="random", masked=True)
    keys = jax.random.key_data(jax.random.split(jax.random.key(0)))
    equal(program.call(observations, action_mask=~np.eye(2, dtype=bool), key=keys), [1, 0])


def test_evaluation(result, tmp_path):
    gif = tmp_path / "episode.gif"
    policy, config = result.policy(), result.run_dir
    score = jaxgae.evaluate(policy, config, env=Errands(), explore="random", seed=1, gif=gif)
    equal(score.steps, [4] * 64)
    equal(score.ended, [True] * 64)
    close(score.times, 9 * score.returns - 32)
    close(
        [score.mean_return, score.return_se], [score.returns.mean(), score.returns.std(ddof=1) / 8]
    )
    close(score.reward_rate, score.returns.sum() / score.times.sum())
    assert abs(score.reward_rate - 3 / 11) < 4 * score.reward_rate_se < 0.1
    with Image.open(gif) as film:
        assert film.n_frames >= 4


def test_plots(result, tmp_path):
    out = tmp_path / "entropy.png"
    runs = {"result": result, "folder": result.run_dir}
    (axes,) = jaxgae.plot(runs, metric="entropy", x="time", out=out).axes
    means = result.to_pandas().groupby("step").mean()
    assert len(axes.lines) == 2
    for line in axes.lines:
        close(line.get_xydata(), means[["time", "entropy"]])
    assert out.is_file()


def test_resuming(result, tmp_path):
    folder, reports = shutil.copytree(result.run_dir, tmp_path / "run"), []
    with pytest.raises(jaxgae.ConfigError, match="transform"):
        jaxgae.resume(folder, env=Errands(), network=Features())
    resumed = jaxgae.resume(
        folder, **OWN, total_steps=3200, callbacks=[reports.append], progress=False, max_devices=1
    )
    assert [report.steps for report in reports] == [2560, resumed.steps] == [2560, 3200]
    assert resumed.metrics[:6] == result.metrics
    close(resumed.summary["eval"]["reward_rate"], [1, 1])


def test_bad_data_is_a_training_error(config_file):
    with pytest.raises(jaxgae.TrainingError, match="reward"):
        jaxgae.train(config_file, **{**OWN, "env": Errands(pay=np.nan)})


@pytest.mark.filterwarnings("ignore:the mean decision lasts")
def test_a_sweep(config_file, tmp_path):
    # Untransformed, the long errand is the better one only where the future hardly counts.
    given = {**OWN, "transform": lambda trajectory: trajectory}
    grid = {"time.gamma": [0.2, 0.8]}
    ranked = jaxgae.sweep(
        config_file, grid, **given, out=tmp_path, rank_by="reward_rate", progress=False
    )
    assert ranked.ranked_by == "reward_rate"
    expected = (0.8, 1, "1"), (0.2, 0.2, "0")
    for row, run, (gamma, rate, folder) in zip(ranked.table, ranked.results, expected, strict=True):
        assert (row["settings"], row["failed_seeds"]) == ({"time.gamma": gamma}, 0)
        close([row["mean"], *row["scores"], *run.summary["eval"]["reward_rate"]], [rate] * 5)
        close(row["half_width"], 0)
        assert run.run_dir == tmp_path / row["folder"] == tmp_path / folder
        assert run.policy().act(0)[0] == (rate < 1)
    assert ranked.to_pandas()["time.gamma"].tolist() == [0.8, 0.2]
    assert len(ranked.plot().axes[0].lines) == 2
    assert all((tmp_path / name).is_file() for name in ("plan.json", "sweep.json", "sweep.png"))


# The functional core, and teams


class Relay:
    """Member 1 leaves with the second step, member 2 is busy for it, and the third is the last."""

    num_members = 3
    observation_space = spaces.Box(0, 100, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, key):
        return jnp.int32(0), self._at(jnp.int32(0))

    def step(self, key, count, action):
        return count + 1, self._at(count + 1).replace(
            reward=jnp.array([1.0, 2, 3]) * self._at(count).present,
            group_reward=10.0,
            duration=0.5,
            terminated=False,
            truncated=count == 2,
        )

    def _at(self, count):
        members = jnp.arange(3)
        present = (members != 1) | (count < 2)
        return TimeStep(
            observation=(10.0 * members + count)[:, None],
            action_mask=(members[:, None] + jnp.arange(2)) % 2 == 0,
            present=present,
            deciding=present & ((members != 2) | (count != 1)),
        )


TEAM = {
    "algorithm": "poca",
    "max_devices": 1,
    "env": {"num_envs": 1},
    "time": {"gamma": 0.9, "lam": 0.8},
    "learner": {
        "rollout_steps": 4,
        "epochs": 1,
        "minibatches": 1,
        "normalize_advantages": False,
        "scale_rewards": False,
    },
    "network": {"attention_size": 4, "attention_heads": 1},
}


@pytest.fixture(scope="module")
def core():
    """The algorithm, its first state, a compiled step, and all that its transform has seen."""
    seen = []

    def transform(trajectory):
        jax.debug.callback(seen.append, trajectory)
        return trajectory.replace(advantage=jnp.full_like(trajectory.log_prob, 2))

    # With the changelog's upgrade step.
    config = with_earlier_defaults(TEAM)
    algorithm = jaxgae.make_algorithm(config, env=Relay(), network=Features(), transform=transform)
    return algorithm, jax.jit(algorithm.init)(jax.random.key(0)), jax.jit(algorithm.step), seen


def test_the_functional_core(core):
    algorithm, state, step, _ = core
    assert algorithm.steps_per_iteration == 4
    defaults = {
        "learning_rate": 2.5e-4,
        "clip": 0.2,
        "value_weight": 0.5,
        "entropy_weight": 0.01,
        "max_gradient_norm": 0.5,
        "discount_rate": -np.log(0.9),
        "trace_rate": -np.log(0.8),
    }
    for name, number in defaults.items():
        close(getattr(state.hyperparameters, name), number, err_msg=name)

    _, metrics = step(state)
    assert metrics.keys() >= LOGGED - {"step", "time", "wall_time", "seed", "steps_per_second"}
    equal(metrics["fault"], [-1, -1, -1])
    names = "elapsed", "return", "reward_rate", "learning_rate", "policy_loss"
    close([metrics[name] for name in names], [2, 46, 31, 2.5e-4, -2])

    changes = {
        name: jnp.float32(number) for name, number in {**defaults, "learning_rate": 0}.items()
    }
    state, first = step(state.replace(hyperparameters=state.hyperparameters.replace(**changes)))
    _, second = step(state)
    assert first["learning_rate"] == 0
    assert first["parameter_norm"] == second["parameter_norm"] != metrics["parameter_norm"]


def test_a_trajectory_and_its_groupmates(core):
    _, state, step, seen = core
    step(state)
    jax.effects_barrier()
    rollout = jax.tree.map(jnp.asarray, seen[-1])
    assert isinstance(rollout, jaxgae.Trajectory)

    def check(record, expected):
        for name, rows in expected.items():
            equal(np.squeeze(getattr(record, name)), rows, err_msg=name)

    members = {
        "present": [[1, 1, 1], [1, 1, 1], [1, 0, 1], [1, 1, 1]],
        "deciding": [[1, 1, 1], [1, 1, 0], [1, 0, 1], [1, 1, 1]],
        "next_present": [[1, 1, 1], [1, 0, 1], [1, 0, 1], [1, 1, 1]],
        "observation": [[0, 10, 20], [1, 11, 21], [2, 0, 22], [0, 10, 20]],
        "next_observation": [[1, 11, 21], [2, 12, 22], [3, 0, 23], [1, 11, 21]],
        "action": [[0, 1, 0], [0, 1, 0], [0, 0, 0], [0, 1, 0]],
        "reward": [[1, 2, 3], [1, 2, 3], [1, 0, 3], [1, 2, 3]],
    }
    done, ends = np.array([[0, 0, 0], [0, 1, 0], [1, 0, 1], [0, 0, 0]]), [0, 0, 1, 0]
    check(rollout, {**members, "member_done": done, "duration": 0.5, "group_reward": 10})
    check(rollout, {"terminated": 0, "truncated": ends, "group_done": ends, "interrupted": ends})
    equal(rollout.action_mask[2, 0], [[1, 0], [1, 1], [1, 0]])
    equal(rollout.previous_action[1], rollout.action[0])
    close(rollout.log_prob, 0)  # The masks leave no choice.
    close(rollout.next_value[:2], rollout.value[1:3])
    assert (rollout.value.shape, rollout.baseline.shape) == ((4, 1), (4, 1, 3))
    assert not jax.tree.leaves((rollout.advantage, rollout.memory))
    assert rollout.reward_parts is rollout.reward_offsets is rollout.reward_spans is None

    others = rollout.groupmates(0)
    check(others, {name: np.array(rows)[:, 1:] for name, rows in members.items()})
    check(others, {"done": done[:, 1:], "has_next_action": [[1, 1], [0, 1], [0, 0], [0, 0]]})
    check(others, {"next_action": [[1, 0], [0, 0], [0, 0], [0, 0]]})


# Environments and the solver


def first_step(env: jaxgae.Env, action):
    @jax.jit
    def run(key):
        reset_key, step_key = jax.random.split(key)
        state, start = env.reset(reset_key)
        return start, env.step(step_key, state, action)[1]

    return run(jax.random.key(0))


def test_the_defaults_of_a_time_step():
    step = TimeStep(observation=3)
    assert (step.observation, step.reward, step.duration) == (3, 0, 1)
    assert not any([step.terminated, step.truncated])
    assert step.action_mask is step.reward_parts is step.reward_offsets is step.reward_spans is None
    paid = TimeStep(observation=0, reward_parts=[1], reward_offsets=[2], reward_spans=[3])
    assert (paid.reward_parts, paid.reward_offsets, paid.reward_spans) == ([1], [2], [3])


def test_classic_tasks():
    weights = {"gravity": 0, "cart_mass": 1, "pole_mass": 1e-6, "pole_half_length": 0.5}
    cart = envs.CartPole(**weights, force=5, max_episode_steps=None)
    start, step = first_step(cart, 1)
    close([step.observation[1] - start.observation[1], step.reward], [5 * 0.02, 1])

    pendulum = envs.Pendulum(
        gravity=0, mass=2, length=1, tick=0.01, real_time=True, max_episode_steps=800
    )
    start, step = first_step(pendulum, jnp.ones(1))
    close([step.observation[2] - start.observation[2], step.duration], [3 / 2 * 0.01, 0.01])

    acrobot = envs.Acrobot(gravity=9.8, torque=1, max_episode_steps=7)
    assert (first_step(acrobot, 1)[1].reward, acrobot.max_episode_steps) == (-1, 7)

    lake = envs.FrozenLake(desc=["SG"], is_slippery=False, max_episode_steps=5)
    _, step = first_step(lake, 2)
    assert (step.observation, step.reward, step.terminated) == (1, 1, True)
    assert envs.FrozenLake(map_name="8x8").observation_space == spaces.Discrete(64)
    with pytest.raises(ValueError, match="gravity"):
        envs.CartPole(gravity=np.nan)


def test_held_actions():
    chosen = envs.ChosenHold(Errands(), ticks=(1, 3), decision_cost=0.5)
    _, step = first_step(chosen, {"action": 1, "hold": 1})
    close([step.reward, step.duration], [5.5, 30])
    close(step.reward_parts @ 0.9**step.reward_offsets, 2 * (1 + 0.9**10 + 0.9**20) - 0.5)
    # The time limit counts inner steps, and ends the hold.
    _, step = first_step(envs.RandomHold(Errands(), ticks=(6,), decision_cost=0.5), 0)
    close([step.reward, step.duration, step.truncated], [3.5, 4, True])


def test_built_in_teams():
    crew = envs.JobCrew(num_members=2, server={"pay": [4, 4, 4]})
    start, step = first_step(crew, jnp.ones(2, int))
    assert (crew.num_members, start.deciding.sum(), step.deciding.sum()) == (2, 2, 1)
    close(step.group_reward, 8)
    start, step = first_step(envs.Sacrifice(num_members=4, delay=2), jnp.zeros(4, int))
    assert (len(start.observation), step.present.sum(), step.group_reward) == (4, 4, 0)


@pytest.mark.parametrize(
    ("env", "rate", "per_step_rate", "discount_rate", "value"),
    [
        (envs.TwoState(), 2.104478, 0.179592, 0.01, 211.003),
        (envs.Replacement(), -0.0034625, -0.010135, 0.0001, -33.992),
        (envs.JobSelection(), 1.333333, 0.464, 0.02, 69.564),
        (envs.Admission(), 1.035562, 0.541794, 0.01, 106.402),
        (envs.Maintenance(), -0.43379, -0.43379, 0.01, -41.515),
    ],
)
def test_known_optima(env, rate, per_step_rate, discount_rate, value):
    tables = env.tables()
    best = exact.solve(tables, objective="average")
    assert isinstance(best, exact.Solution)
    assert len(best.policy) == len(env.table_observations())
    close([best.reward_rate, best.values[0]], [rate, 0], atol=1e-7)
    hasty = exact.solve(tables.per_step(), gamma=0.99).policy
    close(exact.evaluate(tables, hasty, objective="average").reward_rate, per_step_rate)
    close(exact.solve(tables, discount_rate=discount_rate).values[0], value)


def test_the_parameters_of_semi_markov_problems():
    def best_rate(env):
        return exact.solve(env.tables(), objective="average").reward_rate

    same = np.ones((2, 2, 2))
    close(best_rate(envs.TwoState(transitions=same / 2, rewards=3 * same, durations=2 * same)), 1.5)
    part = {"life_scale": 2, "life_shape": 1, "ages": [1000], "planned_cost": 1, "failure_cost": 6}
    close(best_rate(envs.Replacement(**part)), -3)
    close(best_rate(envs.JobSelection(offer_rate=2, probabilities=[1], pay=[3], work_times=[1])), 2)
    loss = envs.Admission(servers=1, arrival_rates=[1, 1], service_rates=[2, 2], pay=[3, 3])
    close(best_rate(loss), 3)
    # It breaks on its first day, and the repair takes three more.
    wear = np.eye(5)[[4] * 4]
    close(best_rate(envs.Maintenance(wear=wear, repair_costs=[8] * 4, repair_times=[3] * 4)), -2)
    rates = {"arrival_rates": [0.3, 0.3], "service_rates": [2, 1.5, 2]}
    close(best_rate(envs.CrissCross(regime="BL", **rates, max_tabulated_jobs=14)), -0.6706)


def test_own_tables():
    tables = exact.Tables(
        transitions=[[[1.0]], [[1.0]]],
        rewards=[[3.0], [100.0]],
        durations=[[2.0], [1.0]],
        allowed=[[True], [False]],
        reward_at="spread",
        duration_law="exponential",
    )
    # A steady 1.5 for ever.
    best = exact.solve(tables, discount_rate=0.05)
    assert (best.policy.tolist(), best.reward_rate) == ([0], None)
    close(best.values, [30])
    close(exact.evaluate(tables, [[1.0, 0.0]], gamma=np.exp(-0.5)).values, [3])
    close(exact.evaluate(tables, [0], discount_rate=0.1).values, [15])


# Commands


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command in this process, where JAX is loaded already, and return what it printed."""

    def run(*arguments, exits=0):
        monkeypatch.setattr(sys, "argv", ["jaxgae", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            runpy.run_module("jaxgae", run_name="__main__")
        printed = "".join(capsys.readouterr())
        assert ended.value.code == exits, printed
        return printed

    return run


def test_the_commands_of_a_run(command, config_file, tmp_path):
    out, gif, plot = tmp_path / "run", tmp_path / "episode.gif", tmp_path / "plot.png"
    command("train", config_file, "env.kwargs.pay=3", "--out", out)
    close(read(out / "summary.json")["eval"]["reward_rate"], [3, 3])
    command("resume", out, "total_steps=3200", "max_devices=1")
    assert read(out / "summary.json")["steps"] == 3200

    options = "--explore", "greedy", "--episodes", 2, "--seed", 1, "--gif", gif
    assert "7.25" in command("eval", out, "env.kwargs.pay=7.25", *options)
    command("plot", out, "--metric", "reward_rate", "--x", "wall_time", "--out", plot)
    assert all(path.is_file() for path in (gif, plot))


def test_the_sweep_command(command, config_file, tmp_path):
    grid = "time.gamma=0.2,0.8", "num_seeds=1", "env.kwargs.pay=3"
    command("sweep", config_file, *grid, "--out", tmp_path, "--rank-by", "return")
    returns = [read(tmp_path / name / "summary.json")["eval"]["return"] for name in "01"]
    close(returns, [[24], [12]])


def test_the_other_commands(command, config_file, tmp_path):
    command("check", f"python:{__name__}:Errands", "time.gamma=0.9", "env.num_envs=1")
    command("train", config_file, "time.lam=2", "--out", tmp_path / "run", exits=2)
    # Joining several hosts takes other processes, so their options are only looked for.
    usage = re.sub(r"\x1b\[[\d;]*m", "", command("--help"))
    for option in ("--distributed", "--coordinator", "--num-processes", "--process-id"):
        assert option in usage
