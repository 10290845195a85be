"""Teams through the one rollout, loss and update."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jaxgae
from jaxgae.envs import JobCrew, Sacrifice
from tests.rollouts import iterated
from tests.teams.scripts import JaxTeam, ZooTeam
from tests.toys import Everything, settings

pytestmark = pytest.mark.slow

SMALL = "network.attention_size=8", "network.attention_heads=1", "network.memory_size=4"


@dataclasses.dataclass
class Copies:
    """Members that each play `env`. With several, they come, go and wait at random."""

    env: object
    num_members: int

    def __post_init__(self):
        for name in ("observation_space", "action_space", "max_episode_steps"):
            setattr(self, name, getattr(self.env, name))

    def reset(self, key):
        return self._team(key, *self.env.reset(key))

    def step(self, key, state, action):
        return self._team(key, *self.env.step(key, state, jax.tree.map(lambda x: x[0], action)))

    def _team(self, key, state, alone):
        own = {name: getattr(alone, name) for name in ("observation", "reward", "action_mask")}
        team = alone.replace(**jax.tree.map(lambda x: jnp.stack([x] * self.num_members), own))
        if self.num_members == 1:
            return state, team
        draws = jax.random.bernoulli(jax.random.fold_in(key, 1), 0.7, (2, self.num_members))
        return state, team.replace(present=draws[0], deciding=draws[1])


def test_a_team_of_one_gives_the_single_agent_numbers():
    def outcome(env):
        config = settings("learner.epochs=2", "network.shared=true")
        state, metrics = iterated(jaxgae.make_algorithm(config, env=env), 2)
        return state.weights, state.optimizer, metrics

    env = jaxgae.envs.CartPole()
    chex.assert_trees_all_close(outcome(Copies(env, 1)), outcome(env), rtol=1e-3, atol=1e-5)


def test_nan_in_absent_slots_reaches_nothing_that_a_loss_or_gradient_is_made_from():
    @jax.jit
    def collect(junk):
        algorithm = jaxgae.make_algorithm(settings("network.hidden=[]"), env=JaxTeam(junk))
        state = algorithm.init(jax.random.key(0))
        collected = algorithm.learner.collect(state)
        return algorithm.step(state)[0].statistics, state.replace(key=None), collected

    spoiled = jax.device_get(collect(np.nan))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(spoiled))
    chex.assert_trees_all_equal(spoiled, collect(1e6))
    # Only members that are present count: 0 and 1, 10 to 13, and 21 to 23.
    assert spoiled[0].mean == pytest.approx(113 / 9)


def test_the_ratio_starts_at_one_with_memory_masks_and_hybrid_actions():
    config = settings(
        *SMALL,
        "algorithm=poca",
        "learner.learning_rate=0",
        "learner.clip=1e-4",
        "learner.epochs=1",
        "learner.sequence_length=8",
        "network.memory=lstm",
        "network.shared=true",
        "network.channels=[]",
        'network.previous=["action", "reward", "duration"]',
    )
    algorithm = jaxgae.make_algorithm(config, env=Copies(Everything(), 2))
    state, step = jax.jit(algorithm.init)(jax.random.key(0)), jax.jit(algorithm.step)
    for leaf in range(2):
        state.params[f"policy_head_{leaf}"]["kernel"] *= 100
    for _ in range(2):
        state, metrics = step(state)
        assert (metrics["clip_fraction"], metrics["fault"][0]) == (0, -1)
        assert np.isfinite(metrics["gradient_norm"])


def test_poca_wins_the_sacrifice_game_and_its_policy_loads(tmp_path):
    sizes = "env.kwargs.delay=1", "total_steps=49152", "network.hidden=[32]", "max_devices=1"
    config = jaxgae.Config.load("sacrifice", *sizes, *SMALL, "network.attention_size=16")
    assert jaxgae.train(config, out=tmp_path).summary["eval"]["return"][0] >= 0.95
    policy, env = jaxgae.load_policy(tmp_path), Sacrifice(delay=1)
    (state, timestep), step = jax.jit(env.reset)(jax.random.key(0)), jax.jit(env.step)
    for _ in range(3):
        seen = timestep.observation
        action, _ = policy.act(seen, action_mask=timestep.action_mask, present=timestep.present)
        value = policy.value(seen, present=timestep.present)
        state, timestep = step(None, state, action)
    assert (timestep.group_reward, timestep.present.sum()) == (1, 2)
    assert value == pytest.approx(1, abs=0.1)
    with pytest.raises(jaxgae.ConfigError, match="the policy is for a team"):
        jaxgae.evaluate(policy, env=Alone())


class Alone:
    observation_space, action_space = Sacrifice(delay=1).observation_space, spaces.Discrete(2)

    def reset(self, key):
        return (), jaxgae.TimeStep(observation=jnp.zeros(3))

    def step(self, key, state, action):
        return self.reset(key)


def test_a_crew_on_its_own_clocks_reaches_the_optimal_rate():
    sizes = "total_steps=131072", "network.hidden=[16]", "eval.episodes=32", "eval.max_steps=2000"
    config = jaxgae.Config.load("job_crew", "algorithm=ppo", "max_devices=1", *sizes)
    result = jaxgae.train(config)
    assert result.summary["eval"]["reward_rate"][0] > 0.97 * 16 / 3
    pair = jaxgae.evaluate(result.policy(), config, env=JobCrew(num_members=2), explore="random")
    assert pair.reward_rate == pytest.approx(2 * 2.9 / 6.75, abs=4 * pair.reward_rate_se)


def test_mappo_learns_on_pettingzoo():
    config = settings("algorithm=mappo", "total_steps=4096", "time.lam_per=decision", *SMALL)
    # 100 for the group, 22 for the steps, and 1 for each of the 7 rows on which 1 is allowed.
    assert jaxgae.train(config, env=ZooTeam).summary["eval"]["return"] == [129]


@pytest.mark.parametrize(
    ("first", "second", "last", "won"),
    [
        ([1, 0, 0], [0, 0, 0], [0, 1, 1], True),
        ([0, 0, 0], [0, 1, 0], [1, 1, 1], True),
        ([0, 0, 0], [0, 0, 0], [1, 1, 1], False),
        ([1, 0, 0], [0, 1, 0], [1, 1, 1], False),
        ([1, 0, 0], [0, 0, 0], [0, 1, 0], False),
    ],
)
def test_the_rules_of_sacrifice(first, second, last, won):
    env, rewards = Sacrifice(delay=2), []
    state, _ = env.reset(jax.random.key(0))
    for action in (first, second, [0, 0, 0], last):
        state, timestep = env.step(None, state, np.array(action))
        rewards.append(timestep.group_reward)
    assert (rewards, timestep.terminated) == ([0, 0, 0, won], True)


class Shifts:
    """Each member earns 1 a step. The first is cut short after 3 steps, and the other after 6."""

    num_members = 2
    observation_space = action_space = spaces.Discrete(2)

    def reset(self, key):
        return 0, jaxgae.TimeStep(observation=jnp.arange(2))

    def step(self, key, count, action):
        return count + 1, jaxgae.TimeStep(
            observation=jnp.arange(2),
            reward=jnp.array([count < 3, True]),
            present=jnp.array([count < 2, True]),
            truncated=count == 5,
            truncated_members=jnp.array([count == 2, False]),
        )


def test_the_future_of_a_truncated_member_counts_in_values():
    config = settings("time.gamma=0.5", "network.shared=true", "eval.episodes=0")
    found = jaxgae.train(config, env=Shifts()).policy().value([0, 1])
    np.testing.assert_allclose(found, 2, rtol=0.05)
