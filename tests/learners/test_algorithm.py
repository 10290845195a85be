"""The functional core: purity, compilation, and what one iteration must get right."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgae
from jaxgae.training.runner import CompiledRunner, seed_state
from tests.toys import Bandit, Everything, settings


@pytest.fixture(scope="module")
def pendulum():
    config = settings("env.id=Pendulum", "learner.target_kl=0.02", "learner.value_clip=0.2")
    algorithm = jaxgae.make_algorithm(config)
    chex.clear_trace_counter()
    algorithm.step = chex.assert_max_traces(algorithm.step, n=1)
    runner = CompiledRunner(algorithm, [0, 1, 0], devices=jax.devices()[:1])
    return runner, runner.start()


def changed(states, **hyperparameters):
    leaves = {name: jnp.full(3, value, jnp.float32) for name, value in hyperparameters.items()}
    return states.replace(hyperparameters=states.hyperparameters.replace(**leaves))


@pytest.mark.slow
def test_chunks_need_no_host_transfer_and_no_second_trace(pendulum):
    runner, states = pendulum
    states, _ = runner.iterate(states, 1)
    states = changed(states, learning_rate=1e-4, discount_rate=0.1)
    states = jax.tree.map(lambda x, y: jax.device_put(x, y.sharding), states, pendulum[1])
    with jax.transfer_guard("disallow"):
        states, _ = runner.iterate(states, 3)
        states, metrics = runner.iterate(states, 2)
    assert states.iteration.tolist() == [6, 6, 6]
    assert_allclose(metrics["learning_rate"][0], 1e-4 * (1 - np.array([4, 5]) / 40), rtol=1e-5)
    assert "callback" not in runner.program.as_text()


def test_a_seed_decides_the_result_and_chunking_does_not(pendulum):
    runner, start = pendulum
    whole, _ = runner.iterate(start, 3)
    pieces, _ = runner.iterate(runner.iterate(start, 1)[0], 2)
    chex.assert_trees_all_equal(whole.weights, pieces.weights)
    first, other, twin = (seed_state(whole, index).weights.params for index in range(3))
    chex.assert_trees_all_equal(first, twin)
    assert first["policy_deviation"]["log_std"] != other["policy_deviation"]["log_std"]


def test_target_kl_stops_the_update(pendulum):
    runner, start = pendulum

    def gradient_steps(target_kl):
        states, _ = runner.iterate(changed(start, target_kl=target_kl, learning_rate=1e-2), 1)
        return int(states.optimizer[0].count[0])

    assert gradient_steps(1e9) == 40
    assert gradient_steps(1e-7) == 1


def test_gradients_are_clipped_to_a_global_norm(pendulum):
    runner, start = pendulum
    start = changed(start, max_gradient_norm=1e-3, target_kl=1e-12, learning_rate=1.0)
    states, _ = runner.iterate(start, 1)
    assert_allclose(np.linalg.norm(states.optimizer[0].mu[0]), 0.1 * 1e-3, rtol=1e-4)


@pytest.mark.slow
def test_the_ratio_starts_at_one_with_everything_on():
    config = settings(
        "learner.learning_rate=0",
        "learner.clip=1e-4",
        "learner.epochs=1",
        "learner.sequence_length=8",
        "network.memory=gru",
        "network.squash=true",
        "network.channels=[4]",
        'network.previous=["action", "reward", "duration"]',
    )
    algorithm = jaxgae.make_algorithm(config, env=Everything())
    state = jax.jit(algorithm.init)(jax.random.key(0))
    # A fresh policy is nearly uniform, which would hide a wrong input.
    for leaf in range(2):
        state.params[f"policy_head_{leaf}"]["kernel"] *= 100
    step = jax.jit(algorithm.step)
    for _ in range(3):
        state, metrics = step(state)
        assert metrics["clip_fraction"] == 0
        assert metrics["fault"][0] == -1
    assert state.position.context.observation["image"].dtype == np.uint8


def test_the_core_can_be_vmapped_and_scanned_and_uses_no_key_twice():
    algorithm = jaxgae.make_algorithm(settings("env.id=JobSelection", "network.shared=true"))

    def run(key):
        return jax.lax.scan(lambda state, _: algorithm.step(state), algorithm.init(key), length=2)[
            1
        ]

    with jax.debug_key_reuse(True):
        metrics = jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), 8))
    assert len(np.unique(metrics["reward_rate"])) == 16


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
def test_a_step_keeps_the_types_of_the_state(x64):
    with jax.enable_x64(x64):
        for env in (Everything(), Bandit(), jaxgae.envs.Pendulum(), jaxgae.envs.JobSelection()):
            algorithm = jaxgae.make_algorithm(settings(), env=env)
            state = jax.eval_shape(algorithm.init, jax.random.key(0))
            assert jax.eval_shape(algorithm.step, state)[0] == state


@pytest.mark.parametrize(
    ("schedule", "share"), [("constant", 1), ("linear", 0.75), ("cosine", 0.85355)]
)
def test_schedules(schedule, share):
    names = ("learning_rate", "clip", "entropy")
    config = settings(*(f"learner.{name}_schedule={schedule}" for name in names))
    algorithm = jaxgae.make_algorithm(config, env=Bandit())
    hyper = algorithm.starts[0].hyperparameters.scheduled(algorithm.settings, jnp.int32(10))
    found = hyper.learning_rate, hyper.clip, hyper.entropy_weight
    assert_allclose(found, share * np.array([3e-3, 0.2, 0.01]), rtol=1e-4)


def test_a_transform_sees_the_value_of_the_final_observation_at_a_termination():
    class Mirror(Bandit):
        def step(self, key, state, action):
            state, timestep = super().step(key, state, action)
            return state, timestep.replace(observation=-timestep.observation, terminated=True)

    seen = []

    def spy(trajectory):
        jax.debug.callback(lambda *pair: seen.extend(pair), trajectory.value, trajectory.next_value)
        return trajectory

    raw = "learner.normalize_observations=false", "learner.scale_rewards=false"
    config = settings(*raw, "network.activation=tanh")
    algorithm = jaxgae.make_algorithm(config, env=Mirror(observation=1.0), transform=spy)
    jax.jit(lambda key: algorithm.step(algorithm.init(key))[1]["reward"])(jax.random.key(0))
    jax.effects_barrier()
    # Its biases start at 0, so the tanh critic is an odd function.
    assert seen[0].all()
    assert_allclose(seen[1], -seen[0], rtol=1e-5)
