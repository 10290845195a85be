"""What a worker loads, and what reaches the trainer from it."""

import os
import pickle
import sys

import chex
import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.spaces import Discrete

import jaxgae
from jaxgae.adapters.simulators.workers import CAN_STAGGER, _Column
from jaxgae.models.agent import bare_agent
from tests.rollouts import collect_rows
from tests.scripted import Counting, CountingTeam, driven, play


class Telling(Counting):
    def observe(self):
        return np.float32(["jax" in sys.modules])


def telling(sim, agent, rng):
    while True:
        yield agent.decide(int("jax" in sys.modules), action_mask=[True, False])


@pytest.mark.parametrize(
    "env",
    [
        "gymnasium:Telling-v0",
        lambda: CountingTeam(Telling),
        lambda: jaxgae.envs.from_simpy(telling, Discrete(2), Discrete(2)),
    ],
    ids=["Gymnasium", "PettingZoo", "SimPy"],
)
def test_a_worker_does_not_import_jax(env, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Telling-v0", Telling)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    # Workers get only this one, as other tests register classes whose modules import JAX.
    monkeypatch.setattr(gymnasium, "registry", {spec.id: spec})
    with driven(env, "env.workers=1") as driver:
        assert not play(driver, 1)[0][0].observation.any()


@pytest.mark.parametrize(
    "items",
    [
        [np.float32([1, 2]), np.float32([3, 4])],
        [np.int64(1), np.int64(2)],
        [np.eye(2)[::-1].T, np.eye(2)],
        [np.zeros(0), np.zeros(0)],
        [np.array(1.0), np.array(2.0)],
        [np.int8([1]), np.float64([0.5])],
        [np.zeros(1), np.zeros(2)],
        [np.zeros(1), {"a": np.ones(1)}],
    ],
)
def test_rows_arrive_as_they_were_sent(items):
    arrived = pickle.loads(pickle.dumps(_Column(items)))
    assert [*map(type, arrived)] == [*map(type, items)]
    chex.assert_trees_all_equal(arrived, items, strict=True)
    assert all(x.flags.writeable for x in arrived if isinstance(x, np.ndarray))


MADE = {}


class Spoiled(Counting):
    """In a worker that has a single environment, the third observation is NaN."""

    def __init__(self):
        super().__init__()
        self.made = MADE.setdefault(os.getpid(), [])
        self.made.append(None)

    def observe(self):
        return np.float32([np.nan if self.count == 3 and len(self.made) == 1 else 0])


@pytest.mark.slow
@pytest.mark.skipif(not CAN_STAGGER, reason="needs poll")
def test_a_bad_observation_of_a_later_worker_names_its_environment():
    with driven(Spoiled, "env.num_envs=3", "env.workers=2") as driver:
        agent = bare_agent(driver.spec)
        with pytest.raises(jaxgae.TrainingError, match="environment 2 at its step 3 gave an obs"):
            collect_rows(driver, agent, jax.jit(agent.init)(jax.random.key(0)), 4)
