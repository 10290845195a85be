"""What a rollout records of a team, through JAX and through PettingZoo."""

import contextlib
import functools

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pettingzoo.utils import parallel_to_aec
from typer.testing import CliRunner

import jaxgae
from jaxgae.cli import app
from jaxgae.learners import metrics
from jaxgae.learners.timing import Timing
from jaxgae.learners.trajectory import MemberCredit, TeamCredit, as_trajectory
from jaxgae.policies.policy import Policy
from tests.rollouts import collect_rows, values_of
from tests.teams.scripts import JaxTeam, ZooTeam
from tests.toys import Bandit, settings

CONFIG = "env.num_envs=2", "network.hidden=[]", 'network.previous=["reward"]'


@functools.cache
def shared_agent():
    agent = jaxgae.make_algorithm(settings(*CONFIG), env=JaxTeam()).agent
    return agent, jax.jit(agent.init)(jax.random.key(0))


def collect(env, *overrides):
    agent, weights = shared_agent()
    driver = jaxgae.make_algorithm(settings(*CONFIG, *overrides), env=env).driver
    with contextlib.closing(driver):
        _, rows = collect_rows(driver, agent, weights, 9)
    return jax.device_get(
        rows.replace(timestep=rows.timestep.replace(action_mask=None, truncated_members=None))
    )


@pytest.fixture(scope="module")
def rows():
    return collect(JaxTeam())


@pytest.fixture(scope="module")
def trajectory(rows):
    return as_trajectory(
        jax.device_put(rows), shared_agent()[0], Timing(discount_rate=0.0, trace_rate=0.0)
    )


def test_who_is_there_and_who_decides(rows):
    context = jax.tree.map(lambda x: x[:5, 0], rows.context)
    assert_array_equal(context.present.T, [[1, 1, 0, 0, 1], [1, 1, 1, 1, 1], [0, 1, 1, 1, 0]])
    assert_array_equal(context.deciding.T, [[1, 1, 0, 0, 1], [1, 0, 1, 0, 1], [0, 1, 1, 1, 0]])
    assert_array_equal(context.first.T, [[1, 0, 1, 1, 1], [1, 0, 0, 0, 1], [1, 1, 0, 0, 1]])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(rows))


def test_a_waiting_member_holds_its_action_and_its_clock_runs(rows):
    choices = rows.sample[0][:, :, 1, 0]
    assert_array_equal(choices[[1, 3, 5, 7]], choices[[0, 2, 4, 6]])
    assert choices[[0, 4, 8]].any()
    assert not choices[[2, 6]].any(), "masked"
    assert_allclose(rows.log_prob[:4, 0, 1], [-np.log(2), 0, 0, 0])
    previous = jax.tree.map(lambda x: x[1:4, 0, 1], rows.context.previous)
    assert_array_equal(previous["duration"], [1, 3, 3])
    assert_array_equal(previous["reward"], [11 + choices[0, 0], 33 + 2 * choices[0, 0], 33])


def test_the_return_is_the_teams_total_and_starts_from_zero(rows):
    paid = rows.context.present * (
        np.array([1, 2, 3, 4] * 3)[:9, None, None] + rows.sample[0][..., 0]
    )
    _, found = metrics.episode_metrics(metrics.initial_totals(2), rows)
    assert found["return"] == 100 + paid[:8].sum() / 4


def test_the_three_ways_to_be_done(trajectory):
    assert_array_equal(trajectory.member_done[:4, 0].T, [[0, 1, 0, 0], [0, 0, 0, 1], [0, 0, 0, 1]])
    assert_array_equal(trajectory.group_done[:4, 0], [0, 0, 0, 1])
    assert_array_equal(trajectory.interrupted, trajectory.group_done)
    assert not trajectory.replace(terminated=trajectory.truncated).interrupted.any()


def test_a_members_view_of_its_groupmates(trajectory):
    mates = jax.tree.map(lambda x: x[:, 0], trajectory.groupmates(1))
    assert_array_equal(mates.observation[:4, :, 0].T, [[0, 1, 0, 0], [0, 21, 22, 23]])
    assert_array_equal(mates.next_observation[:4, :, 0].T, [[1, 2, 0, 0], [21, 22, 23, 24]])
    assert_array_equal(mates.done[:4].T, [[0, 1, 0, 0], [0, 0, 0, 1]])
    assert_array_equal(mates.has_next_action.T, [[1, 0, 0, 0] * 2 + [0], [0, 1, 1, 0] * 2 + [0]])
    assert_array_equal(mates.next_action[:-1], mates.action[1:] * mates.has_next_action[:-1])
    assert_array_equal(mates.reward[:2, 0], np.add([1, 2], mates.action[:2, 0]))
    assert_array_equal(trajectory.previous_action[1:4, :, 1], trajectory.action[:3, :, 1])


@pytest.mark.parametrize("algorithm", ["ppo", "poca"])
@pytest.mark.slow
def test_a_policy_replays_the_rollout_and_its_bootstrap(algorithm):
    config = settings(
        *CONFIG,
        f"algorithm={algorithm}",
        "network.memory=gru",
        "network.memory_size=4",
        "learner.minibatches=1",
    )
    built = jaxgae.make_algorithm(config, env=JaxTeam())
    agent, weights = built.agent, jax.jit(built.agent.init)(jax.random.key(0))
    position, rows = collect_rows(built.driver, agent, weights, 4, "greedy")
    values, next_values, _ = jax.device_get(values_of(agent, weights, position, rows))
    policy = Policy(agent, weights)
    env, memory, since = JaxTeam(), None, np.zeros((2, 3))
    state, timestep = env.reset(None)
    for expected in [*values[:, 0], next_values[-1, 0]]:
        given = {"present": timestep.present, "deciding": timestep.deciding}
        given |= {"previous_reward": since[0], "previous_duration": since[1]}
        expected = expected * timestep.present if algorithm == "ppo" else expected
        assert_allclose(policy.value(timestep.observation, memory, **given), expected, atol=1e-5)
        action, memory = policy.act(
            timestep.observation, memory, action_mask=timestep.action_mask, **given
        )
        if state < 4:
            assert_array_equal(action, rows.sample[0][state, 0, :, 0])
        state, timestep = env.step(None, state, action)
        earned = np.nan_to_num(timestep.reward) + timestep.group_reward
        since = np.where(given["deciding"], 0, since) + np.array([earned, [state] * 3])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "overrides"),
    [(ZooTeam(), []), (None, ["env.id=pettingzoo:tests.teams.scripts", "env.workers=1"])],
    ids=["instance", "module in a worker"],
)
def test_pettingzoo_gives_the_same_rows(rows, env, overrides):
    chex.assert_trees_all_equal(collect(env, *overrides), rows)


def test_a_pettingzoo_team_that_terminates():
    timestep = collect(ZooTeam(terminates=True)).timestep
    assert_array_equal(timestep.terminated[:4, 0], [0, 0, 0, 1])
    assert not timestep.truncated.any()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda seen, infos: infos["b"].update(d_ts=9), "different values of 'd_ts'"),
        (lambda seen, infos: infos["c"].update(group_reward=1), "values of 'group_reward'"),
        (lambda seen, infos: infos["b"].pop("deciding"), "no 'deciding'"),
        (lambda seen, infos: infos["c"].update(action_mask=[0, 0]), "allows nothing, for 'c'"),
        (lambda seen, infos: infos["c"].pop("action_mask"), "mask only sometimes"),
        (lambda seen, infos: seen.pop("c"), "no observation for 'c'"),
        (lambda seen, infos: seen["b"].fill(np.nan), "not finite, for member 1"),
        (lambda seen, infos: seen.update(c=np.zeros(2)), "does not fit: .*, for member 2"),
    ],
)
def test_a_misreport_is_named(spoil, message):
    with pytest.raises(jaxgae.TrainingError, match=f"environment 0 at its step 3 .*{message}"):
        collect(ZooTeam(spoil=spoil))


def test_a_busy_member_keeps_its_last_observation():
    seen = collect(ZooTeam(spoil=lambda seen, infos: seen.pop("b"))).timestep.observation
    assert_array_equal(seen[:4, 0, 1, 0], [11, 12, 12, 14])


class ZooCut(ZooTeam):
    """The member that leaves is truncated."""

    def step(self, actions):
        observations, rewards, ended, cut, infos = super().step(actions)
        return observations, rewards, {}, {name: ended[name] or cut[name] for name in cut}, infos


class JaxCut(JaxTeam):
    def step(self, key, count, action):
        count, timestep = super().step(key, count, action)
        return count, timestep.replace(truncated_members=~timestep.present)


@pytest.mark.slow
@pytest.mark.parametrize("env", [ZooCut(), JaxCut()])
def test_a_member_that_is_truncated_alone_keeps_its_future(env, rows):
    agent, weights = shared_agent()
    driver = jaxgae.make_algorithm(settings(*CONFIG), env=env).driver
    with contextlib.closing(driver):
        cut = jax.device_put(collect_rows(driver, agent, weights, 9)[1])
    chex.assert_trees_all_equal(jax.device_get(cut.context), rows.context)
    final = jax.tree.map(lambda x: x[1, 0, 0], cut.next_context)
    assert (final.present, final.deciding, final.first, final.observation) == (1, 1, 0, 2)

    steps = as_trajectory(cut, agent, Timing(discount_rate=0.0, trace_rate=0.0))
    assert_array_equal(steps.member_done[:4, 0, 0], [0, 1, 0, 0])
    nothing = steps.replace(reward=0 * steps.reward, group_reward=0 * steps.group_reward)
    for credit, shape in (MemberCredit(), (9, 2, 3)), (TeamCredit(), (9, 2)):
        # Each step's error is 1, and no trace runs past the truncation.
        valued = nothing.replace(value=np.zeros(shape), next_value=np.ones(shape), _credit=credit)
        assert_allclose(valued.advantages()[:2, 0].reshape(2, -1)[:, 0], [2, 1])


class Careless(ZooTeam):
    """Flags every possible member, and pays `tribute` at the end to the one that left."""

    tribute = 0

    def step(self, actions):
        observations, rewards, ended, cut, infos = super().step(actions)
        if self.count == 4:
            rewards["a"], cut["a"] = self.tribute, True
        return observations, rewards, ended, cut, infos


def test_a_member_that_left_neither_returns_nor_is_paid(rows):
    env = Careless()
    chex.assert_trees_all_equal(collect(env), rows)
    env.tribute = 100
    with pytest.raises(jaxgae.TrainingError, match="paid 100 to 'a', who is not in the team"):
        collect(env)


class Turns(ZooTeam):
    metadata = {}  # noqa: RUF012
    render_mode = None


@pytest.mark.parametrize(
    ("env", "override", "message"),
    [
        (lambda: parallel_to_aec(Turns()), "seed=0", "takes turns"),
        (Bandit(), "algorithm=poca", "has one agent"),
        (JaxTeam(), "env.hold.ticks=[2]", "env.hold does not apply to a team"),
        (JaxTeam(), "env.deciding_key=due", "env.deciding_key does not apply"),
    ],
)
def test_what_cannot_work_is_refused(env, override, message):
    with pytest.raises(jaxgae.ConfigError, match=message):
        jaxgae.make_algorithm(settings(override), env=env)


@pytest.mark.slow
def test_check_describes_a_team():
    arguments = ["check", "pettingzoo:tests.teams.scripts", "env.num_envs=1"]
    outcome = CliRunner().invoke(app, arguments)
    assert outcome.exit_code == 0, outcome.output
    assert "team: 3 members, on their own clocks" in outcome.output
    assert "0 terminations, 250 truncations" in outcome.output
    assert "will not repeat" not in outcome.output


def test_members_infos_get_a_member_axis():
    driver = jaxgae.make_algorithm(settings(*CONFIG), env=ZooTeam(), transform=lambda x: x).driver
    info = collect_rows(driver, *shared_agent(), 3)[1].timestep.info
    assert_array_equal(info["group_reward"][:, 0], [[10] * 3, [20] * 3, [np.nan, 30, 30]])
