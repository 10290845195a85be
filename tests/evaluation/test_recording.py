"""A recording holds what happened, and adds up to what `evaluate` reports."""

import csv
import json
import pickle
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import jaxgae
from jaxgae import Config, ConfigError
from jaxgae.cli import app
from jaxgae.evaluation import tally
from jaxgae.training import resources
from tests.policies.making import random_policy
from tests.scripted import Counting, Scripted
from tests.teams.scripts import ZooTeam
from tests.teams.unlike import ZooCrew
from tests.toys import Everything, bare

FEW = Config.load({"eval.episodes": 3, "env.num_envs": 2})


def totals(table, column="reward"):
    return table.groupby("episode")[column].sum().to_numpy()


def assert_adds_up(table, score):
    count = table["episode"].nunique()
    assert_allclose(totals(table), score.returns[:count], 1e-12)
    assert_allclose(totals(table, "duration"), score.times[:count], 1e-12)
    assert_array_equal(table.groupby("episode").size(), score.steps[:count])


def alternate(observation, action_mask):
    return int(observation[0] % 2) - 1


def next_step_vector():
    vector = gymnasium.vector.SyncVectorEnv([Scripted] * 2)
    return gymnasium.wrappers.vector.RecordEpisodeStatistics(vector)


@pytest.mark.parametrize("env", [Scripted, next_step_vector])
def test_the_rows_are_the_scripted_steps_in_every_round(env):
    names = {"env.observation_names": ["time"], "env.action_names": ["slow", "fast", "quit"]}
    table = jaxgae.record(alternate, Config.load(FEW, names), env=env, episodes=None).to_pandas()
    expected = {
        "time": [0, 1, 3.7],
        "duration": [1, 2.7, 1],
        "reward": [1, 3, 3],
        "observation.time": [0, 1, 2],
        "allowed.quit": [1, 0, 0],
    }
    assert_allclose(table[[*expected]].astype(float), np.tile([*expected.values()], 3).T, 1e-6)
    assert table["action"].tolist() == ["slow", "fast", "slow"] * 3
    assert table["episode"].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert [*table][:5] == ["episode", "time", "duration", "action", "reward"]


def shop(sim, agent, rng):
    while True:
        careful = yield agent.decide(int(rng.integers(3)))
        yield sim.timeout(rng.exponential(1 + careful))
        agent.pay(rng.normal(1 + careful))
        agent.report(jobs=1, **({"accidents": 1} if rng.random() < 0.05 else {}))


@pytest.mark.slow
@pytest.mark.parametrize("limits", [{}, {"eval.warmup_steps": 25, "eval.max_steps": 130}])
def test_a_task_that_never_ends_adds_up_without_its_warm_up(limits, monkeypatch):
    monkeypatch.setattr(tally, "FIRST_STEPS", 800)
    env = jaxgae.envs.from_simpy(shop, spaces.Discrete(3), spaces.Discrete(2))
    config = Config.load(FEW, "env.report.jobs=rate", limits)

    def rule(kind, action_mask):
        return int(kind == 1)

    score = jaxgae.evaluate(rule, config, env=env, seed=5)
    table = jaxgae.record(rule, config, env=env, seed=5, episodes=3).to_pandas()
    assert_adds_up(table, score)
    assert table["info.jobs"].sum() / table["duration"].sum() == pytest.approx(score.info["jobs"])
    assert table.groupby("episode")["time"].first().min() > 10
    # Nobody asked for this key, and most steps lack it.
    assert 0.02 < table["info.accidents"].count() / len(table) < 0.1
    pd.testing.assert_frame_equal(
        jaxgae.record(rule, config, env=env, seed=5).to_pandas(), table[table["episode"] == 0]
    )


@pytest.mark.slow
def test_a_sampling_policy_with_memory_masks_and_an_image(tmp_path):
    both = Everything.observation_space, Everything.action_space
    policy = random_policy(*both, memory="gru", masked=True, channels=())
    config, how = Config.load({"time": {"gamma": 0.9, "lam": 0.5}}), {"explore": True, "seed": 2}
    recording = jaxgae.record(policy, config, env=Everything(), episodes=6, **how)
    table = recording.to_pandas()
    assert_adds_up(table, jaxgae.evaluate(policy, config, env=Everything(), **how))

    # An episode that is shorter than the time limit has terminated.
    rows = next(own for _, own in table.groupby("episode") if 1 < len(own) < 5)
    values = rows["value"].to_numpy()
    expected, _ = jaxgae.gae(
        rows["reward"].to_numpy(),
        values,
        np.append(values[1:], 0),
        durations=rows["duration"].to_numpy(),
        terminated=np.arange(len(rows)) == len(rows) - 1,
        gamma=0.9,
        lam=0.5,
        lam_per="decision",
    )
    assert_allclose(rows["advantage"], expected, 1e-4, 1e-5)

    memory, choices = None, [f"branches[{i}].{x}" for i, n in enumerate((2, 3)) for x in range(n)]
    for _, row in rows.iterrows():
        side = [row[[f"side/input.{i}[{j}]" for j in (0, 1)]].tolist() for i in (1, 2)]
        seen = {
            "image": row["image"],
            "side/input": (row["side/input.0"], *side),
            "vector": [row["vector[0]"], row["vector[1]"]],
        }
        mask = [row[f"allowed.{choice}"] for choice in choices]
        chances = np.hstack(policy.probabilities(seen, memory, action_mask=mask)["branches"])
        assert_allclose([row[f"probability.{x}"] for x in choices], chances, atol=1e-4)
        assert row["value"] == pytest.approx(float(policy.value(seen, memory)), abs=1e-4)
        _, memory = policy.act(seen, memory, action_mask=mask)

    recording.to_csv(tmp_path / "table.csv")
    assert [*pd.read_csv(tmp_path / "table.csv")] == [x for x in table if x != "image"]
    titles = [axes.get_title("left") for axes in recording.plot(rows["episode"].iloc[0]).axes]
    assert {"action.branches[1]", "action.force[0]", "image", "advantage"} <= {*titles}


def test_a_members_row_lasts_until_its_next_decision():
    def rule(observation, action_mask):
        return 0

    recording = jaxgae.record(rule, FEW, env=ZooTeam)
    table = recording.to_pandas()
    assert "".join(table["member"]) == "abacbcc"
    assert table["time"].tolist() == [0, 0, 1, 1, 3, 3, 6]
    assert table["duration"].tolist() == [1, 3, 2, 2, 7, 3, 4]
    own, shared = np.array([[1, 3, 2, 2, 7, 3, 4], [5, 5, 10, 10, 15, 15, 40]])
    assert table["reward"].tolist() == (own + shared).tolist()
    assert table["reward"].sum() == jaxgae.evaluate(rule, FEW, env=ZooTeam).returns[0]
    lanes = recording.plot(columns=[]).axes[0].get_yticklabels()
    assert [label.get_text() for label in lanes] == ["a", "b", "c"]


def test_unlike_members_keep_their_own_columns():
    def rule(observation, action_mask):
        return [0.25] if isinstance(observation, dict) else int(observation[0] - 10)

    names = {"env.observation_names.scout": ["cue"], "env.action_names.scout": ["a", "b", "c"]}
    table = jaxgae.record(rule, Config.load(FEW, names), env=ZooCrew).to_pandas()
    assert table["action"].tolist() == ["a", 0.25, "b", "b", "a", "a", 0.25, "b"]
    assert table["cue"].isna().tolist() == (table["member"] == "lifter").tolist()
    assert table["load[1]"].dropna().tolist() == [100, 102]
    assert table["reward"].sum() == 6 - 4 * 0.25**2


def test_a_recording_that_outgrows_the_memory_is_refused(monkeypatch):
    monkeypatch.setattr(resources, "free_memory", lambda: 20_000)
    with pytest.raises(ConfigError, match=r"after \d\d\d? steps.*fewer episodes"):
        jaxgae.record(lambda seen, mask: 0, FEW, env=Counting(length=10**6))


@pytest.mark.parametrize("episodes", [0, 1.5, True, "all"])
def test_episodes_are_a_count(episodes):
    with pytest.raises(ConfigError, match="episodes must be"):
        jaxgae.record(alternate, env=Scripted, episodes=episodes)


@pytest.mark.slow
def test_the_command_writes_names_as_text(tmp_path):
    names = "env.observation_names=['=$x_^$']", "env.action_names=['_$a_^$', '@[b]go', '-1']"
    source = (
        "python:tests.evaluation.test_recording:alternate",
        "env.id=python:tests.scripted:Scripted",
    )
    out = tmp_path / "steps.csv"
    outcome = CliRunner().invoke(app, ["record", *source, *names, "env.num_envs=2", "--out", out])
    assert outcome.exit_code == 0, outcome.output
    assert "3 decisions earned 7 in 4.7 units of time" in outcome.output
    assert "@[b]go 33.3%" in outcome.output
    with out.open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(x["action"], x["'=$x_^$"]) for x in rows[:2]] == [
        ("_$a_^$", "0"),
        ("'@[b]go", "1"),
    ]
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def admitting():
    config = Config.load("admission", "eval.max_steps=300")
    algorithm = jaxgae.make_algorithm(Config.load(config, "network.hidden=[]", "time.gamma=0.9"))
    policy = random_policy(algorithm.agent.observation_space, algorithm.agent.actions.space)
    policy._agent.names = algorithm.agent.names
    return policy, config


@pytest.mark.slow
def test_a_policy_is_refused_where_its_names_have_changed_places(admitting):
    policy, config = admitting
    with pytest.raises(jaxgae.ConfigError, match="trained with the action in the order"):
        jaxgae.evaluate(policy, Config.load(config, {"env.action_names": ["admit", "reject"]}))


def test_without_a_known_discount_there_is_no_advantage():
    policy = random_policy(Scripted.observation_space, Scripted.action_space, masked=True)
    assert {"value", "advantage"} & {*jaxgae.record(policy, FEW, env=Scripted).columns} == {"value"}


class Toll(gymnasium.Env):
    """Never ends. Whatever is done, a step pays 6 and takes 2."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 6.0, False, False, {"d_ts": 2.0}


@pytest.mark.slow
@pytest.mark.usefixtures("unplotted")
@pytest.mark.parametrize("time", ["time.gamma=0.8", "time.objective=average"])
def test_a_policy_brings_its_own_discount_or_reward_rate(time, tmp_path):
    class Dearer(Toll):
        def step(self, action):
            return 0, 7.0, *super().step(action)[2:]

    config = bare("total_steps=256", "time.gamma=null", time, "time.lam=0", "eval.every=256")
    short = {"eval": {"episodes": 1, "max_steps": 10}, "env.num_envs": 1}
    result = jaxgae.train(Config.load(config, short), env=Toll, out=tmp_path / "run")
    (policy := result.policy()).save(tmp_path / "policy")
    others = map(jaxgae.load_policy, (tmp_path / "run", tmp_path / "policy"))
    copied = pickle.loads(pickle.dumps(policy.replace(params=policy.params)))
    # A step is worth 7 + 0.8 ** 2 V - V, or 7 less the 6 that two units of time are known to earn.
    expected = 7 - 0.36 * float(policy.value(0)) if "gamma" in time else 1
    for each in (policy, result.policy(step="best"), copied, *others):
        recording = jaxgae.record(each, {**short, "time.gamma": 0.99}, env=Dearer)
        assert_allclose(recording.columns["advantage"], expected, 1e-4)


@pytest.mark.slow
def test_an_old_folder_gives_its_discount_and_a_teams_advantages_ignore_other_episodes():
    folder = Path(__file__).parents[1] / "fixtures/format_1/clocks_poca"
    env = json.loads((folder / "config.json").read_text())["env"]
    policy = jaxgae.load_policy(folder)
    config = {"eval": {"episodes": 4, "max_steps": 50}, "env": env}
    one, many = (jaxgae.record(policy, config, episodes=n).columns["advantage"] for n in (1, 4))
    assert_allclose(one, many[: len(one)], 1e-6)
