"""A second call compiles nothing, and is never served a program for what a user has changed."""

import dataclasses
import functools
import gc
import sys
import types
import weakref

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium.spaces import Discrete

import jaxgae
from jaxgae import TimeStep
from jaxgae.core import programs
from tests.toys import BARE

TINY = jaxgae.Config.load(
    {"total_steps": 64, "max_devices": 1, "env.num_envs": 2, "network.hidden": []},
    {"learner": {"rollout_steps": 16, "epochs": 1, "minibatches": 1}},
    {"eval": {"episodes": 2, "max_steps": 10}},
)
PAY, TABLE, SETTINGS = 1.0, np.ones(2000, np.float32), types.ModuleType("settings")
SETTINGS.pay = 1.0


def tiny(*overrides):
    return jaxgae.Config.load(TINY, *overrides)


def plain(*overrides):
    """It needs no survey either."""
    return tiny(BARE, "time.gamma=0.9", "time.lam=0.9", "learner.entropy_weight=0.1", *overrides)


class Paying:
    """Pays what `pay` returns, at every step."""

    observation_space = action_space = Discrete(2)

    def __init__(self, pay):
        self.pay = pay

    def reset(self, key):
        return jnp.int32(1000), TimeStep(observation=0)

    def step(self, key, state, action):
        return state, TimeStep(observation=0, reward=self.pay(state))


@pytest.mark.slow
def test_only_the_first_calls_compile(compilations):
    def work(seed):
        changes = {"seed": seed, "total_steps": 64 + 3200 * seed, "eval.max_steps": 10 + seed}
        changes |= {"learner.clip": 0.1 + seed, "time.lam": 0.5 + seed / 10}
        changes |= {"env.id": "JobSelection", "env.kwargs.offer_rate": 1.0 + seed}
        result = jaxgae.train(config := tiny(changes))
        jaxgae.resume(result, total_steps=result.steps + 32)
        jaxgae.compare({"all": lambda offer, mask: 1, "policy": result.policy()}, config, seed=seed)
        return jaxgae.evaluate(lambda offer, mask: 0, config, seed=seed).times.mean()

    slow = work(0)
    compilations.clear()
    assert work(3) < slow / 2  # Offers come four times as often.
    assert not compilations


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "parts"),
    [
        ({"env.id": "gymnasium:CartPole-v1"}, {}),
        ({**BARE, "env.id": "JobSelection", "constraints.accepted_1.at_most": 0.2}, {}),
        ({"env.id": "JobSelection"}, {"loss": lambda rows: jaxgae.default_loss(rows)}),
    ],
    ids=["simulator", "constraints", "part"],
)
@pytest.mark.filterwarnings("ignore:.*the constraint is")
def test_a_second_run_of_any_kind_compiles_nothing(config, parts, compilations):
    jaxgae.train(tiny(config), **parts)
    compilations.clear()
    limits = {key: 0.1 for key in config if "at_most" in key}
    jaxgae.train(tiny(config, limits, "seed=1", "total_steps=128"), **parts)
    assert not compilations


@pytest.mark.slow
def test_a_warm_start_compiles_only_its_first_state(compilations):
    cold = jaxgae.train(config := tiny("env.id=JobSelection"))
    policy = cold.policy()
    compilations.clear()
    warm = jaxgae.train(config, start_from=policy)
    assert len(compilations) == 1
    assert warm._states.shared["batches"] == 50 + cold._states.shared["batches"]


@jax.jit
def jitted(state):
    return PAY


def branch(state):
    return jnp.float32(PAY)


class Priced:
    pay = 1.0

    @functools.partial(jax.jit, static_argnums=0)
    def __call__(self, state):
        return self.pay


class Reading:
    def __call__(self, state):
        return PAY


PRICED, CELL, WIDE = Priced(), [1.0], np.ones(2000)
THIS = sys.modules[__name__]
# What pays, and how to change it.
CHANGES = {
    "global": (lambda state: PAY, lambda patch, x: patch.setattr(THIS, "PAY", x)),
    "closure": (lambda state, cell=CELL: cell[0], lambda patch, x: CELL.__setitem__(0, x)),
    "module": (lambda state: SETTINGS.pay, lambda patch, x: patch.setattr(SETTINGS, "pay", x)),
    "entry": (lambda state: jnp.asarray(TABLE)[state], lambda patch, x: TABLE.put(1000, x)),
    "jitted": (jitted, lambda patch, x: patch.setattr(THIS, "PAY", x)),
    "branch": (
        lambda state: jax.lax.cond(state > 0, branch, jnp.float32, state),
        lambda patch, x: patch.setattr(THIS, "PAY", x),
    ),
    "float64": (lambda state: jnp.asarray(WIDE)[state], lambda patch, x: WIDE.put(1000, x)),
    "jitted float64": (
        jax.jit(lambda state: jnp.asarray(WIDE)[state]),
        lambda patch, x: WIDE.put(1000, x),
    ),
    "jitted object": (jax.jit(Reading()), lambda patch, x: patch.setattr(THIS, "PAY", x)),
    "jitted method": (PRICED, lambda patch, x: patch.setattr(Priced, "pay", x)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_environment_is_never_served_a_stale_program(name, monkeypatch):
    pay, change = CHANGES[name]
    env = Paying(pay)
    for amount in (1.0, 3.0, 1.0):
        change(monkeypatch, amount)
        assert jaxgae.evaluate(lambda seen, mask: 0, TINY, env=env).reward_rate == amount


@pytest.mark.slow
def test_training_sees_a_changed_attribute_and_another_callback():
    def on_the_host(amount):
        shape = jax.ShapeDtypeStruct((), jnp.float32)
        call = functools.partial(jax.pure_callback, vmap_method="sequential")
        return lambda state: call(lambda _: np.float32(amount), shape, state)

    env = Paying(None)
    table = np.ones(2000)
    pays = [lambda state: jnp.asarray(table)[state]] * 2 + [on_the_host(3), on_the_host(4)]
    for amount, env.pay in enumerate(pays, 1):
        table[:] = amount
        result = jaxgae.train(plain(), env=env)
        assert result.metrics[-1]["reward"] == result.summary["eval"]["reward_rate"][0] == amount


@jax.custom_jvp
def with_a_slope(x):
    return x


with_a_slope.defjvp(lambda x, change: (x[0], (PAY - 1) * change[0]))


class Sloped(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        outputs = {
            "policy": inputs.heads(inputs.features),
            "value": nn.Dense(1)(inputs.features)[..., 0],
        }
        return jax.tree.map(with_a_slope, outputs)


class Nudging(jaxgae.Learner):
    def learn(self, state, rollout):
        return state.replace(params=jax.tree.map(lambda x: x + PAY - 1, state.params)), {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "part",
    [
        {"loss": lambda rows: ((PAY - 1) * jaxgae.default_loss(rows)[0], {})},
        {"optimizer": lambda rate: optax.sgd((PAY - 1) * rate)},
        {"model": Sloped()},
        {"learner": Nudging},
    ],
    ids=lambda part: next(iter(part)),
)
def test_a_changed_part_is_never_served_a_stale_program(part, monkeypatch):
    """Each of these learns nothing until the global changes, the model by its gradient alone."""
    config = plain("env.id=JobSelection", "eval.episodes=0")
    for amount in (1.0, 2.0):
        monkeypatch.setattr(THIS, "PAY", amount)
        first, last = (row["parameter_norm"] for row in jaxgae.train(config, **part).metrics)
        assert (first == last) == (amount == 1)


@pytest.mark.slow
def test_a_callback_that_changes_a_global_is_refused(monkeypatch):
    change = [lambda report: monkeypatch.setattr(THIS, "PAY", 2.0)]
    with pytest.raises(jaxgae.TrainingError, match="was changed during the run"):
        jaxgae.train(plain(), env=Paying(lambda state: PAY), callbacks=change)


@pytest.mark.slow
def test_the_kept_programs_hold_no_environment():
    gc.freeze()  # Or collecting would search all that earlier tests have traced.
    envs = [Paying(lambda state: 1), gymnasium.make("CartPole-v1")]
    for env in envs:
        jaxgae.train(TINY if isinstance(env, gymnasium.Env) else tiny(BARE), env=env)
    alive = list(map(weakref.ref, envs))
    del env, envs
    gc.collect()
    assert [each() for each in alive] == [None, None]


def test_only_so_many_programs_are_kept(compilations):
    def program(index):
        return programs.Program(lambda: np.int32(7), index)

    program(0)()
    for others, again in ((programs.MOST_PROGRAMS - 1, 0), (programs.MOST_PROGRAMS, 1)):
        for index in range(others):
            program((others, index))
        compilations.clear()
        program(0)()
        assert len(compilations) == again


@dataclasses.dataclass
class Counting(jaxgae.Learner):
    amount: float = 0.0
    every: int = 1
    size: int = 1
    switch: float = 0.0

    def learn(self, state, rollout):
        bonus = 100 if self.switch > 0.5 else 0
        return state, {"found": self.amount + 10**-self.every + jnp.ones(self.size).sum() + bonus}


@pytest.mark.slow
def test_a_learners_numbers_are_traced_unless_it_needs_them_plain():
    kwargs = [(0.5, 2, 1, 0.0), (0, 4, 1, 0.0), (0.25, 2, 3, 0.0), (0.5, 2, 1, 1.0)]
    names = [f"learner.kwargs.{field.name}" for field in dataclasses.fields(Counting)[1:]]
    points = [dict(zip(names, each, strict=True)) for each in kwargs]
    swept = jaxgae.sweep(plain("env.id=JobSelection"), points, learner=Counting)
    runs = {
        tuple(row["settings"].values()): run
        for row, run in zip(swept.table, swept.results, strict=True)
    }
    assert [runs[each].metrics[-1]["found"] for each in kwargs] == pytest.approx(
        [1.51, 1.0001, 3.26, 101.51]
    )
    # Runs that trained as one program took the same time.
    seconds = [runs[each].summary["compile_seconds"] for each in kwargs]
    assert seconds[0] == seconds[1]
    assert len({*seconds}) == 3


@pytest.mark.slow
def test_a_list_of_points_is_one_program():
    points = [
        {"time.lam": 0.8},
        {"learner": {"clip": 0.1, "target_kl": 1e-9}},
        {"learner.learning_rate": 0},
    ]
    config = plain("env.id=JobSelection", "learner.epochs=2")
    swept = jaxgae.sweep(config, points)
    assert len({result.summary["compile_seconds"] for result in swept.results}) == 1
    for row, result in zip(swept.table, swept.results, strict=True):
        alone = jaxgae.train(jaxgae.Config.load(config, row["settings"]))
        for name in ("parameter_norm", "value_loss"):
            assert result.metrics[-1][name] == pytest.approx(alone.metrics[-1][name], rel=1e-4)
    lines = repr(swept).splitlines()
    assert len(lines) == 4
    assert {"time.lam", "learner.clip", "reward_rate"} < {*lines[0].split()}


@pytest.mark.parametrize("grid", [[], ["time.lam"], "time.lam", 3])
def test_what_is_neither_a_grid_nor_points_is_refused(grid):
    with pytest.raises(jaxgae.ConfigError, match="a list of points"):
        jaxgae.sweep(TINY, grid)


def test_a_learner_keeps_what_its_init_noted_on_itself():
    @dataclasses.dataclass
    class Noting(jaxgae.Learner):
        rate: float = 0.1
        size: int = 0

        def init(self, state):
            self.size = 3
            return state

        def learn(self, state, rollout):
            return state, {f"size_{self.size}": self.rate}

    algorithm = jaxgae.make_algorithm(
        tiny("env.id=JobSelection", "learner.kwargs.rate=0.2"), learner=Noting
    )
    state = jax.eval_shape(algorithm.init, jax.random.key(0))
    assert "size_3" in jax.eval_shape(algorithm.step, state)[1]


@pytest.mark.slow
def test_plain_code_never_makes_jax_trace_its_own_functions_again():
    """JAX frees no such trace, so that would be a leak."""
    config, before = tiny("env.id=JobSelection", "eval.episodes=0"), programs._generation[0]
    for _ in range(2):
        jaxgae.train(config, loss=lambda rows: jaxgae.default_loss(rows))
    assert programs._generation[0] == before
