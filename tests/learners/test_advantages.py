"""The learner's path from a rollout to targets, on rows that can be worked by hand."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgae
from jaxgae import TimeStep
from jaxgae.learners.transition import Rollout
from jaxgae.models.agent import Context
from tests.rollouts import targets_of
from tests.toys import Bandit, settings


def column(*values):
    return jnp.array(values)[:, None]


def estimate(*overrides, reward_at="start", transform=None, **fields):
    time = "time={gamma=0.5, lam=0.5, lam_per='time', center_rewards=false}"
    config = settings(time, "learner.scale_rewards=false", *overrides)
    algorithm = jaxgae.make_algorithm(config, env=Bandit(reward_at=reward_at), transform=transform)
    timestep = TimeStep(
        observation=None,
        reward=column(1.0, 3, 3),
        duration=column(2.0, 1, 3),
        terminated=column(False, False, False),
        truncated=column(False, True, False),
    ).replace(**fields)
    context = Context(
        observation=None, action_mask=None, first=column(True, False, True), memory={}, previous={}
    )
    rows = Rollout(
        context=context,
        action=None,
        sample=algorithm.agent.actions.zeros((3, 1)),
        log_prob=column(0.0, 0, 0),
        timestep=timestep,
    )
    return targets_of(algorithm, rows, column(1.0, 2, 4), column(2.0, 8, 6))


@pytest.mark.parametrize(
    ("overrides", "reward_at", "expected"),
    [
        ((), "start", [0.8125, 5, -0.25]),
        (("time.lam_per=decision",), "start", [1.125, 5, -0.25]),
        ((), "end", [-0.25 + 3.5 / 16, 3.5, -2.875]),
        (("time.use_durations=false",), "end", [1 + 5 / 4, 5, 2]),
    ],
)
def test_advantages(overrides, reward_at, expected):
    _, targets = estimate(*overrides, reward_at=reward_at)
    assert_allclose(targets.advantage[:, 0], expected, rtol=1e-5)
    assert_allclose(targets.value_target[:, 0], np.add(expected, [1, 2, 4]), rtol=1e-5)


def test_the_average_objective_charges_the_rate_at_which_the_residuals_cancel():
    # Uncharged they are 2, 9 and 5, over 6 units of time. The trace over the first step is 1 / 4.
    first, second, third = np.array([2, 9, 5]) - 16 / 6 * np.array([2, 1, 3])
    _, targets = estimate("time.objective=average")
    assert_allclose(targets.advantage[:, 0], [first + second / 4, second, third], rtol=1e-5)


@pytest.mark.parametrize("terminated", [False, True])
def test_centring_only_offsets_the_critic(terminated):
    flags = {"terminated": column(False, terminated, False)}
    state, targets = estimate("time.center_rewards=true", "time.lam=0", **flags)
    kept = 0.5 ** np.array([2, 1, 3]) * [1, not terminated, 1]
    plain = np.array([1, 3, 3]) + kept * [2, 8, 6] - [1, 2, 4]
    offset = plain.sum() / (1 - kept).sum()
    values, next_values = offset + np.array([[1, 2, 4], [2, 8, 6]])
    expected = np.array([1, 3, 3]) + kept * next_values
    assert_allclose(targets.advantage[:, 0], expected - values, rtol=1e-5)
    assert_allclose(state.units.restore(targets.value_target[:, 0]), expected, rtol=1e-5)


def test_the_critic_can_regress_on_the_bootstrapped_return():
    _, targets = estimate("learner.critic_target=return")
    assert_allclose(targets.value_target[:, 0], [1 + 7 / 4, 7, 3.75], rtol=1e-6)
    assert_allclose(targets.advantage[:, 0], [0.8125, 5, -0.25], rtol=1e-6)


@pytest.mark.parametrize(
    ("rewards", "smaller"), [((1.0, 3, 3), [1 + 3 / 16, 3, 3]), ((-4.0, 4, 3), [-4, 3, 3])]
)
def test_the_scale_is_that_of_the_targets_or_of_a_running_return(rewards, smaller):
    # A critic counts for nothing until it has a scale. The running return decays by 1 / 4.
    state, targets = estimate("learner.scale_rewards=true", reward=column(*rewards))
    expected = np.array([rewards[0] + rewards[1] / 16, *rewards[1:]])
    scale = np.sqrt(np.mean(np.square(smaller)))
    assert_allclose(state.units.scale, scale, rtol=1e-6)
    assert_allclose(targets.advantage[:, 0] * scale, expected, rtol=1e-5)


@pytest.mark.parametrize(("span", "worth"), [(None, 1), (1.0, 0.5 / np.log(2))])
def test_reward_parts_are_discounted_from_their_offsets(span, worth):
    _, targets = estimate(
        "time.gamma=0.5",
        "time.lam=0",
        reward_parts=jnp.array([[[-1.0, 2]], [[3, 0]], [[1, 2]]]),
        reward_offsets=jnp.array([[[0.0, 1]], [[0, 0]], [[1, 2]]]),
        reward_spans=span and jnp.full((3, 1, 2), span),
    )
    expected = worth * np.array([0, 3, 1]) + [0.5 - 1, 4 - 2, 0.75 - 4]
    assert_allclose(targets.advantage[:, 0], expected, rtol=1e-5)


def test_a_transform_can_reshape_rewards_or_replace_advantages():
    _, targets = estimate(transform=lambda rows: rows.replace(reward=rows.reward + 1))
    assert_allclose(targets.advantage[:, 0], [1.5 + 6 / 16, 6, 0.75], rtol=1e-6)
    _, targets = estimate(transform=lambda rows: rows.replace(advantage=rows.next_value))
    assert_allclose(targets.advantage[:, 0], [2, 8, 6])
    assert_allclose(targets.value_target[:, 0], [1.8125, 7, 3.75], rtol=1e-6)


def test_a_transform_that_would_broadcast_is_refused():
    with pytest.raises(jaxgae.ConfigError, match=r"reward of shape \(64,\)"):
        estimate(transform=lambda rows: rows.replace(reward=rows.reward[:, 0]))
