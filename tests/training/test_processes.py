"""Real processes: signals, a full disk, a second writer, and two machines on loopback."""

import contextlib
import functools
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import chex
import psutil
import pytest

import jaxgae
from tests.folders import arrays, assert_same_run, log, steps_saved
from tests.forks import Fork
from tests.toys import UNTUNED

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="uses prlimit")]

SMALL = "network.hidden=[8]", "learner.epochs=1", "eval.episodes=4", "env.max_episode_steps=50"
TRAIN = (
    "train",
    "cartpole",
    *SMALL,
    "total_steps=204_800",
    "log_every=512",
    "checkpoint_every=10_240",
)
PATIENCE = 300


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Return Popen's arguments for some code. The command keeps its programs where it chooses."""
    variables = {
        **os.environ,
        "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache")),
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "1",
    }
    return lambda code, *arguments: {
        "args": [sys.executable, "-c", UNTUNED + code, *arguments],
        "env": variables,
        "cwd": Path(__file__).parents[2],
        "text": True,
    }


@pytest.fixture(scope="module")
def start(python, tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("outputs"), itertools.count()
    serving = python("from tests.forks import serve; serve()")
    with (
        subprocess.Popen(**serving, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server,
        contextlib.ExitStack() as stack,
    ):
        assert server.stdout.readline() == "ready\n"

        def launch(*arguments, devices=1, **variables):
            process = Fork(server, folder / str(next(numbers)), arguments, devices, variables)
            stack.callback(process.close)
            return process

        yield launch


def finish(process, code=0):
    found, output = process.ending(PATIENCE)
    assert found == code, output
    assert "Traceback" not in output
    return output


def wait_until(process, condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.is_running(), process.output.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def wait_for_rows(process, folder, count):
    path = folder / "metrics.jsonl"
    wait_until(process, lambda: path.exists() and path.read_bytes().count(b"\n") >= count)


def test_a_run_survives_everything_and_ends_bit_for_bit_the_same(python, start, tmp_path):
    whole, run = tmp_path / "whole", tmp_path / "my run"
    # In a new interpreter, whose hashes and addresses are not those of the forks.
    command = python("from jaxgae.cli import app; app()", *TRAIN, "--out", whole)
    subprocess.run(**command, check=True, timeout=PATIENCE)

    process = start(*TRAIN, "--out", run)
    wait_until(process, (run / "config.json").exists)
    process.kill()
    process.wait()

    process = start("resume", run)
    wait_for_rows(process, run, 5)
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(jaxgae.ConfigError, match="another process is writing"):
        jaxgae.resume(run)
    process.send_signal(signal.SIGINT)
    process.send_signal(signal.SIGCONT)
    output = finish(process, 130)
    assert "before its first checkpoint" in output
    assert f"jaxgae resume '{run}'" in output
    assert steps_saved(run)[-1] == log(run)[-1]["step"]

    process = start("resume", run)
    wait_for_rows(process, run, len(log(run)) + 5)
    process.terminate()
    finish(process, 143)
    assert steps_saved(run)[-1] == log(run)[-1]["step"]

    process = start("resume", run)
    wait_until(process, lambda: any(run.glob("checkpoints/*.orbax-checkpoint-tmp")))
    process.kill()
    process.wait()

    process = start("resume", run)
    wait_for_rows(process, run, len(log(run)) + 30)
    process.rlimit(psutil.RLIMIT_FSIZE, (100, 100))
    output = finish(process, 1)
    assert "past its last good checkpoint" in output
    assert f"can be resumed from step {steps_saved(run)[-1]:,}" in output

    finish(start("resume", run))
    assert_same_run(run, whole)


def on_two_machines(start, *arguments, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster = "--coordinator", address, "--num-processes", 2, "--process-id"
    options |= {"JAX_COORDINATOR_BIND_ADDRESS": address}
    return [start(*cluster, index, *arguments, **options) for index in range(2)]


@pytest.mark.usefixtures("unplotted")
def test_two_machines_train_one_run_and_resume_it(start, tmp_path):
    both = functools.partial(on_two_machines, start)
    config = "cartpole", *SMALL, "total_steps=1024", "log_every=512"
    shared, alone = tmp_path / "shared", tmp_path / "alone"
    first, second = map(finish, both("train", *config, "--out", shared))
    assert ("run folder" in first, "run folder" in second) == (True, False)
    jaxgae.train(jaxgae.Config.load(*config, "max_devices=1"), out=alone)
    # Had the second machine's parameters drifted, its environments and gradients would differ.
    chex.assert_trees_all_close(arrays(shared), arrays(alone), rtol=1e-3, atol=1e-5)

    processes = both("resume", shared, "total_steps=1e8")
    wait_for_rows(processes[0], shared, 3)
    processes[1].terminate()
    for process in processes:
        finish(process, 143)
    steps = [row["step"] for row in log(shared)]
    assert steps == sorted(set(steps))
    assert steps_saved(shared) == [1024, steps[-1]]


@pytest.mark.usefixtures("unplotted")
def test_two_machines_step_their_own_simulators_and_outlast_a_death(start, tmp_path):
    both = functools.partial(on_two_machines, start, devices=2)
    shared, alone = tmp_path / "shared", tmp_path / "alone"
    config = (
        "cartpole",
        "env.id=python:tests.machines:Located",
        f"env.kwargs.folder='{tmp_path}'",
        "learner.id=python:tests.machines:Leaning",
        *("total_steps=128", "log_every=64", "num_seeds=2", "network.hidden=[8]"),
        *("env.num_envs=4", "learner.rollout_steps=16", "eval.episodes=4"),
    )
    for process in both("train", *config, "--out", shared):
        finish(process)
    first, second = ({*(tmp_path / f"seeds-{index}").read_text().split()} for index in range(2))
    assert len(first) == len(second)
    assert not first & second
    jaxgae.train(jaxgae.Config.load(*config), out=alone)
    assert {*(tmp_path / "seeds-0").read_text().split()} == first | second
    chex.assert_trees_all_close(arrays(shared), arrays(alone), rtol=1e-3, atol=1e-5)
    scores = [json.loads((run / "summary.json").read_text())["eval"] for run in (shared, alone)]
    assert scores[0]["return"] == scores[1]["return"]

    # One simulator of the second machine now raises, which stops its seed on both.
    (tmp_path / "fail-1").touch()
    survivor, victim = both("resume", shared, "total_steps=1e8")
    wait_for_rows(survivor, shared, 8)
    victim.kill()
    output = finish(survivor, 1)
    assert "seed 0 stopped at its last good state: on machine 1, environment 0" in output
    assert "error: lost contact with another machine" in output
    steps = [row["step"] for row in log(shared) if row["seed"] == 1]
    assert steps == list(range(64, steps[-1] + 1, 64))
    assert steps_saved(shared) == [128, steps[-1]]
    with pytest.warns(UserWarning, match="seed 0 failed earlier"):
        summary = jaxgae.resume(shared, total_steps=steps[-1] + 64).summary
    assert (summary["steps"], summary["failures"][1]) == (steps[-1] + 64, None)
