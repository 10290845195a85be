import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from jaxgae import ConfigError
from jaxgae.core import masks

BRANCHES = MultiDiscrete([2, 3])
NESTED = Dict(b=Tuple((Discrete(2), Box(0, 1))), a=MultiBinary(1), c=Box(0, 1))


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (Discrete(2), (True, False), [1, 0]),
        (Discrete(3), [3, 0, -1], [1, 0, 0]),
        (Discrete(2), [0, -np.inf], [0, 0]),
        (BRANCHES, ([0, 1], [1, 0, 1]), [0, 1, 1, 0, 1]),
        (BRANCHES, [np.array([0, 1]), None], [0, 1, 1, 1, 1]),
        (BRANCHES, [0, 1, 1, 0, 1], [0, 1, 1, 0, 1]),
        (NESTED, {"b": [[1, 0], None], "a": [[0, 1]]}, [0, 1, 1, 0]),
        (NESTED, {"b": np.array([1, 0])}, [1, 1, 1, 0]),
        (NESTED, np.array([0, 1, 1, 0]), [0, 1, 1, 0]),
    ],
)
def test_every_form_of_a_mask(space, mask, expected, xp):
    assert masks.flatten(space, mask, (), xp).tolist() == expected


def test_in_a_batch_a_list_holds_rows_and_a_tuple_holds_branches():
    space, rows = MultiDiscrete([2, 2]), [[1, 0, 1, 1], [0, 1, 1, 0]]
    assert masks.flatten(space, rows, (2,), np).tolist() == rows
    assert masks.flatten(space, tuple(np.hsplit(np.array(rows), 2)), (2,), np).tolist() == rows


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (Discrete(3), np.ones(2), r"each of 3 choices, but is of shape \(2,\)"),
        (BRANCHES, ([1, 1, 1], [1, 1]), "each of 2 choices"),
        (NESTED, {"z": [1]}, r"\['z'\], which the action space lacks"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(space, mask, message):
    with pytest.raises(ConfigError, match=message):
        masks.flatten(space, mask, (), np)


@pytest.mark.parametrize(
    "mask",
    [[True, False, True], [1, 0, 2], [0.5, -np.inf, 1], np.uint8([255, 0, 1]), np.int8([1, -1, 1])],
)
def test_the_shortcut_reads_a_flat_mask_alike(mask):
    assert masks.flat_bytes(mask, 3) == bytes([1, 0, 1])


@pytest.mark.parametrize("mask", [None, [1, 0], [[1], [0], [1]], [[1, 0], [1], None], [*"abc"]])
def test_and_leaves_any_other_to_the_full_reader(mask):
    assert masks.flat_bytes(mask, 3) is None
