"""Policies share compiled programs, are never served a stale one, and keep nothing alive."""

import copy
import gc
import pickle
import weakref

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import jaxgae
from jaxgae.models.agent import Agent, Context
from jaxgae.models.architecture import Architecture
from jaxgae.models.kinds import KindsAgent
from jaxgae.policies.rules import Rule
from tests.policies.making import random_policy

PAIR, SEEN = Box(-1, 1, (2,)), np.float32([0.5, -0.3])
GAIN = 1.0


class Scaled(nn.Module):
    gain: object = lambda: GAIN

    @nn.compact
    def __call__(self, observation):
        return nn.relu(nn.Dense(3)(observation)) + type(self).offset * self.gain()

    offset = 1.0


def answers(policy, seen=SEEN):
    choice = policy.choose(seen, explore=True, key=jax.random.key(0))
    return policy.act(seen)[0], choice.log_prob, policy.probabilities(seen), policy.value(seen)


def saved(tmp_path, network=None, **architecture):
    random_policy(PAIR, Discrete(3), network, **architecture).save(tmp_path / "policy")
    return tmp_path / "policy"


@pytest.mark.slow
@pytest.mark.parametrize("network", [None, Scaled], ids=["built in", "a user's"])
def test_a_second_load_compiles_nothing_and_no_load_stays_alive(network, tmp_path, compilations):
    gc.freeze()  # Or collecting would search all that earlier tests have traced.
    path, references = saved(tmp_path, network, hidden=(7,)), []
    for count in range(3):
        module = network and network()
        policy = jaxgae.load_policy(path, network=module)
        answers(policy)
        assert bool(compilations) == (count == 0)
        compilations.clear()
        kept = policy, policy._agent, policy.params["policy_head"]["kernel"], module or policy
        references += map(weakref.ref, kept)
    del module, policy, kept
    gc.collect()
    assert [reference() for reference in references if reference() is not None] == []


def test_policies_that_differ_only_in_their_bounds_keep_them():
    actions = [random_policy(PAIR, Box(low, low + 1, ())).act(SEEN)[0] for low in (0, 5)]
    assert actions[1] == pytest.approx(actions[0] + 5)


@pytest.mark.parametrize("changed", ["global", "attribute", "closure", "jitted helper"])
def test_a_later_load_sees_a_change_to_a_users_module(changed, tmp_path, monkeypatch):
    factors = np.ones(3)
    gains = {"closure": lambda: factors.copy(), "jitted helper": jax.jit(lambda: jnp.sqrt(GAIN**2))}
    network = Scaled(gains[changed]) if changed in gains else Scaled()
    path = saved(tmp_path, network)
    before = (policy := jaxgae.load_policy(path, network=network)).value(SEEN)
    if changed == "closure":
        factors += 1
    elif changed == "attribute":
        monkeypatch.setattr(Scaled, "offset", 2.0)
    else:
        monkeypatch.setitem(globals(), "GAIN", 2.0)
    after = jaxgae.load_policy(path, network=network).value(SEEN)
    step = policy._weights.units.scale * policy.params["value_head"]["kernel"].sum()
    np.testing.assert_allclose(after - before, step, atol=1e-5)
    assert abs(step) > 0.01


def test_a_change_to_an_nnx_module_reaches_only_later_loads(tmp_path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Gained(nnx.Module):
        def __call__(self, observations):
            return self.gain * observations

    network = Gained()
    network.gain = 0.0
    earlier = jaxgae.load_policy(path := saved(tmp_path, network), network=network)
    network.gain, seen = 1.0, np.stack([SEEN, -SEEN])
    assert (
        np.ptp(earlier.value(seen))
        == 0
        < np.ptp(jaxgae.load_policy(path, network=network).value(seen))
    )


@pytest.mark.parametrize("network", [None, nn.Dense(3, kernel_init=nn.initializers.zeros)])
def test_a_policy_that_has_acted_can_be_copied_pickled_and_transformed(network):
    policy = random_policy(PAIR, Discrete(3), network)
    expected = policy.probabilities(SEEN)
    for other in (copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))):
        chex.assert_trees_all_equal(other.probabilities(SEEN), expected)
    np.testing.assert_allclose(jax.vmap(policy.probabilities)(SEEN[None])[0], expected, rtol=1e-5)

    def log_chance(params):
        return jnp.log(policy.replace(params=params).probabilities(SEEN)[0])

    slopes = jax.jit(jax.grad(log_chance))(policy.params)["policy_head"]["bias"]
    np.testing.assert_allclose(slopes, np.eye(3)[0] - expected, atol=1e-6)


def test_a_policy_prints_its_spaces_and_its_model():
    assert repr(random_policy(Discrete(2), Discrete(3), masked=True, members=4)).split("\n  ") == [
        "Policy",
        "observations: Discrete(2)",
        "actions: Discrete(3)",
        "members: 4",
        "model: hidden layers [5], 54 parameters",
        "trained with: action masks",
    ]


def test_a_jitted_rule_is_compiled_once_and_follows_a_change(compilations, monkeypatch):
    rule = jax.jit(lambda observation, action_mask: jnp.int32(observation[0] * GAIN > 0))
    context = Context(
        observation=SEEN[None], action_mask=None, first=np.ones(1, bool), memory=None, previous={}
    )
    assert Rule(rule, Discrete(2))(context) == 1
    compilations.clear()
    assert Rule(rule, Discrete(2))(context) == 1
    assert not compilations
    monkeypatch.setitem(globals(), "GAIN", -1.0)
    assert Rule(rule, Discrete(2))(context) == 0


def test_only_agents_that_compute_the_same_have_one_identity():
    def agent(high=1, network=None, **architecture):
        architecture = Architecture(**{"members": 2, "critic": "counterfactual", **architecture})
        return Agent(PAIR, Box(0, high, ()), architecture, network)

    def team(*agents):
        return KindsAgent.of("abcd", ["ab", "cd"], agents)

    def identities():
        alone = agent(), agent(1.000001), agent(members=3), agent().resized(3)
        teams = team(agent(), agent()), team(agent(), agent(2))
        return {each.identity for each in (*alone, agent().with_one_baseline(), *teams)}

    assert identities() == identities()
    assert len(identities()) == 7
    assert agent(network=Scaled()).identity is None
    assert team(agent(network=Scaled()), agent(network=Scaled())).identity is None
