"""Starting from a rule."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import jaxgae
from jaxgae import exact
from jaxgae.models.actions import Actions
from jaxgae.models.architecture import Architecture
from tests.toys import settings


def short_and_medium(offer, action_mask):
    return int(offer < 2)


@pytest.mark.slow
def test_the_policy_starts_as_the_rule_with_its_values_and_only_improves():
    tables, offers, rates = jaxgae.envs.JobSelection().tables(), [0, 1, 2], []

    def note(report):
        chances = report.policy().probabilities(offers)
        rates.append(exact.evaluate(tables, chances, objective="average").reward_rate)

    config = jaxgae.Config.load("job_selection", "total_steps=131072", "eval.episodes=0")
    algorithm = jaxgae.make_algorithm(config, start_from=short_and_medium)
    first = algorithm.policy(jax.jit(algorithm.init)(jax.random.key(0)))
    assert first.act(offers)[0].tolist() == [1, 1, 0]
    chances = first.probabilities(offers)
    rate = algorithm.starts[0].hyperparameters.discount_rate
    values = exact.evaluate(tables, chances, discount_rate=rate).values
    assert np.asarray(first.value(offers)) == pytest.approx(values, rel=0.05)

    jaxgae.train(config, start_from=short_and_medium, callbacks=[note])
    assert min(rates) >= exact.evaluate(tables, chances, objective="average").reward_rate
    assert rates[-1] > 0.97 * 4 / 3


class Steering(gymnasium.Env):
    observation_space = spaces.Box(1000, 1002, (1,))
    action_space = spaces.Dict(force=spaces.Box(0, 50, (1,)), gear=spaces.Discrete(3, start=1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[::4]

    def step(self, action):
        seen = self.np_random.uniform(1000, 1002, 1).astype(np.float32)
        mask = {"gear": np.array([True, True, seen[0] > 1001])}
        return seen, 0.0, False, False, {"action_mask": mask}


def steer(observation, action_mask):
    return {"force": 20 * (observation - 1000), "gear": 1 + np.flatnonzero(action_mask)[-1]}


@pytest.mark.slow
def test_a_named_rule_on_a_simulator_with_memory_and_mixed_actions(tmp_path):
    own = "start_from=python:tests.learners.test_imitation:steer", "learner.imitation_steps=4096"
    own += "network.memory=gru", "network.memory_size=4", "learner.sequence_length=4"
    config = settings(*own, "total_steps=256", "learner.learning_rate=0", "eval.episodes=0")
    policy = jaxgae.train(config, env=Steering, out=tmp_path).policy()
    masks = {"gear": np.array([[1, 1, 0], [1, 1, 1]])}
    action, _ = policy.act([[1000.5], [1001.5]], action_mask=masks)
    assert action["gear"].tolist() == [2, 3]
    assert action["force"].ravel() == pytest.approx([10, 30], abs=1.5)
    assert jaxgae.resume(tmp_path, env=Steering, total_steps=512).steps == 512


@pytest.mark.parametrize("squash", [False, True])
def test_a_sample_gives_back_the_action_that_it_was_made_from(squash):
    space = spaces.Tuple(
        [
            spaces.Box(np.float32([-3, 2, -np.inf, 7]), np.float32([5, np.inf, np.inf, 7])),
            spaces.Box(2**30, 2**30 + 9, (2,), np.int32),
            spaces.MultiDiscrete([2, 5], start=[-1, 3]),
            spaces.MultiBinary(2),
        ],
        seed=0,
    )
    actions = Actions(space, Architecture(squash=squash))
    given = jax.tree.map(lambda *rows: np.array(rows), *(space.sample() for _ in range(20)))
    found = actions.to_action(actions.to_sample(given, (20,)))
    np.testing.assert_allclose(found[0], given[0], atol=5e-3)
    for own, due in zip(found[1:], given[1:], strict=True):
        np.testing.assert_array_equal(own, due)
