import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import jaxgae
from jaxgae import TimeStep
from jaxgae.core import masks
from jaxgae.core.spaces import Joint
from jaxgae.policies.policy import Policy
from tests.policies.making import randomized
from tests.rollouts import collect_rows, random_weights
from tests.toys import settings

# Every row and column has an allowed pair, so no mask for each entry could say this.
ALLOWED = np.array([[1, 0, 1], [0, 1, 0]], bool)
PAY = np.array([[1.0, -99, 3], [-99, 2, -99]], np.float32)
PAIRS = spaces.MultiDiscrete([2, 3], start=[1, -1])


class Matching:
    observation_space, action_space = spaces.Discrete(1), PAIRS
    max_episode_steps = 2

    def reset(self, key):
        return (), TimeStep(observation=0, action_mask=ALLOWED)

    def step(self, key, state, action):
        pay = jnp.asarray(PAY)[action[0] - 1, action[1] + 1]
        return (), TimeStep(observation=0, reward=pay, action_mask=ALLOWED)


class SimulatedMatching(gymnasium.Env):
    observation_space, action_space = spaces.Discrete(1), PAIRS

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {"action_mask": ALLOWED.tolist()}

    def step(self, action):
        assert ALLOWED[action[0] - 1, action[1] + 1]
        return 0, PAY[action[0] - 1, action[1] + 1], True, False, {"action_mask": ALLOWED}


def matching_model(sim, agent, rng):
    def process():
        action = yield agent.decide(0, action_mask=lambda: ALLOWED)
        assert ALLOWED[action[0] - 1, action[1] + 1]
        agent.pay(PAY[action[0] - 1, action[1] + 1])
        yield sim.timeout(1)

    sim.process(process())


def vector():
    return gymnasium.vector.SyncVectorEnv([SimulatedMatching] * 4)


def simpy_matching():
    return jaxgae.envs.from_simpy(matching_model, spaces.Discrete(1), PAIRS)


@pytest.mark.slow
@pytest.mark.parametrize("env", [Matching, SimulatedMatching, vector, simpy_matching])
def test_only_allowed_pairs_are_tried_and_the_best_is_learned(env):
    result = jaxgae.train(settings("total_steps=1024", "log_every=256", "eval.episodes=0"), env=env)
    assert result.metrics[0]["entropy"] == pytest.approx(np.log(3), abs=0.1)
    assert all(row["reward"] >= 1 for row in result.metrics)
    assert result.policy().act(0, action_mask=ALLOWED)[0].tolist() == [1, 1]


def test_a_policy_keeps_its_pairs_through_saving_and_export(tmp_path):
    policy = randomized(jaxgae.make_algorithm(settings(), env=Matching()).agent)
    policy.replace(params=jax.tree.map(np.zeros_like, policy.params)).save(tmp_path / "policy")
    policy = jaxgae.load_policy(tmp_path / "policy")
    np.testing.assert_allclose(policy.probabilities(0, action_mask=ALLOWED), ALLOWED / 3, atol=1e-6)

    only, seen = np.eye(6, dtype=bool), np.zeros(6, np.int32)
    pairs = [[row, column] for row in (1, 2) for column in (-1, 0, 1)]
    assert policy.act(seen, action_mask=only.reshape(6, 2, 3))[0].tolist() == pairs
    assert policy.export(masked=True).call(seen, action_mask=only).tolist() == pairs
    policy.to_onnx(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert session.run(None, {"observation": seen, "action_mask": only})[0].tolist() == pairs


@pytest.mark.slow
def test_a_rule_is_held_to_the_pairs_and_can_be_imitated():
    def rule(observation, mask):
        assert mask.tolist() == ALLOWED.ravel().tolist()
        return [2, 0]

    assert jaxgae.evaluate(rule, settings(), env=Matching()).returns.mean() == 4
    config = settings("learner.imitation_steps=1024")
    algorithm = jaxgae.make_algorithm(config, env=Matching(), start_from=rule)
    policy = Policy(algorithm.agent, algorithm.starts[0].weights)
    assert policy.act(0, action_mask=ALLOWED)[0].tolist() == [2, 0]
    with pytest.raises(jaxgae.ConfigError, match="forbids"):
        jaxgae.evaluate(lambda observation, mask: [2, 1], settings(), env=Matching())


@pytest.mark.slow
def test_a_held_pair_lasts_while_it_is_allowed():
    env = jaxgae.envs.ChosenHold(Matching(), ticks=(2,))
    (state, _), step = env.reset(key := jax.random.key(0)), jax.jit(env.step)
    for pair, duration in (([2, 0], 2), ([2, 1], 1)):
        assert step(key, state, {"action": jnp.array(pair), "hold": 0})[1].duration == duration
    algorithm = jaxgae.make_algorithm(settings(), env=env)
    agent, weights = algorithm.agent, random_weights(algorithm.agent)
    pairs = collect_rows(algorithm.driver, agent, weights, 64, "sample")[1].action["action"]
    assert np.unique(np.reshape(pairs, (-1, 2)), axis=0).tolist() == [[1, -1], [1, 1], [2, 0]]
    only = {"action": np.eye(2, 3, 2, dtype=bool)}
    assert Policy(agent, weights).act(0, action_mask=only)[0]["action"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("sizes", "shape", "joint"),
    [([3, 3], (3, 3), True), ([3, 3], (2, 3), False), ([2, 2], (2, 2), False), ([4], (4,), False)],
)
def test_a_mask_with_a_row_for_each_entry_keeps_its_meaning(sizes, shape, joint):
    space = masks.with_joints(spaces.MultiDiscrete(sizes), np.ones(shape), ())
    assert isinstance(space, Joint) == joint
