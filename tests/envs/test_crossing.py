import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxgae.core.transfers import PackedProgram
from jaxgae.models.agent import bare_agent
from tests.rollouts import collect_rows
from tests.scripted import MaskInObservation, driven


def test_arrays_of_any_type_and_size_come_back_unchanged():
    arrays = {
        "flags": np.array([[True, False, True]]),
        "bytes": np.arange(251, 256, dtype=np.uint8),
        "short": np.int16([-3, 2, 1]),
        "half": np.float16([0.5]),
        "brain": np.array([1.5, -2, 3], jnp.bfloat16),
        "floats": np.float32([np.inf, -0.0, 1e-45]),
        "scalar": np.int32(-7),
        "empty": np.zeros((2, 0), np.float32),
        "strided": np.arange(6, dtype=np.int32).reshape(2, 3).T,
    }
    echo = PackedProgram(lambda _, tree: tree, None)
    chex.assert_trees_all_equal(echo(None, arrays), arrays, strict=True)
    chex.assert_trees_all_equal(echo(None, np.float64([0.1])), np.float32([0.1]), strict=True)
    shifted = PackedProgram(lambda by, tree: jax.tree.map(lambda x: x[::-1] + by, tree), None)
    np.testing.assert_array_equal(shifted(jnp.uint8(0), arrays["bytes"]), [255, 254, 253, 252, 251])


def test_a_simulators_step_goes_to_the_device_once(capfd):
    with driven(MaskInObservation) as driver:
        agent = bare_agent(driver.spec)
        weights = jax.device_get(jax.jit(agent.init)(jax.random.key(0)))

        def transfers(steps):
            with jax.transfer_guard_host_to_device("log"):
                collect_rows(driver, agent, weights, steps, "sample")
            return capfd.readouterr().err.count("host-to-device transfer")

        transfers(2)  # Constants are sent once.
        assert transfers(9) - transfers(4) == 5
