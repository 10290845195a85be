"""A part with the wrong signature or shapes is named, before any training."""

import os

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxgae
from tests.scripted import Scripted
from tests.teams.scripts import JaxTeam
from tests.toys import Bandit, Everything, bare, settings

ENV = Bandit(rewards=(1.0, 2.0), durations=(1.0, 1.0))


def model(change, **members):
    class Model(nn.Module):
        vars().update(members)

        @nn.compact
        def __call__(self, inputs):
            value = nn.Dense(1)(inputs.features)[..., 0]
            return change({"policy": inputs.heads(inputs.features), "value": value})

    return Model()


def learner(**methods):
    return type("Mine", (jaxgae.Learner,), {"learn": lambda self, state, _: (state, {}), **methods})


MISTAKES = [
    ("optimizer", optax.adam(1e-3), "must be a function, such as optax.lion"),
    ("optimizer", lambda: optax.adam(1e-3), r"raised TypeError.*optimizer\(learning_rate\)"),
    ("optimizer", lambda rate: rate, "must return a GradientTransformation"),
    ("optimizer", lambda rate: optax.sgd(float(rate)), "traced learning rate"),
    ("optimizer", optax.lbfgs, "raised TypeError"),
    ("optimizer", "loin", r"no optimiser 'loin' \(did you mean lion\?\)"),
    ("optimizer", "python:optax:nothing", "optax has no nothing"),
    ("loss", lambda params, batch: 0, r"raised TypeError.*loss\(minibatch\)"),
    ("loss", lambda rows: rows.mean(rows.value), "must return a pair"),
    ("loss", lambda rows: (rows.value, {}), r"scalar total, not \(1, 64\)"),
    ("loss", lambda rows: (0.0, {"value": rows.value}), "term 'value' must be a scalar"),
    ("loss", lambda rows: (0.0, {"reward": 0.0}), "cannot log a term as 'reward'"),
    ("loss", lambda rows: (0.0, [1.0]), "as a dict of scalars"),
    ("loss", lambda rows: (rows.mean(rows.value[..., None] - rows.value), {}), "for each row"),
    ("loss", lambda rows: (rows.extras["aux"], {}), "raised KeyError: 'aux'"),
    ("loss", "mine.py", "should have the form python:MODULE:NAME"),
    ("loss", 3, "must be a function"),
    ("transform", lambda: None, r"raised TypeError.*transform\(trajectory\)"),
    ("network", nn.Dropout(0.1, deterministic=False), "raised InvalidRngError"),
    ("network", nn.BatchNorm(use_running_average=True), "only parameters, but has batch_stats"),
    ("model", nn.Dense(3), r"raised .*model\(inputs\)"),
    ("model", nn.Dense, "raised TypeError"),
    ("model", model(lambda out: tuple(out.values())), "must return a dict"),
    ("model", model(lambda out: {"policy": out["policy"]}), "value is missing"),
    (
        "model",
        model(lambda out: out | {"value": out["value"][:, None]}),
        r"value has shape \(\d+, 1\)",
    ),
    ("model", model(lambda out: out | {"policy": out["policy"][:, :1]}), "policy has shape"),
    ("model", model(lambda out: out | {"memory": out["value"]}), "needs a method initial_memory"),
    (
        "model",
        model(lambda out: out, initial_memory=lambda self: jnp.zeros(2)),
        "memory is missing",
    ),
    (
        "model",
        model(lambda out: out | {"aux": jnp.ones(77)}),
        "'aux' must start with the batch axis",
    ),
    ("learner", dict, "learner"),
    ("learner", lambda setup: object(), "must be a subclass of jaxgae.Learner"),
    ("learner", jaxgae.Learner, "must define learn"),
    ("learner", learner(learn=lambda self, state, rollout: state), "returned a State"),
    ("learner", learner(init=lambda self, state: None), "init must return the state"),
    ("learner", learner(init=lambda self, x: x.replace(per_environment=0.0)), "axis of 4 env"),
    (
        "learner",
        learner(learn=lambda self, x, _: (x.replace(shared=1), {})),
        "shared is not expected",
    ),
    ("learner", learner(explore=lambda self, state, logits: logits.argmax(-1)), "has shape"),
    ("learner", learner(__init__=lambda self, epsilon=0.1: None), "must take the setup first"),
    ("learner", learner(learn=lambda self, x, _: self.descend(x, lambda _: 0.0)), "objective must"),
    (
        "learner",
        learner(
            init=lambda self, x: x.replace(shared=0),
            learn=lambda self, x, _: (x.replace(shared=0.5), {}),
        ),
        "fractions where init gave int32",
    ),
    ("optimizer", "scale_by_rprop", "no optimiser"),
    ("start_from", 3, "must be a policy, its file, a result, a run folder"),
    ("start_from", "nowhere.xlsx", "nowhere.xlsx does not exist"),
    ("start_from", os.path.dirname(__file__), "not a run folder"),
    ("start_from", __file__, "no saved policy.*save it as CSV"),
]


@pytest.mark.parametrize(("name", "part", "message"), MISTAKES, ids=[x[2] for x in MISTAKES])
def test_a_part_that_does_not_fit_is_named(name, part, message):
    with pytest.raises(jaxgae.ConfigError, match=message) as caught:
        jaxgae.make_algorithm(settings(), env=ENV, **{name: part})
    assert name in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("env", [ENV, Scripted], ids=["JAX", "simulator"])
def test_a_run_with_a_bad_part_leaves_nothing(env, tmp_path):
    with pytest.raises(jaxgae.ConfigError, match="loss must return a pair"):
        jaxgae.train(bare(), env=env, loss=lambda rows: 0.0, out=tmp_path)
    assert not list(tmp_path.glob("[!.]*"))


@pytest.mark.parametrize(
    ("override", "parts", "message"),
    [
        ("seed=0", {"model": model(dict), "network": nn.Dense(2)}, "network cannot go with model"),
        ("seed=0", {"learner": learner(), "loss": jaxgae.default_loss}, "loss cannot go with"),
        ("network.memory=gru", {"model": model(dict)}, "network.memory cannot go with model"),
        ("learner.kwargs.epsilon=1", {}, "are for your own learner"),
        ("learner.kwargs.epsilon=1", {"learner": learner()}, "unexpected keyword argument"),
    ],
)
def test_nothing_is_silently_ignored(override, parts, message):
    with pytest.raises(jaxgae.ConfigError, match=message):
        jaxgae.make_algorithm(settings(override), env=ENV, **parts)


def test_a_models_policy_needs_the_action_spaces_tree():
    flat = model(lambda out: out | {"policy": {"force": out["policy"]["force"]}})
    with pytest.raises(jaxgae.ConfigError, match=r"model's policy must have .* 'branches'"):
        jaxgae.make_algorithm(settings(), env=Everything(), model=flat)


@pytest.mark.parametrize("make", [lambda _: optax.adam(1e-3), optax.inject_hyperparams(optax.sgd)])
def test_an_optimizer_that_ignores_the_schedule_brings_a_warning(make):
    with pytest.warns(UserWarning, match="learning_rate_schedule has no effect"):
        jaxgae.make_algorithm(settings(), env=ENV, optimizer=make)


@pytest.mark.slow
def test_a_learner_whose_devices_drift_apart_is_stopped():
    def learn(self, state, rollout):
        own = rollout.timestep.reward.mean()
        return state.replace(params=jax.tree.map(lambda x: x + own, state.params)), {}

    config = settings("max_devices=2", "env.num_envs=8", "network.hidden=[]")
    with pytest.raises(jaxgae.TrainingError, match="differ between devices"):
        jaxgae.train(config, env=ENV, learner=learner(learn=learn))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "poca"])
def test_the_part_of_a_teams_critic_that_a_loss_forgets_is_still_trained(name):
    sizes = "learner.rollout_steps=4", "network.hidden=[4]", "network.attention_size=4"
    config = bare(f"algorithm={name}", *sizes)
    algorithm = jaxgae.make_algorithm(config, env=JaxTeam(), loss=lambda rows: (0.0, {}))
    norm = jax.jit(lambda key: algorithm.step(algorithm.init(key))[1]["gradient_norm"])
    assert norm(jax.random.key(0)) > 0


def test_a_keyword_cannot_override_a_key_that_is_swept():
    with pytest.raises(jaxgae.ConfigError, match="optimizer= would override it"):
        jaxgae.sweep(settings(), {"learner.optimizer": ["adam", "lion"]}, optimizer=optax.sgd)
