import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from jaxgae import ConfigError
from jaxgae.core import spaces


@pytest.mark.parametrize(
    "space",
    [
        Box(-np.inf, np.inf, (2, 3)),
        Box(np.float32([0, -np.inf]), np.float32([1.1, 5])),
        Box(0, 255, (4, 4, 3), np.uint8),
        Box(-3, 7, (), np.int64),
        Discrete(3, start=-1),
        MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [-2, 0]]),
        MultiBinary([2, 2]),
        MultiBinary(3),
        Dict({(0, 1): Discrete(2)}),
        Dict({"b": Tuple((Discrete(2), Box(0, 1, (1,)))), "a": Discrete(5)}),
    ],
    ids=str,
)
def test_a_space_survives_strict_json(space):
    text = json.dumps(spaces.to_json(space), allow_nan=False)
    assert spaces.from_json(json.loads(text)) == space


def test_another_space_is_refused_by_name():
    with pytest.raises(ConfigError, match="Text spaces are not supported"):
        spaces.leaves(Dict({"note": Text(5)}))


def test_a_clipped_action_lies_inside_a_float64_box():
    box = Box(-0.1, 0.1, (2,), np.float64)
    assert box.contains(spaces.to_host(box, np.float32([-0.1, 0.1])))


def test_wide_whole_observations_do_not_wrap_around():
    assert spaces.observed_dtype(Box(0, 2**40, (), np.int64)) == np.float32
