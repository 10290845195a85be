"""Seeing and using results: eval, plot, loggers, pandas and export."""

import json
import struct
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from tensorboardX.proto.event_pb2 import Event
from typer.testing import CliRunner

import jaxgae
from jaxgae.cli import app
from tests.toys import Counter, settings

pytestmark = pytest.mark.slow

FIXTURE = Path(__file__).parents[1] / "fixtures/run_v1"


class Drawn(Counter):
    def render(self, count):
        return np.full((4, 6, 3), 80 * int(count), np.uint8)


def invoke(*arguments, code=0):
    outcome = CliRunner().invoke(app, list(map(str, arguments)))
    assert outcome.exit_code == code, outcome.output
    return outcome.output


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    config = settings(
        f"env.id=python:{__name__}:Drawn",
        "total_steps=768",
        "num_seeds=2",
        'loggers=["tensorboard", "wandb"]',
    )
    folder = tmp_path_factory.mktemp("runs") / "_a $b$"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        jaxgae.train(config, out=folder, callbacks=[lambda report: report.steps == 512])
        (folder / "tensorboard/notes.txt").touch()
        (folder / "tensorboard/seed_0/events.out.tfevents.1.mine").touch()
        yield jaxgae.resume(folder)


def test_tensorboard_gets_each_row_once(result):
    (path,) = (result.run_dir / "tensorboard/seed_1").iterdir()
    data, found = path.read_bytes(), []
    while data:
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        found += [(event.step, x.simple_value) for x in event.summary.value if x.tag == "return"]
    assert found == [(256, 6), (512, 6), (768, 6)]


def test_resuming_keeps_a_users_files_beside_tensorboards(result):
    assert (result.run_dir / "tensorboard/notes.txt").exists()
    assert (result.run_dir / "tensorboard/seed_0/events.out.tfevents.1.mine").exists()


def test_wandb_gets_the_rows_offline(result):
    files = sorted(result.run_dir.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2
    assert b"reward_rate/seed_1" in files[-1].read_bytes()


def test_a_logger_needs_a_folder_and_its_package(monkeypatch):
    config = settings("env.id=CartPole", 'loggers=["tensorboard"]')
    with pytest.raises(jaxgae.ConfigError, match="pass out="):
        jaxgae.train(config)
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(jaxgae.ConfigError, match=r"pip install 'jaxgae\[tensorboard\]'"):
        jaxgae.train(config)


def test_results_become_a_table(result):
    table = result.to_pandas()
    assert table.groupby("seed")["return"].sum().tolist() == [18, 18]


def test_eval_scores_every_seed_and_films_the_first(result, tmp_path):
    gif = tmp_path / "episode.gif"
    output = invoke("eval", result.run_dir, "--explore", "sample", "--episodes", 5, "--gif", gif)
    assert "seed 1: return 6 ± 0, reward rate 2 ± 0 (95% intervals over 5 episodes)" in output
    assert "over 2 seeds" in output
    with Image.open(gif) as film:
        assert (film.n_frames, film.size) == (3, (6, 4))
    assert "env and eval sections" in invoke("eval", result.run_dir, "time.lam=0", code=2)
    with pytest.raises(jaxgae.ConfigError, match="does not render"):
        jaxgae.evaluate(result.policy(), env=Counter(), gif=gif)


@pytest.mark.parametrize("x", ["step", "time"])
def test_plot_shows_labels_as_text(result, x):
    (axes,) = jaxgae.plot([result.run_dir, FIXTURE], x=x).axes
    label = axes.get_legend().get_texts()[0]
    assert (label.get_text(), label.get_parse_math()) == ("_a $b$", False)
    assert axes.lines[0].get_xydata()[-1].tolist() == [768, 6]


def test_the_plot_command(result, tmp_path):
    out = tmp_path / "new/plot.svg"
    invoke("plot", result.run_dir, "--x", "wall_time", "--metric", "entropy", "--out", out)
    assert "<svg" in out.read_text()
    assert "no 'retrun' to plot" in invoke("plot", result.run_dir, "--metric", "retrun", code=2)
    assert "not a run folder" in invoke("plot", tmp_path, code=2)


WITHOUT_US = """
import json, sys
sys.modules.update(jaxgae=None, flax=None, gymnasium=None)
import jax, numpy as np

program = jax.export.deserialize(bytearray(sys.stdin.buffer.read()))
observation = {
    "image": np.tile(np.arange(81, dtype=np.uint8).reshape(9, 9, 1), (3, 1, 1, 1)),
    "side/input": (np.int32([-1] * 3), np.int32([[1, 2]] * 3), np.int8([[0, 1]] * 3)),
    "vector": np.float32([[100.2, 100.9]] * 3),
}
inputs = jax.tree.unflatten(program.in_tree, program.in_avals)[1]
memory, numbers = np.zeros((3, inputs["memory"].shape[1]), np.float32), []
for _ in range(2):
    action, memory = program.call(
        observation,
        action_mask=np.ones((3, inputs["action_mask"].shape[1]), bool),
        memory=memory,
        previous_reward=np.float32([0.5] * 3),
        previous_duration=np.float32([1.5] * 3),
    )
    numbers.append([*action["branches"][2].tolist(), *action["force"][2].tolist()])
print(json.dumps(numbers))
"""


def test_an_exported_policy_with_memory_runs_without_this_package():
    program = jaxgae.load_policy(FIXTURE, seed_index=1).export().serialize()
    ran = subprocess.run([sys.executable, "-c", WITHOUT_US], input=program, capture_output=True)
    assert ran.returncode == 0, ran.stderr.decode()
    expected = np.array(json.loads(FIXTURE.with_suffix(".json").read_text()))[:, 1:]
    np.testing.assert_allclose(json.loads(ran.stdout), expected, atol=1e-5)


def test_an_exported_policy_samples_within_its_mask(result):
    program = result.policy().export(explore=True, masked=True)
    mask = np.array([[True, False]] * 20 + [[True, True]] * 20)
    keys = jax.random.key_data(jax.random.split(jax.random.key(0), 40))
    actions = program.call(np.ones((40, 1), np.float32), action_mask=mask, key=keys)
    assert (set(actions[:20].tolist()), set(actions[20:].tolist())) == ({0}, {0, 1})
