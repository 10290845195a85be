"""All that can be shown of an accelerator without one."""

import dataclasses
import re
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgae
from jaxgae.core import backend
from jaxgae.evaluation.evaluator import Evaluator
from jaxgae.training import resources
from jaxgae.training.placement import grid
from jaxgae.training.runner import CompiledRunner, stacked
from tests.toys import Bandit, Everything, settings

# A CPU cannot batch QR safely, and the critic's pieces are small so that there are several.
ON_A_CPU = dataclasses.replace(backend.ACCELERATOR, batches_factoring=False, critic_rows=100)
SHORT = "learner.epochs=1", "learner.minibatches=1", "total_steps=512"
PENDULUM = *SHORT, "env.id=Pendulum", "env.max_episode_steps=20", "num_seeds=2"
WIDE = *SHORT, "env.id=CartPole", "env.num_envs=64", "network.hidden=[]", "learner.restarts=false"


def runner_of(config, seeds=(0, 1), **parts):
    algorithm = jaxgae.make_algorithm(config, **parts)
    return CompiledRunner(algorithm, seeds, jax.devices()[: config.max_devices])


def traced(runner, seeds=2):
    starts = stacked([runner.algorithm.starts[0]] * seeds)
    init = runner.traced_init(np.arange(seeds, dtype=np.uint32), starts)
    return init, runner.traced(init.out_info)


@pytest.mark.slow
@pytest.mark.usefixtures("unplotted")
def test_the_accelerators_profile_learns_and_scores_alike_and_resumes(tmp_path, monkeypatch):
    config = settings(*PENDULUM, "eval.every=256", "eval.episodes=1", "learner.rollout_steps=64")
    expected = jaxgae.train(config)

    monkeypatch.delattr(Evaluator, "__call__")  # So no seed can be scored alone.
    monkeypatch.setattr(CompiledRunner, "rows_to_evaluate", 200)
    reports = []
    with backend.forced(ON_A_CPU):
        jaxgae.train(config, out=tmp_path, callbacks=[lambda own: reports.append(own) or True])
        found = jaxgae.resume(tmp_path)

    for seed in range(2):
        params = (own.policy(seed).params for own in (found, expected))
        chex.assert_trees_all_close(*params, rtol=1e-3, atol=1e-4)
    for name in ("value_loss", "eval.return"):
        logged = ([row[name] for row in own.metrics] for own in (found, expected))
        np.testing.assert_allclose(*logged, rtol=1e-3)
    for name in ("eval", "best"):
        assert found.summary[name]["return"] == pytest.approx(
            expected.summary[name]["return"], 1e-3
        )
    assert reports[0].policy().act(np.zeros(3, np.float32))[0].shape == (1,)


@pytest.mark.slow
def test_a_seed_that_fails_keeps_its_last_good_state_though_it_was_donated():
    class Ageing(Bandit):
        """An environment of seed 1 gives NaN in the second iteration, and the first ones do not."""

        def reset(self, key):
            return (jnp.int32(0), jax.random.bits(key)), super().reset(key)[1]

        def step(self, key, state, action):
            age, mark = state
            row = super().step(key, (), action)[1]
            reward = jnp.where((age >= 64) & (mark == doomed), jnp.nan, row.reward)
            return (age + 1, mark), row.replace(reward=reward)

    config, doomed = settings(*SHORT, "num_seeds=2", "eval.episodes=0"), np.uint32(0)
    env, reports = Ageing((0.0, 1.0), (1.0, 1.0)), []
    state = jax.jit(jaxgae.make_algorithm(config, env=env).init)(jax.random.key(1))
    (doomed,) = (np.uint32(x[0]) for x in jax.tree.leaves(state.position.env) if x.dtype == "u4")
    with backend.forced(ON_A_CPU), pytest.warns(UserWarning, match="seed 1 stopped"):
        result = jaxgae.train(config, env=env, callbacks=[reports.append])
    chex.assert_trees_all_equal(result.policy(1).params, reports[0].policy(1).params)
    with pytest.raises(AssertionError):
        chex.assert_trees_all_equal(result.policy(0).params, reports[0].policy(0).params)


@pytest.mark.slow
def test_a_chunk_reuses_its_state_and_sends_nothing_to_the_host():
    with backend.forced(ON_A_CPU):
        runner = runner_of(settings(*PENDULUM))
        states, count = runner.start(), jnp.int32(2)
    with jax.transfer_guard("disallow_explicit"):
        after, _ = jax.block_until_ready(runner.program(states, count))
    assert after.iteration.tolist() == [2, 2]
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves((states.params, states.optimizer)))
    # The guard does not see a program's own calls to Python.
    assert "callback" not in runner.program.as_text()


KINDS = {
    "every space, with memory, in bfloat16": (
        settings("network.memory=lstm", "network.precision=bfloat16"),
        {"env": Everything()},
    ),
    "two devices": (jaxgae.Config.load("cartpole_a2c", "max_devices=2", "env.num_envs=256"), {}),
    **{
        name: (jaxgae.Config.load(name, "max_devices=1"), {})
        for name in ("job_crew", "constrained_jobs", "held_pendulum", "job_shop")
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_lowers_for_cuda_and_tpu_without_calls_to_the_host(kind):
    (config, parts), seeds = KINDS[kind], 1 if kind == "two devices" else 2
    with backend.forced(backend.ACCELERATOR):
        programs = traced(runner_of(config, range(seeds), **parts), seeds)
    for program in programs:
        text = program.lower(lowering_platforms=("cuda", "tpu")).as_text()
        assert not any(word in text for word in ("callback", "stablehlo.send", "lapack"))


@pytest.mark.slow
def test_only_as_many_seeds_train_together_as_fit_in_memory(monkeypatch):
    config = settings(*WIDE)
    with backend.forced(ON_A_CPU):
        runner = runner_of(config, range(4))
        runner.start()
        assert runner.together == 4
        whole = runner.program.memory_analysis().temp_size_in_bytes
        monkeypatch.setattr(resources, "capacity", lambda devices: 0.9 * whole)
        states, _ = runner.iterate(runner.start(), 1)
    assert runner.together == 2
    assert states.iteration.tolist() == [1] * 4


@pytest.mark.slow
def test_fewer_seeds_train_together_if_compiling_runs_out_of_memory(monkeypatch):
    compile_, most = jax.stages.Lowered.compile, 2

    def on_a_small_tpu(lowered, options):
        if runner.together > most:
            raise jax.errors.JaxRuntimeError(message)
        return compile_(lowered, options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", on_a_small_tpu)
    with backend.forced(ON_A_CPU):
        runner = runner_of(settings(*WIDE), range(4))
        with pytest.raises(jax.errors.JaxRuntimeError, match=(message := "INTERNAL: a bug")):
            runner.start()
        message = "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error"
        states, _ = runner.iterate(runner.start(), 1)
        assert (runner.together, states.iteration.tolist()) == (2, [1] * 4)
        most = 0
        with pytest.raises(jaxgae.ConfigError, match=r"out of memory: lower env\.num_envs"):
            runner.start()


@pytest.mark.slow
def test_each_device_initialises_its_seeds():
    config, made = settings(*PENDULUM), []
    with backend.forced(ON_A_CPU):
        for devices in 1, 2:
            runner = runner_of(jaxgae.Config.load(config, f"max_devices={devices}"))
            arguments = np.arange(2, dtype=np.uint32), stacked([runner.algorithm.starts[0]] * 2)
            init = runner.traced_init(*arguments)
            made.append(init.lower().compile()(*arguments))
    for platform in ("cuda", "tpu"):
        assert "num_partitions = 2" in init.lower(lowering_platforms=(platform,)).as_text()
    for leaf in jax.tree.leaves(made[1]):
        assert [len(shard.data) for shard in leaf.addressable_shards] == [1, 1]
    chex.assert_trees_all_close(*jax.device_get([x.replace(key=None) for x in made]), atol=1e-6)


@pytest.mark.slow
def test_an_environments_products_are_float32_whatever_the_networks():
    class Linear(Bandit):
        def reset(self, key):
            return jax.random.normal(key, (7, 7)) @ jnp.ones(7), super().reset(key)[1]

        def step(self, key, state, action):
            moved = jax.jit(jnp.matmul)(jax.random.normal(key, (7, 7)), state)
            return moved, super().step(key, (), action)[1]

    with backend.forced(backend.ACCELERATOR):
        config = settings(*SHORT, "network.precision=bfloat16")
        programs = traced(runner_of(config, env=Linear((0, 1), (1, 1))))
    for program in programs:
        for platform in ("cuda", "tpu"):
            lines = program.lower(lowering_platforms=(platform,)).as_text().splitlines()
            products = [line for line in lines if "dot_general" in line and "7x7xf32" in line]
            assert {"precision = [HIGHEST, HIGHEST]" in line for line in products} == {True}


@pytest.mark.slow
def test_the_manuals_examples_use_four_gpus_as_it_says():
    page = (Path(__file__).parents[2] / "docs/scaling.md").read_text("utf-8")
    found, least_rows = [], backend.ACCELERATOR.least_rows
    for command in re.findall(r"^jaxgae train (.*)", page, re.M):
        config = jaxgae.Config.load(*command.split(), "time.gamma=0.99")
        algorithm = jaxgae.make_algorithm(config)
        found.append(grid(algorithm, config.num_seeds, config.max_devices or 4, least_rows))
    assert found == [(4, 4, 1), (4, 1, 4), (1, 1, 1)]


def test_a_chunk_on_an_accelerator_has_many_iterations():
    from jaxgae.api.launch import _schedule

    config = jaxgae.Config.load("cartpole", "env.num_envs=4096", "total_steps=2_000_000_000")
    with backend.forced(backend.ACCELERATOR):
        assert _schedule(config, 4096 * 128, 0).log_every == 32
    assert _schedule(config, 4096 * 128, 0).log_every == 1


@pytest.mark.slow
@pytest.mark.usefixtures("unplotted")
def test_bfloat16_is_asked_of_the_models_products_and_is_stored(tmp_path):
    config = settings(*PENDULUM, "eval.episodes=0", "learner.learning_rate=0")
    rough = jaxgae.train(jaxgae.Config.load(config, "network.precision=bfloat16"), out=tmp_path)
    exact = jaxgae.train(config)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(rough.policy().params)} == {"float32"}
    losses = [own.metrics[0]["value_loss"] for own in (rough, exact)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)

    # A CPU multiplies in float32 whatever is asked, so only the program shows the request.
    seen, stored = np.float32([0.6, 0.8, 0.3]), jaxgae.load_policy(tmp_path)
    for policy, expected in ((stored, True), (rough.policy(), True), (exact.policy(), False)):
        lines = jax.jit(policy.act).lower(seen).as_text().splitlines()
        asked = {"precision_type = bf16" in line for line in lines if "dot_general" in line}
        assert asked == {expected}
