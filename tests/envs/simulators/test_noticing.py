"""What the driver notices by itself: ignored seeds, lost precision and stuck simulators."""

import contextlib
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

from jaxgae.adapters.simulators.seeding import SeedCheck, Trial
from tests.scripted import Counting, CountingTeam, driven, play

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


COPIES = r"copies that all play the same episodes, .* seed .* Drawing.model.streams\[0\]"


@pytest.mark.parametrize(
    ("env", "overrides", "message"),
    [
        (Drawing(own), [], COPIES),
        (lambda: Drawing(own, lambda: random.Random(0)), [], COPIES),
        (
            lambda: SyncVectorEnv([lambda: Drawing(own, lambda: np.random.RandomState(0))] * 2),
            [],
            COPIES,
        ),
        (
            CountingTeam(lambda: Drawing(own)),
            ["env.num_envs=3"],
            "copies.*CountingTeam.inner.model",
        ),
        (lambda: Drawing(own, np.random.default_rng), [], "seed does not decide the episodes"),
        (lambda: Drawing(lambda _: random.random()), [], "does not reach the global random"),
        (lambda: Drawing(lambda _: random.SystemRandom().random()), [], "gave different starts"),
        (
            Drawing(
                lambda env: env.model.streams[0].sample(), lambda: spaces.Box(0, 1, (), seed=0)
            ),
            [],
            COPIES,
        ),
        (Drawing(next_key, lambda: jax.random.key(0)), [], COPIES),
    ],
)
def test_an_ignored_seed_is_named_before_any_step(env, overrides, message):
    with pytest.warns(UserWarning, match=message), driven(env, *overrides):
        assert not getattr(env, "steps", 0)


def test_copies_that_are_out_of_reach_are_known_by_their_starts():
    with pytest.warns(UserWarning, match="copies that all play the same episodes"):
        SeedCheck(*(Trial([np.array([draw])] * 2, []) for draw in (0.6, 0.2, 0.9)))


def test_a_worker_tells_its_parent():
    env = gymnasium.wrappers.NormalizeObservation(Drawing(own))
    with pytest.warns(UserWarning, match=f"{COPIES}|NormalizeObservation") as caught:
        driven(env, "env.workers=1").thing.close()
    assert len({str(warning.message) for warning in caught}) == 2


def test_a_generator_that_only_steps_use_is_named_at_the_first():
    env = Drawing(own_in_steps)
    with driven(env) as driver, pytest.warns(UserWarning, match=COPIES):
        play(driver, 1)
    assert env.steps == 1


def test_the_search_passes_an_object_that_hides_its_dict():
    class Swig:
        @property
        def __dict__(self):
            raise AttributeError

    env = Drawing(own)
    env.handle = Swig()
    with pytest.warns(UserWarning, match=COPIES), driven(env):
        pass


def test_so_is_a_global_one():
    with (
        driven(Drawing(lambda env: env.count and np.random.rand())) as driver,
        pytest.warns(UserWarning, match="does not reach the global np.random"),
    ):
        play(driver, 1)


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
        "gymnasium:CartPole-v1",
        lambda: gymnasium.make_vec("CartPole-v1", 2),
    ],
)
def test_sound_simulators_hear_nothing(env):
    with driven(env) as driver:
        play(driver, 64)


class Gauge(Counting):
    def __init__(self, offset, unit, dtype=np.float64):
        super().__init__()
        self.offset, self.unit, self.dtype = offset, unit, dtype
        self.observation_space = spaces.Dict(
            a=spaces.Discrete(2), b=spaces.Box(0, 2**62, (2,), dtype)
        )

    def observe(self):
        return {
            "a": 0,
            "b": np.array([self.count, self.offset + self.unit * self.count], self.dtype),
        }


@pytest.mark.parametrize(
    "env",
    [
        Gauge(1.8e9, 30),
        Gauge(1_800_000_000, 1, np.int64),
        Gauge(1e-3, 1e-12),
        lambda: SyncVectorEnv([lambda: Gauge(1.8e9, 30)]),
        CountingTeam(lambda: Gauge(1.8e9, 30)),
    ],
)
def test_differences_that_float32_loses_are_named(env):
    named = r"observation\['b'\]\[1\] is near .* float32"
    with driven(env) as driver, pytest.warns(UserWarning, match=named):
        play(driver, 32)


@pytest.mark.parametrize(("offset", "unit"), [(1.8e9, 0), (1.8e9, 1e5), (0, 1e-12), (9.81, 2e-15)])
def test_those_that_it_keeps_are_not(offset, unit):
    with driven(Gauge(offset, unit)) as driver:
        play(driver, 32)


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


@pytest.mark.parametrize("workers", [0, 1])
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
@pytest.mark.skipif(sys.platform == "win32", reason="a process there keeps its dead parent's id")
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
