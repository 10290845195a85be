"""An ONNX file, run by onnxruntime, does what `policy.act` does."""

import importlib.metadata
import json
import subprocess
import sys
import venv
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from scipy import stats

import jaxgae
from jaxgae import ConfigError
from jaxgae.core import spaces
from tests.compatibility.cases import CASES
from tests.compatibility.test_stored_runs import RUNS
from tests.policies.making import random_policy, samples
from tests.test_properties import random_masks

VECTOR, SLOW = Box(-2, 2, (3,)), pytest.mark.slow


@pytest.fixture
def export(tmp_path):
    def export(policy, **options):
        policy.to_onnx(path := tmp_path / "policy.onnx", **options)
        onnx.checker.check_model(path, full_check=True)
        return onnxruntime.InferenceSession(path)

    return export


def named(whole, space, tree):
    names = [name for name, _ in spaces.named_leaves(space, whole)]
    return dict(zip(names, (part for _, part in spaces.leaves(space, tree)), strict=True))


def run(session, inputs):
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_acts_alike(session, policy, steps=3, rows=6):
    """Play some steps as a batch, and the last row alone beside it."""
    random, shapes = np.random.default_rng(0), {x.name: x.shape for x in session.get_inputs()}
    memory, carried = None, {}
    if "memory" in shapes:
        carried["memory"] = np.zeros((rows, shapes["memory"][1]), np.float32)
    for step in range(steps):
        seen = samples(policy.observation_space, rows, step)
        possible = {
            "action_mask": random_masks(random, policy.action_space)[:rows],
            "previous_reward": np.float32(random.normal(0, 3, rows)),
            "previous_duration": np.float32(random.exponential(2, rows)),
            "deciding": random.random(rows) < 0.6,
        }
        given = {name: value for name, value in possible.items() if name in shapes}
        action, memory = policy.act(seen, memory, **given)
        inputs = named("observation", policy.observation_space, seen) | given | carried
        found, alone = run(session, inputs), run(session, {k: x[-1:] for k, x in inputs.items()})
        for name, expected in named("action", policy.action_space, action).items():
            assert found[name].dtype == jax.dtypes.canonicalize_dtype(expected.dtype)
            # Rounding is relative to the size of the interval, not to that of the action.
            slack = np.abs(expected).max(0) * 2e-5 if expected.dtype.kind == "f" else 0
            slack = slack * 100 if expected.dtype == np.float16 else slack
            if expected.dtype.kind != "f" and np.ptp(np.float64(expected)) > 1e4:
                slack = np.ptp(np.float64(expected)) * 2e-5
            assert found[name].shape == expected.shape
            assert (np.abs(np.float64(found[name]) - expected) <= slack).all(), name
            assert (np.abs(np.float64(alone[name]) - expected[-1:]) <= slack).all(), name
        if carried:
            carried["memory"] = found["next_memory"]
            parts = [np.reshape(x, (rows, -1)) for x in jax.tree.leaves(memory)]
            np.testing.assert_allclose(carried["memory"][:, 1:], np.hstack(parts), 1e-4, 1e-4)


def box(low, high, dtype):
    return Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)


CHOICES = Dict({"b.c": Discrete(4, start=-3), "b": MultiDiscrete([1, 5, 2], start=[97, -2, 0])})
WHOLE = Dict(
    bits=MultiBinary([2, 2]),
    signed=box([[-(2**31), 7]], [[2**31 - 1, 8]], np.int64),
    unsigned=box([2**31 + 5], [2**31 + 1000], np.uint32),
)
NARROW = Tuple(
    [box(3, 250, np.uint8), box([-128], [20], np.int8), box([-2, 0.5], [30, np.inf], np.float16)]
)
REAL = Dict(
    far=Tuple([box([-np.inf, 1e9, -np.inf, -3e8], [np.inf, np.inf, -2e9, 5e8], np.float64)]),
    near=box([[-1e-9], [2e-9]], [[3e-9], [2.1e-9]], np.float32),
)
PREVIOUS = "action", "reward", "duration"


@SLOW
@pytest.mark.parametrize(
    ("observations", "actions", "architecture"),
    [
        (CHOICES, REAL, {"activation": "tanh"}),
        (REAL, NARROW, {"activation": "relu", "memory": "lstm", "squash": True}),
        (NARROW, WHOLE, {"activation": "silu", "previous": PREVIOUS}),
        (WHOLE, CHOICES, {"memory": "gru", "previous": PREVIOUS, "precision": "bfloat16"}),
    ],
    ids=["plain", "lstm", "previous", "gru"],
)
def test_every_kind_of_space_with_masks_and_memory(observations, actions, architecture, export):
    policy = random_policy(observations, actions, **architecture)
    assert_acts_alike(export(policy, masked=True), policy)


@SLOW
def test_images_in_either_layout(export):
    space = Tuple([Box(0, 255, (11, 10, 2), np.uint8), Box(0, 9, (2, 9, 9), np.uint8)])
    policy = random_policy(space, VECTOR, channels=(2, 3), squash=True)
    assert_acts_alike(export(policy), policy, steps=1)


@SLOW
@pytest.mark.parametrize("name", ["clocks_poca", "poca_leavers", "intervals", "own_network"])
def test_teams_and_policies_of_format_1(name, export):
    policy = jaxgae.load_policy(RUNS / name, network=CASES[name].arguments.get("network"))
    assert_acts_alike(export(policy), policy)


class Dispatcher(nn.Module):
    """Attention and message passing over jobs, with a critic that ONNX could not hold."""

    def initial_memory(self):
        return {"trace": jnp.ones(4), "count": 0}

    @nn.compact
    def __call__(self, inputs):
        seen = inputs.observation
        jobs = nn.Dense(4)(seen["jobs"]) + nn.Embed(3, 4)(seen["kind"].argmax(-1))[:, None]
        jobs += nn.MultiHeadAttention(2)(
            nn.LayerNorm()(jobs), mask=inputs.action_mask[:, None, None]
        )
        targets = seen["links"].reshape(-1, 5, 5).argmax(-1)
        jobs += jax.vmap(lambda x, to: jax.ops.segment_sum(nn.gelu(x), to, 5))(jobs, targets)
        count = inputs.memory["count"] + 1
        trace = nn.tanh(inputs.memory["trace"] + jobs.mean(1) / count[:, None])
        return {
            "policy": jnp.einsum("bjf,bf->bj", jobs, trace),
            "value": jax.lax.lgamma(nn.Dense(1, name="critic")(trace)[:, 0]),
            "memory": {"trace": trace, "count": count},
        }


@SLOW
def test_an_own_model_is_exported_without_its_critic(export):
    space = Dict(jobs=Box(0, 1, (5, 2)), kind=Discrete(3), links=MultiDiscrete([5] * 5))
    policy = random_policy(space, Discrete(5), model=Dispatcher(), masked=True)
    assert_acts_alike(export(policy), policy)


def test_names_and_shapes(export):
    space = Dict({"jobs é/1": VECTOR, "pair": Tuple([Discrete(2), MultiBinary(2)])})
    policy = random_policy(
        space, Dict(go=Discrete(3)), masked=True, members=2, own_clocks=True, previous=("reward",)
    )
    session = export(policy)
    assert {x.name: (x.type, x.shape) for x in session.get_inputs() + session.get_outputs()} == {
        "observation.jobs é/1": ("tensor(float)", ["batch", 3]),
        "observation.pair.0": ("tensor(int32)", ["batch"]),
        "observation.pair.1": ("tensor(int8)", ["batch", 2]),
        "action_mask": ("tensor(bool)", ["batch", 3]),
        "deciding": ("tensor(bool)", ["batch"]),
        "previous_reward": ("tensor(float)", ["batch"]),
        "memory": ("tensor(float)", ["batch", 3]),
        "action.go": ("tensor(int32)", ["batch"]),
        "next_memory": ("tensor(float)", ["batch", 3]),
    }


def test_a_mask_is_taken_as_in_training(export):
    space = Dict(action_mask=MultiBinary(3), level=VECTOR)
    session = export(random_policy(space, Discrete(3), masked=True))
    seen = {"action_mask": np.eye(3, dtype=np.int8), "level": samples(VECTOR, 3)}
    assert run(session, named("observation", space, seen))["action"].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="trained with action masks"):
        export(random_policy(VECTOR, Discrete(3), masked=True), masked=False)


def test_a_constrained_policy_samples(export):
    policy = random_policy(Discrete(1), Discrete(2), constrained=True)
    actions = run(export(policy), {"observation": np.zeros(4000, np.int32)})["action"]
    assert actions.mean() == pytest.approx(float(policy.probabilities(0)[1]), abs=0.05)


def test_a_row_of_zeros_starts_an_episode_beside_rows_that_go_on(export):
    session = export(random_policy(VECTOR, VECTOR, memory="gru", squash=True))
    inputs = {"observation": samples(VECTOR, 2), "memory": np.zeros((2, 10), np.float32)}
    first, memory = session.run(None, inputs)
    memory[0] = 0
    second, _ = session.run(None, inputs | {"memory": memory})
    assert (first == second).all(1).tolist() == [True, False]


@SLOW
@pytest.mark.parametrize("explore", [True, "random"])
def test_an_exploring_file_draws_as_the_policy_does(explore, export):
    box = Box(np.float32([-np.inf, 0, -1]), np.float32([np.inf, np.inf, 1]))
    policy, count = random_policy(VECTOR, Tuple([Discrete(4), Discrete(2), box]), squash=True), 5000
    onnxruntime.set_seed(0)
    session = export(policy, masked=True, explore=explore)
    seen, mask = np.zeros((count, 3), np.float32), np.tile(np.arange(6) != 1, (count, 1))
    first, second = (session.run(None, {"observation": seen, "action_mask": mask}) for _ in "12")
    expected = policy.act(seen, action_mask=mask, explore=explore, key=jax.random.key(0))[0]
    assert set(first[0]) == {0, 2, 3}
    for found, due in zip(np.column_stack(first).T, np.column_stack(expected).T, strict=True):
        assert stats.ks_2samp(found, due, method="asymp").pvalue > 1e-4
    # No entry depends on another, or on the call before.
    ranks = stats.spearmanr(np.column_stack(first + second)).statistic
    assert np.abs(ranks - np.eye(10)).max() < 4.5 / np.sqrt(count)


class Spectral(nn.Module):
    def __call__(self, observation):
        return jnp.abs(jnp.fft.fft(observation))


def test_what_cannot_be_exported_is_named_and_leaves_no_file(tmp_path, monkeypatch):
    path, clash = tmp_path / "policy.onnx", Dict({"a.b": VECTOR, "a": Dict(b=VECTOR)})
    with pytest.raises(ConfigError, match=r"fft.* has no ONNX translation"):
        random_policy(VECTOR, Discrete(2), Spectral()).to_onnx(path)
    with pytest.raises(ConfigError, match=r"would be named 'observation\.a\.b'"):
        random_policy(clash, Discrete(2)).to_onnx(path)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ConfigError, match=r"pip install 'jaxgae\[onnx\]'"):
        random_policy(VECTOR, Discrete(2)).to_onnx(path)
    assert not any(tmp_path.iterdir())


DEPLOYED = """
import importlib.util, json, sys
import numpy as np, onnxruntime

assert not any(map(importlib.util.find_spec, ["jax", "jaxlib", "jaxgae", "onnx"]))
session, memory = onnxruntime.InferenceSession("policy.onnx"), np.zeros((2, 8), np.float32)
for seen, mask in json.load(sys.stdin):
    inputs = {"observation": np.float32(seen), "action_mask": np.array(mask), "memory": memory}
    action, memory = session.run(["action", "next_memory"], inputs)
    print(action.tolist())
"""


@SLOW
def test_the_file_runs_in_an_environment_without_jax(tmp_path):
    venv.create(folder := tmp_path / "environment", symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for package in map(importlib.metadata.distribution, ("numpy", "onnxruntime")):
        for top in {file.parts[0] for file in package.files} - {".."}:
            (packages / top).symlink_to(Path(package.locate_file(top)))
    policy = random_policy(VECTOR, Discrete(4), memory="gru", masked=True)
    policy.to_onnx(tmp_path / "policy.onnx")
    steps, expected, memory = [], [], None
    for step in range(6):
        seen, mask = samples(VECTOR, 2, step), np.arange(4) != np.array([[step % 4], [step % 3]])
        action, memory = policy.act(seen, memory, action_mask=mask)
        steps.append([seen.tolist(), mask.tolist()])
        expected.append(action.tolist())
    printed = subprocess.check_output(
        [folder / "bin" / "python", "-I", "-c", DEPLOYED],
        input=json.dumps(steps),
        text=True,
        cwd=tmp_path,
    )
    assert list(map(json.loads, printed.splitlines())) == expected
    assert len(np.unique(expected)) > 1
