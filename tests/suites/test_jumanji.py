import jax
import jumanji
import numpy as np
import pytest
from jumanji import wrappers
from jumanji.environments.routing.connector import generator, reward

import jaxgae
from jaxgae.adapters.suites.registry import adapted
from tests.suites import using

KEY = jax.random.key(0)


def test_transitions_are_those_of_the_bare_environment():
    bare = jumanji.make("Knapsack-v1")
    env = adapted(wrappers.VmapAutoResetWrapper(bare))
    (state, ours), (their_state, theirs) = env.reset(KEY), bare.reset(jax.random.PRNGKey(0))
    step, their_step = jax.jit(env.step), jax.jit(bare.step)
    while not theirs.last():
        assert not ours.terminated
        np.testing.assert_array_equal(ours.action_mask, theirs.observation.action_mask)
        action = ours.action_mask.argmax()
        (state, ours), (their_state, theirs) = (
            step(KEY, state, action),
            their_step(their_state, action),
        )
        np.testing.assert_equal(*jax.device_get((ours.observation, theirs.observation._asdict())))
        assert ours.reward == theirs.reward > 0
    assert (ours.terminated, ours.truncated) == (True, False)


def test_a_time_limit_is_a_truncation_and_episodes_start_differently():
    rows = using.random_rows(6, "env.id=jumanji:LevelBasedForaging-v0", "env.kwargs.time_limit=3")
    assert rows.timestep.truncated.T.tolist() == [[False, False, True] * 2] * 4
    assert not rows.timestep.terminated.any()
    assert rows.timestep.observation["step_count"].T.tolist() == [[1, 2, 3] * 2] * 4
    starts = rows.context.observation["agents_view"][rows.context.first]
    assert len(np.unique(starts, axis=0)) == 8


@pytest.mark.parametrize(("name", "shown"), [("Snake-v1", True), ("PacMan-v1", False)])
def test_a_limit_ends_a_task_for_good_only_if_the_agent_sees_the_count(name, shown):
    env = jumanji.make(name, time_limit=2)
    steps = using.random_rows(2, "network.images=flat", env=env).timestep
    assert steps.terminated[1].tolist() == [shown] * 4
    assert steps.truncated[1].tolist() == [not shown] * 4
    assert env.time_limit == 2


def test_a_shared_reward_is_counted_once():
    grids = generator.UniformRandomGenerator(grid_size=5, num_agents=3)
    own, shared = (
        using.random_rows(3, env=jumanji.make("Connector-v3", generator=grids, reward_fn=paying))
        for paying in (reward.DenseRewardFn(), reward.SharedDenseRewardFn())
    )
    assert own.timestep.reward.min() == pytest.approx(3 * -0.03)
    np.testing.assert_allclose(shared.timestep.reward, own.timestep.reward, atol=1e-6)


def test_tetris_gets_only_allowed_pairs():
    rows = using.random_rows(30, "env.id=jumanji:Tetris-v0")
    masks, actions = rows.context.observation["action_mask"], rows.action
    assert masks[*np.indices(actions.shape[:2]), actions[..., 0], actions[..., 1]].all()
    assert not masks.all()


def test_a_trapped_snake_may_move_anywhere():
    bare = jumanji.make("Snake-v1")
    bare._get_action_mask = lambda *_: jax.numpy.zeros(4, bool)
    assert using.random_rows(2, env=bare).timestep.terminated.all()


def test_the_commands_work_and_the_policy_takes_jumanjis_own_observation(tmp_path):
    config = "experiments/configs/knapsack.toml"
    assert "action masks: yes" in using.command("check", "jumanji:Knapsack-v1")
    using.assert_trains_and_resumes(config, tmp_path, "env.max_episode_steps=3")
    using.assert_films(tmp_path)
    seen = jumanji.make("Knapsack-v1").reset(KEY)[1].observation
    only = seen._replace(action_mask=np.arange(50) == 7)
    assert jaxgae.load_policy(tmp_path).act(only)[0] == 7
    rates = {"learner.learning_rate": [0.0, 0.01]}
    first, second = jaxgae.sweep(jaxgae.Config.load(config, *using.SMALL), rates).results
    assert first.metrics[0]["parameter_norm"] != second.metrics[0]["parameter_norm"]


def test_mistakes_are_named():
    with pytest.raises(jaxgae.ConfigError, match="did you mean Knapsack-v1"):
        using.random_rows(1, "env.id=jumanji:Knapsack")
    with pytest.raises(jaxgae.ConfigError, match="an object in place of 'random'"):
        using.random_rows(1, "env.id=jumanji:Knapsack-v1", "env.kwargs.generator=random")
    with pytest.raises(jaxgae.ConfigError, match="environment alone, not in a tuple"):
        using.random_rows(1, env=(jumanji.make("Snake-v1"), None))
    with pytest.raises(jaxgae.ConfigError, match="Array is not an environment"):
        using.random_rows(1, env=jumanji.make("Snake-v1").action_spec)
    hidden = wrappers.MultiToSingleWrapper(wrappers.AutoResetWrapper(jumanji.make("Snake-v1")))
    with pytest.raises(jaxgae.ConfigError, match="remove the AutoResetWrapper"):
        using.random_rows(1, env=hidden)
