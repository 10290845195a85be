"""Teams with one policy for each kind of member."""

import dataclasses
import functools
import math
import pickle

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest
from gymnasium import spaces
from typer.testing import CliRunner

import jaxgae
from jaxgae.cli import app
from jaxgae.evaluation import check
from jaxgae.policies.policy import Policy
from tests.policies.making import randomized
from tests.rollouts import collect_rows, iterated, random_weights
from tests.teams.unlike import ALLOWED, NAMES, SEEN, TAKEN, JaxCrew, Twins, ZooCrew, observations
from tests.toys import Bandit, settings

SMALL = "network.hidden=[16]", "network.attention_size=8", "network.attention_heads=1"
# Half as much to compile. A critic with parts of its own cannot have it.
LEAN = *SMALL, "network.shared=true"
MEMORY = (
    "network.memory=gru",
    "network.memory_size=4",
    "learner.sequence_length=8",
    'network.previous=["action", "reward"]',
)
MASKS = {"scout": ALLOWED, "other.scout": ALLOWED}
CREW = "env.id=python:tests.teams.unlike:JaxCrew"
# The tests that train the erratic crew share this program.
POCA = *LEAN, "algorithm=poca", "learner.epochs=1", "learner.minibatches=1", "eval.episodes=0"
POCA += "learner.learning_rate_schedule=constant", "total_steps=512"


class Erratic(JaxCrew):
    """The lifter comes, goes and waits at random, so each environment has its own counts."""

    def step(self, key, count, action):
        count, step = super().step(key, count, action)
        here, due = jax.random.bernoulli(key, 0.7, (2,))
        present = {**step.present, "lifter": here}
        return count, step.replace(present=present, deciding=(True, due, True))


def built(env, *overrides, **parts):
    # A short run gets a short survey.
    return jaxgae.make_algorithm(settings(*LEAN, "total_steps=256", *overrides), env=env, **parts)


def rollout(algorithm, exploration, weights=None):
    weights = weights or random_weights(algorithm.agent)
    rows = collect_rows(algorithm.driver, algorithm.agent, weights, 8, exploration)[1]
    return jax.device_get(rows)


def replayed(agent, weights, rows):
    sequences = rows.context.replace(memory=jax.tree.map(lambda x: x[0], rows.context.memory))
    return jax.device_get(jax.jit(agent.unroll)(weights, sequences, rows.sample))


@functools.cache
def with_memory(name):
    algorithm = built(JaxCrew(shifts=True), *MEMORY, f"algorithm={name}")
    return algorithm.agent, rollout(algorithm, "greedy")


@pytest.fixture(scope="module")
def untrained():
    return randomized(jaxgae.make_algorithm(settings(*LEAN), env=JaxCrew()).agent)


@pytest.fixture(scope="module")
def crew(tmp_path_factory):
    config = settings(*SMALL, CREW, "time.gamma=0", 'network.critic_only=["secret"]')
    return jaxgae.train(config, out=tmp_path_factory.mktemp("crew"))


@pytest.mark.slow
def test_roles_come_from_the_config_first_and_one_kind_is_an_ordinary_team():
    def kinds(env, *overrides):
        agent = built(env, *overrides).agent
        return [kind.places for kind in getattr(agent, "kinds", ())]

    assert kinds(Twins()) == kinds(Twins(["a", "a"])) == []
    assert kinds(Twins(["a", "b"]), 'network.member_roles=["a", "a"]') == []
    assert kinds(Twins(["a", "b"])) == kinds(Twins(), "network.member_roles.1=odd") == [(0,), (1,)]
    assert kinds(JaxCrew(), "env.duration=2") == kinds(ZooCrew()) == [(0, 2), (1,)]
    assert kinds(ZooCrew(), "network.member_roles.scout=first") == [(0,), (1,), (2,)]


@pytest.mark.slow
def test_equal_spaces_by_member_make_an_ordinary_team():
    class Named:
        observation_spaces = action_spaces = (spaces.Discrete(2),) * 2

        def reset(self, key):
            return (), jaxgae.TimeStep(observation=(0, 1))

        def step(self, key, state, action):
            assert type(action) is tuple
            return (), jaxgae.TimeStep(observation=action)

    algorithm = built(Named())
    assert randomized(algorithm.agent).act([0, 1])[0].shape == (2,)
    rows = rollout(algorithm, "random")
    np.testing.assert_array_equal(rows.timestep.observation, rows.action)


@pytest.mark.slow
def test_each_kind_learns_its_own_task_and_acts_in_its_own_space(crew):
    # Each scout earns 1 at each of four steps, and the lifter loses next to nothing.
    assert crew.summary["eval"]["return"] == pytest.approx([8], abs=0.1)
    seen = observations(0)
    del seen["lifter"]["secret"]
    action, memory = crew.policy().act(seen, action_mask=MASKS)
    assert (list(action), memory) == (list(NAMES), None)
    assert (action["scout"], action["other.scout"]) == (0, 1)
    assert action["lifter"] == pytest.approx([0.5], abs=0.15)
    assert all(TAKEN[name].contains(action[name]) for name in NAMES)
    assert dict(crew.policy().observation_space) == SEEN
    assert "members: [['scout', 'other.scout'], ['lifter']]" in repr(crew.policy())


@pytest.mark.slow
def test_a_policy_takes_a_tuple_a_batch_some_members_or_a_trace(crew):
    policy, seen = crew.policy(), observations(1)
    assert policy.act(tuple(seen.values()), action_mask=MASKS)[0][::2] == (1, 0)
    assert policy.act({"other.scout": [10.0]}, action_mask=MASKS)[0] == {"other.scout": 0}
    assert policy.act({"lifter": seen["lifter"]})[0]["lifter"].shape == (1,)
    with pytest.raises(ValueError, match="pass action_mask="):
        policy.act(seen)
    batch = jax.tree.map(lambda *x: np.stack(x), *map(observations, range(3)))
    masks = dict.fromkeys(MASKS, np.tile(ALLOWED, (3, 1)))
    action = jax.jit(lambda seen: policy.act(seen, action_mask=masks)[0])(batch)
    assert (action["scout"].tolist(), action["lifter"].shape) == ([0, 1, 0], (3, 1))
    choice = policy.choose(seen, action_mask=MASKS, explore=True, key=jax.random.key(0))
    chances = policy.probabilities(seen, action_mask=MASKS)
    assert (chances["lifter"], chances["scout"][2]) == (None, 0)
    chosen = chances["scout"][choice.action["scout"]]
    assert np.exp(choice.log_prob["scout"]) == pytest.approx(float(chosen), rel=1e-5)
    # With gamma = 0, a value is the next reward.
    assert policy.value(seen)["scout"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observation": {"scot": [10.0]}}, "names 'scot' .did you mean scout"),
        ({"observation": {"scout": [10.0, 0.0]}}, r"of 'scout', an array has shape \(2,\)"),
        ({"observation": {"lifter": {"secret": 1}}}, "of 'lifter', the space has a part 'load'"),
        ({"observation": np.zeros((3, 1))}, "must be a dict by member"),
        ({"observation": {"scout": [[10.0]], "other.scout": [10.0]}}, "share one batch shape"),
        ({"observation": {"scout": [10.0]}, "action_mask": {"scout": [1, 1]}}, "for 'scout'"),
        ({"observation": {"scout": [10.0]}, "deciding": [True] * 2}, "deciding must fit"),
        ({"observation": {"scout": [10.0]}, "memory": (0,)}, "memory must be"),
    ],
)
def test_a_policy_names_what_does_not_fit(untrained, arguments, message):
    with pytest.raises(ValueError, match=message):
        untrained.act(**{"action_mask": MASKS, **arguments})


@pytest.mark.slow
def test_a_policy_is_stored_and_scored_again(crew, tmp_path):
    crew.policy().save(tmp_path / "crew.zip")
    expected = crew.policy().value(observations(1))
    for source in (crew.run_dir, tmp_path / "crew.zip"):
        policy = jaxgae.load_policy(source)
        chex.assert_trees_all_equal(policy.value(observations(1)), expected)
    policy = pickle.loads(pickle.dumps(policy.replace(params=policy.params)))
    assert jaxgae.evaluate(policy, crew.run_dir).returns.mean() == pytest.approx(8, abs=0.1)
    with pytest.raises(jaxgae.ConfigError, match="the policy is for the members"):
        jaxgae.evaluate(policy, env=Twins())


@pytest.mark.slow
def test_one_members_policy_is_exported(crew, tmp_path):
    program = crew.policy().export(member="other.scout", masked=True)
    cues = np.array([[10], [11]], np.float32)
    assert program.call(cues, action_mask=np.tile(ALLOWED, (2, 1))).tolist() == [0, 1]
    arguments = ["export", str(crew.run_dir), "--out", str(out := tmp_path / "lifter.onnx")]
    assert "say which member's" in " ".join(CliRunner().invoke(app, arguments).output.split())
    assert CliRunner().invoke(app, [*arguments, "--member", "lifter"]).exit_code == 0
    session = pytest.importorskip("onnxruntime").InferenceSession(out)
    (load,) = session.get_inputs()
    force = session.run(None, {load.name: np.full((1, 2), 100, np.float32)})[0]
    expected = crew.policy().act(observations(0), action_mask=MASKS)[0]["lifter"]
    np.testing.assert_allclose(force[0], expected, atol=1e-5)


@pytest.mark.slow
def test_others_entries_add_nothing_to_entropy_or_log_probabilities():
    algorithm = built(JaxCrew(shifts=True))
    weights = random_weights(algorithm.agent)
    weights = weights.replace(params=jax.tree.map(np.zeros_like, weights.params))
    rows = rollout(algorithm, "sample", weights)
    outputs = replayed(algorithm.agent, weights, rows)
    normal = math.log(2 * math.pi * math.e) / 2
    assert outputs.entropy[0, 0] == pytest.approx(np.array([math.log(2), normal, math.log(2)]))
    for each in (rows, rollout(algorithm, "random", weights)):
        assert each.log_prob[0, :, ::2] == pytest.approx(-math.log(2))
    assert each.log_prob[0, :, 1] == pytest.approx(-math.log(2))  # Uniform between -1 and 1.
    raw = rows.sample[0][0, :, 1, 0]
    np.testing.assert_allclose(outputs.log_prob[0, :, 1], 0.5 - normal - raw**2 / 2, rtol=1e-5)


@pytest.mark.slow
def test_others_entries_and_absent_members_add_nothing_to_statistics(crew):
    assert crew.policy()._weights.statistics["lifter"].mean == pytest.approx([101.5] * 2)
    state, metrics = iterated(built(Erratic(shifts=True), *POCA), 1)
    assert state.statistics["scout"].mean == pytest.approx([10.5])
    assert state.statistics["scout"].variance == pytest.approx([0.25])
    assert metrics["stray_part"] == -1


@pytest.mark.slow
def test_every_kind_learns_under_poca():
    algorithm = built(Erratic(shifts=True), *POCA, "time.gamma=0", "learner.learning_rate=0.01")
    policy, seen = algorithm.policy(iterated(algorithm, 96)[0]), observations(0)
    chances = policy.probabilities(seen, action_mask=MASKS)
    assert min(chances["scout"][0], chances["other.scout"][1]) > 0.9
    assert policy.act(seen, action_mask=MASKS)[0]["lifter"] > 0.25


@pytest.mark.slow
def test_pettingzoo_and_jax_give_the_same_rows():
    def compared(rows):
        there, step = rows.context.present, rows.timestep
        return rows.context, rows.action, np.where(there, step.reward, 0), step.truncated

    zoo = rollout(built(ZooCrew(), *MEMORY), "greedy")
    chex.assert_trees_all_close(compared(zoo), compared(with_memory("ppo")[1]), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "poca"])
def test_a_policy_acts_and_values_as_in_training_with_memory_clocks_and_a_leaver(name):
    agent, rows = with_memory(name)
    assert abs(rows.action["lifter"]).max() < 1, "a clipped force would hide a difference"
    weights = random_weights(agent)
    values, policy, memory = replayed(agent, weights, rows).value, Policy(agent, weights), None
    for count in range(4):
        seen = {key: own for key, own in observations(count).items() if count < 2 or "." not in key}
        given = {
            f"previous_{k}": rows.context.previous[k][count, 0] for k in ("reward", "duration")
        }
        given["deciding"] = {**dict.fromkeys(seen, True), "lifter": count % 2 == 0}
        value = policy.value(seen, memory, **given)
        if name == "ppo":
            assert value["lifter"] == pytest.approx(values[count, 0, 1], rel=1e-4)
        else:
            assert value == pytest.approx(values[count, 0], rel=1e-4)
        action, memory = policy.act(seen, memory, action_mask=MASKS, **given)
        assert action["scout"] == rows.action["scout"][count, 0, 0]
        np.testing.assert_allclose(action["lifter"], rows.action["lifter"][count, 0, 1], atol=1e-5)


@pytest.mark.slow
def test_a_rule_is_asked_in_each_members_own_spaces():
    def best(observation, action_mask):
        if isinstance(observation, dict):
            assert action_mask is None
            return [0.5]
        assert action_mask.tolist() == ALLOWED.tolist()
        return int(observation[0]) - 10

    config = settings("eval.episodes=2")
    assert jaxgae.evaluate(best, config, env=JaxCrew()).returns.tolist() == [8, 8]
    assert jaxgae.evaluate(best, config, env=ZooCrew).returns.tolist() == [6, 6]


@pytest.mark.slow
def test_a_mask_over_pairs_reaches_its_kind():
    pairs = np.eye(2, 3, 1, dtype=bool)

    class Pairs(ZooCrew):
        def action_space(self, agent):
            return spaces.MultiDiscrete([2, 3]) if agent == "lifter" else TAKEN[agent]

        def step(self, actions):
            assert pairs[tuple(actions["lifter"])]
            return super().step({**actions, "lifter": np.zeros(1, np.float32)})

        def _seen(self, names):
            seen, infos = super()._seen(names)
            infos["lifter"]["action_mask"] = pairs
            return seen, infos

    class JaxPairs(JaxCrew):
        action_spaces = {**TAKEN, "lifter": spaces.MultiDiscrete([2, 3])}  # noqa: RUF012

        def _seen(self, count):
            return super()._seen(count).replace(action_mask=(ALLOWED, pairs, None))

    for env in (Pairs(), JaxPairs()):
        action = rollout(built(env, "env.num_envs=16"), "sample").action["lifter"][:, :, 1]
        assert np.unique(action.reshape(-1, 2), axis=0).tolist() == [[0, 1], [1, 2]]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_mask_inside_one_members_observation_is_that_members_alone():
    seen = {"bound": {"action_mask": np.array([0, 1, 0], np.int8)}, "free": 0}

    class Bound:
        observation_spaces = {  # noqa: RUF012
            "bound": spaces.Dict({"action_mask": spaces.MultiBinary(3)}),
            "free": spaces.Discrete(1),
        }
        action_spaces = spaces.Discrete(3), spaces.Discrete(2)

        def reset(self, key):
            return (), jaxgae.TimeStep(observation=seen)

        def step(self, key, state, action):
            return self.reset(key)

    algorithm = built(Bound())
    state = jax.jit(algorithm.init)(jax.random.key(0))
    assert state.position.context.action_mask[0, 0].tolist() == [0, 1, 0, 1, 1]
    chances = algorithm.policy(state).probabilities(seen)
    assert chances["bound"].tolist() == [0, 1, 0]
    assert chances["free"].tolist() == pytest.approx([0.5, 0.5], abs=0.02)


@pytest.mark.slow
def test_seeds_side_by_side_can_be_trained_under_a_constraint():
    class Reporting(JaxCrew):
        def step(self, key, count, action):
            count, step = super().step(key, count, action)
            return count, step.replace(info={"force": action["lifter"][0]})

    config = settings(*LEAN, "algorithm=poca", "constraints.force.at_most=0")
    algorithm = jaxgae.make_algorithm(config, env=Reporting())
    keys = jax.random.split(jax.random.key(0))
    _, metrics = jax.eval_shape(jax.vmap(lambda key: algorithm.step(algorithm.init(key))), keys)
    assert metrics["multiplier.force"].shape == (2,)


class Linear(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        value = nn.Dense(1)(inputs.features)[..., 0]
        return {"policy": inputs.heads(inputs.features), "value": value, "twice": 2 * value}


def test_each_kind_gets_its_own_copy_of_a_users_model():
    def loss(minibatch):
        assert minibatch.extras["scout"]["twice"].shape[-1] == 2
        return jaxgae.default_loss(minibatch)

    algorithm = jaxgae.make_algorithm(settings(), env=JaxCrew(), model=Linear(), loss=loss)
    state, _ = jax.eval_shape(algorithm.step, jax.eval_shape(algorithm.init, jax.random.key(0)))
    kernels = {name: own["Dense_0"]["kernel"].shape for name, own in state.params["kinds"].items()}
    assert kernels == {"scout": (1, 1), "lifter": (4, 1)}
    with pytest.raises(jaxgae.ConfigError, match="cannot value the whole team"):
        built(JaxCrew(), "algorithm=mappo", model=Linear())


@dataclasses.dataclass
class Spoiled(JaxCrew):
    changes: dict = dataclasses.field(default_factory=dict)

    def _seen(self, count):
        return super()._seen(count).replace(**self.changes)


class Lopsided(JaxCrew):
    action_spaces = {"scout": TAKEN["scout"]}  # noqa: RUF012


@pytest.mark.parametrize(
    ("env", "override", "message"),
    [
        (Bandit(), 'network.member_roles=["a"]', "is for a team"),
        (Twins(), 'network.member_roles=["a"]', "an item for each of"),
        (Twins([1, 2]), "seed=0", "must be a string"),
        (JaxCrew(), "network.member_roles.lifer=a", "did you mean lifter"),
        (JaxCrew(), 'network.critic_only=["secrets"]', "critic_only"),
        (JaxCrew(), "env.hold.ticks=[2]", "does not apply to a team"),
        (Lopsided(), "seed=0", "action_spaces needs a Gymnasium space for 'lifter'"),
        (
            Spoiled(changes={"observation": {"scout": [10.0]}}),
            "seed=0",
            "lacks the member 'lifter'",
        ),
        (
            Spoiled(changes={"observation": {**observations(0), "scout": [10.0, 10.0]}}),
            "seed=0",
            r"observation of 'scout', an array has shape \(2,\)",
        ),
        (Spoiled(changes={"action_mask": {"scout": [1, 1]}}), "seed=0", "for 'scout', action_mask"),
    ],
)
def test_what_cannot_work_is_refused(env, override, message):
    with pytest.raises(jaxgae.ConfigError, match=message):
        jaxgae.make_algorithm(settings(override), env=env)


@pytest.mark.slow
def test_check_lists_the_kinds(monkeypatch):
    monkeypatch.setattr(check, "STEPS", 8)
    small = *LEAN, "env.num_envs=4", "total_steps=256"
    outcome = CliRunner().invoke(app, ["check", "pettingzoo:tests.teams.unlike", *small])
    assert outcome.exit_code == 0, outcome.output
    assert "one policy for scout, other.scout: observations Box(10.0" in outcome.output


@pytest.mark.slow
def test_a_resumed_run_is_the_unbroken_one_and_keeps_its_kinds(tmp_path):
    config, env = settings(*POCA), Erratic(shifts=True)
    whole = jaxgae.train(config, env=env)
    jaxgae.train(jaxgae.Config.load(config, "total_steps=256"), env=env, out=tmp_path)
    resumed = jaxgae.resume(tmp_path, env=env, total_steps=512)
    chex.assert_trees_all_close(resumed.policy().params, whole.policy().params, atol=1e-6)
    env.member_roles = {"scout": "first"}
    with pytest.raises(jaxgae.ConfigError, match="the checkpoint was trained with the kinds"):
        jaxgae.resume(tmp_path, env=env, total_steps=768)
    with pytest.raises(jaxgae.ConfigError, match="start_from was trained with the kinds"):
        jaxgae.train(config, env=env, start_from=tmp_path)


@pytest.mark.slow
def test_a_sweep_over_roles_shows_that_twins_need_them_to_learn_opposite_actions():
    config, grid = settings(*LEAN, "algorithm=mappo", "total_steps=2048"), [["a", "a"], ["a", "b"]]
    found = jaxgae.sweep(config, {"network.member_roles": grid}, env=Twins())
    alike, unlike = sorted(found.results, key=lambda run: run.summary["eval"]["return"])
    assert (alike.summary["eval"]["return"], unlike.summary["eval"]["return"]) == ([0], [1])
    assert unlike.policy().act([0, 0])[0] == (0, 1)


@pytest.mark.slow
def test_workers_train_unlike_members_from_a_rule():
    def lazy(observation, action_mask):
        return [-0.5] if isinstance(observation, dict) else 1

    overrides = "env.workers=2", "learner.imitation_steps=1024", "learner.learning_rate=0"
    config = settings(*LEAN, *overrides, "total_steps=256", "eval.episodes=0")
    policy = jaxgae.train(config, env=ZooCrew, start_from=lazy).policy()
    action = policy.act(observations(0), action_mask=MASKS)[0]
    assert (action["scout"], action["lifter"][0]) == (1, pytest.approx(-0.5, abs=0.05))


@pytest.mark.slow
def test_two_devices_with_unequal_numbers_of_members_and_decisions_agree_with_one():
    algorithm = built(Erratic(shifts=True), *POCA, "learner.max_gradient_norm=1e9")

    def outcome(devices):
        state, metrics = iterated(algorithm, 1, devices)
        return state.statistics, state.units, state.optimizer, metrics

    chex.assert_trees_all_close(outcome(2), outcome(1), rtol=1e-3, atol=1e-5)
