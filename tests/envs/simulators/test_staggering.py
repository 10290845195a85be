"""Workers go at their own pace, and that changes no row."""

import functools
import os
import time

import chex
import jax
import pytest

import jaxgae
from experiments.benchmarks import slow_simulator
from jaxgae.adapters.simulators.workers import CAN_STAGGER
from tests.scripted import CountingTeam, Scripted
from tests.toys import settings

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CAN_STAGGER, reason="needs poll")]

STEPS = 16


class Overtaken(Scripted):
    """The first to reach step 3 waits there for another to reach 12. At 20 one fails."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def step(self, action):
        if self.folder and self.steps == 3 and self._is_first_to("wait"):
            deadline = time.monotonic() + 60
            while not (self.folder / "pass").exists():
                assert time.monotonic() < deadline, "the others waited too"
                time.sleep(0.01)
        if self.folder and self.steps == 12:
            self._is_first_to("pass")
        if self.folder and self.steps == 19 and self._is_first_to("fail"):
            raise KeyError("broken")
        observation, *rest = super().step(action)
        return observation * self.np_random.random(1, "f"), *rest

    def _is_first_to(self, deed):
        try:
            os.mkdir(self.folder / deed)
        except FileExistsError:
            return False
        return True


@pytest.mark.parametrize("team", [False, True], ids=["with a memory", "a team"])
def test_a_worker_overtakes_another_and_the_rows_are_those_of_one_process(team, tmp_path):
    def built(workers, folder):
        make = functools.partial(Overtaken, folder)
        sizes = "env.num_envs=3", f"env.workers={workers}", f"learner.rollout_steps={STEPS}"
        more = [] if team else ["network.memory=gru", "network.memory_size=4"]
        config = settings(*sizes, "learner.minibatches=1", *more)
        return jaxgae.make_algorithm(config, env=(lambda: CountingTeam(make)) if team else make)

    def rollout(algorithm, state):
        start = algorithm.learner.setup.collector.start({}, jax.random.key(1))
        return algorithm.learner.collect(state.replace(position=start))

    alone, shared = built(0, None), built(2, tmp_path)
    try:
        state = alone.init(jax.random.key(0))
        expected = rollout(alone, state)
        chex.assert_trees_all_equal(rollout(shared, state), expected, strict=True)
        assert (tmp_path / "wait").exists()
        with pytest.raises(jaxgae.TrainingError, match="at its step 20 raised KeyError"):
            shared.learner.collect(state.replace(position=expected[0]))
        # The other worker's unread step must not be taken for its next reply.
        chex.assert_trees_all_equal(rollout(shared, state), expected)
    finally:
        shared.driver.close()


def test_the_benchmark_runs(capsys):
    tiny = "--envs=2 --workers=1 --rounds=2 --steps=32 --rollout-steps=16 --milliseconds=0.01"
    slow_simulator.main([*tiny.split(), "--library"])
    printed = capsys.readouterr().out
    envs, alone, trained, _ = printed.splitlines()[-1].strip("| ").replace(",", "").split(" | ")
    assert envs == "2"
    assert min(float(alone), float(trained)) > 0
