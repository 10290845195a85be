"""Training must reach values and policies that are known in closed form."""

import itertools
import math

import jax.numpy as jnp
import pytest
from flax import struct
from gymnasium import spaces

import jaxgae
from tests.toys import settings

pytestmark = pytest.mark.slow

OBSERVATION = [1800.0]
# The runs with a time limit share this program, whose minibatches have one row.
LIMITED = "env.max_episode_steps=5", "env.num_envs=1", "learner.minibatches=64", "learner.epochs=1"


class Arms(struct.PyTreeNode):
    """Action i pays `rewards[i]` and lasts `durations[i]`. Other numbers need no other program."""

    rewards: tuple = (1.0, 2.0)
    durations: tuple = (1.0, 10.0)
    terminates: float = 0.0
    observation_space, action_space = spaces.Box(0, 2000, (1,)), spaces.Discrete(2)

    def reset(self, key):
        return (), jaxgae.TimeStep(observation=jnp.array(OBSERVATION))

    def step(self, key, state, action):
        return (), jaxgae.TimeStep(
            observation=jnp.array(OBSERVATION),
            reward=jnp.array(self.rewards)[action],
            duration=jnp.array(self.durations)[action],
            terminated=self.terminates > 0,
        )


def test_frozen_lake_values_for_every_lambda():
    values = []
    for lam in (0, 0.9, 1):
        weights = "learner.value_weight=1", "learner.entropy_weight=0"
        config = settings(f"time.lam={lam}", *weights, "eval.episodes=0")
        env = jaxgae.envs.FrozenLake(desc=["SF", "HG"], is_slippery=False)
        values.append(jaxgae.train(config, env=env).policy().value([0, 1]).tolist())
        assert values[-1] == pytest.approx([0.99, 1.0], abs=0.05)
    for first, second in itertools.combinations(values, 2):
        assert first == pytest.approx(second, abs=0.05)


@pytest.mark.parametrize(("duration", "value"), [(1.0, 10), (2.0, 1 / 0.19)])
def test_a_time_limit_is_not_an_ending(duration, value):
    env = Arms(rewards=(1.0, 1.0), durations=(duration, duration))
    result = jaxgae.train(settings(*LIMITED, "time.gamma=0.9", "total_steps=4096"), env=env)
    assert result.policy().value(OBSERVATION) == pytest.approx(value, rel=0.01)
    assert result.summary["eval"]["return"] == [5]
    assert result.metrics[-1]["episode_time"] == 5 * duration


def test_values_are_restored_from_centring_and_scaling():
    config = settings(*LIMITED, "time.half_life=10", "time.center_rewards=true", "total_steps=4096")
    result = jaxgae.train(config, env=Arms(rewards=(500.0, 500.0), durations=(2.0, 2.0)))
    discount = math.exp(-2 * math.log(2) / 10)
    assert result.policy().value(OBSERVATION) == pytest.approx(500 / (1 - discount), rel=0.01)


@pytest.mark.parametrize(
    ("overrides", "action", "rate", "total"),
    [
        (LIMITED, 0, 1, 5),
        (("time.objective=average",), 0, 1, None),
        (("time.use_durations=false",), 1, 0.2, None),
    ],
    ids=["discounted, in minibatches of one row", "average", "per step"],
)
def test_only_a_per_step_learner_takes_the_slow_reward(overrides, action, rate, total):
    result = jaxgae.train(settings("time.gamma=0.9", "total_steps=4096", *overrides), env=Arms())
    assert result.policy().act(OBSERVATION)[0] == action
    assert result.summary["eval"]["reward_rate"] == [pytest.approx(rate)]
    assert result.summary["eval"]["return"] == [total]


def test_a_termination_under_the_average_objective_stops_the_run(tmp_path):
    with pytest.raises(jaxgae.TrainingError, match="tasks that never terminate"):
        jaxgae.train(settings("time.objective=average"), env=Arms(terminates=1.0), out=tmp_path)
    assert not list(tmp_path.glob("[!.]*"))
