"""Every way of bringing an environment gives the same rows, and fails as clearly."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import time

import chex
import gymnasium
import jax
import numpy as np
import psutil
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TransformObservation
from gymnasium.wrappers.vector import NormalizeObservation

import jaxgae
from jaxgae.adapters.simulators.steps import Misreport, Reader, TimeKeys
from jaxgae.api.environments import make_driver
from jaxgae.models.agent import Agent
from jaxgae.models.architecture import Architecture
from tests.rollouts import collect_rows
from tests.scripted import (
    DurationInArray,
    MaskByAttribute,
    MaskByMethod,
    MaskByProperty,
    MaskInObservation,
    Scripted,
    ScriptedJax,
    driven,
    play,
)
from tests.toys import bare, settings

AGENT = Agent(ScriptedJax.observation_space, ScriptedJax.action_space, Architecture(hidden=()))
SLOW = pytest.mark.slow
gymnasium.register("Scripted-v0", Scripted)


@functools.cache
def weights(agent):
    return jax.jit(agent.init)(jax.random.key(0))


def collect(env, *overrides, agent=AGENT):
    with contextlib.closing(make_driver(settings("env.num_envs=2", *overrides).env, env)) as envs:
        _, rows = collect_rows(envs, agent, weights(agent), 24)
    return jax.device_get(rows.replace(timestep=rows.timestep.replace(action_mask=None)))


@pytest.fixture(scope="module")
def expected():
    rows = collect(ScriptedJax())
    choice, count = rows.sample[0][..., 0], rows.timestep.observation[..., 0]
    np.testing.assert_array_equal(rows.timestep.reward, count + choice)
    assert rows.timestep.terminated.any()
    assert rows.timestep.truncated.any()
    assert ((choice[:, 0] == 0) & (choice[:, 1] == 1)).any(), "an int duration before a float"
    return rows


@pytest.mark.parametrize(
    ("env", "overrides"),
    [
        (None, ["env.id=gymnasium:Scripted-v0"]),
        pytest.param(None, ["env.id=gymnasium:Scripted-v0", "env.workers=1"], marks=SLOW),
        (None, ["env.id=python:tests.scripted:Scripted", "env.kwargs.key=t", "env.duration_key=t"]),
        (lambda: Scripted(key="unused"), ["env.clock_key=wall_time"]),
        (Scripted(), []),
        (MaskByMethod, []),
        (MaskByProperty, []),
        (MaskByAttribute, []),
        (DurationInArray, []),
    ],
)
def test_single_environments(expected, env, overrides):
    chex.assert_trees_all_equal(collect(env, *overrides), expected)


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize(
    ("make", "overrides"),
    [
        (Scripted, []),
        (Scripted, ["env.clock_key=wall_time"]),
        (lambda: Scripted(key="_dt"), ["env.duration_key=_dt"]),
        (MaskByMethod, []),
        (MaskByProperty, []),
        (MaskByAttribute, []),
        (DurationInArray, []),
    ],
)
def test_vector_environments(expected, mode, make, overrides):
    vector = SyncVectorEnv([make] * 2, copy=False, autoreset_mode=mode)
    chex.assert_trees_all_equal(collect(vector, *overrides), expected)
    assert not vector.closed
    assert abs(vector.envs[0].seeds[1] - vector.envs[1].seeds[1]) > 1000
    assert {type(env) for env in vector.envs} == {type(make())}


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.slow
def test_asynchronous_vector_environments(expected, mode):
    rows = collect(lambda: AsyncVectorEnv([Scripted] * 2, context="spawn", autoreset_mode=mode))
    chex.assert_trees_all_equal(rows, expected)


class Native(VectorEnv):
    """As `make_vec` may give: it resets on the next step, and cannot reset one alone."""

    reward_at = "end"

    def __init__(self):
        self.inner = SyncVectorEnv([Scripted] * 2)
        self.reset, self.num_envs = self._without_masks(self.inner.reset), 2
        self.step = self._without_masks(self.inner.step)
        for name in ("observation_space", "single_observation_space", "single_action_space"):
            setattr(self, name, getattr(self.inner, name))

    def action_masks(self):
        return np.array(self.inner.call("_mask"))

    def _without_masks(self, method):
        def call(*arguments, **keywords):
            *results, infos = method(*arguments, **keywords)
            return *results, {"wall_time": infos["wall_time"], "unbatched": 3}

        return call


def test_the_filler_rows_of_a_native_vector_are_not_real():
    assert make_driver(settings().env, Native()).spec.reward_at == "end"
    rows = collect(Native(), "env.clock_key=wall_time")
    real, timestep = rows.context.real, rows.timestep
    np.testing.assert_array_equal(real[1:], ~rows.done[:-1])
    choice, count = rows.sample[0][..., 0], timestep.observation[..., 0]
    np.testing.assert_array_equal(timestep.reward[real], (count + choice)[real])
    np.testing.assert_allclose(timestep.duration[real], np.where(choice == 0, 1, 2.7)[real])
    np.testing.assert_array_equal(rows.context.first[1:], rows.done[:-1] | ~real[:-1])


def test_a_mask_in_the_observation(expected):
    agent = Agent(
        MaskInObservation().observation_space, ScriptedJax.action_space, AGENT.architecture
    )
    rows = collect(MaskInObservation, agent=agent)
    chex.assert_trees_all_equal(rows.context.action_mask, expected.context.action_mask)
    chex.assert_trees_all_equal(rows.timestep.observation["count"], expected.timestep.observation)


def test_a_mask_that_appears_late_in_the_observation_is_refused():
    reader = Reader(0, TimeKeys(), ScriptedJax.action_space)
    assert reader.first({"count": 0}, {}, None).next_mask is None
    with pytest.raises(Misreport, match="only sometimes"):
        reader.ongoing({"count": 1, "action_mask": [1, 1, 0]}, 0.0, {}, None)


@pytest.mark.parametrize(
    ("reward", "info", "message"),
    [
        (float("nan"), {}, "a reward that is not finite"),
        (1.0, {"d_ts": 2.0}, "which its earlier steps lacked"),
        (1.0, {"action_mask": [1, 1, 0]}, "only sometimes"),
    ],
)
def test_checks_still_hold_after_steps_with_an_empty_info(reward, info, message):
    reader, observation = Reader(0, TimeKeys(), ScriptedJax.action_space), np.zeros(1)
    checked, shortcut = (reader.ongoing(observation, 0.5, {}, None) for _ in range(2))
    assert checked == shortcut
    with pytest.raises(Misreport, match=message):
        reader.ongoing(observation, reward, info, None)


def read_durations(key, values):
    reader = Reader(0, TimeKeys(), ScriptedJax.action_space)
    return [reader.duration({} if value is None else {key: value}) for value in values]


@pytest.mark.parametrize("key", ["hours", "simTime", "timeTaken", "DT", "delta_t", "job_duration"])
@pytest.mark.parametrize("values", [[1, 10], [5, 5], [None, 4, None, 4]])
def test_a_key_that_may_tell_the_time_is_refused(key, values):
    with pytest.raises(Misreport, match=f'env.duration_key = "{key}"'):
        read_durations(key, values)


@pytest.mark.parametrize(
    ("key", "values"),
    [
        *(
            (key, [3, 9, 2])
            for key in ("width", "known", "TimeLimit.x", "reward/air_time", "TimeO")
        ),
        ("time", [7, 8, 9]),
        ("days_left", [9, 8, 7]),
        ("dt", [1, 1, 1]),
        ("time", ["noon", "night", "dawn"]),
        ("on_time", [False, False, True]),
    ],
)
def test_other_keys_and_steps_of_one_unit_are_not(key, values):
    assert read_durations(key, values) == [1, 1, 1]


def test_a_vector_that_resets_unannounced_is_refused():
    vector = Native()
    vector.inner.autoreset_mode, vector.step = AutoresetMode.SAME_STEP, vector.inner.step
    vector.reset = vector.inner.reset
    with pytest.raises(jaxgae.TrainingError, match="has reset already"):
        collect(vector)


FAILURES = {
    "missing": "gave no 'd_ts' in info",
    "negative": "gave a duration that is negative or not finite: -1",
    "infinite": "gave a duration that is negative or not finite: inf",
    "text": r"gave info\['d_ts'\] that is not a number",
    "reward": "gave a reward that is not finite",
    "observation": "gave an observation that is not finite",
    "mask": "gave an action mask that allows nothing",
    "additive mask": "gave an action mask that allows nothing",
    "shape": r"gave an observation that does not fit: array\(\[0., 0.\]\) is not in Box",
    "raises": r"raised KeyError\('broken'\)",
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_names_its_cause_environment_and_step(failure):
    envs = iter([Scripted(), Scripted(failure=failure)])
    with pytest.raises(
        jaxgae.TrainingError, match=f"environment 1 at its step 5 {FAILURES[failure]}"
    ):
        collect(lambda: next(envs))


@pytest.mark.parametrize(
    ("misfit", "message"), [({"n": 0.5}, r"0.5 is not in Discrete\(2\)"), ({}, "a part 'n'")]
)
def test_an_observation_that_does_not_fit_names_its_own_environment(misfit, message):
    space, seen = (
        gymnasium.spaces.Dict(n=gymnasium.spaces.Discrete(2)),
        itertools.cycle([{"n": 1}, misfit]),
    )
    envs = make_driver(
        settings("env.num_envs=2").env,
        lambda: TransformObservation(Scripted(), lambda _: next(seen), space),
    )
    with pytest.raises(jaxgae.TrainingError, match=f"environment 1 on reset .*{message}"):
        envs.reset(jax.random.key(0))


def test_a_step_under_jit_is_refused():
    algorithm = jaxgae.make_algorithm(settings(), env=Scripted)
    with pytest.raises(jaxgae.ConfigError, match="not under jit"):
        jax.jit(algorithm.step)(algorithm.init(jax.random.key(0)))


def test_a_vector_environment_that_raises_on_reset():
    vector = SyncVectorEnv([lambda: TransformObservation(Scripted(), lambda _: 1 / 0, None)])
    with pytest.raises(jaxgae.TrainingError, match="on reset raised ZeroDivisionError"):
        collect(vector)


def test_a_vector_environment_that_omits_one_duration():
    vector = SyncVectorEnv([Scripted, lambda: Scripted(failure="missing")])
    with pytest.raises(jaxgae.TrainingError, match="environment 1 at its step 5 gave no 'd_ts'"):
        collect(vector)


@pytest.mark.slow
def test_dying_workers_stop_the_run_and_leave_no_process():
    before = set(psutil.Process().children())
    # Both die, and either may be the first.
    with pytest.raises(
        jaxgae.TrainingError, match=r"environment [01] died at its step 5, with exit code 7"
    ):
        collect(lambda: Scripted(failure="dies"), "env.workers=2")
    assert set(psutil.Process().children()) <= before


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "waitid"), reason="needs waitid")
def test_seeds_have_their_workers_in_common_and_outlive_one():
    before, seen = set(psutil.Process().children()), []

    def kill_one(report):
        seen.append(set(psutil.Process().children()) - before)
        if report.steps == 512 and len(seen) == 2:
            (victim := min(seen[-1], key=lambda process: process.pid)).kill()
            os.waitid(os.P_PID, victim.pid, os.WEXITED | os.WNOWAIT)

    sizes = "num_seeds=3", "total_steps=768", "log_every=256", "eval.every=256", "eval.episodes=2"
    alone = jaxgae.train(bare(*sizes), env=Scripted)
    shared = jaxgae.train(bare(*sizes, "env.workers=2"), env=Scripted, callbacks=[kill_one])
    assert ({*map(len, seen)}, len(set.union(*seen))) == ({2}, 3)
    assert shared.summary["failures"] == [None] * 3
    expected, found = (
        [(row["reward"], row["eval.return"]) for row in run.metrics if row["step"] <= 512]
        for run in (alone, shared)
    )
    assert found == expected
    assert set(psutil.Process().children()) <= before


@pytest.mark.slow
def test_environments_that_fail_and_are_discarded_leave_their_worker_to_the_others():
    before = set(psutil.Process().children())
    with driven(lambda: Scripted(failure="raises"), "env.workers=1") as driver:
        driver.use(1)
        with pytest.raises(
            jaxgae.TrainingError, match="environment 0 at its step 5 raised KeyError"
        ):
            play(driver, 5)
        driver.discard()
        for index in 1, 0:
            driver.use(index)
            assert not driver.has_lost_episodes()
            assert play(driver, 1)[0][0].reward.tolist() == [1, 1]
    assert set(psutil.Process().children()) <= before


class Forking(Scripted):
    """Its child lives until `signal` exists, or else makes it after a minute."""

    def __init__(self, signal):
        super().__init__(failure="dies")
        self.signal = signal

    def step(self, action):
        if not self.steps:
            multiprocessing.get_context("fork").Process(target=self._linger).start()
        return super().step(action)

    def _linger(self):
        deadline = time.monotonic() + 60
        while not self.signal.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        self.signal.touch()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.slow
def test_a_simulators_child_does_not_hide_a_workers_death(tmp_path):
    signal = tmp_path / "signal"
    with pytest.raises(jaxgae.TrainingError, match="died at its step 5"):
        collect(lambda: Forking(signal), "env.workers=1")
    assert not signal.exists()
    signal.touch()


@pytest.mark.slow
def test_a_worker_may_take_its_time_to_close(tmp_path):
    def make():
        def close():
            if env.steps:
                time.sleep(1.2)
                (tmp_path / str(id(env))).touch()

        env = Scripted()
        env.close = close
        return env

    collect(make, "env.workers=1")
    assert len(list(tmp_path.iterdir())) == 2


def test_only_our_own_copies_are_closed():
    mine, made = Scripted(), []
    collect(mine)
    collect(lambda: made.append(Scripted()) or made[-1])
    assert (mine.closed, [env.closed for env in made]) == (False, [True, True])


@pytest.mark.parametrize(
    ("env", "override", "message"),
    [
        (lambda: NormalizeObservation(SyncVectorEnv([Scripted])), "seed=0", "remove the Normalize"),
        (Scripted, "env.hold.ticks=[2]", "env.hold does not apply"),
        (lambda env=Scripted(): env, "seed=0", "a new environment each time"),  # noqa: B008
    ],
)
def test_what_cannot_work_is_refused(env, override, message):
    with pytest.raises(jaxgae.ConfigError, match=message):
        collect(env, override)


class Reporting(Scripted):
    """Reports its count, which is whole after its first action."""

    def step(self, action):
        *outcome, info = super().step(action)
        count = self.count if action == -1 else self.count + 0.5
        return *outcome, info | {"count": count, "boxed": np.array([count]), "note": "text"}


@pytest.mark.parametrize(
    ("env", "overrides"),
    [
        (Reporting, []),
        pytest.param(Reporting(), ["env.workers=1"], marks=SLOW),
        (lambda: SyncVectorEnv([Reporting] * 2), []),
        (lambda: SyncVectorEnv([Reporting] * 2, autoreset_mode=AutoresetMode.SAME_STEP), []),
    ],
)
def test_the_numbers_in_a_simulators_info_become_arrays(env, overrides):
    with contextlib.closing(make_driver(settings("env.num_envs=2", *overrides).env, env)) as driver:
        assert (driver.spec.masked, driver.spec.info) == (True, ())
        driver.expose_info()
        _, rows = collect_rows(driver, AGENT, weights(AGENT), 24)
    info = rows.timestep.info
    assert (
        set(info) == set(driver.spec.info) == {"count", "boxed", "d_ts", "action_mask", "wall_time"}
    )
    expected = rows.timestep.observation[..., 0] + 0.5 * (rows.action != -1)
    np.testing.assert_array_equal(info["count"], expected)
    np.testing.assert_array_equal(info["boxed"], expected[..., None])


def test_between_steps_a_vector_holds_the_users_own_environments():
    vector = SyncVectorEnv([Scripted] * 2)
    own, names = list(vector.envs), {*vars(vector)}
    with contextlib.closing(make_driver(settings().env, vector)) as driver:
        collect_rows(driver, AGENT, weights(AGENT), 2)
        assert (vector.envs, vars(vector).keys()) == (own, names)
