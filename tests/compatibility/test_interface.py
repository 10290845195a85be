"""The two promises: programs keep working, and stored runs keep opening.

Add to the lists here when the interface grows. Never remove from them or rewrite a fixture.
"""

import functools
import inspect
import json
from pathlib import Path

import numpy as np
import pytest
import typer

import jaxgae
from jaxgae.cli import app
from jaxgae.config.fields import all_keys

FIXTURES = Path(__file__).parents[1] / "fixtures"
PROMISED = json.loads((FIXTURES / "interface.json").read_text())


@pytest.mark.parametrize("name", PROMISED["callables"])
def test_a_public_callable_keeps_its_arguments(name):
    found = functools.reduce(getattr, name.split("."), jaxgae)
    parameters = inspect.signature(found).parameters
    positional, keywords = PROMISED["callables"][name]
    assert list(parameters)[: len(positional)] == positional
    assert set(keywords) <= set(parameters)


def test_every_exported_name_is_promised():
    for prefix, module in (("", jaxgae), ("envs.", jaxgae.envs), ("exact.", jaxgae.exact)):
        promised = {*PROMISED["callables"], *PROMISED["names"]}
        assert {prefix + name for name in module.__all__} <= promised
    for name in PROMISED["names"]:
        functools.reduce(getattr, name.split("."), jaxgae)


def test_config_keys_and_commands():
    assert sorted(all_keys(jaxgae.Config)) == PROMISED["config"]
    commands = typer.main.get_command(app).commands
    options = {
        name: [parameter.opts[0] for parameter in command.params]
        for name, command in commands.items()
    }
    assert options == PROMISED["commands"]


def test_a_run_of_format_1_opens_and_acts_as_it_did():
    """The run has two seeds of `tests.toys.Everything`, with an LSTM and every previous input."""
    folder = FIXTURES / "run_v1"
    stored = json.loads((folder / "config.json").read_text())
    fields = {key: value for key, value in stored.items() if key in jaxgae.Config.model_fields}
    assert jaxgae.Config.load(fields).network.memory == "lstm"

    found = behaviour(jaxgae.load_policy(folder, seed_index=1))
    np.testing.assert_allclose(found, json.loads((FIXTURES / "run_v1.json").read_text()), atol=1e-5)


def behaviour(policy):
    observation = {
        "image": np.arange(81, dtype=np.uint8).reshape(9, 9, 1),
        "side/input": (-1, [1, 2], [0, 1]),
        "vector": [100.2, 100.9],
    }
    memory, numbers = None, []
    for _ in range(2):
        previous = {"previous_reward": 0.5, "previous_duration": 1.5}
        value = policy.value(observation, memory, **previous)
        action, memory = policy.act(observation, memory, action_mask=[True] * 5, **previous)
        numbers.append([float(value), *action["branches"].tolist(), *action["force"].tolist()])
    return numbers
