"""A fixed duration and named keys of `info`, by every route."""

import contextlib
import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import jaxgae
from jaxgae.adapters.simulators.driver import SimulatorDriver
from jaxgae.adapters.simulators.groups import LocalGroup
from jaxgae.adapters.simulators.pettingzoo import ParallelTeam, TeamGroup, TeamKeys
from jaxgae.adapters.simulators.steps import TimeKeys
from jaxgae.adapters.simulators.vector import VectorGroup
from jaxgae.adapters.simulators.workers import WorkerGroup

NAN = np.nan
ROUTES = ["local", "vector", "same step", "team", pytest.param("workers", marks=pytest.mark.slow)]


class Telling(gymnasium.Env):
    """Gives `infos` in turn, and ends with the last."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(2)

    def __init__(self, infos):
        self.infos, self.steps = infos, 0

    def reset(self, *, seed=None, options=None):
        self.left = list(self.infos)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        info = self.left.pop(0)
        return np.zeros(1, np.float32), 1.0, not self.left, False, info


class TellingTeam(Telling):
    possible_agents = agents = ("a", "b")

    def observation_space(self, name):
        return Telling.observation_space

    def action_space(self, name):
        return Telling.action_space

    def reset(self, seed=None):
        return dict.fromkeys(self.agents, super().reset()[0]), {}

    def step(self, actions):
        *outcome, infos = super().step(None)
        return *(dict.fromkeys(self.agents, part) for part in outcome), infos


def driver_for(route, infos, fixed=None):
    keys, make = TimeKeys(fixed=fixed), functools.partial(Telling, infos)
    mode = AutoresetMode.SAME_STEP if route == "same step" else AutoresetMode.NEXT_STEP
    groups = {
        "local": lambda: LocalGroup(make, range(2), keys),
        "workers": lambda: WorkerGroup(functools.partial(LocalGroup, make, keys=keys), 2, 1),
        "team": lambda: TeamGroup(
            lambda: ParallelTeam(TellingTeam(infos), TeamKeys(keys, None, None)), range(2), keys
        ),
    }
    make_group = groups.get(
        route, lambda: VectorGroup(SyncVectorEnv([make] * 2, autoreset_mode=mode), keys, False)
    )
    return contextlib.closing(SimulatorDriver(make_group, 2, None))


def play(driver, steps):
    driver.reset(jax.random.key(0))
    action = np.zeros((2, *driver.spec.member_shape), int)
    rows = [driver.receive(driver.send(None, action, None))[1] for _ in range(steps)]
    return jax.tree.map(lambda *x: np.array(x), *rows)


@pytest.mark.parametrize("route", ROUTES[:-1])
def test_a_fixed_duration_holds_only_where_none_is_reported(route):
    with driver_for(route, [{"hours": 3}, {"hours": 7}, {}], 2.5) as driver:
        np.testing.assert_array_equal(play(driver, 4).duration, np.full((4, 2), 2.5))
    refusal = pytest.raises(jaxgae.TrainingError, match=r"remove env\.duration")
    with driver_for(route, [{"d_ts": 4}], 2.5) as driver, refusal:
        play(driver, 1)


@pytest.mark.parametrize("route", ROUTES)
def test_named_keys_arrive_whenever_they_are_given(route):
    values = [2, True, np.float16(0.5), np.bool_(True), np.array([[3]]), jnp.array(1.5)]
    infos = [{"other": "text"}, *({"late": x} for x in values), {"episode": {"r": 7}, "a.b": 8}]
    with driver_for(route, infos) as driver:
        driver.expose_info(["late", "episode.r"])
        driver.expose_info(["a.b", "late"])
        driver.use(1)
        info = play(driver, 8).info
    assert driver.spec.info == ("late", "episode.r", "a.b")
    if route == "team":
        assert np.isnan([x[..., 1] for x in info.values()]).all()
        info = {key: x[..., 0] for key, x in info.items()}
    np.testing.assert_array_equal(info["late"].T, [[NAN, 2, 1, 0.5, 1, 3, 1.5, NAN]] * 2)
    np.testing.assert_array_equal(info["episode.r"].T, [[NAN] * 7 + [7]] * 2)
    np.testing.assert_array_equal(info["a.b"].T, [[NAN] * 7 + [8]] * 2)


def test_members_report_their_own_numbers_and_a_teams_counts_once():
    infos = [{"a": {"n": 1}, "b": {"n": 2}}, {"b": {"n": 3}}, {"n": 9, "b": {"n": 9}}]
    with driver_for("team", infos) as driver:
        driver.expose_info(["n"])
        np.testing.assert_array_equal(play(driver, 3).info["n"][:, 0], [[1, 2], [NAN, 3], [9, NAN]])


def test_a_vector_does_not_round_a_nested_number_to_its_neighbours_type():
    makers = [functools.partial(Telling, [{"episode": {"r": r}}]) for r in (1, 2.5)]
    group = VectorGroup(SyncVectorEnv(makers), TimeKeys(), False)
    with contextlib.closing(SimulatorDriver(lambda: group, 2, None)) as driver:
        driver.expose_info(["episode.r"])
        assert play(driver, 1).info["episode.r"].tolist() == [[1, 2.5]]


@pytest.mark.parametrize("calls", [[(), ["late"]], [["late"], ()]])
def test_named_keys_and_those_of_a_trial_step_add_up(calls):
    with driver_for("local", [{"early": np.ones(3)}, {"late": 2}]) as driver:
        for keys in calls:
            driver.expose_info(keys)
        info = play(driver, 2).info
    np.testing.assert_array_equal(info["early"][:, 0], [[1] * 3, [NAN] * 3])
    np.testing.assert_array_equal(info["late"][:, 0], [NAN, 2])


def test_named_keys_take_no_trial_step():
    env = Telling([{}])
    driver = SimulatorDriver(lambda: LocalGroup(lambda: env, [0], TimeKeys()), 1, None)
    with contextlib.closing(driver):
        driver.expose_info(["late"])
    assert env.steps == 0


@pytest.mark.parametrize("route", ["local", "vector", "team"])
@pytest.mark.parametrize("value", ["3", None, np.ones(2), np.array("3")])
def test_a_named_key_must_be_one_number(route, value):
    with driver_for(route, [{"late": value}]) as driver:
        driver.expose_info(["late"])
        with pytest.raises(jaxgae.TrainingError, match=r"step 1 gave info\['late'\] that is not"):
            play(driver, 1)
