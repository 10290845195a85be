"""Whatever stops a run, and whenever, what it had learned is still to be had."""

import signal

import chex
import pytest

import jaxgae
from jaxgae.training import runner
from tests.folders import steps_saved
from tests.scripted import Scripted
from tests.toys import bare, settings

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unplotted")]

SHORT = bare("total_steps=512", "eval.episodes=2")
IMITATING = settings(
    "total_steps=512", "learner.epochs=1", "learner.imitation_steps=256", "eval.episodes=0"
)


def failing(at, failure):
    """Return a factory, of whose simulators the first calls `failure` at one of its steps."""
    made = []

    class Failing(Scripted):
        def step(self, action):
            made[:] = made or [self]
            if made[0] is self and self.steps == at:
                self.steps += 1
                failure()
            return super().step(action)

    return Failing


def sending(kind):
    return lambda *_: signal.raise_signal(kind)


def crash():
    raise OSError("the licence server is down")


@pytest.fixture(autouse=True)
def ctrl_c():
    """A shell that runs these tests in the background has turned it off."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (sending(signal.SIGINT), KeyboardInterrupt),
        (sending(signal.SIGTERM), SystemExit),
        (crash, jaxgae.TrainingError),
    ],
)
def test_a_run_without_a_folder_loses_only_the_chunk_that_it_was_in(failure, raised):
    expected = jaxgae.train(SHORT, env=Scripted, callbacks=[lambda report: True])
    with pytest.raises(raised, match=r"jaxgae\.recover\(\)"):
        jaxgae.train(SHORT, env=failing(100, failure))
    with pytest.raises(raised):  # This one has learned nothing.
        jaxgae.train(SHORT, env=failing(10, failure))
    chex.assert_trees_all_equal(jaxgae.recover().policy().params, expected.policy().params)
    assert [row["step"] for row in jaxgae.resume(jaxgae.recover()).metrics] == [256, 512]


def test_a_stopped_sweep_gives_the_combinations_that_it_had_begun():
    grid = {"env.kwargs.stops": [False, True, None]}

    def make(stops):
        return Stopping() if stops else Scripted()

    Stopping = failing(100, sending(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        jaxgae.sweep(SHORT, grid, env=make)
    so_far = jaxgae.recover()
    assert [row["settings"]["env.kwargs.stops"] for row in so_far.table] == [False, True]
    assert [result.steps for result in so_far.results] == [512, 256]


def test_a_final_evaluation_that_fails_can_be_repeated():
    with pytest.warns(UserWarning, match="trained, but has no score.*licence"):
        result = jaxgae.train(SHORT, env=failing(129, crash))
    assert "licence" in result.summary["failures"][0]
    again = jaxgae.resume(result, env=Scripted)
    assert (again.summary["failures"], again.summary["eval"]["episodes"]) == ([None], [2])
    chex.assert_trees_all_equal(again.policy().params, result.policy().params)


def test_a_dead_simulator_of_the_evaluation_costs_one_score():
    dead = []

    class Mortal(Scripted):
        def reset(self, *, seed=None, options=None):
            # Only the evaluation resets with a seed after it has taken steps.
            if seed is not None and self.steps and not dead:
                dead.append(self)
            if self in dead:
                crash()
            return super().reset(seed=seed)

    config = jaxgae.Config.load(SHORT, "num_seeds=2", "eval.every=256")
    with pytest.warns(UserWarning, match="seed 1 goes on without an evaluation.*licence"):
        result = jaxgae.train(config, env=Mortal)
    assert dead[0].closed
    assert ["eval.best" in row for row in result.metrics] == [True, False, True, True]
    assert result.summary["failures"] == [None, None]


def test_imitation_begins_only_in_a_folder_that_can_be_resumed(tmp_path, monkeypatch):
    def rule(seen, mask):
        return 0

    (tmp_path / "file").touch()
    with pytest.raises(jaxgae.ConfigError, match="cannot write"):
        jaxgae.train(IMITATING, env=failing(0, crash), start_from=rule, out=tmp_path / "file/run")
    run = tmp_path / "run"
    with pytest.raises(SystemExit):
        jaxgae.train(IMITATING, env=failing(9, sending(signal.SIGTERM)), start_from=rule, out=run)

    # Now it gets through the imitation, and is stopped while training compiles.
    start = runner.Runner.start

    def stopped_start(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return start(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(runner.Runner, "start", stopped_start)
        with pytest.raises(SystemExit), pytest.warns(UserWarning, match="starts again"):
            jaxgae.resume(run, env=Scripted, start_from=rule)
    assert steps_saved(run) == [0]
    for policy in (jaxgae.recover().policy(), jaxgae.load_policy(run)):
        assert policy.probabilities([1], action_mask=[1, 1, 0])[1] > 0.9
    assert jaxgae.resume(run, env=Scripted).steps == 512
