"""Benchmarks take turns, and compare two commits. No test judges a speed."""

import contextlib
import io
import re
import runpy
import sys
from pathlib import Path

import pytest

from experiments.benchmarks import alternating, turns

CHECKOUT = Path(__file__).parents[1]
COUNTS = "for n in range(3): print('noise'); print('figure', n, flush=True); input()"


@pytest.fixture
def script(monkeypatch):
    """Run a module as `python -m` does, but in this process, and return what it printed."""
    monkeypatch.chdir(CHECKOUT)

    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module, *arguments])
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                runpy.run_module(module, run_name="__main__")
            except SystemExit as ending:
                if ending.code:
                    raise
        return printed.getvalue()

    return run


@pytest.fixture
def table(script, monkeypatch):
    """Run a benchmark with its contestants in this process, and return its last row's cells."""

    def in_turn(commands, rounds):
        figures = {}
        for name, (_, _, *arguments, contestant) in commands.items():
            printed = script(*arguments, contestant.replace("peer", "jaxgae"))
            figures[name] = [*map(float, re.findall(r"^figure (\S+)", printed, re.MULTILINE))]
            assert len(figures[name]) == 1 + rounds
        return figures

    monkeypatch.setattr(turns, "in_turn", in_turn)
    monkeypatch.setattr("builtins.input", str)
    return lambda *command: script(*command).splitlines()[-1].strip("| ").split(" | ")


def are_positive(cells):
    return all(float(cell.split()[0].replace(",", "")) > 0 for cell in cells)


def test_a_process_answers_with_its_last_line():
    assert alternating.last_line(sys.executable, "-c", "print('noise'); print(2)") == "2"


def test_a_contestant_gives_one_figure_a_turn_after_its_first():
    with turns.started(sys.executable, "-c", COUNTS) as process:
        assert [turns.turn(process), turns.turn(process)] == [1, 2]
        with pytest.raises(SystemExit, match="ended early, with status 0"):
            turns.turn(process)


@pytest.mark.slow
def test_a_checkout_is_set_beside_a_commit(script, preamble, monkeypatch):
    def after_preamble(python, option, code, *arguments, **options):
        return started(python, option, preamble + code, *arguments, **options)

    started = turns.started
    monkeypatch.setattr(turns, "started", after_preamble)
    # With these given, there is no survey to compile.
    given = "time.gamma=0.9 time.lam=0.9 learner.entropy_weight=0 learner.restarts=false"
    sizes = f"{given} network.hidden=[] env.num_envs=4 --steps 512 --chunks 2 --rounds 1"
    printed = script("experiments.benchmarks.against_commit", "HEAD", "two_state", *sizes.split())
    ratios = dict(re.findall(r"(.+), times HEAD's: (\S+)", printed))
    assert ratios.keys() == {"speed", "compile time", "wait for the first chunk"}
    assert all(float(ratio) > 0 for ratio in ratios.values())


@pytest.mark.slow
def test_a_second_call_is_set_beside_the_first(script):
    printed = script("experiments.benchmarks.second_call", "--rounds=1", "--only", "a short run")
    assert re.search(r"\| a short run \| [\d.]+ \| [\d.]+ \| [\d.]+ \(", printed)


@pytest.mark.slow
def test_gae_is_set_beside_rlax(script):
    pytest.importorskip("rlax")
    printed = script("experiments.benchmarks.estimator", "--shape", "2", "3", "--rounds=1")
    assert re.search(r"\| 2 x 3 (\| [\d.,]+ ){6}\|\n\n.* times rlax in geometric mean", printed)


@pytest.mark.slow
def test_training_on_images_is_set_beside_a_peer(script, preamble, monkeypatch):
    """rejax cannot be installed beside our gymnax, so a process that only counts stands in."""
    pytest.importorskip("gymnax")

    def with_stand_ins(commands, rounds):
        python, _, module, *arguments = commands["jaxgae"]
        run = f"{preamble}import runpy; runpy.run_module({module!r}, run_name='__main__')"
        peers = dict.fromkeys(commands, (python, "-c", COUNTS))
        return in_turn(peers | {"jaxgae": (python, "-c", run, *arguments)}, rounds)

    in_turn = turns.in_turn
    monkeypatch.setattr(turns, "in_turn", with_stand_ins)
    sizes = "--envs=2 --steps=4 --channels=2 --rounds=1 --peer-python=unused"
    printed = script("experiments.benchmarks.images", *sizes.split())
    assert "| rejax | 8 | 1.00 (1.00 to 1.00) |" in printed
    assert re.search(r"\| jaxgae \| [\d,]+ \| [\d.]+ \(", printed)


@pytest.mark.slow
def test_chosen_features_are_set_beside_their_plain_cases(script):
    chosen = "evaluation", "export", "solver"
    printed = script("experiments.benchmarks.features", *chosen, "--small", "--rounds=1")
    rows = [line.strip("| ").split(" | ") for line in printed.splitlines()[2:]]
    assert len(rows) == 7
    for _, _, _, later, _, plain, ratio in rows:
        assert float(ratio.split()[0]) == pytest.approx(float(later) / float(plain), rel=0.05)


@pytest.mark.slow
def test_training_is_set_beside_plain_simpy_under_the_same_actions(table):
    given = "time.gamma=0.9 time.lam=0.9 learner.entropy_weight=0 learner.restarts=false"
    sizes = f"{given} network.hidden=[] env.num_envs=1 learner.rollout_steps=512 --steps 512"
    options = "--rounds=1 --workers=1 --operations 2 1"
    cells = table("experiments.benchmarks.against_simpy", *sizes.split(), *options.split())
    assert (cells[0], len(cells)) == ("1", 7)
    assert are_positive(cells)


@pytest.mark.slow
def test_masks_are_set_beside_a_peer_for_which_jaxgae_stands_in(table):
    options = "--cases=masks --envs=1 --steps=1 --rounds=1 --peer-python=unused"
    cells = table("experiments.benchmarks.against_stable_baselines", *options.split())
    assert (cells[1], len(cells)) == ("MaskablePPO", 5)
    assert are_positive(cells[2:])
