"""Tasks that only the right kind of agent can solve."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jaxgae
from jaxgae import TimeStep
from tests.rollouts import collect_rows, random_weights
from tests.toys import Bandit, settings

pytestmark = pytest.mark.slow

LEARNS = "env.num_envs=32", "learner.rollout_steps=16", "learner.epochs=4", "eval.episodes=1000"
REMEMBERS = "network.memory_size=16", "network.shared=true", "total_steps=30_720"


class CueRecall:
    """Shows one of two cues, then blanks. The fourth action pays 1 if it matches the cue."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def reset(self, key):
        cue = jax.random.bernoulli(key).astype(int)
        return (cue, 0), TimeStep(observation=cue)

    def step(self, key, state, action):
        cue, age = state
        reward = (age == 3) & (action == cue)
        return (cue, age + 1), TimeStep(observation=2, reward=reward, terminated=age == 3)


class HiddenArm(CueRecall):
    """One of two arms pays 1, and nothing shows which. Four pulls earn 3.5 at best, 2 blindly."""

    def reset(self, key):
        return super().reset(key)[0], TimeStep(observation=2)

    def step(self, key, state, action):
        state, timestep = super().step(key, state, action)
        return state, timestep.replace(reward=action == state[0])


class MaskedTools:
    """Tool i pays i, less the miss of a force aimed at 0.5. Tool 2 is forbidden in the dark."""

    observation_space = spaces.Box(0, 255, (10, 10, 1), np.uint8)
    action_space = spaces.Dict(force=spaces.Box(-2, 2, (1,)), tool=spaces.MultiDiscrete([3, 2]))

    def reset(self, key):
        bright = jax.random.bernoulli(key)
        mask = {"force": None, "tool": (jnp.array([True, True, bright]), jnp.ones(2, bool))}
        return bright, TimeStep(observation=jnp.full((10, 10, 1), 255 * bright), action_mask=mask)

    def step(self, key, bright, action):
        tool, guess = action["tool"]
        reward = tool + (guess == bright) - jnp.abs(action["force"][0] - 0.5)
        return bright, self.reset(key)[1].replace(reward=reward, terminated=True)


def spread_of_logits(env, *overrides):
    """Return how far the logits differ between episodes at their last step."""
    algorithm = jaxgae.make_algorithm(settings(*LEARNS, "total_steps=512", *overrides), env=env)
    agent, weights = algorithm.agent, random_weights(algorithm.agent)
    position, _ = collect_rows(algorithm.driver, agent, weights, 3, "greedy")
    assert np.ptp(position.env[0]) == 1, "the episodes must differ in what is hidden"
    return np.ptp(jax.jit(agent.outputs)(weights, position.context).policy, axis=0).max()


def test_memory_recalls_a_cue_and_survives_saving(tmp_path):
    config = settings(*LEARNS, *REMEMBERS, "network.memory=lstm", "learner.sequence_length=8")
    assert jaxgae.train(config, env=CueRecall(), out=tmp_path).summary["eval"]["return"][0] >= 0.95
    policy, memory = jaxgae.load_policy(tmp_path), None
    for observation in ([0, 1], [2, 2], [2, 2], [2, 2]):
        action, memory = policy.act(observation, memory)
    assert action.tolist() == [0, 1]


def test_a_feed_forward_agent_cannot_recall_the_cue():
    assert spread_of_logits(CueRecall()) < 1e-6


def test_the_previous_action_and_reward_reveal_a_hidden_arm():
    config = settings(
        *LEARNS, *REMEMBERS, "network.memory=gru", 'network.previous=["action", "reward"]'
    )
    result = jaxgae.train(config, env=HiddenArm())
    scores = result.summary["eval"]
    assert scores["return"][0] == pytest.approx(3.5, abs=4 * scores["return_se"][0])
    with pytest.raises(ValueError, match="previous_reward"):
        result.policy().act(2, result.policy().act(2)[1])


def test_without_the_previous_reward_the_arm_stays_hidden():
    inputs = "network.memory=gru", 'network.previous=["action"]'
    assert spread_of_logits(HiddenArm(), *REMEMBERS, *inputs) < 1e-6


def test_a_masked_hybrid_action_from_an_image():
    small = "total_steps=40_960", "network.channels=[2]", "network.shared=true", "eval.episodes=0"
    policy = jaxgae.train(settings(*LEARNS, *small), env=MaskedTools()).policy()
    images = np.array([0, 255], np.uint8)[:, None, None, None] * np.ones((10, 10, 1), np.uint8)
    tools = np.array([[1, 1, 0], [1, 1, 1]]), np.ones((2, 2))
    action, _ = policy.act(images, action_mask={"force": None, "tool": tools})
    assert action["tool"].tolist() == [[1, 0], [2, 1]]
    assert action["force"] == pytest.approx(0.5, abs=0.1)


@pytest.mark.usefixtures("tuned")
def test_a2c_balances_the_pole():
    result = jaxgae.train(jaxgae.Config.load("cartpole_a2c", "total_steps=524288", "max_devices=1"))
    assert result.summary["eval"]["return"][0] >= 450


class Wide(nn.Module):
    width: int = 5

    @nn.compact
    def __call__(self, observation):
        return nn.relu(nn.Dense(self.width)(observation))


def test_a_users_network_and_transform(tmp_path):
    def prefer_less(trajectory):
        return trajectory.replace(reward=-trajectory.reward)

    config, env = settings("eval.episodes=0"), Bandit(rewards=(1.0, 2.0), durations=(1.0, 1.0))
    result = jaxgae.train(config, env=env, network=Wide(), transform=prefer_less, out=tmp_path)
    assert result.policy().act([1800.0])[0] == 0
    assert result.metrics[-1]["reward_rate"] >= 1, "the log has the environment's own rewards"
    loaded = jaxgae.load_policy(tmp_path, network=Wide())
    assert loaded.value([1800.0]) == result.policy().value([1800.0])
    with pytest.raises(jaxgae.ConfigError, match="its own network"):
        jaxgae.load_policy(tmp_path)
    with pytest.raises(jaxgae.ConfigError, match="has shape"):
        jaxgae.load_policy(tmp_path, network=Wide(6))


def test_an_nnx_network_plugs_in():
    # Imported here: NNX uses JAX's internals, so it can lag behind the newest JAX.
    from flax import nnx

    network = nnx.bridge.to_linen(nnx.Linear, 4, 7)
    algorithm = jaxgae.make_algorithm(settings("env.id=CartPole"), network=network)
    state, _ = jax.eval_shape(lambda key: algorithm.step(algorithm.init(key)), jax.random.key(0))
    assert state.params["value_head"]["kernel"].shape == (7, 1)


def test_random_steps_warm_up_the_statistics():
    algorithm = jaxgae.make_algorithm(settings("learner.warmup_steps=4"), env=Bandit())
    assert jax.jit(lambda key: algorithm.init(key).statistics.mean)(jax.random.key(0)) == 1800
