"""The symmetries of the attention critic, and who is credited with what."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgae
from jaxgae import TimeStep
from jaxgae.learners.transition import Rollout
from tests.rollouts import targets_of
from tests.teams.scripts import JaxTeam
from tests.toys import settings

YES, NO = True, False


@pytest.fixture(scope="module")
def critic():
    config = settings("algorithm=poca", "network.attention_size=8")
    agent = jaxgae.make_algorithm(config, env=JaxTeam()).agent
    weights = jax.jit(agent.init)(jax.random.key(0))

    @jax.jit
    def critique(observations, actions, present, deciding, elapsed):
        timestep = TimeStep(observation=observations[None, :, None], present=present[None])
        context = agent.start(timestep.replace(deciding=(deciding & present)[None]))
        sample = (actions[None, :, None],)
        previous = {
            "action": sample,
            "duration": elapsed[None],
        }
        context = context.replace(first=~present[None], previous=previous)
        return jax.tree.map(lambda x: x[0], agent.outputs(weights, context, sample))

    def call(
        observations=(0.1, -0.7, 1),
        actions=(0, 1, 1),
        present=(YES,) * 3,
        deciding=(YES,) * 3,
        elapsed=(1.0, 2, 3),
    ):
        return critique(*map(np.array, (observations, actions, present, deciding, elapsed)))

    return call


def test_permuting_members_permutes_the_outputs(critic):
    team = np.array([0.1, -0.7, 1]), [0, 1, 1], [YES] * 3, [YES, NO, YES], [1.0, 2, 3]
    order = [2, 0, 1]
    plain, permuted = critic(*team), critic(*(np.take(part, order) for part in team))
    assert_allclose(permuted.value, plain.value, atol=1e-5)
    assert_allclose(permuted.baseline, np.take(plain.baseline, order), atol=1e-5)


@pytest.mark.parametrize("present", [(YES, YES, YES), (YES, NO, NO)], ids=["among others", "alone"])
def test_a_baseline_sees_only_the_others_actions(critic, present):
    before, after = (critic(actions=(own, 1, 1), present=present) for own in (0, 1))
    assert (before.value, before.baseline[0]) == (after.value, after.baseline[0])
    assert (before.baseline[1] != after.baseline[1]) or not present[1]


def test_an_absent_member_changes_nothing_and_nobody_is_finite(critic):
    present = YES, YES, NO
    clean = critic(present=present)
    spoiled = critic((0.1, -0.7, np.nan), (0, 1, 0), present, elapsed=(1.0, 2, np.nan))
    assert spoiled.value == clean.value != critic().value
    assert_array_equal(spoiled.baseline[:2], clean.baseline[:2])
    assert np.isfinite(
        np.hstack(jax.tree.leaves(critic(present=(NO,) * 3).replace(policy=None)))
    ).all()


def test_the_critic_sees_an_action_in_progress_and_its_age(critic):
    waiting = {"deciding": (YES, NO, YES)}
    values = [
        critic(**waiting),
        critic(**waiting, actions=(0, 0, 1)),
        critic(**waiting, elapsed=(1.0, 9, 3)),
    ]
    assert len({float(critique.value) for critique in values}) == 3


def advantages(algorithm, value, next_value, baseline=None, **fields):
    """One step of duration 1 in which member 0 leaves."""
    plain = "time.center_rewards=false", "learner.scale_rewards=false"
    config = settings(f"algorithm={algorithm}", "time.gamma=0.9", *plain)
    built = jaxgae.make_algorithm(config, env=JaxTeam())
    everyone = jnp.ones((1, 3), bool)
    step = {"reward": [0.0] * 3, "group_reward": 0.0, "duration": 1.0, "present": [NO, YES, YES]}
    step |= {"terminated": NO, "truncated": NO, **fields}
    start = TimeStep(observation=jnp.zeros((1, 3, 1)), present=everyone, deciding=everyone)
    rows = Rollout(
        context=jax.tree.map(lambda x: x[None], built.agent.start(start)),
        action=None,
        sample=built.agent.actions.zeros((1, 1, 3)),
        log_prob=jnp.zeros((1, 1, 3)),
        timestep=TimeStep(observation=None, **{k: jnp.array([[v]]) for k, v in step.items()}),
    )
    values = jax.tree.map(lambda x: jnp.float32(x)[None, None], (value, next_value, baseline))
    _, targets = targets_of(built, rows, *values)
    return targets.advantage[0, 0], targets.value_target[0, 0]


@pytest.mark.parametrize(("terminated", "expected"), [(NO, 5), (YES, -4)])
def test_under_poca_leaving_is_not_a_termination(terminated, expected):
    found, target = advantages("poca", 7, 10, np.array([4, 3, 2]), terminated=terminated)
    assert_allclose(found, expected + np.arange(3), rtol=1e-6)
    assert_allclose(target, expected + 4, rtol=1e-6)


def test_mappo_counts_everyones_reward():
    found, _ = advantages("mappo", 7, 10, reward=[1.0, 2, 3], group_reward=10.0)
    assert_allclose(found, [16 + 9 - 7] * 3, rtol=1e-6)


def test_ppo_counts_own_and_group_reward_until_leaving():
    paid = {"reward": [1.0, 2, 3], "group_reward": 10.0, "truncated": YES}
    found, _ = advantages("ppo", np.full(3, 4), np.full(3, 10), **paid)
    assert_allclose(found, [11 - 4, 12 + 9 - 4, 13 + 9 - 4], rtol=1e-6)
