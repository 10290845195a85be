"""Mistakes that raise no error: ignored seeds, unlike copies, lost precision, stuck simulators."""

import contextlib
import functools
import itertools
import random
import subprocess
import sys
import time
import types
import warnings

import gymnasium
import jax
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import jaxgae
from tests.scripted import Counting, CountingTeam, driven, play
from tests.toys import settings

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Drawing(Counting):
    """Observes `draw(self)`, and keeps a generator of its own inside its model."""

    def __init__(self, draw, make=lambda: np.random.default_rng(0)):
        super().__init__()
        self.draw, self.model = draw, types.SimpleNamespace(streams=[make()])

    def observe(self):
        return np.float32([self.draw(self)])


def own(env):
    return env.model.streams[0].random()


def own_in_steps(env):
    return env.count and own(env)


def next_key(env):
    env.model.streams[0], used = jax.random.split(env.model.streams[0])
    return jax.random.uniform(used)


@pytest.mark.parametrize(
    "env",
    [
        lambda: SyncVectorEnv([lambda: Drawing(own)] * 2),
        Drawing(next_key, lambda: jax.random.key(0)),
    ],
)
def test_starts_that_are_alike_for_all_seeds_are_refused_before_any_step(env):
    with pytest.raises(jaxgae.ConfigError, match="all environments start alike"):
        driven(env)
    assert not getattr(env, "steps", 0)


def test_starts_that_are_alike_by_chance_are_not():
    draws = iter([0, 0, 1, 1, 0, 0, 1, 1, 0, 1])
    with pytest.warns(UserWarning, match="runs may not repeat"):
        driven(lambda: Drawing(lambda _: next(draws), list)).__exit__()


@pytest.mark.parametrize(
    "env", [lambda: Drawing(own, np.random.default_rng), lambda: Drawing(lambda _: random.random())]
)
def test_starts_that_do_not_repeat_are_named(env):
    with pytest.warns(UserWarning, match="runs may not repeat"), driven(env):
        pass


@pytest.mark.parametrize(
    "env",
    [
        Drawing(own),
        Drawing(own_in_steps),
        Drawing(own_in_steps, lambda: random.Random(0)),
        Drawing(own_in_steps, np.random.RandomState),
        Drawing(lambda env: env.model.streams[0].sample(), lambda: spaces.Box(0, 1, (), seed=0)),
        CountingTeam(lambda: Drawing(own_in_steps)),
        lambda: Drawing(own_in_steps),
        lambda: CountingTeam(lambda: Drawing(own)),
    ],
)
def test_copies_that_would_draw_the_same_numbers_are_refused(env):
    with pytest.raises(jaxgae.ConfigError, match="generator that the seed of reset does not reach"):
        driven(env)
    assert callable(env) or getattr(env, "inner", env).steps == 0


def test_one_environment_may_keep_its_generator():
    with driven(Drawing(own_in_steps), "env.num_envs=1") as driver:
        assert len({step.observation.item() for step, _ in play(driver, 4)}) == 4


def test_the_trial_of_a_copy_may_fail():
    class Choosy(Drawing):
        def step(self, action):
            assert action == 1
            return super().step(action)

    with driven(Choosy(lambda env: env.count)) as driver:
        assert play(driver, 1, [1, 1])[0][0].reward.tolist() == [1, 1]


class Body(Counting, gymnasium.utils.EzPickle):
    def __init__(self):
        super().__init__(length=50)
        gymnasium.utils.EzPickle.__init__(self)
        self.handle = next(HANDLES)


HANDLES = itertools.count()


def test_an_instance_that_is_rebuilt_may_have_been_used():
    body = gymnasium.make(
        gymnasium.envs.registration.EnvSpec("Body-v0", Body), disable_env_checker=True
    )
    for _ in range(2):
        with driven(body) as driver:
            assert play(driver, 50)[-1][0].terminated.all()
        body.action_space.sample()


@pytest.mark.parametrize("length", [3, 40])
def test_copies_that_would_lose_a_change_are_refused(length):
    body = Body()
    body.length = length
    with pytest.raises(jaxgae.ConfigError, match="pass a function"):
        driven(body)
    with driven(body, "env.num_envs=1") as driver:
        assert play(driver, length)[-1][0].terminated.all()
        with pytest.raises(jaxgae.ConfigError, match="pass a function"):
            driver.use(1)


@pytest.mark.parametrize("layer", [lambda env: env, lambda env: env.unwrapped])
def test_a_change_to_any_layer_of_an_instance_shows_while_it_has_copies(layer):
    env = gymnasium.wrappers.MaxAndSkipObservation(Counting(), 2)
    with driven(env, "env.num_envs=1") as driver:
        assert driver.snapshot() is None
        driver.use(1)
        before = driver.snapshot()
        assert driver.snapshot() == before
        layer(env).bonus = 1
        assert driver.snapshot() != before


def test_arguments_that_an_instance_lacks_are_refused():
    for env in Counting(length=3), jaxgae.envs.JobSelection():
        with pytest.raises(jaxgae.ConfigError, match=r"env\.kwargs\.length cannot reach"):
            driven(env, "env.kwargs.length=4")
    config = jaxgae.Config.load("n_model")
    with driven(
        jaxgae.envs.QueueingNetwork(**config.env.kwargs), {"env.kwargs": config.env.kwargs}
    ):
        pass


@pytest.mark.parametrize("limit", [2, 7])
def test_a_time_limit_replaces_an_instances_own_for_the_run(limit):
    env = gymnasium.wrappers.TimeLimit(Counting(length=50), 4)
    with driven(env, f"env.max_episode_steps={limit}") as driver:
        cut = [step.truncated.all() for step, _ in play(driver, 2 * limit)]
    assert np.flatnonzero(cut).tolist() == [limit - 1, 2 * limit - 1]
    env.reset()
    assert [env.step(0)[3] for _ in range(4)] == [False, False, False, True]


def test_a_limit_that_cannot_be_lengthened_is_named():
    team = CountingTeam()
    team.max_cycles = 5
    with pytest.raises(jaxgae.ConfigError, match="ends its episodes at max_cycles = 5"):
        driven(team, "env.max_episode_steps=6")


class Reseeding(Drawing):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.model.streams[0] = np.random.default_rng(seed)
        return super().reset(seed=seed)


@pytest.mark.parametrize(
    "env",
    [
        Counting,
        CountingTeam,
        Drawing(lambda env: env.episodes),
        Drawing(lambda env: env.np_random.random()),
        Drawing(lambda env: np.random.default_rng(0).random()),
        Reseeding(own),
        Reseeding(own_in_steps),
        lambda: Reseeding(own_in_steps),
        lambda: Drawing(own_in_steps, np.random.default_rng),
        functools.partial(Drawing, own_in_steps, lambda shared=random.Random(0): shared),  # noqa: B008
        "gymnasium:CartPole-v1",
        lambda: gymnasium.make_vec("CartPole-v1", 2),
    ],
)
def test_sound_simulators_hear_nothing(env):
    with driven(env) as driver:
        play(driver, 2)


@pytest.mark.slow
def test_differences_that_float32_loses_are_named():
    class Clock(Counting):
        observation_space = spaces.Box(0, 2e9, (1,), np.float64)

        def observe(self):
            return np.array([1.8e9 + 30 * self.count])

    config = settings("total_steps=256", "eval.episodes=0")
    with pytest.raises(jaxgae.ConfigError, match="float32 loses its differences"):
        jaxgae.train(config, env=Clock)


@pytest.mark.parametrize(
    ("offset", "step", "is_lost"), [(1e6, 0.01, True), (1e9 + 1, 0, False), (1, 1e-9, False)]
)
def test_a_rule_is_not_scored_on_readings_that_were_lost(offset, step, is_lost):
    class Gauge(Counting):
        observation_space = spaces.Box(0, 2e9, (1,), np.float64)

        def observe(self):
            return np.array([offset + step * self.count])

    refused = pytest.raises(jaxgae.ConfigError, match="subtract a fixed offset")
    with refused if is_lost else contextlib.nullcontext():
        assert jaxgae.evaluate(lambda seen, mask: 0, settings(), env=Gauge).steps.all()


class Stuck(Counting):
    """Its second step makes the file `waiting`, and waits until that is removed."""

    def __init__(self, waiting):
        super().__init__()
        self.waiting = waiting

    def step(self, action):
        if self.steps == 1 and action:
            self.waiting.touch()
            deadline = time.monotonic() + 30
            while self.waiting.exists() and time.monotonic() < deadline:
                time.sleep(0.01)
        return super().step(action)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_stuck_simulator_is_named_and_left_to_finish(workers, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxgae.adapters.simulators.driver.PATIENCE_SECONDS", 0.05)
    waiting, said = tmp_path / "waiting", []

    def release(message, *_):
        if f"environment {'0, 1' if workers else 1} at its step 2" in str(message):
            said.append(message)
            waiting.unlink(missing_ok=True)

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = release
        with driven(Stuck(waiting), f"env.workers={workers}") as driver:
            play(driver, 3, actions=[0, 1])
    assert said


@pytest.mark.slow
def test_a_busy_worker_does_not_outlive_its_parent(tmp_path):
    waiting = tmp_path / "waiting"
    program = (
        f"import pathlib, sys; from {__name__} import Stuck, driven, play\n"
        "with driven(Stuck(pathlib.Path(sys.argv[1])), 'env.workers=1') as d: play(d, 2, [0, 1])"
    )
    with subprocess.Popen([sys.executable, "-c", program, waiting]) as parent:
        while not waiting.exists() and parent.poll() is None:
            time.sleep(0.05)
        (worker,) = psutil.Process(parent.pid).children()
        parent.kill()
    deadline = time.monotonic() + 15
    with contextlib.suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.1)
