"""What a policy's methods accept and refuse, and that transforms see through them."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from tests.policies.making import random_policy

SPACE = Dict(level=Box(-1, 1, (2,)), mode=Discrete(3, start=-1), tags=MultiDiscrete([2, 4]))
SEEN = {"level": np.float32([0.5, -0.2]), "mode": 1, "tags": np.array([1, 3])}
POLICY = random_policy(SPACE, MultiDiscrete([2, 3]), previous=("reward",))
TEAM = random_policy(Box(-1, 1, (1,)), Discrete(2), members=2)


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("level", [0, np.nan], "'level' holds a value that is not finite"),
        ("level", jnp.array([np.inf, 0]), "not finite"),
        ("level", [0, 0, 0], r"has shape \(3,\)"),
        ("level", [[0, 0]], "different batch shapes"),
        ("level", {"a": 1}, "is a dict"),
        *(("mode", x, "'mode' holds a value outside") for x in (-2, 2, 0.5, np.nan, 2**32)),
        *(("tags", x, "'tags' holds a value outside") for x in ([2, 0], [0, -1], [0, 0.5])),
    ],
)
def test_a_bad_observation_is_refused(part, value, message):
    for method in (POLICY.act, POLICY.choose, POLICY.value, POLICY.probabilities):
        with pytest.raises(ValueError, match=message):
            method({**SEEN, part: value})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"action_mask": np.array([1, 1, 0, 0, 0], bool)}, "allows nothing"),
        ({"action_mask": [0, 0, 1, 1, 1]}, "allows nothing"),
        ({"action_mask": jnp.array([0, -np.inf, 0, 0, 0])}, "allows nothing"),
        ({"action_mask": ([1, 0], [0, 0, 0])}, "allows nothing"),
        ({"action_mask": np.ones(4, bool)}, "one entry for each of 5 choices"),
        ({"memory": [1, 1, 1, 1, 1]}, "A mask is passed as action_mask="),
        ({"explore": True}, "exploring needs a key"),
        ({"explore": "yes"}, "explore must be"),
        ({"present": True}, "for a team's policy"),
        ({"previous_reward": [1, 2]}, r"previous_reward has shape \(2,\)"),
    ],
)
def test_a_bad_argument_is_refused_every_time(given, message):
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            POLICY.act(SEEN, **given)


def test_a_memory_needs_its_batch_and_its_previous_inputs():
    memory = POLICY.act(SEEN)[1]
    with pytest.raises(ValueError, match="trained on previous_reward"):
        POLICY.act(SEEN, memory)
    with pytest.raises(ValueError, match="memory comes from a batch of another shape"):
        POLICY.act({name: [x] * 3 for name, x in SEEN.items()}, memory, previous_reward=0)


def test_every_form_of_a_mask_gives_its_one_allowed_action():
    flat = [0, 1, 0, 0, 1]
    for mask in (flat, np.int8(flat), np.float32(flat) - 0.5, jnp.array(flat), ([0, 1], [0, 0, 1])):
        action = POLICY.act(SEEN, action_mask=mask)[0]
        np.testing.assert_array_equal(action, np.array([1, 2]), strict=True)


def test_only_members_that_count_are_checked():
    seen, mask = [[0.5], [np.nan]], [[0, 1], [0, 0]]
    assert TEAM.act(seen, action_mask=mask, present=[True, False])[0][0] == 1
    with pytest.raises(ValueError, match="not finite"):
        TEAM.act(seen, deciding=[True, False])
    with pytest.raises(ValueError, match="allows nothing"):
        TEAM.act([[0], [0]], action_mask=mask)


def test_a_forgotten_mask_and_a_value_that_is_no_byte_are_refused():
    policy = random_policy(Box(0, 255, (1,), np.uint8), Discrete(2), masked=True)
    for method in (policy.act, policy.choose, policy.probabilities):
        with pytest.raises(ValueError, match="pass action_mask="):
            method([1])
        for value in 0.5, 300:
            with pytest.raises(ValueError, match="changed by the cast to its space's uint8"):
                method([value], action_mask=[1, 1])
    assert policy.act([2.0], action_mask=[0, 1])[0] == 1
    masks = np.eye(2, dtype=bool)
    assert policy.export().call(np.uint8([[1], [1]]), action_mask=masks).tolist() == [0, 1]


def test_a_constrained_policy_samples_unless_it_is_told_otherwise():
    policy, seen = random_policy(Discrete(1), Discrete(2), constrained=True), np.zeros(4000, "i")
    chance = pytest.approx(float(policy.probabilities(0)[1]), abs=0.05)
    first, second = (policy.act(seen)[0] for _ in range(2))
    keys = jax.random.key_data(jax.random.split(jax.random.key(0), 4000))
    assert [x.mean() for x in (first, second, policy.export().call(seen, key=keys))] == [chance] * 3
    assert (first != second).any()
    assert policy.act(seen, explore=False)[0].std() == 0
    with pytest.raises(ValueError, match="under jit or vmap, pass it key="):
        jax.jit(lambda: policy.act(0))()


def test_a_policy_that_first_acts_under_a_transform_still_acts_outside():
    policy, seen = random_policy(Box(-1, 1, (2,)), Discrete(3)), np.eye(2, dtype=np.float32)
    mask = np.array([[1, 0, 1], [0, 1, 1]], bool)
    traced = jax.jit(jax.vmap(lambda x, own: policy.act(x, action_mask=own)))(seen, mask)
    chex.assert_trees_all_equal(traced, policy.act(seen, action_mask=mask))

    def log_prob(params):
        choice = policy.replace(params=params).choose(seen[0], explore=True, key=jax.random.key(0))
        return choice.log_prob, choice.action

    slopes, action = jax.jit(jax.grad(log_prob, has_aux=True))(policy.params)
    expected = np.eye(3)[action] - policy.probabilities(seen[0])
    np.testing.assert_allclose(slopes["policy_head"]["bias"], expected, atol=1e-6)
