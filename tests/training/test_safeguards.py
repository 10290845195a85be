"""What would otherwise be a silent wrong answer, or a run that is lost at its end."""

import contextlib
import json
import shutil
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from typer.testing import CliRunner

import jaxgae
from jaxgae import ConfigError, TimeStep
from jaxgae.cli import app, process
from jaxgae.envs import jax_driver
from jaxgae.learners.faults import FAULTS, first_fault, first_stray
from jaxgae.storage import orbax, store
from jaxgae.storage.folder import RunFolder
from jaxgae.training import resources
from tests.folders import arrays, log, steps_saved
from tests.policies.making import random_policy, randomized
from tests.rollouts import collect_rows
from tests.scripted import Scripted
from tests.toys import Bandit, Counter, bare, settings

pytestmark = pytest.mark.usefixtures("unplotted")

KEY = jax.random.key(0)
SHORT = bare("total_steps=512", "checkpoint_every=256", "eval.episodes=2")


class Gives:
    """Gives the same step again and again."""

    def __init__(self, seen=None, taken=None, start=0, **fields):
        self.observation_space, self.action_space = (
            seen or spaces.Discrete(1),
            taken or spaces.Discrete(2),
        )
        self.start, self.fields = start, fields

    def reset(self, key):
        return (), TimeStep(observation=self.start, action_mask=self.fields.get("action_mask"))

    def step(self, key, state, action):
        return (), TimeStep(**{"observation": self.start, **self.fields})


def fresh(env):
    algorithm = jaxgae.make_algorithm(settings("network.hidden=[]"), env=env)
    return algorithm.driver, randomized(algorithm.agent)


def rows_of(env):
    driver, policy = fresh(env)
    return policy._agent, collect_rows(driver, policy._agent, policy._weights, 2)[1]


# Data


@pytest.mark.parametrize(
    ("seen", "terminated", "part"),
    [
        ((2, 0.5), False, 0),
        ((0.5, 0.5), False, 0),
        ((1, 1.5), False, 1),
        ((1, 1.5), True, -1),
        ((1, 0.1), False, -1),
    ],
)
def test_an_observation_outside_its_space_is_found(seen, terminated, part):
    space = spaces.Tuple([spaces.Discrete(2), spaces.Box(0.1, 1, (), np.float64)])
    _, rows = rows_of(Gives(space, start=(0, 1.0), observation=seen, terminated=terminated))
    assert first_stray(space, rows) == part


@pytest.mark.slow
def test_training_names_a_box_that_left_its_space_once_and_refuses_a_discrete_part():
    space = spaces.Dict(level=spaces.Box(0, 1, ()), queue=spaces.Discrete(2))
    start = {"level": 0.0, "queue": 0}
    env = Gives(space, start=start, observation={"level": 2.0, "queue": 1})
    with pytest.warns(UserWarning, match="part 'level' lies outside its space") as told:
        policy = jaxgae.train(SHORT, env=env).policy()
    assert len(told) == 1
    with pytest.warns(UserWarning, match="part 'level' lies outside its space"):
        jaxgae.evaluate(policy, SHORT, env=env)
    env = Gives(space, start=start, observation={"level": 2.0, "queue": 2})
    with pytest.raises(jaxgae.TrainingError, match="part 'queue' lies outside its space"):
        jaxgae.train(SHORT, env=env)
    with pytest.raises(jaxgae.TrainingError, match="part 'queue' lies outside its space"):
        jaxgae.evaluate(policy, SHORT, env=env)


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"reward": 4.0}, "do not add up"),
        ({"reward_offsets": [0, -1]}, "reward_offsets or reward_spans that are negative"),
        ({"reward_spans": [np.nan, 1]}, "reward_offsets or reward_spans that are negative"),
    ],
)
def test_payments_are_checked(fields, fault):
    agent, rows = rows_of(Gives(**{"reward_parts": [2, 3], "reward_offsets": [0, 1], **fields}))
    assert fault in FAULTS[first_fault(agent, rows)[0]]


def test_an_unused_payment_may_be_padded_with_any_offset():
    assert first_fault(*rows_of(Gives(reward_parts=[2, 0], reward_offsets=[0, -1])))[0] == -1


def test_a_reward_that_is_left_out_is_the_sum_of_its_parts():
    env = Gives(reward_parts=[2, 3], reward_offsets=[0, 1])
    assert jaxgae.envs.RandomHold(env, ticks=(2,)).step(KEY, (), 0)[1].reward == 10
    with pytest.raises(ConfigError, match="reward_parts and reward_offsets together"):
        fresh(Gives(reward_parts=[2, 3]))


@pytest.mark.parametrize(
    "mask", [[True, True, True, False], [1, 1, 1, -1], {"a": ([1, 1], [1, 0])}]
)
def test_a_hold_reads_a_mask_in_any_form(mask):
    env = Gives(taken=spaces.Dict(a=spaces.MultiDiscrete([2, 2])), action_mask=mask)
    held = jaxgae.envs.RandomHold(env, ticks=(4,))
    assert [held.step(KEY, (), {"a": jnp.array(x)})[1].duration for x in ([1, 0], [1, 1])] == [4, 1]


@pytest.mark.parametrize(
    ("start", "later", "terminated", "is_refused"),
    [
        (0, 0.5, False, True),
        (0, 300, False, True),
        (0.5, 0, True, True),
        (0, 0.5, True, False),
        (1.0, 255.0, False, False),
    ],
)
def test_an_observation_must_survive_its_cast_to_bytes(start, later, terminated, is_refused):
    env = Gives(
        spaces.Box(0, 255, (), np.uint8), start=start, observation=later, terminated=terminated
    )
    refused = pytest.raises(jaxgae.TrainingError, match="dtype of one byte: scale and cast it")
    with refused if is_refused else contextlib.nullcontext():
        assert jaxgae.evaluate(lambda seen, mask: 0, SHORT, env=env).times.min() > 0


@pytest.mark.parametrize(
    ("taken", "message", "can_be_played"),
    [
        (spaces.Box(0, 0.5, ()), "had the space Box.* do not fit", False),
        (spaces.Box(-1, 2, ()), "had the space Box.* do not fit", True),
        (spaces.Discrete(2), "trained with action masks, but this environment gives none", False),
    ],
)
def test_a_policy_needs_its_masks_and_bounds(taken, message, can_be_played):
    env, is_discrete = Gives(taken=taken), isinstance(taken, spaces.Discrete)
    trained = taken if is_discrete else spaces.Box(0, 1, ())
    policy = random_policy(env.observation_space, trained, masked=is_discrete)
    with pytest.raises(ConfigError, match=message):
        jaxgae.make_algorithm(settings(), env=env, start_from=policy)
    with contextlib.nullcontext() if can_be_played else pytest.raises(ConfigError, match=message):
        assert jaxgae.evaluate(policy, SHORT, env=env).reward_rate == 0


def test_actions_that_float32_cannot_resolve_are_refused():
    env = Gives(taken=spaces.Box(1e9, 1e9 + 10, (), np.float64))
    with pytest.raises(ConfigError, match="float32, which has few values inside"):
        jaxgae.make_algorithm(settings(), env=env)
    with pytest.raises(ConfigError, match="float32, which has few values inside"):
        jaxgae.evaluate(lambda seen, mask: 1e9 + 5, SHORT, env=env)


def test_a_lone_callback_is_refused_before_training():
    with pytest.raises(jaxgae.ConfigError, match="must be a list"):
        jaxgae.train({"env.id": "CartPole"}, callbacks=print)


@pytest.mark.slow
def test_a_callback_that_changes_the_environment_is_stopped():
    env = Bandit()

    def change(report):
        env.note = report.steps
        env.rewards = (2.0,) if report.steps == 512 else env.rewards

    with pytest.raises(jaxgae.TrainingError, match="changed during the run"):
        jaxgae.train(SHORT, env=env, callbacks=[change])
    assert env.note == 512, "an attribute that steps do not read may change"


@pytest.mark.slow
def test_a_callback_that_changes_one_of_several_copies_is_stopped():
    env = Scripted()
    with pytest.raises(jaxgae.TrainingError, match="other environments are copies"):
        jaxgae.train(SHORT, env=env, callbacks=[lambda report: setattr(env, "bonus", report.steps)])


def test_keys_of_another_generator_work():
    algorithm = jaxgae.make_algorithm("cartpole")
    state = jax.eval_shape(algorithm.init, jax.random.key(0, impl="rbg"))
    assert jax.eval_shape(algorithm.step, state)[0] == state


@pytest.mark.slow
def test_check_takes_a_config(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('[env]\nid = "JobSelection"\nkwargs = { pay = [7, 7, 7] }')
    assert (
        "rewards: 0 to 7,"
        in CliRunner().invoke(app, ["check", str(path), "network.hidden=[]"]).output
    )
    assert "is not a config file" in CliRunner().invoke(app, ["check", "lost.toml"]).output


# Saving and resuming


class Untouchable(Counter):
    def step(self, key, state, action):
        jax.debug.callback(lambda: pytest.fail("a step was taken"))
        return super().step(key, state, action)


@pytest.mark.slow
@pytest.mark.parametrize("module", ["jaxgae.storage.orbax", "matplotlib.figure"])
def test_a_broken_library_is_found_before_the_first_step(module, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=module):
        jaxgae.train(SHORT, env=Untouchable(), out=tmp_path)
    assert not list(tmp_path.glob("[!.]*"))


@pytest.mark.slow
def test_sigterm_in_the_final_evaluation_closes_the_simulators(tmp_path):
    made, trained = [], []

    class Stopping(Scripted):
        def reset(self, **options):
            made.append(self)
            if trained:
                signal.raise_signal(signal.SIGTERM)
            return super().reset(**options)

    with pytest.raises(SystemExit, match="143"):
        jaxgae.train(SHORT, env=Stopping, out=tmp_path, callbacks=[lambda _: not trained.append(1)])
    assert (all(env.closed for env in made), steps_saved(tmp_path)) == (True, [256])


def test_a_url_is_not_taken_for_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = CliRunner().invoke(app, ["train", "cartpole", "--out", "gs://bucket/run"])
    assert ("gs:// is a URL" in outcome.output, list(tmp_path.iterdir())) == (True, [])


def pushing(high=1, seen=9):
    space = spaces.Dict({"a.b": spaces.Box(0, seen, ()), "a": spaces.Dict(b=spaces.Discrete(2))})
    taken = spaces.Tuple([spaces.Box(0, high, ()), spaces.Discrete(2)])
    return Gives(space, taken, start={"a.b": 5.0, "a": {"b": 1}}, reward=1.0)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    sizes = "total_steps=512", "checkpoint_every=256", "learner.epochs=1", "network.hidden=[]"
    config = settings(*sizes, "eval.episodes=0")
    return jaxgae.train(config, env=pushing(), out=tmp_path_factory.mktemp("whole")).run_dir


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


@pytest.mark.slow
def test_keys_with_dots_do_not_collide(whole):
    stored = arrays(whole)
    assert [stored[f"context.observation.{name}"][0, 0] for name in ("a%2Eb", "a.b")] == [5, 1]


@pytest.mark.slow
def test_a_checkpoint_that_only_fails_to_load_is_not_called_damaged(run, monkeypatch):
    def fail(path):
        raise ValueError("RESOURCE_EXHAUSTED: too many open files")

    monkeypatch.setattr(orbax, "restore", fail)
    with pytest.raises(ConfigError, match=r"cannot read the checkpoint .*512: RESOURCE_EXHAUSTED"):
        jaxgae.resume(run, env=pushing())
    assert steps_saved(run) == [256, 512]


@pytest.mark.slow
def test_other_bounds_are_named(run):
    with pytest.raises(ConfigError, match=r"action's part '0' had the space Box\(0.0, 1.0.*100"):
        jaxgae.resume(run, env=pushing(high=100))
    with pytest.raises(ConfigError, match=r"observation's part 'a\.b' had the space"):
        jaxgae.resume(run, env=pushing(seen=10))


@pytest.mark.slow
def test_a_run_resumes_with_more_environments(run):
    jaxgae.resume(run, env=pushing(), total_steps=1500, num_envs=6)
    assert [row["step"] for row in log(run)] == [256, 512, 896, 1280, 1664]
    assert arrays(run)["optimizer.0.count"] == 5 * 4
    assert log(run)[2]["learning_rate"] == pytest.approx(3e-3 * (1 - 1 / 4))
    assert json.loads((run / "config.json").read_text())["env"]["num_envs"] == 6


@pytest.mark.slow
def test_steps_are_counted_past_32_bits(run):
    description, stored = store.last_good(folder := RunFolder(run))
    far = {**description, "step": 2**33}, {**stored, "iteration": np.int32([2**25])}
    store.save(folder, 2**33, *far)
    store.prune(folder, keep=1)
    with pytest.warns(UserWarning, match="the log lacks steps"):
        result = jaxgae.resume(run, env=pushing(), total_steps=2**33 + 256)
    assert (result.metrics[-1]["step"], steps_saved(run)) == (2**33 + 256, [2**33, 2**33 + 256])


@pytest.mark.slow
def test_a_log_as_an_editor_saves_it(run):
    folder = RunFolder(run)
    rows, lines = folder.read_metrics(), folder.metrics.read_text().splitlines()
    folder.metrics.write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    assert (folder.read_metrics(), folder.has_rows_after(rows)) == (rows, False)
    folder.metrics.write_text(lines[0].replace('"time"', '"tmie"'))
    with pytest.raises(ConfigError, match=r"line 1 of .* lacks 'time'"):
        folder.read_metrics()


def test_a_damaged_compilation_cache_is_repaired(tmp_path):
    for name in ("whole-cache", "whole-atime", "cut-cache"):
        (tmp_path / name).touch()
    process._drop_unfinished_entries(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"whole-cache", "whole-atime"}


# Limits


@pytest.mark.parametrize(
    ("env", "override", "message"),
    [
        (Gives(spaces.Discrete(10**6)), "seed=0", "1,000,000 discrete choices of the observation"),
        (Gives(taken=spaces.Discrete(10**12)), "seed=0", "discrete choices of the action"),
        (
            Gives(spaces.Tuple([spaces.Discrete(1)] * 1001), start=[0] * 1001),
            "seed=0",
            "1,001 parts",
        ),
        (Gives(), "num_seeds=1e9", "seeds in one program"),
    ],
)
def test_what_is_past_a_limit_is_refused(env, override, message):
    with pytest.raises(ConfigError, match=f"{message}.* more than the limit"):
        jaxgae.train(settings(override), env=env)


def test_a_sweep_past_the_limit_is_refused_before_it_is_listed():
    with pytest.raises(ConfigError, match="1,000,000,000 combinations"):
        jaxgae.sweep(
            "cartpole", dict.fromkeys(["seed", "total_steps", "log_every"], range(1, 1001))
        )


def test_a_sweeps_lock_guards_its_folders(tmp_path):
    sweep = RunFolder(tmp_path)
    sweep.sweep_plan.touch()
    with sweep.locked(), RunFolder(tmp_path / "0", in_held_sweep=True).locked():
        assert not (tmp_path / "0/.lock").exists()
        with (
            pytest.raises(ConfigError, match="another process is writing"),
            RunFolder(tmp_path / "0").locked(),
        ):
            pass


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/job",
            {
                "pod/memory.max": "5000",
                "pod/job/memory.max": "max",
                "pod/job/cpu.max": "50000 100000",
                "cpu.max": "max 100000",
            },
        ),
        (
            "4:memory:/pod/job\n3:cpu,cpuacct:/pod",
            {
                "memory/pod/memory.limit_in_bytes": "5000",
                "cpu/pod/cpu.cfs_quota_us": "100",
                "cpu/pod/cpu.cfs_period_us": "100",
            },
        ),
    ],
)
def test_the_limits_of_a_container_count(membership, files, tmp_path, monkeypatch):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_GROUPS", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    assert (resources.capacity(1), resources.cores()) == (5000, 1)


def test_many_episodes_with_large_observations_are_played_in_rounds(monkeypatch):
    large = Gives(spaces.Box(0, 1, (4096,)), start=jnp.zeros(4096))
    assert fresh(large)[0].resized(10**6).num_envs == 128
    monkeypatch.setattr(jax_driver, "_STEP_BYTES", 1)  # Now any observation is large.
    driver, policy = fresh(env := Gives(reward=1.0, terminated=True))
    assert driver.resized(200).num_envs == 128
    score = jaxgae.evaluate(policy, {"eval": {"episodes": 200}}, env=env)
    assert score.returns.tolist() == [1] * 200
