import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import jaxgae
from jaxgae import TimeStep
from tests.policies.making import random_policy, randomized
from tests.toys import Bandit, settings

POINTER = "network.sets=['offers']", "network.choose_from=offers", "network.set_hidden=[8]"


@dataclasses.dataclass
class Market:
    """An offer is (price, cost) and pays the difference; the last choice pays the `wage`."""

    size: int = 4
    masked: bool = False
    num_members: int | None = None
    own_clocks: bool = False
    max_episode_steps = 5

    @property
    def observation_space(self):
        return spaces.Dict(offers=spaces.Box(0, 200, (self.size, 2)), wage=spaces.Box(-1, 1, ()))

    @property
    def action_space(self):
        return spaces.Discrete(self.size + 1)

    def reset(self, key):
        team = (self.num_members,) if self.num_members else ()
        draws = jax.random.uniform(key, (*team, self.size, 3))
        real = (draws[..., 2] < 0.7).at[..., 0].set(True)
        seen = {"offers": (100 + draws[..., :2]) * real[..., None], "wage": draws[..., 0, 2] - 0.5}
        mask = jnp.concatenate([real, real[..., :1]], -1) if self.masked else None
        deciding = (draws[..., 0, 0] < 0.7).at[0].set(True) if self.own_clocks else None
        return seen, TimeStep(observation=seen, action_mask=mask, deciding=deciding)

    def step(self, key, seen, action):
        state, step = self.reset(key)
        return state, step.replace(
            reward=(jax.nn.one_hot(action, self.size + 1) * pay(seen, jnp)).sum(-1)
        )


def pay(seen, xp=np):
    gains = xp.where(seen["offers"].any(-1), seen["offers"] @ np.array([1, -1]), -9)
    return xp.concatenate([gains, seen["wage"][..., None]], -1)


def views(size, count=256, level=100):
    """Draw observations as the market does. An untrained policy needs a `level` near 0."""
    draws = np.random.default_rng(1).random((count, size, 3), np.float32)
    real = (draws[..., 2:] < 0.7) | (np.arange(size) == 0)[:, None]
    return {"offers": (level + draws[..., :2]) * real, "wage": draws[:, 0, 2] - 0.5}


def untrained(**architecture):
    market, pointer = Market(), {"sets": (("offers",),), "choose_from": 0, "other_choices": 1}
    pointer |= {"set_hidden": (4,), "attention_size": 4, "attention_heads": 2}
    return random_policy(market.observation_space, market.action_space, **pointer, **architecture)


def configured(*overrides, env=None):
    return jaxgae.make_algorithm(settings(*POINTER, *overrides), env=env or Market()).agent


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    config = settings(
        *POINTER, "time.gamma=0", "total_steps=20480", "learner.epochs=4", "eval.episodes=0"
    )
    return jaxgae.train(config, env=Market(), out=tmp_path_factory.mktemp("sets") / "run").run_dir


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4, 12])
def test_a_policy_finds_the_best_offer_at_any_size(run, size, tmp_path):
    jaxgae.load_policy(run).save(tmp_path / "policy")
    seen = views(size)
    actions = jaxgae.load_policy(tmp_path / "policy").act(seen)[0]
    gains = pay(seen)
    assert gains[np.arange(256), actions].mean() > 0.95 * gains.max(-1).mean()


@pytest.mark.slow
def test_evaluation_and_a_warm_start_take_another_size(run):
    best = 5 * float(pay(views(9, 4096)).max(-1).mean())
    config = settings(*POINTER, "eval.episodes=512")
    scored = jaxgae.evaluate(jaxgae.load_policy(run), config, env=Market(9))
    assert scored.returns.mean() == pytest.approx(best, rel=0.06)
    algorithm = jaxgae.make_algorithm(config, env=Market(9), start_from=run)
    started, seen = algorithm.policy(jax.jit(algorithm.init)(jax.random.key(0))), views(9)
    assert started.action_space == spaces.Discrete(10)
    np.testing.assert_array_equal(started.act(seen)[0], jaxgae.load_policy(run).act(seen)[0])


@pytest.mark.slow
def test_statistics_leave_out_padding(run):
    moments = jaxgae.load_policy(run)._weights.statistics["set_0"]
    np.testing.assert_allclose(moments.mean, 100.5, atol=0.01)
    np.testing.assert_allclose(moments.variance, 1 / 12, rtol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [{}, {"set_attention": 2, "memory": "gru"}])
def test_order_and_padding_have_no_effect(architecture, tmp_path):
    policy, seen = untrained(**architecture), views(4, 8, 0)
    chances, value = policy.probabilities(seen), policy.value(seen)
    assert np.ptp(chances[:, 0]) > 0.1
    order = [4, 2, 0, 5, 3, 1]
    other = {**seen, "offers": np.pad(seen["offers"], [(0, 0), (0, 2), (0, 0)])[:, order]}
    expected = np.insert(chances, [4, 4], 0, axis=1)[:, [*order, 6]]
    np.testing.assert_allclose(policy.probabilities(other), expected, atol=1e-5)
    np.testing.assert_allclose(policy.value(other), value, atol=1e-5)

    policy.resized({"offers": 6}).to_onnx(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    inputs = {f"observation.{key}": part for key, part in other.items()}
    for own in session.get_inputs()[2:]:
        inputs[own.name] = np.zeros((8, own.shape[1]), np.float32)
    np.testing.assert_array_equal(session.run(None, inputs)[0], expected.argmax(1))


def test_the_previous_action_keeps_its_meaning_when_the_size_changes():
    policy = untrained(previous=("action",))

    def value_after(size, choice):
        seen = {"offers": np.ones((size, 2)), "wage": 0}
        memory = policy.act(seen, action_mask=np.arange(size + 1) == choice)[1]
        return float(policy.value({"offers": np.ones((4, 2)), "wage": 0}, memory))

    assert value_after(2, 2) == value_after(6, 6) == value_after(4, 4) != value_after(4, 0)
    assert value_after(6, 4) == value_after(6, 5) == value_after(4, 0)


def test_the_exported_program_acts_alike():
    policy, seen = untrained(), views(7, level=0)
    found = policy.resized({"offers": 7}).export().call(seen)
    np.testing.assert_array_equal(found, policy.act(seen)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ["algorithm=poca", "network.memory=gru", "network.previous=['action']"],
        ["algorithm=mappo", "network.member_roles=['a', 'b']"],
    ],
)
def test_a_team_with_masks_learns_to_choose(overrides):
    small = "time.gamma=0", "network.memory_size=4", "network.attention_size=8"
    small += "network.shared=true", "learner.epochs=4", "total_steps=8192"
    env = Market(masked=True, num_members=2)
    result = jaxgae.train(settings(*POINTER, *small, "eval.episodes=0", *overrides), env=env)
    seen = views(4)
    gains, mask = pay(seen), pay(seen) > -9
    if "algorithm=mappo" in overrides:
        actions = np.array(result.policy().act([seen] * 2, action_mask=[mask] * 2)[0])
    else:
        actions = result.policy().act(seen, action_mask=mask)[0][None]
    assert gains[np.arange(256), actions].mean() > 0.85 * gains.max(-1).mean()


def test_a_team_on_its_own_clocks_acts_at_another_size():
    policy = untrained(masked=True, members=2, own_clocks=True, critic="counterfactual")
    seen = views(6, 2, 0)
    only = np.eye(7, dtype=bool)[[5, 6]]
    _, memory = policy.act(seen, action_mask=only)
    later = policy.act(seen, memory, action_mask=~only, deciding=[False, True], previous_duration=1)
    assert later[0][0] == 5
    assert later[0][1] != 6


@pytest.mark.slow
def test_a_saved_team_with_masks_and_memory_exports_at_another_size(tmp_path):
    team = {"masked": True, "members": 2, "critic": "central"}
    untrained(memory="gru", previous=("action",), **team).save(tmp_path / "policy")
    policy, memory, seen = jaxgae.load_policy(tmp_path / "policy"), None, views(6, 2, 0)
    policy.resized({"offers": 6}).to_onnx(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    inputs = {f"observation.{key}": part for key, part in seen.items()}
    width = next(own.shape[1] for own in session.get_inputs() if own.name == "memory")
    packed = np.zeros((2, width), np.float32)
    for mask in (np.eye(7, dtype=bool)[[5, 6]], ~np.eye(7, dtype=bool)[[0, 1]]):
        action, memory = policy.act(seen, memory, action_mask=mask)
        found, packed = session.run(None, inputs | {"action_mask": mask, "memory": packed})
        np.testing.assert_array_equal(found, action)
        expected = np.hstack([leaf.reshape(2, -1) for leaf in jax.tree.leaves(memory)])
        np.testing.assert_allclose(packed[:, 1:], expected, atol=1e-5)


class Columns(Bandit):
    observation_space = spaces.Dict(
        size=spaces.Box(0, 9, (3,)),
        colour=spaces.MultiDiscrete([2, 2, 2]),
        action_mask=spaces.MultiBinary(3),
        secret=spaces.Box(0, 9, (5, 2)),
    )
    action_space = spaces.Discrete(3)

    def reset(self, key):
        seen = {"size": jnp.arange(1.0, 4), "colour": jnp.array([0, 1, 0])}
        return (), TimeStep(
            observation=seen | {"action_mask": jnp.ones(3), "secret": jnp.eye(5, 2)}
        )

    def step(self, key, state, action):
        return self.reset(key)


def test_vectors_are_columns_and_the_observed_mask_follows_the_size():
    listed = "network.sets=['size', 'colour', 'secret']", "network.choose_from=size"
    policy = randomized(configured(*listed, "network.critic_only=['secret']", env=Columns()))
    seen = {"size": [1, 2, 1, 1, 1], "colour": [0, 0, 1, 0, 0], "action_mask": [1, 1, 1, 1, 0]}
    chances = policy.probabilities(seen).tolist()
    assert (chances[0], chances[4]) == (pytest.approx(chances[3]), 0)
    assert len({round(chance, 4) for chance in chances[:3]}) == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["network.sets=['offer']"], "did you mean offers"),
        (["network.sets=[]"], "network.sets must name it too"),
        (["network.sets=[['offers', 'wage']]"], "the same number of rows"),
        (["network.sets=['offers', 'offers']"], "twice"),
        (["network.critic_only=['offers']"], "cannot hide"),
        (["env.hold.ticks=[1, 2]"], "needs a Discrete action"),
        (["network.counts=['wages']"], "network.counts names 'wages'"),
    ],
)
def test_mistakes_are_named(overrides, message):
    with pytest.raises(jaxgae.ConfigError, match=message):
        configured(*overrides)


@pytest.mark.parametrize("rows", [7, {"offer": 7}, {"offers": 0}])
def test_a_bad_size_is_named(rows):
    with pytest.raises(jaxgae.ConfigError, match="resized needs"):
        untrained().resized(rows)


def test_counts_become_a_flag_a_logarithm_and_a_bounded_number():
    encoder = jax.jit(configured("network.counts=['offers']", env=Market(2)).encoder)
    encoded = encoder(None, {"offers": jnp.array([[0, 3], [-1, 1e6]]), "wage": jnp.float32(0.5)})
    np.testing.assert_allclose(
        encoded["offers"][0],
        [[0, 0, 0, 1, np.log(4), 0.3], [-1, -np.log(2), -0.1, 1, np.log(1e6 + 1), 30]],
        rtol=1e-6,
    )
