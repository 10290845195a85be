import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from jaxgae import ConfigError, spaces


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
