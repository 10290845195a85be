"""Benchmarks take turns, and compare two commits. No test judges a speed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from experiments.benchmarks import turns

CHECKOUT = Path(__file__).parents[1]
COUNTS = "for n in range(3): print('noise'); print('figure', n, flush=True); input()"


def test_a_contestant_gives_one_figure_a_turn_after_its_first():
    with turns.started(sys.executable, "-c", COUNTS) as process:
        assert [turns.turn(process), turns.turn(process)] == [1, 2]
        with pytest.raises(SystemExit, match="ended early, with status 0"):
            turns.turn(process)


@pytest.mark.slow
def test_a_checkout_is_set_beside_a_commit():
    command = "-m experiments.benchmarks.against_commit HEAD two_state"
    # With these given, there is no survey to compile.
    given = "time.gamma=0.9 time.lam=0.9 learner.entropy_weight=0 learner.restarts=false"
    sizes = f"{given} network.hidden=[] env.num_envs=4 --steps 512 --chunks 2 --rounds 1"
    ran = subprocess.run(
        [sys.executable, *command.split(), *sizes.split()],
        cwd=CHECKOUT,
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    )
    ratios = dict(re.findall(r"(.+), times HEAD's: (\S+)", ran.stdout))
    assert ratios.keys() == {"speed", "compile time"}
    assert all(float(ratio) > 0 for ratio in ratios.values())


@pytest.mark.slow
def test_a_second_call_is_set_beside_the_first():
    command = sys.executable, "-m", "experiments.benchmarks.second_call", "--rounds=1", "--cases=1"
    ran = subprocess.run(command, cwd=CHECKOUT, check=True, stdout=subprocess.PIPE, text=True)
    assert re.search(r"\| a JAX environment \| [\d.]+ \| [\d.]+ \| [\d.]+ \(", ran.stdout)
