"""sumo-rl's Cologne network, whose three signals all have different spaces."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import jaxgae
from experiments.suites.cologne import parallel_env

ROOT = Path(__file__).parents[2]
CONFIG = "experiments/configs/cologne.toml"


def test_the_shipped_config_trains_on_sumos_clock_and_reports_its_waiting_times(tmp_path):
    short = "total_steps=450", "env.max_episode_steps=50", "eval.episodes=1"
    command = [sys.executable, "-m", "jaxgae", "train", CONFIG, *short, "--out", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (row,) = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert (row["duration"], row["episode_time"]) == (4, 200)
    assert row["info.system_mean_waiting_time"] > 0
    # The rewards count the cars that stand at the signals, which are most of all that stand.
    assert -row["reward"] <= row["info.system_total_stopped"] < -2 * row["reward"]

    policy, env = jaxgae.load_policy(tmp_path), parallel_env(in_order=True)
    observations, _ = env.reset(seed=0)
    (mask,) = (masks := env.action_masks()).values()
    actions, _ = policy.act(observations, action_mask=masks)
    env.close()
    assert mask.tolist() == [True, True, False, False]
    assert sorted(map(len, observations.values())) == [14, 17, 21]
    assert all(env.action_space(name).contains(actions[name]) for name in env.possible_agents)


def test_two_simulations_in_one_process_are_refused():
    config = jaxgae.Config.load(ROOT / CONFIG, "env.num_envs=2", "learner.rollout_steps=5")
    with pytest.raises(jaxgae.TrainingError, match="a process has one SUMO"):
        jaxgae.train(config)
