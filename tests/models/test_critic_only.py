import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import jaxgae
from jaxgae import TimeStep
from tests.policies.making import randomized
from tests.toys import Bandit, settings

HIDE = "network.critic_only=['secret']"


class Secret:
    """Guessing the secret pays 1, and the secret itself pays 2. The hint is right 3 times in 4."""

    observation_space = spaces.Dict(hint=spaces.Discrete(2), secret=spaces.Box(0, 1, (1,)))
    action_space = spaces.Discrete(2)

    def reset(self, key):
        secret, lie = jax.random.uniform(key, (2,)) < jnp.array([0.5, 0.25])
        return secret, TimeStep(observation={"hint": secret ^ lie, "secret": secret[None] * 1.0})

    def step(self, key, secret, action):
        return secret, self.reset(key)[1].replace(
            reward=(action == secret) + 2.0 * secret, terminated=True
        )


class Declaring(Secret):
    critic_only = ("secret",)


class Joining(nn.Module):
    @nn.compact
    def __call__(self, seen):
        return nn.tanh(nn.Dense(8)(jnp.concatenate([seen["hint"], seen["secret"]], -1)))


class Leaky(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        features = nn.tanh(nn.Dense(8)(inputs.features))
        return {"policy": inputs.heads(features), "value": nn.Dense(1)(features)[..., 0]}


def untrained(*overrides, env=None, **parts):
    algorithm = jaxgae.make_algorithm(settings(*overrides), env=env or Secret(), **parts)
    return randomized(algorithm.agent)


@pytest.mark.slow
def test_the_actor_follows_the_hint_and_the_critic_knows_the_secret(tmp_path):
    jaxgae.train(
        settings(HIDE, "learner.entropy_weight=0", "eval.episodes=0"),
        env=Secret(),
        out=tmp_path / "run",
    )
    jaxgae.load_policy(tmp_path / "run").save(tmp_path / "policy")
    policy = jaxgae.load_policy(tmp_path / "policy")
    assert policy.act({"hint": [0, 1]})[0].tolist() == [0, 1]
    everything = {"hint": [0, 0, 1, 1], "secret": [[0], [1], [0], [1]]}
    np.testing.assert_allclose(policy.value(everything), [1, 2, 0, 3], atol=0.1)
    with pytest.raises(jaxgae.ConfigError, match="'secret'"):
        policy.value({"hint": 0})

    assert policy.export().call({"hint": np.int32([1, 0])}).tolist() == [1, 0]
    policy.to_onnx(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert session.run(None, {"observation.hint": np.int32([1, 0])})[0].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("overrides", "parts"),
    [
        ([HIDE, "network.memory=gru"], {}),
        ([HIDE], {"network": Joining()}),
        ([HIDE], {"model": Leaky()}),
        ([], {"env": Declaring()}),
    ],
)
def test_the_secret_moves_the_value_and_not_the_policy(overrides, parts):
    policy = untrained(*overrides, **parts)
    both = {"hint": [0, 0], "secret": [[0], [1]]}
    chances, values = policy.probabilities(both), policy.value(both)
    np.testing.assert_array_equal(chances[0], chances[1])
    np.testing.assert_array_equal(chances, policy.probabilities({"hint": [0, 0]}))
    assert abs(values[0] - values[1]) > 0.01


def test_the_config_overrides_the_environment():
    policy = untrained("network.critic_only=[]", env=Declaring())
    chances = policy.probabilities({"hint": [0, 0], "secret": [[0], [1]]})
    assert chances[0, 0] != chances[1, 0]


@pytest.mark.parametrize(
    ("overrides", "env", "message"),
    [
        (["network.critic_only=['secrets']"], Secret(), "did you mean secret"),
        (["network.critic_only=['secret', 'hint']"], Secret(), "nothing to see"),
        (["network.shared=true"], Declaring(), "network.shared would show the actor"),
        ([HIDE], Bandit(), "needs a Dict observation"),
    ],
)
def test_mistakes_are_named(overrides, env, message):
    with pytest.raises(jaxgae.ConfigError, match=message):
        untrained(*overrides, env=env)
