import json

import chex
import numpy as np
import onnx
import pytest
from gymnasium import spaces

import jaxgae
from jaxgae import ConfigError
from jaxgae.core import padding
from jaxgae.core.names import Columns, Names, checked
from jaxgae.core.spaces import Joint
from jaxgae.models.agent import Agent
from jaxgae.models.architecture import Architecture
from jaxgae.problems import BUILT_IN
from tests.policies.making import randomized, samples
from tests.scripted import Counting, driven
from tests.toys import Everything

PAIR = spaces.Box(0, 9, (2,))
JOBS = spaces.Dict(stock=spaces.Discrete(5), jobs=spaces.Box(0, 9, (2, 2)))
QUEUE = padding.padded_space(spaces.Sequence(PAIR), padding.Limits(1))


def columns(space, given=None, whole="observation"):
    return Columns(space, checked(space, given, whole), whole)


@pytest.mark.parametrize(
    ("space", "given", "expected"),
    [
        (PAIR, None, "observation[0] observation[1]"),
        (PAIR, ["x", "y"], "x y"),
        (spaces.Discrete(3), ["offer"], "offer"),
        (spaces.Tuple([PAIR, spaces.Discrete(2)]), ["x", "y", "open"], "x y open"),
        (JOBS, {"jobs": ["a", "b"]}, "jobs[0].a jobs[0].b jobs[1].a jobs[1].b stock"),
        (spaces.Dict(at=PAIR, to=PAIR), {"to": ["x", "y"]}, "at[0] at[1] to.x to.y"),
        (QUEUE, ["a", "b"], "items.a items.b present"),
    ],
)
def test_columns_are_named(space, given, expected):
    assert columns(space, given).names == expected.split()


def test_a_batch_is_split_and_joined_again_and_a_picture_stays_whole():
    space = Everything.observation_space
    found, batch = columns(space), samples(space, 3)
    by_name = dict(zip(found.names, found.split(batch), strict=True))
    assert by_name["image"].shape == (3, 9, 9, 1)
    assert by_name["side/input.1[1]"].tolist() == batch["side/input"][1][:, 1].tolist()
    chex.assert_trees_all_equal(found.joined([*by_name.values()]), batch)


def test_choices_are_in_the_order_of_the_flat_mask():
    assert columns(spaces.Discrete(2, start=5), ["no", "yes"], "action")[0].label(6) == "yes"
    space = spaces.Dict(b=spaces.Discrete(2), a=spaces.MultiDiscrete([1, 2], start=[3, 0]), c=PAIR)
    found = columns(space, {"b": ["no", "yes"]}, "action").choices
    assert found == ["a[0].3", "a[1].0", "a[1].1", "b.no", "b.yes"]
    assert columns(Joint([2, 3]), ["x", "y"], "action").choices[2:4] == ["x.0 y.2", "x.1 y.0"]


@pytest.mark.parametrize(
    ("space", "given", "message"),
    [
        (PAIR, ["x"], "has 1 names, but Box.* has 2 entries"),
        (PAIR, ["x", "x"], "'x' twice"),
        (PAIR, ["x", " "], "none of them empty"),
        (PAIR, "xy", "must be a list"),
        (PAIR, {"at": ["x", "y"]}, "has no parts"),
        (JOBS, list("abcde"), "must be a table.*'jobs', 'stock'"),
        (JOBS, {"job": ["a", "b"]}, "did you mean jobs"),
        (JOBS, {"jobs": ["a", "b", "c"]}, "2 columns and 4 entries"),
    ],
)
def test_names_that_do_not_fit_are_refused(space, given, message):
    with pytest.raises(ConfigError, match=message):
        checked(space, given, "observation")


def test_a_run_is_refused_at_once():
    with pytest.raises(ConfigError, match=r"env\.action_names has 3 names.* 2 choices"):
        jaxgae.train({"env.action_names": ["a", "b", "c"]}, env=Counting)


@pytest.mark.parametrize("name", sorted(BUILT_IN.keys() - {"Replacement"}))
def test_a_built_in_problems_names_fit(name):
    env = BUILT_IN[name]()
    assert checked(env.observation_space, env.observation_names, "observation")
    checked(env.action_space, getattr(env, "action_names", None), "action")


def test_the_config_overrides_the_environment_and_names_the_action_that_is_held():
    with driven("Replacement", "env.kwargs.ages=[50, 70]", "env.hold.ticks=[1, 4]") as driver:
        assert driver.spec.action_columns.choices[1:3] == ["action.at_age_70", "hold.for_1"]
    with driven("Maintenance", "env.action_names=[go, fix]", "env.hold.ticks=[2]") as driver:
        assert driver.spec.action_columns.choices == ["action.go", "action.fix", "hold.for_2"]
        assert driver.spec.observation_columns.names == ["condition"]


def test_an_environments_names_are_dropped_with_the_space_that_they_were_for():
    class Wider(jaxgae.envs.JobSelection):
        action_space = spaces.Discrete(3)

    with driven(Wider()) as driver:
        assert driver.spec.names == Names({"": ("offer",)})


def test_a_saved_policy_takes_its_names_to_onnx(tmp_path):
    names = Names({"jobs": ("größe", "=due")}, {"": ("wait", "go")})
    agent = Agent(JOBS, spaces.Discrete(2), Architecture(hidden=()), names=names)
    randomized(agent).save(tmp_path / "saved")
    jaxgae.load_policy(tmp_path / "saved").to_onnx(tmp_path / "policy.onnx")
    model = onnx.load(tmp_path / "policy.onnx")
    found = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert found == {
        "observation_names": {"observation.jobs": ["größe", "=due"]},
        "action_names": ["wait", "go"],
    }
    assert np.isin([*found["observation_names"]], [x.name for x in model.graph.input]).all()
