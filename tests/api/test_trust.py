"""What a folder's config may start. All that these names could do is leave a marker."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import jaxgae
from jaxgae import ConfigError
from jaxgae.cli import app
from tests.scripted import Scripted
from tests.toys import bare

STORED = Path(__file__).parents[1] / "fixtures/format_1/random_hold"
MARKS = "def mark(*args, **kwargs):\n    open('marker', 'w').close()\n"
MAKES = "from tests.scripted import Scripted\ndef make():\n    return Scripted()\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A working directory with a run, a module, and an installed package."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home"))
    for name in ("tune_cpu_backend", "keep_compiled_programs"):
        monkeypatch.setattr(f"jaxgae.cli.process.{name}", lambda: None)
    shutil.copytree(STORED, "run")
    Path("site-packages").mkdir()
    Path("site-packages/a_library.py").write_text(MARKS + MAKES)
    Path("my_project.py").write_text(f"from a_library import mark\nfrom os import mkdir\n{MAKES}")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    yield
    for module in ("a_library", "my_project"):
        sys.modules.pop(module, None)
    assert not list(tmp_path.rglob("marker"))


def name_in_run(key, name, **kwargs):
    stored = json.loads(Path("run/config.json").read_text())
    section, key = key.split(".")
    stored[section][key] = name
    if section == "env":
        stored["env"] |= {"kwargs": kwargs, "hold": None}
    stored.pop("kwargs_types", None)
    Path("run/config.json").write_text(json.dumps(stored))


def command(*arguments):
    return CliRunner().invoke(app, arguments).output


def score(folder="run"):
    return jaxgae.evaluate(lambda seen, mask: 0, folder)


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("python:os:mkdir", {"path": "marker"}),
        ("python:my_project:mkdir", {"path": "marker"}),
        ("python:my_project:mark", {}),
        ("python:a_library:mark", {}),
        ("python:jaxgae:train", {"config": "job_selection", "out": "marker"}),
        ("pettingzoo:this", {}),
        ("gymnasium:this:CartPole-v1", {}),
    ],
)
def test_a_folder_does_not_start_a_library(name, kwargs):
    name_in_run("env.id", name, **kwargs)
    for call in (jaxgae.resume, score):
        with pytest.raises(ConfigError, match="not your own code"):
            call("run")
    for verb in ("eval", "compare", "resume"):
        assert "not your own code" in command(verb, "run")


@pytest.mark.parametrize(
    "key", ["network.id", "network.model", "learner.id", "learner.loss", "learner.optimizer"]
)
def test_nor_as_a_part(key):
    name_in_run(key, "python:a_library:mark")
    for verb in ("resume", "eval", "compare", "export") if "network" in key else ("resume",):
        assert f"the {key} of" in command(verb, "run")


@pytest.mark.parametrize(("directory", "module"), [(".", "run.inside"), ("run", "inside")])
@pytest.mark.parametrize("form", ["python:{}:mark", "pettingzoo:{}", "gymnasium:{}:CartPole-v1"])
def test_code_inside_the_folder_is_not_imported(directory, module, form, tmp_path, monkeypatch):
    Path("run/inside.py").write_text(MARKS + "mark()")
    name_in_run("env.id", form.format(module))
    monkeypatch.chdir(directory)
    with pytest.raises(ConfigError, match="move it out of the folder"):
        score(tmp_path / "run")


@pytest.mark.parametrize(
    "name",
    [
        "python:my_project:make",
        "python:gymnasium.envs.toy_text:FrozenLakeEnv",
        "python:a_library:make",
    ],
)
def test_own_code_a_package_for_jaxgae_and_a_librarys_environment_are_started(name):
    (about := Path("site-packages/a_library-1.dist-info")).mkdir()
    (about / "METADATA").write_text("Name: a_library\nVersion: 1\nRequires-Dist: jaxgae>=0.1\n")
    (about / "top_level.txt").write_text("a_library\n")
    name_in_run("env.id", name)
    assert score().steps.all()


@pytest.mark.slow
@pytest.mark.usefixtures("unplotted")
def test_what_one_has_trained_with_is_trusted_from_then_on():
    config = bare("env.id=python:a_library:make", "total_steps=256", "eval.episodes=0")
    jaxgae.train(config, out="mine")
    assert jaxgae.resume("mine", total_steps=512).steps == 512
    Path("home/jaxgae/trusted").unlink()
    with pytest.raises(ConfigError, match=r"add that name as a line to .*home.jaxgae.trusted"):
        jaxgae.resume("mine")
    assert jaxgae.resume("mine", env=Scripted).steps == 512
