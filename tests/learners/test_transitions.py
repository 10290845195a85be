"""Transitions stand alone, and users' learners and transforms count time as PPO does."""

import dataclasses

import chex
import gymnasium
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxgae
from jaxgae.core.records import select

SMALL = {"env.num_envs": 3, "learner.rollout_steps": 6, "network.hidden": [4], "time.gamma": 0.9}
# With these given, no survey is needed to choose them.
SMALL |= {"time.lam": 0.85, "learner.entropy_weight": 0.01}


class Idle(jaxgae.Learner):
    def learn(self, state, rollout):
        return state, {}


def collected(*overrides, env=None):
    """Return a learner as its own methods see it, with a state and a rollout."""
    made = []

    def noting(setup):
        made.append(Idle(setup))
        return made[-1]

    algorithm = jaxgae.make_algorithm(
        jaxgae.Config.load(SMALL, *overrides), env=env, learner=noting
    )

    def collect(key):
        state = algorithm.init(key)
        return state, made[-1].collect(state)[1]

    state, rollout = (collect if env else jax.jit(collect))(jax.random.key(0))
    return made[-1], state, jax.device_get(rollout)


@pytest.mark.slow
@pytest.mark.parametrize("env", [None, gymnasium.make("Pendulum-v1")], ids=["jax", "simulator"])
def test_any_batch_of_transitions_gives_the_rollouts_outputs(env):
    remembering = {"memory": "gru", "memory_size": 4, "previous": ["action", "reward"]}
    limit = {"id": "Pendulum", "max_episode_steps": 4}
    learner, state, rollout = collected({"network": remembering, "env": limit}, env=env)
    chex.assert_trees_all_equal_shapes_and_dtypes(
        jax.eval_shape(learner.example), jax.tree.map(lambda x: x[0], rollout)
    )

    @jax.jit
    def read(batch):
        now = learner.outputs(state, batch)
        return now.log_prob, now.value, learner.next_outputs(state, batch).value

    whole = jax.device_get(read(rollout))
    assert_allclose(whole[0], rollout.log_prob, atol=1e-5)
    assert_allclose(whole[2][:3], whole[1][1:4], atol=1e-5)
    for index in (np.array([5, 3, 0, 3, 1, 2]), (np.array([3, 5]), np.array([2, 0]))):
        batch, expected = jax.tree.map(lambda x, index=index: x[index], (rollout, whole))
        chex.assert_trees_all_close(read(batch), expected, atol=1e-5)

    # The torque is in [-2, 2], so one of 1 is a draw of a half, at half the density.
    outputs = jax.jit(learner.outputs)(state, rollout.replace(action=np.ones_like(rollout.action)))
    mean, log_std = jax.device_get(outputs.policy)
    density = stats.norm.logpdf(0.5, mean, np.exp(log_std))[..., 0] - np.log(2)
    assert_allclose(outputs.log_prob, density, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["discounted", "average"])
def test_a_learners_td_errors_and_advantages(objective):
    learner, state, rollout = collected(
        {"env.id": "JobCrew", "algorithm": "mappo", "time.objective": objective}
    )
    steps, (value, next_value) = rollout.timestep, np.random.default_rng(0).normal(size=(2, 6, 3))
    reward, gamma = steps.group_reward + steps.reward.sum(-1), 0.9
    if objective == "average":
        rate, gamma = (reward + next_value - value).sum() / steps.duration.sum(), 1
        reward -= rate * steps.duration
    options = {
        "durations": steps.duration,
        "gamma": gamma,
        "reward_at": learner.setup.spec.reward_at,
    }
    given = state, rollout, value, next_value
    expected = jaxgae.td_errors(reward, value, next_value, **options)
    assert_allclose(jax.jit(learner.td_errors)(*given), expected, atol=1e-4)
    expected = jaxgae.gae(reward, value, next_value, lam=0.85, lam_per="decision", **options)
    assert_allclose(jax.jit(learner.advantages)(*given)[..., 0], expected.advantages, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"env.id": "Replacement"},
        {"env.id": "JobSelection", "time.objective": "average"},
        {"env.id": "Sacrifice", "algorithm": "poca", "time.use_durations": False},
    ],
)
def test_a_trajectorys_advantages_are_the_learners(changes):
    config = jaxgae.Config.load(SMALL, changes, "network.attention_size=4")

    def doubled(steps):
        return steps.replace(reward=2 * steps.reward + 1)

    def spelled_out(steps):
        # Slicing every array, as a transform may, keeps the run's settings.
        steps = jax.tree.map(lambda x: x[:, :], doubled(steps))
        return steps.replace(advantage=steps.advantages())

    algorithm = jaxgae.make_algorithm(config)
    learner = algorithm.learner

    def both_ways(state, key):
        position, rollout = learner.collect(state.replace(key=key))
        (state, found), (_, expected) = (
            dataclasses.replace(learner.estimate, transform=each)(
                state.replace(position=position), rollout
            )
            for each in (spelled_out, doubled)
        )
        return state, select(rollout.context.decided, (found.advantage, expected.advantage))

    # From the second rollout on, the critic has a scale and an offset.
    run = jax.jit(lambda keys: jax.lax.scan(both_ways, algorithm.init(keys[0]), keys[1:])[1])
    found, expected = run(jax.random.split(jax.random.key(0), 4))
    assert np.ptp(expected) > 0.1
    assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


def test_other_rewards_must_have_the_shape_of_the_rewards():
    config = jaxgae.Config.load(SMALL, "env.id=JobSelection")
    with pytest.raises(jaxgae.ConfigError, match=r"needs reward of shape \(6, 3\), not \(3,\)"):
        jaxgae.make_algorithm(config, transform=lambda steps: steps.advantages(steps.reward[0]))


@pytest.mark.slow
def test_a_learner_may_collect_for_itself_and_needs_no_minibatches():
    class Generous(Idle):
        def collect(self, state):
            position, rollout = super().collect(state)
            steps = rollout.timestep
            return position, rollout.replace(timestep=steps.replace(reward=0 * steps.reward + 7))

    config = jaxgae.Config.load(SMALL, "env.id=JobSelection", "learner.minibatches=5")
    algorithm = jaxgae.make_algorithm(config, learner=Generous)
    reward = jax.jit(lambda key: algorithm.step(algorithm.init(key))[1]["reward"])
    assert reward(jax.random.key(0)) == 7
    with pytest.raises(jaxgae.ConfigError, match=r"minibatches \(5\) must divide the 18 rows"):
        jaxgae.make_algorithm(config)
