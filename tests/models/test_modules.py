"""NNX and Equinox modules as `network=` and as `model=`."""

import functools
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Discrete

import jaxgae
from jaxgae.models.agent import Agent
from jaxgae.models.architecture import Architecture
from jaxgae.models.modules import as_module
from tests.policies.making import random_policy
from tests.toys import settings

# Both use JAX's internals, so they can lag behind the newest JAX.
try:
    import equinox as eqx
    from flax import nnx
except (ImportError, AttributeError) as error:
    pytest.skip(f"this JAX is too new: {error}", allow_module_level=True)

KEY, PAIR, SEEN = jax.random.key(0), Box(-1, 1, (2,)), np.float32([[0.5, -1], [0, 0.3], [1, 1]])


class NnxNetwork(nnx.Module):
    def __init__(self, rngs):
        orthogonal = nnx.initializers.orthogonal()
        first = nnx.Linear(2, 8, kernel_init=orthogonal, rngs=rngs)
        self.layers = nnx.Sequential(first, nnx.LayerNorm(8, rngs=rngs), jnp.tanh)

    def __call__(self, observations):
        return self.layers(observations)


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.torso, self.critic = NnxNetwork(rngs), nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, inputs):
        hidden = self.torso(inputs.features)
        return {"policy": inputs.heads(hidden), "value": self.critic(hidden)[..., 0]}


class EquinoxModel(eqx.Module):
    cell: eqx.nn.GRUCell
    critic: eqx.nn.Linear

    def __init__(self, key):
        first, second = jax.random.split(key)
        self.cell = eqx.nn.GRUCell(2, 8, key=first)
        self.critic = eqx.nn.Linear(8, "scalar", key=second)

    def initial_memory(self):
        return jnp.zeros(8)

    def __call__(self, inputs):
        memory = self.cell(inputs.features, inputs.memory)
        return {"policy": inputs.heads(memory), "value": self.critic(memory), "memory": memory}


equinox_network = functools.partial(eqx.nn.MLP, 2, 8, 8, 1)


class Echo:
    """It pays 1 for naming the cue."""

    observation_space = action_space = Discrete(2)

    def reset(self, key):
        cue = jax.random.bernoulli(key).astype(int)
        return cue, jaxgae.TimeStep(observation=cue)

    def step(self, key, cue, action):
        next_cue, timestep = self.reset(key)
        return next_cue, timestep.replace(reward=action == cue, terminated=cue == 1)


def first_params(seeds, **parts):
    init = jax.jit(Agent(PAIR, Discrete(2), Architecture(), **parts).init)
    return [init(jax.random.key(seed)).params for seed in seeds]


MODULES = {
    "NNX network": ("network", lambda: NnxNetwork(nnx.Rngs(0))),
    "NNX model": ("model", lambda: NnxModel(nnx.Rngs(0))),
    "Equinox network": ("network", lambda: equinox_network(key=KEY)),
    "Equinox model": ("model", lambda: EquinoxModel(KEY)),
}


@pytest.mark.slow
@pytest.mark.parametrize("module", MODULES)
def test_a_module_trains_resumes_and_reloads(module, tmp_path):
    name, make = MODULES[module]
    learner = {"rollout_steps": 8, "learning_rate": 0.02, "epochs": 1, "minibatches": 1}
    learner |= {"learning_rate_schedule": "constant", "entropy_weight": 0.01}
    config = {"total_steps": 2048, "max_devices": 1, "learner": learner}
    config |= {"env": {"num_envs": 8}, "time": {"gamma": 0.9, "lam": 0.9}, "eval": {"episodes": 0}}
    parts, run, cues = {name: make()}, tmp_path / "run", np.int32([0, 1])
    before = jaxgae.train(config, env=Echo(), out=run, **parts).policy()
    trained = jaxgae.resume(run, env=Echo(), total_steps=4096, **parts).policy()
    right = [np.diag(policy.probabilities(cues)) for policy in (before, trained)]
    assert 0.8 < right[0].mean() < right[1].mean()
    moved = jax.tree.map(lambda x, y: bool((x != y).any()), before.params, trained.params)
    assert all(jax.tree.leaves(moved))
    arrays = [eqx.filter(jax.tree.leaves(each), eqx.is_array) for each in (parts[name], make())]
    chex.assert_trees_all_equal(*arrays)
    reloaded = jaxgae.load_policy(run, **parts)
    np.testing.assert_array_equal(reloaded.probabilities(cues), trained.probabilities(cues))


@pytest.mark.slow
@pytest.mark.parametrize("module", MODULES)
def test_a_module_has_gradients_and_is_saved_and_exported(module, tmp_path):
    name, make = MODULES[module]
    parts, seen = {name: make()}, np.random.default_rng(0).uniform(-1, 1, (32, 2)).astype("f4")
    policy = random_policy(PAIR, PAIR, **parts)
    agent, weights = policy._agent, policy._weights

    def total(params):
        context = agent.start(jaxgae.TimeStep(observation=seen))
        context = context.replace(
            first=~context.first, memory=jax.tree.map(jnp.cos, context.memory)
        )
        outputs = agent.outputs(weights.replace(params=params), context)
        return sum(x.sum() for x in jax.tree.leaves((outputs.policy, outputs.value)))

    assert all(map(np.any, jax.tree.leaves(jax.jit(jax.grad(total))(weights.params))))

    expected, memory = policy.act(seen)
    assert np.ptp(expected, axis=0).max() > 0.1
    policy.save(tmp_path / "policy")
    policy = jaxgae.load_policy(tmp_path / "policy", **parts)
    chex.assert_trees_all_equal(policy.params, weights.params)
    policy.to_onnx(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    blank = {own.name: np.zeros((32, own.shape[1]), "f4") for own in session.get_inputs()[1:]}
    assert bool(blank) == bool(memory)
    exported = jax.tree.leaves(policy.export().call(seen, **blank))[0]
    for found in (exported, session.run(["action"], {"observation": seen, **blank})[0]):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
def test_each_seed_and_tower_shuffles_the_matrices_and_keeps_all_else():
    network = NnxNetwork(nnx.Rngs(0))
    network.eye, network.units = nnx.Param(jnp.eye(3)), nnx.Param(jnp.array([-1.0, 2, 30]))
    given = nnx.to_pure_dict(nnx.state(network))
    kernel, kernels = given["layers"]["layers"][0].pop("kernel"), set()
    for params in first_params([0, 1], network=network):
        for tower in (params["actor_torso"], params["critic_torso"]):
            drawn = np.asarray(tower["layers"]["layers"][0].pop("kernel"))
            np.testing.assert_allclose(drawn @ drawn.T, np.eye(2), atol=1e-5)
            np.testing.assert_array_equal(np.sort(abs(drawn), None), np.sort(abs(kernel), None))
            chex.assert_trees_all_equal(tower, given)
            kernels.add(drawn.tobytes())
    assert len(kernels) == 4


@pytest.mark.parametrize(
    "factory", [functools.partial(nnx.Linear, 2, 3), lambda key: eqx.nn.Linear(2, 3, key=key)]
)
def test_a_factory_draws_each_seeds_weights_itself(factory):
    sizes = [
        np.sort(abs(max(jax.tree.leaves(params["actor_torso"]), key=np.size)), None)
        for params in first_params([0, 1], network=as_module("network", factory))
    ]
    assert (sizes[0] != sizes[1]).all()


def test_a_factory_that_ignores_its_key_gives_every_seed_those_weights():
    given = eqx.nn.Linear(2, 3, key=KEY)
    for params in first_params([0, 1], network=lambda key: given):
        chex.assert_trees_all_equal(
            params["actor_torso"], {"weight": given.weight, "bias": given.bias}
        )


def test_constants_and_frozen_layers_act_as_in_the_module_itself():
    class Reordered(eqx.Module):
        order: jax.Array
        dropout: eqx.nn.Dropout
        gain: float

        def __call__(self, observation):
            return self.gain * self.dropout(observation[self.order])

    rngs = nnx.Rngs(0)
    frozen = nnx.Sequential(nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    frozen(100 * SEEN)
    frozen.eval()
    reordered = Reordered(jnp.array([1, 0]), eqx.nn.Dropout(inference=True), 3.0)
    for module, expected in ((frozen, frozen(SEEN)), (reordered, 3 * SEEN[:, ::-1])):
        policy = random_policy(PAIR, Discrete(2), module, normalize_observations=False)
        params = policy.params
        params["actor_torso"] = as_module("network", module).init(KEY, SEEN)
        logits = expected @ params["policy_head"]["kernel"] + params["policy_head"]["bias"]
        found = policy.replace(params=params).probabilities(SEEN)
        np.testing.assert_allclose(found, jax.nn.softmax(logits), atol=1e-6)


def test_an_equinox_model_takes_one_team():
    class Team(eqx.Module):
        log_std: jax.Array

        def __call__(self, inputs):
            assert inputs.features.shape == (3, 2)
            return {"policy": (inputs.features, self.log_std), "value": inputs.features.sum()}

    team = {"members": 3, "critic": "central", "normalize_observations": False}
    policy = random_policy(PAIR, PAIR, model=Team(jnp.zeros(2)), **team)
    teams = np.stack([SEEN, -SEEN])
    np.testing.assert_allclose(policy.act(teams)[0], teams)
    assert policy.value(teams).shape == (2,)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rngs: nnx.Dropout(0.5, rngs=rngs), "changes its rngs.count .* remove any dropout"),
        (functools.partial(nnx.BatchNorm, 2), "changes its mean .* batch normalisation"),
        (eqx.nn.Dropout, "Dropout requires a key .* with no key"),
        (lambda: eqx.nn.BatchNorm(2, "batch", mode="batch"), "has the state batch_"),
        (functools.partial(eqx.nn.Linear, 2, "scalar"), "to one array of features"),
        (functools.partial(eqx.nn.Linear, 5, 3), "raised TypeError.* for a single row"),
        (nnx.Linear, r"raised TypeError.*network\(rngs\), to make a module"),
        (lambda key: jnp.tanh, "must be a Flax Linen, Flax NNX or Equinox module"),
    ],
)
def test_what_cannot_be_right_is_refused_by_name(make, message):
    with pytest.raises(jaxgae.ConfigError, match=f"^network .*{message}"):
        random_policy(PAIR, Discrete(2), make)


@pytest.mark.slow
def test_a_config_names_a_factory_and_each_seed_draws_from_it():
    config = settings(
        "network.id=python:tests.models.test_modules:NnxNetwork", "network.shared=true"
    )
    init = jaxgae.make_algorithm(config, env=Echo()).init
    params = jax.jit(jax.vmap(lambda key: init(key).params))(jax.random.split(KEY))
    first, second = np.asarray(params["shared_torso"]["layers"]["layers"][0]["kernel"])
    assert (first != second).all()


@pytest.mark.slow
def test_neither_library_is_imported_for_a_linen_network():
    code = (
        "import sys, flax.linen as nn, jaxgae.api; from tests.policies.making import *;"
        "from gymnasium.spaces import Discrete;"
        "random_policy(Discrete(2), Discrete(2), nn.Dense(2)).act(0);"
        "assert not {'flax.nnx', 'equinox'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
