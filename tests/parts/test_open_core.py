"""What each open part gets, and what it may rely on."""

import dataclasses
import json
import sys

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct
from gymnasium import spaces
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxgae
from jaxgae import TimeStep
from jaxgae.cli import app
from jaxgae.core import backend
from jaxgae.training.runner import CompiledRunner, seed_state
from tests.policies.making import randomized
from tests.scripted import Scripted
from tests.teams.scripts import JaxTeam
from tests.toys import Bandit, Counter, Everything, bare, settings

pytestmark = pytest.mark.usefixtures("unplotted")

KEY = jax.random.key(0)
SHORT = "learner.rollout_steps=12"


def first_metrics(algorithm, *names):
    """Only what these need is compiled."""

    def run(key):
        metrics = algorithm.step(algorithm.init(key))[1]
        return {name: metrics[name] for name in names if name in metrics}

    return (jax.jit(run) if algorithm.driver.compiled else run)(KEY)


class Informative(Counter):
    def step(self, key, state, action):
        count, timestep = super().step(key, state, action)
        return count, timestep.replace(info={"twice": 2 * count, "pair": [count, action]})


class Small(nn.Module):
    """One value for each member, or with `central` one for the team and a baseline."""

    central: bool = False

    @nn.compact
    def __call__(self, inputs):
        hidden = nn.tanh(nn.Dense(8)(inputs.features))
        outputs = {"policy": inputs.heads(hidden), "value": nn.Dense(1)(hidden)[..., 0]}
        if self.central:
            others = inputs.action.sum(-2, keepdims=True) - inputs.action
            baseline = nn.Dense(1)(jnp.concatenate([hidden, others], -1))[..., 0]
            outputs |= {"value": outputs["value"].sum(-1), "baseline": baseline}
        return outputs | {"seen": inputs.features[..., 0]}


@pytest.mark.slow
def test_an_optimizer_gets_the_tree_the_clipped_gradient_and_the_schedule():
    def halving(rate):
        def update(gradients, state, params):
            assert set(params) == {"actor_torso", "critic_torso", "policy_head", "value_head"}
            return optax.tree.scale(-rate, params), optax.tree.norm(gradients)

        return optax.GradientTransformation(lambda params: jnp.float32(0), update)

    rates = "learner.learning_rate=0.5", "learner.max_gradient_norm=1e-3"
    config = bare(SHORT, *rates, "total_steps=96", "network.hidden=[4]")
    algorithm = jaxgae.make_algorithm(config, env=Counter(), optimizer=halving)
    start, step = jax.jit(algorithm.init)(KEY), jax.jit(lambda state: algorithm.step(state)[0])
    state = step(step(start))
    chex.assert_trees_all_close(state.params, optax.tree.scale(0.5 * 0.75, start.params))
    assert state.optimizer == pytest.approx(1e-3)


def test_info_reaches_a_transform_and_a_loss_row_by_row():
    def transform(trajectory):
        return trajectory.replace(advantage=trajectory.info["twice"] - 2 * trajectory.reward)

    def loss(rows):
        gaps = (
            rows.info["pair"][..., 0] - 2 * rows.duration,
            rows.info["pair"][..., 1] - rows.action,
        )
        gap = sum(map(jnp.abs, (*gaps, rows.advantage)))
        return 0.0, rows.mean({"twice": rows.info["twice"], "gap": gap})

    config = settings(SHORT, "learner.normalize_advantages=false", "network.hidden=[]")
    algorithm = jaxgae.make_algorithm(config, env=Informative(), transform=transform, loss=loss)
    usual = {"approx_kl", "clip_fraction", "gradient_norm"}
    metrics = first_metrics(algorithm, "twice", "gap", *usual)
    assert_allclose([metrics["twice"], metrics["gap"]], [4, 0], rtol=1e-6)
    assert usual <= metrics.keys()


@pytest.mark.slow
def test_a_simulators_info_reaches_a_loss():
    def loss(rows):
        return 0.0, {"gap": rows.mean(jnp.abs(rows.info["d_ts"] - rows.duration))}

    algorithm = jaxgae.make_algorithm(bare(), env=Scripted, loss=loss)
    assert first_metrics(algorithm, "gap") == {"gap": 0}


def test_a_hold_passes_on_the_info_of_its_last_step():
    env = jaxgae.envs.RandomHold(Informative(), ticks=(2,))
    assert env.step(KEY, env.reset(KEY)[0], 0)[1].info["twice"] == 4


@pytest.mark.parametrize("name", ["ppo", "poca"])
@pytest.mark.slow
def test_an_own_model_and_loss_on_a_team(name):
    def loss(rows):
        total, terms = jaxgae.default_loss(rows)
        return total, {**terms, **rows.mean({"seen": rows.extras["seen"], "lasts": rows.duration})}

    config = bare(SHORT, f"algorithm={name}")
    algorithm = jaxgae.make_algorithm(config, env=JaxTeam(), model=Small(name == "poca"), loss=loss)
    metrics = first_metrics(
        algorithm, "seen", "lasts", "approx_kl", "gradient_norm", "baseline_loss"
    )
    # The seven decisions of an episode see 0, 10; 1, 21; 12, 22; 23, and last 1, 1; 2, 2; 3, 3; 4.
    assert_allclose([metrics["seen"], metrics["lasts"]], [89 / 7, 16 / 7], rtol=1e-6)
    assert metrics["approx_kl"] == pytest.approx(0, abs=1e-9)
    assert np.isfinite(metrics["gradient_norm"])
    assert ("baseline_loss" in metrics) == (name == "poca")


@pytest.mark.slow
def test_an_own_memory_starts_afresh_with_each_episode_and_is_replayed():
    class Counting(nn.Module):
        def initial_memory(self):
            return {"age": 10}

        @nn.compact
        def __call__(self, inputs):
            age = inputs.memory["age"]
            hidden = nn.Dense(3)(age[:, None] + inputs.previous)
            mean, log_std = hidden[:, :2], self.param("spread", nn.initializers.zeros, 2)
            policy = {"force": (mean, log_std), "branches": nn.Dense(5)(hidden)}
            return {"policy": policy, "value": hidden[:, 2], "memory": {"age": age + 1}, "age": age}

    class Fives(Everything):
        def step(self, key, state, action):
            return (), super().step(key, state, action)[1].replace(terminated=False)

    def loss(rows):
        return 0.0, {"age": rows.mean(rows.extras["age"]), "off": rows.mean(abs(rows.log_ratio))}

    overrides = (
        "learner.rollout_steps=20",
        "learner.sequence_length=4",
        'network.previous=["reward"]',
    )
    algorithm = jaxgae.make_algorithm(settings(*overrides), env=Fives(), model=Counting, loss=loss)
    metrics = first_metrics(algorithm, "age", "off")
    assert_allclose([metrics["age"], metrics["off"]], [12, 0], atol=1e-4)


def test_the_actor_runs_without_the_critic():
    algorithm = jaxgae.make_algorithm(settings(), env=Counter())
    weights, agent = randomized(algorithm.agent)._weights, algorithm.agent
    actor = {name: weights.params[name] for name in ("actor_torso", "policy_head")}
    context = agent.start(TimeStep(observation=jnp.ones((1, 1))))
    choices = [
        agent.decide(weights.replace(params=x), context, None, "greedy")
        for x in (actor, weights.params)
    ]
    chex.assert_trees_all_equal(*choices)


class Looping(Bandit):
    """A loop that starts from a constant, which a checked `shard_map` would refuse."""

    def step(self, key, state, action):
        reward = jax.lax.fori_loop(0, 2, lambda _, total: total + jax.random.uniform(key), 0.0)
        return (), super().step(key, state, action)[1].replace(reward=reward * (1 + action))


class Tally(jaxgae.Learner):
    def init(self, state):
        return state.replace(shared=0.0, per_environment=jnp.zeros(self.setup.settings.num_envs))

    def learn(self, state, rollout):
        rewards = self.rewards(state, rollout)

        def objective(params):
            outputs = self.outputs(state.replace(params=params), rollout)
            return rollout.mean((outputs.value - rewards) ** 2 - outputs.log_prob * rewards), {}

        own, mean = state.per_environment + rewards.sum(0), self.average(rewards.mean())
        return self.descend(
            state.replace(shared=state.shared + mean, per_environment=own), objective
        )


def centred_loss(rows):
    """The gradient must also flow through a mean that is inside another."""
    error = rows.value - rows.value_target + rows.log_ratio * rows.reward
    spread = rows.mean((error - rows.mean(error) * rows.reward) ** 2)
    return jnp.sqrt(spread) + optax.tree.norm(rows.params), {"spread": spread}


@pytest.mark.slow
@pytest.mark.parametrize(
    "part", [{"loss": centred_loss}, {"learner": Tally}], ids=["loss", "learner"]
)
def test_devices_do_not_change_what_a_part_learns(part):
    # Plain descent, as Adam would hide a wrong factor.
    config = bare(
        SHORT,
        "learner.max_gradient_norm=1e9",
        "learner.optimizer=sgd",
        "learner.learning_rate=0.1",
    )
    algorithm = jaxgae.make_algorithm(
        config, env=Looping((1.0, 2.0), (1.0, 1.0), observation=1.0), **part
    )

    def learned(devices):
        runner = CompiledRunner(algorithm, [0], jax.devices()[:devices])
        states, metrics = runner.iterate(runner.start(), 2)
        assert len(states.iteration.devices()) == devices
        return seed_state(states, 0).replace(key=None), metrics

    chex.assert_trees_all_close(learned(2), learned(1), rtol=1e-4, atol=1e-6)


def test_a_learner_sees_the_final_observation_and_chooses_how_to_explore():
    class Watching(jaxgae.Learner):
        def explore(self, state, logits):
            return jnp.broadcast_to(jnp.log(jnp.array([1e-20, 1])), logits.shape)

        def learn(self, state, rollout):
            seen = self.next_outputs(state, rollout).extras["seen"]
            return state, {"seen": rollout.mean(seen), "taken": rollout.mean(rollout.action)}

    algorithm = jaxgae.make_algorithm(bare(SHORT), env=Counter(), model=Small, learner=Watching)
    metrics = first_metrics(algorithm, "seen", "taken")
    assert (metrics["seen"], metrics["taken"]) == (2, 1)


def test_a_compiler_option_that_xla_does_not_know_is_dropped():
    known = "xla_backend_optimization_level", 1
    assert backend.accepted(known, ("xla_renamed_since", True)) == dict([known])


# Policies


@pytest.fixture(scope="module")
def policy():
    algorithm = jaxgae.make_algorithm(settings("network.channels=[]"), env=Everything())
    return randomized(algorithm.agent)


def test_replaced_parameters_give_the_probabilities(policy):
    params = jax.tree.map(np.zeros_like, policy.params)
    params["policy_head_0"]["bias"] = np.log([1, 3, 1, 2, 5])
    changed, seen = policy.replace(params=params), Everything.observation_space.sample()
    found = changed.probabilities(seen, action_mask={"branches": ([1, 1], [1, 1, 0])})
    assert found["force"] is None
    assert_allclose(np.hstack(found["branches"]), [1 / 4, 3 / 4, 1 / 3, 2 / 3, 0], rtol=1e-6)
    free = {"action_mask": [True] * 5}
    assert changed.act(seen, **free)[0]["branches"].tolist() == [1, 2]
    assert policy.params["policy_head_0"]["kernel"].any(), "the original is unchanged"

    slope = jax.grad(
        lambda x: policy.replace(params=x).probabilities(seen, **free)["branches"][0][1]
    )
    assert_allclose(
        slope(changed.params)["policy_head_0"]["bias"], [-3 / 16, 3 / 16, 0, 0, 0], 1e-5
    )


def test_parameters_of_other_shapes_are_refused(policy):
    params = policy.params
    params["value_head"]["bias"] = np.zeros(2)
    with pytest.raises(ValueError, match=r"value_head.bias has shape \(2,\) instead of \(1,\)"):
        policy.replace(params=params)


# An environment's parameters


@struct.dataclass
class Paying:
    pay: float = 1.0
    doubled: float = 0.0
    size: int = 2
    observation_space = action_space = spaces.Discrete(2)

    def reset(self, key):
        return jnp.zeros(self.size), TimeStep(observation=0)

    def step(self, key, state, action):
        return state, TimeStep(observation=0, reward=self.pay * (2 if self.doubled else 1))


@pytest.mark.slow
def test_changing_a_parameter_compiles_nothing():
    algorithm = jaxgae.make_algorithm(bare(SHORT), env=Paying(doubled=1.0))
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(algorithm.step, n=1))
    state, metrics = step(jax.jit(algorithm.init)(KEY))
    # A whole number, and one that Python tests, stay constants.
    assert (list(state.env_parameters), metrics["reward"]) == (["pay"], 2)
    hyper = state.hyperparameters.replace(learning_rate=1e-4)
    assert step(state.replace(env_parameters={"pay": 5}, hyperparameters=hyper))[1]["reward"] == 10
    with pytest.raises(jaxgae.ConfigError, match=r"has no 'pya', only \['pay'\]"):
        state.replace(env_parameters={"pya": 5})


# Parts by name, and warm starts

PREFERS_ONE = Bandit(rewards=(1.0, 2.0), durations=(1.0, 1.0))
OWN_PARTS = """
import jaxgae
from tests.parts.test_open_core import PREFERS_ONE, Small

env = lambda: PREFERS_ONE

def loss(minibatch):
    total, terms = jaxgae.default_loss(minibatch)
    return total, {**terms, "mine": 7}

def prefer_less(trajectory):
    return trajectory.replace(reward=-trajectory.reward)
"""


@pytest.mark.slow
def test_named_parts_are_found_again_but_never_by_load_policy(tmp_path, monkeypatch):
    (tmp_path / "own_parts.py").write_text(OWN_PARTS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    names = {
        "env.id": "env",
        "network.model": "Small",
        "learner.loss": "loss",
        "learner.transform": "prefer_less",
    }
    named = (f"{key}=python:own_parts:{name}" for key, name in names.items())
    config = settings(*named, "learner.restarts=false")
    jaxgae.train(config, optimizer="lion", out="run", callbacks=[lambda report: True])
    for command in ("resume", "eval"):
        outcome = CliRunner().invoke(app, [command, "run"])
        assert "reward rate 1 " in outcome.output, outcome.output
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])["mine"] == 7

    monkeypatch.setitem(sys.modules, "own_parts", None)
    with pytest.raises(jaxgae.ConfigError, match="its own model: pass it"):
        jaxgae.load_policy("run")
    assert jaxgae.load_policy("run", model=Small()).act([1800.0])[0] == 0


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    env = dataclasses.replace(PREFERS_ONE, rewards=(100.0, 200.0))
    config = settings("num_seeds=2", "time.gamma=0.9", "learner.restarts=false", "eval.episodes=0")
    out = tmp_path_factory.mktemp("origin")
    return config, env, jaxgae.train(config, env=env, optimizer=optax.adam, out=out)


@pytest.mark.slow
def test_a_part_given_as_an_object_must_be_given_again(origin):
    _, env, result = origin
    with pytest.raises(jaxgae.ConfigError, match="pass optimizer= again"):
        jaxgae.resume(result.run_dir, env=env)
    with pytest.raises(jaxgae.ConfigError, match="leave loss= out"):
        jaxgae.resume(result.run_dir, env=env, optimizer=optax.adam, loss=jaxgae.default_loss)


@pytest.mark.slow
def test_a_run_starts_from_the_seeds_of_another_with_a_critic_that_is_still_right(origin, tmp_path):
    config, env, before = origin
    config = jaxgae.Config.load(config, "total_steps=256", "learner.learning_rate=0")
    after = jaxgae.train(config, env=env, start_from=before.run_dir, out=tmp_path)
    for seed in range(2):
        chex.assert_trees_all_equal(after.policy(seed).params, before.policy(seed).params)
        pay = float(np.dot(after.policy(seed).probabilities([1800.0]), env.rewards))
        assert pay > 195
        assert after.policy(seed).value([1800.0]) == pytest.approx(pay / (1 - 0.9), rel=0.02)
    stored = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stored | {"start_from": "gone"}))
    assert jaxgae.resume(tmp_path, env=env, total_steps=512).steps == 512


@pytest.mark.slow
def test_the_core_starts_from_a_policy_that_fits(origin):
    config, env, result = origin
    policy = result.policy(1)
    algorithm = jaxgae.make_algorithm(config, env=env, start_from=policy)
    state = jax.jit(algorithm.init)(KEY)
    assert algorithm.policy(state).value([1800.0]) == policy.value([1800.0])
    assert (state.iteration, state.optimizer[0].count) == (0, 0)
    for override, other, message in [
        ("network.activation=tanh", env, "activation = relu, but this run has tanh"),
        ("seed=0", Bandit(), r"action space Discrete\(2\), but the environment has Discrete\(1\)"),
    ]:
        with pytest.raises(jaxgae.ConfigError, match=message):
            jaxgae.make_algorithm(
                jaxgae.Config.load(config, override), env=other, start_from=policy
            )


def test_parameters_that_float32_would_spoil_stay_constants():
    @struct.dataclass
    class Shift(Paying):
        opens: float = 1.7e9
        closes: float = 1.7e9 + 60
        survival: float = 1 - 1e-7

    assert list(jaxgae.make_algorithm(settings(), env=Shift()).driver.parameters) == ["pay"]


def test_a_state_of_axes_can_be_replaced_into():
    algorithm = jaxgae.make_algorithm(settings(), env=Paying())
    axes = jax.tree.map(lambda _: None, jax.eval_shape(algorithm.init, KEY))
    hyper = axes.hyperparameters.replace(learning_rate=0)
    axes = axes.replace(hyperparameters=hyper, env_parameters={"pay": 0})
    assert list(map(type, jax.tree.leaves(axes))) == [int, int]


def test_without_durations_a_learner_sees_steps_of_one():
    class Watching(jaxgae.Learner):
        def learn(self, state, rollout):
            seen = rollout.timestep.duration, self.rewards(state, rollout)
            return state, dict(zip(("lasts", "pays"), map(rollout.mean, seen), strict=True))

    config, env = settings("time.use_durations=false"), Bandit(durations=(9.0,), reward_at="end")
    algorithm = jaxgae.make_algorithm(config, env=env, learner=Watching)
    metrics = first_metrics(algorithm, "lasts", "pays", "duration")
    assert (metrics["lasts"], metrics["pays"], metrics["duration"]) == (1, 1, 9)
