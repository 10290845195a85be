"""With no settings: the right aim, in any unit, after any first policy, on any simulator."""

import dataclasses
import itertools
import json
import re
import threading
import tomllib
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import jaxgae
from experiments.panel import five_queues
from experiments.panel.lost_sales import LostSales
from experiments.panel.scores import share_of_optimum
from experiments.panel.units import InUnits
from jaxgae import TimeStep, envs
from jaxgae.api.run_config import with_earlier_defaults
from tests.policies.making import randomized
from tests.toys import BARE

pytestmark = pytest.mark.usefixtures("unplotted")


def short(steps, *overrides):
    brief = "eval.episodes=0", "eval.max_steps=100", "max_devices=1"
    return jaxgae.Config.load({"total_steps": steps}, *brief, *overrides)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Table:
    """The tables [state, action] are parameters, so one program serves every such task."""

    following: np.ndarray
    reward: np.ndarray
    duration: np.ndarray
    chance_to_end: np.ndarray
    observation_space, action_space = Discrete(4), Discrete(2)

    def reset(self, key):
        return jnp.int32(0), TimeStep(observation=0)

    def step(self, key, state, action):
        entries = (jnp.asarray(x)[state, action] for x in jax.tree.leaves(self))
        following, reward, duration, chance = entries
        state, ends = following.astype(int), jax.random.uniform(key) < chance
        return state, TimeStep(observation=state, reward=reward, duration=duration, terminated=ends)


def table(reward, duration, following=0, chance_to_end=0):
    return Table(*(np.full((4, 2), x, "f") for x in (following, reward, duration, chance_to_end)))


# Sell now for 1, or wait through 3 long steps and sell for 1.2. Either ends the episode.
HARVEST = table(
    reward=[[1, 0], [1, 0], [1, 0], [1.2, 1.2]],
    duration=[[1, 1000], [1, 1000], [1, 1000], [1, 1]],
    following=[[1], [2], [3], [3]],
    chance_to_end=[[1, 0], [1, 0], [1, 0], [1, 1]],
)


def mortal(pay, duration=2):
    return table(pay, duration, chance_to_end=0.1)


@dataclasses.dataclass(frozen=True)
class Fuse:
    """Earns 1 a step. Action 1 earns 1.5 once, and then nothing is ever earned again."""

    observation_space = action_space = Discrete(2)

    def reset(self, key):
        return jnp.int32(0), TimeStep(observation=0)

    def step(self, key, state, action):
        blown = jnp.maximum(state, action)
        return blown, TimeStep(observation=blown, reward=(1 - state) * (1 + action / 2))


class Rescaled(InUnits):
    """Its units are parameters, so one program serves them all."""


jax.tree_util.register_dataclass(Rescaled, data_fields=["time", "money"], meta_fields=["env"])
# Neither has a unit.
SMALL = "network.hidden=[]", "learner.restarts=false"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "overrides"),
    [
        (envs.JobSelection(), []),
        (envs.JobSelection(), ["time.half_life={time}e4"]),
        (
            envs.Admission(),
            [*SMALL, "time.objective=average", "network.previous=[reward, duration]"],
        ),
        (envs.JobCrew(), [*SMALL, "algorithm=mappo", "network.attention_size=4"]),
        (HARVEST, [*SMALL, "algorithm=a2c", "env.reward_at=end"]),
    ],
    ids=["plain", "half_life", "previous", "own clocks", "terminating"],
)
def test_the_units_of_time_and_money_change_nothing_that_is_learned(env, overrides):
    def learned(time, money):
        given = [text.format(time=f"{time:.20f}") for text in overrides]
        result = jaxgae.train(short(1536, *given), env=Rescaled(env, time, money))
        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(result.policy().params)])

    # Powers of two round alike, so that a ReLU's kink cannot part two runs that agree.
    powers = np.random.default_rng(len(repr(env))).integers(6, 20, 2) * [1, -1]
    time, money = 2.0 ** powers[:: 1 if overrides else -1]
    np.testing.assert_allclose(learned(time, money), learned(1.0, 1.0), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("time", [60.0, 1 / 365])
def test_a_task_that_never_ends_gets_the_best_rate(time):
    env = Rescaled(envs.JobSelection(), time, money=1000.0)
    assert jaxgae.train(short(65_536), env=env).policy().act([0, 1, 2])[0].tolist() == [1, 0, 0]


@pytest.mark.slow
def test_a_task_that_ends_gets_the_best_return_however_long_it_takes():
    result = jaxgae.train(short(65_536, "eval.episodes=4"), env=HARVEST)
    assert result.summary["eval"]["return"] == [pytest.approx(1.2)]


@pytest.mark.slow
@pytest.mark.parametrize("pay", [3.0, -3.0])
def test_centring_leaves_the_value_of_a_task_that_terminates(pay):
    policy = jaxgae.train(short(65_536, "time.gamma=0.95"), env=mortal(pay)).policy()
    assert policy.value(0) == pytest.approx(pay / (1 - 0.9 * 0.95**2), rel=0.03)


@pytest.mark.slow
def test_a_constant_reward_leaves_the_policy_free_to_explore():
    desert = table(reward=-0.3, duration=0.7, following=[0, 1])
    policy = jaxgae.train(short(16_384), env=desert).policy()
    np.testing.assert_allclose(policy.probabilities([0, 1]), 0.5, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["discounted", "average"])
def test_it_survives_a_stock_that_runs_away(objective, tuned):
    env = LostSales(cap=None)
    result = jaxgae.train(short(2**20, f"time.objective={objective}"), env=env)
    assert result.metrics[0]["reward_rate"] < -100
    assert share_of_optimum(env, result.policy()) > 98
    assert result.summary["trend"][0].startswith(("no longer improving", "still improving"))


FUSES = "env.num_envs=16", "learner.rollout_steps=256", "learner.epochs=2", "network.hidden=[8]"


@pytest.mark.slow
@pytest.mark.parametrize(("restarts", "steps"), [(True, 2**20), (False, 2**16)])
def test_environments_are_taken_out_of_a_state_that_they_would_never_leave(restarts, steps):
    result = jaxgae.train(short(steps, *FUSES, f"learner.restarts={restarts}"), env=Fuse())
    assert result.metrics[-1]["reward_rate"] == pytest.approx(float(restarts), abs=0.1)
    assert not any(row["episodes"] for row in result.metrics)


@pytest.mark.slow
def test_restarts_are_the_same_on_two_devices():
    one, two = (
        jaxgae.train(short(32_768, *FUSES, f"max_devices={count}"), env=Fuse()) for count in (1, 2)
    )
    rates = [[row["reward_rate"] for row in result.metrics] for result in (one, two)]
    assert np.count_nonzero(rates[0]) > 1
    np.testing.assert_allclose(*rates, rtol=0.02)


class Backlog(gymnasium.Env):
    """Its cost grows with every step, until any limit ends the episode."""

    observation_space, action_space = Box(0, np.inf, (1,)), Discrete(2)

    def __init__(self, limit=None):
        self.limit = limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        return np.float32([self.age]), -float(self.age), self.age == self.limit, False, {}


@pytest.mark.slow
def test_a_simulator_is_restarted_while_it_worsens_and_still_plays_long_episodes_out():
    sizes = "env.num_envs=1", "learner.rollout_steps=256", "log_every=1", "time.gamma=0.99"
    rows = jaxgae.train(short(8192, *sizes), env=Backlog(limit=600)).metrics
    assert [row["reward"] for row in rows[:3]] == [-128.5] * 3
    assert {row["return"] for row in rows} == {None, -600 * 601 / 2}


def chosen(folder, config=None, **parts):
    jaxgae.train(config or short(512), out=folder, **parts)
    return json.loads((folder / "config.json").read_text())


@pytest.mark.slow
def test_a_simulator_that_allows_few_copies_gets_as_many_as_it_allows(tmp_path):
    made = []

    def licensed():
        if len(made) == 3:
            raise OSError("no licence is free")
        made.append(Backlog(limit=5))
        return made[-1]

    config = short(512, BARE, "time.gamma=0.9", "time.lam=0.9", "learner.entropy_weight=0")
    with pytest.warns(UserWarning, match="no licence is free"):
        assert chosen(tmp_path / "three", config, env=licensed)["env"]["num_envs"] == 3
    made.clear()
    with pytest.raises(jaxgae.ConfigError, match=r"no licence.*lower env\.num_envs"):
        jaxgae.train(jaxgae.Config.load(config, "num_seeds=2", "env.num_envs=3"), env=licensed)
    locked = Backlog(limit=5)
    locked.lock = threading.Lock()
    with pytest.warns(UserWarning, match="cannot copy"):
        stored = chosen(tmp_path / "one", short(512, "learner.rollout_steps=256"), env=locked)
    assert stored["env"]["num_envs"] == 1


@pytest.mark.slow
def test_a_short_run_on_a_slow_simulator_spends_few_steps_on_the_survey():
    steps = []

    class Counted(Backlog):
        def step(self, action):
            steps.append(action)
            return super().step(action)

    jaxgae.train(short(2048), env=Counted)
    assert 2048 < len(steps) <= 2048 * 17 / 16


@pytest.mark.slow
def test_a_run_records_what_was_chosen_and_resumes_with_it(tmp_path):
    first = chosen(tmp_path, env=mortal(1))
    assert first["time"]["discount_rate"] == pytest.approx(1 / (10_000 * 2))
    assert (first["time"]["lam"], first["learner"]["entropy_weight"]) == (0.95, 0.01)
    assert (first["env"]["num_envs"], first["learner"]["rollout_steps"]) == (4, 128)
    # A run that began so long, on this clock, would have had other sizes and another discount.
    stop = [lambda report: True]
    jaxgae.resume(tmp_path, env=mortal(1000, 7200), total_steps=2**20, callbacks=stop)
    assert json.loads((tmp_path / "config.json").read_text()) == {**first, "total_steps": 2**20}


@pytest.mark.parametrize(
    "given",
    [
        ["env.num_envs=3", "network.memory=gru"],
        ["learner.minibatches=5"],
        ["learner.minibatches=3", "learner.sequence_length=48", "network.memory=lstm"],
        ["learner.rollout_steps=7", "env.num_envs=3"],
        ["algorithm=a2c", "learner.sequence_length=5", "network.memory=gru"],
    ],
    ids=" ".join,
)
def test_the_sizes_that_are_left_out_fit_those_that_are_given(given):
    config = jaxgae.Config.load("cartpole", "time.gamma=0.9", *given)
    settings = jaxgae.make_algorithm(config).settings
    sequences, cut = divmod(settings.rollout_steps, settings.sequence_length)
    assert (cut, settings.num_envs * sequences % settings.minibatches) == (0, 0)
    assert all(
        getattr(settings, key) == getattr(config.learner, key)
        for key in config.learner.model_fields_set
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Gauge:
    """Shows one of five levels, beside a share."""

    lowest: float = 0.0
    spacing: float = 1.0
    observation_space = Dict(level=Box(-np.inf, np.inf, (1,)), share=Box(0, np.inf, (1,)))
    action_space = Discrete(2)

    def reset(self, key):
        share = jax.random.uniform(key, (1,))
        seen = {"level": self.lowest + self.spacing * jnp.floor(5 * share), "share": share}
        return (), TimeStep(observation=seen)

    def step(self, key, state, action):
        return (), self.reset(key)[1].replace(reward=1.0, duration=2.0)


def planned(steps, *overrides, **parts):
    return jaxgae.make_algorithm(short(steps, "network.hidden=[]", *overrides), **parts)


@pytest.mark.slow
def test_a_long_run_looks_further_ahead_and_sees_queues_as_counts():
    def choices(steps):
        algorithm = planned(steps, env=Gauge())
        horizon = round(1 / (2 * float(algorithm.starts[0].hyperparameters.discount_rate)))
        settings = algorithm.settings
        return horizon, settings.num_envs, settings.epochs, algorithm.agent.architecture.counts

    assert choices(2**25 - 1) == (300, 32, 2, ())
    assert choices(2**25) == (3000, 64, 1, ("level",))


@pytest.mark.slow
def test_only_small_whole_numbers_are_taken_for_counts_and_only_where_nothing_says_otherwise():
    for lowest, spacing in [(0.5, 1.0), (-1.0, 1.0), (20.0, 1.0), (0.0, 3600.0), (1.0, 0.0)]:
        assert not planned(2**25, env=Gauge(lowest, spacing)).agent.architecture.counts
    for key in ("network.counts", "network.compress", "learner.normalize_observations"):
        assert not planned(2**25, f"{key}=false", env=Gauge()).agent.architecture.counts


@pytest.mark.slow
def test_a_queue_that_random_play_lets_grow_is_still_a_count():
    assert planned(2**25, env=LostSales(cap=None)).agent.architecture.counts == ("",)


@pytest.mark.slow
def test_restarts_are_frequent_where_random_play_runs_away():
    def restarts(env, *overrides):
        return planned(2**22, *overrides, env=env).settings.restarts

    assert restarts(LostSales(cap=None)) == 512
    assert restarts(LostSales(cap=None), "learner.restarts=true") is True
    assert restarts(LostSales(cap=None), "env.max_episode_steps=600") is True
    assert restarts(envs.QueueingNetwork(preset="criss_cross_heavy")) is True


@pytest.mark.slow
def test_noise_is_shared_by_many_environments_that_never_end():
    def is_shared(*overrides, **parts):
        return planned(2**22, *overrides, env=envs.Admission(), **parts).settings.common_noise

    assert is_shared()
    for override in ("learner.common_noise=false", "env.max_episode_steps=600", "env.num_envs=16"):
        assert not is_shared(override)
    assert not is_shared(transform=lambda trajectory: trajectory)
    assert not is_shared("time.gamma=0.9", "time.lam=0.9", "learner.entropy_weight=0")


@pytest.mark.slow
def test_frequent_restarts_end_halfway():
    sizes = "env.num_envs=1", "learner.rollout_steps=16", "log_every=1", "time.gamma=0.99"
    rows = jaxgae.train(short(192, *sizes, "learner.restarts=32"), env=Backlog()).metrics
    assert [(-8.5 - row["reward"]) / 16 for row in rows] == [0, 1, 0, 1, *range(8)]


@pytest.mark.slow
def test_it_learns_to_keep_queues_short_that_random_play_lets_run_away(tuned):
    env, scoring = five_queues.FiveQueues(), {"eval": {"warmup_steps": 500, "max_steps": 2000}}
    policy = jaxgae.train(short(2**22), env=env).policy()
    players = {"rule": five_queues.cyclic_exhaustive, "policy": policy}
    assert jaxgae.compare(players, scoring, env=env).table[1]["gain"] > 0


@pytest.mark.slow
def test_a_warm_start_keeps_its_policys_counts_however_long_it_is():
    for first, second in itertools.permutations([2**25, 512]):
        agent = planned(first, env=Gauge()).agent
        later = planned(second, env=Gauge(), start_from=randomized(agent))
        assert later.agent.architecture.counts == agent.architecture.counts


def test_an_algorithm_can_be_made_under_jit_and_a_traced_environment_needs_its_discount():
    def rate(offer_rate, *overrides):
        env = envs.JobSelection(offer_rate=offer_rate)
        algorithm = jaxgae.make_algorithm(short(512, *overrides), env=env)
        return algorithm.starts[0].hyperparameters.discount_rate

    assert jax.jit(lambda: rate(2.0))() == pytest.approx(rate(2.0))
    assert jax.jit(lambda x: rate(x, "time.discount_rate=0.5"))(2.0) == 0.5
    with pytest.raises(jaxgae.ConfigError, match=r"set time\.half_life"):
        jax.jit(rate)(2.0)


@pytest.mark.slow
def test_a_warm_start_takes_the_policy_as_it_was_trained():
    config = short(512, "env.id=CartPole", "network.hidden=[8]", "time.gamma=0.9", "time.lam=0.9")
    plain = jaxgae.Config.load(config, "network.activation=tanh", "network.compress=false")
    policy = randomized(jaxgae.make_algorithm(plain).agent)
    algorithm = jaxgae.make_algorithm(config, start_from=policy)
    same = algorithm.policy(jax.jit(algorithm.init)(jax.random.key(0)))
    np.testing.assert_allclose(*(own.probabilities([0.1, 1, 0, -1]) for own in (same, policy)))


def test_the_changelog_restores_the_earlier_defaults():
    text = (Path(__file__).parents[2] / "CHANGELOG.md").read_text(encoding="utf-8")
    restored = tomllib.loads(re.search(r"```toml\n(.*?)```", text, re.S)[1])
    assert (
        jaxgae.Config.load(restored, "env.id=null").model_dump()
        == with_earlier_defaults({}).model_dump()
    )
