"""JAX's transformations, array layouts and float types."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

from jaxgae.estimators import (
    discounted_cumsum,
    discounted_returns,
    gae,
    lambda_returns,
    td_errors,
    vtrace,
)
from jaxgae.estimators.recurrence import WIDE_BATCH
from tests.estimators import reference
from tests.estimators.reference import random_rollout, without

# These tests also run on the oldest JAX that the estimators support.
if hasattr(jax, "enable_x64"):
    from jax import enable_x64, shard_map
else:
    from jax.experimental import enable_x64
    from jax.experimental.shard_map import shard_map

TOLERANCE = {"rtol": 1e-5, "atol": 1e-5}
COLUMNS = PartitionSpec(None, "batch")


def every_estimator(rollout, gamma=0.9, **options):
    """Return the results of all six, stacked on a new first axis."""
    options["gamma"] = gamma
    return jnp.stack(
        [
            *gae(**rollout, lam=0.8, **options),
            *vtrace(**rollout, log_ratios=rollout["values"], **options),
            td_errors(**rollout, **options),
            lambda_returns(**rollout, lam=0.8, **options),
            discounted_returns(**without(rollout, "values"), **options),
            discounted_cumsum(rollout["rewards"], rollout["durations"], **options),
        ]
    )


def two_devices():
    return Mesh(np.array(jax.devices("cpu")[:2]).reshape(2), ("batch",))


def test_every_estimator_agrees_under_shard_map_and_under_vmap_with_time_last():
    rollout = random_rollout((5, 2, 3))
    sharded = shard_map(
        every_estimator,
        mesh=two_devices(),
        in_specs=COLUMNS,
        out_specs=PartitionSpec(None, *COLUMNS),
    )
    results = np.asarray(jax.jit(sharded)(rollout))
    assert_allclose(results[0], reference.advantages(rollout, 0.9, 0.8), **TOLERANCE)

    mapped = jax.vmap(functools.partial(every_estimator, time_axis=-1), out_axes=1)
    time_last = {name: np.moveaxis(array, 0, -1) for name, array in rollout.items()}
    assert_allclose(jax.jit(mapped)(time_last), np.moveaxis(results, 1, -1), **TOLERANCE)


def test_time_on_a_middle_axis():
    rollout = random_rollout((5, 2, 3))
    moved = {name: array.swapaxes(0, 1) for name, array in rollout.items()}
    expected = reference.advantages(rollout, 0.9, 0.8).swapaxes(0, 1)
    assert_allclose(gae(**moved, gamma=0.9, lam=0.8, time_axis=1).advantages, expected, **TOLERANCE)


@pytest.mark.parametrize(("method", "width"), [("scan", WIDE_BATCH), ("associative", 2)])
def test_vmap_over_gamma_and_lam(method, width):
    rollout = random_rollout((5, width))
    gammas, lams = [0.0, 0.5, 0.9, 1.0], [1.0, 0.0, 0.8, 1.0]

    def advantages(gamma, lam):
        return gae(**rollout, gamma=gamma, lam=lam, method=method).advantages

    results = jax.jit(jax.vmap(advantages))(jnp.array(gammas), jnp.array(lams))
    for result, gamma, lam in zip(results, gammas, lams, strict=True):
        assert_allclose(result, reference.advantages(rollout, gamma, lam), **TOLERANCE)


@pytest.mark.parametrize(("method", "width"), [("scan", WIDE_BATCH), ("associative", 1)])
def test_shard_map_over_columns(method, width):
    rollout = random_rollout((5, 2 * width))

    def advantages(columns):
        return gae(**columns, gamma=0.9, lam=0.8, method=method).advantages

    sharded = shard_map(advantages, mesh=two_devices(), in_specs=COLUMNS, out_specs=COLUMNS)
    assert_allclose(jax.jit(sharded)(rollout), reference.advantages(rollout, 0.9, 0.8), **TOLERANCE)


def test_shard_map_with_its_gradient_where_only_the_trace_varies():
    rollout = random_rollout((5, 1))

    def advantages(gamma, lams):
        return gae(**rollout, gamma=gamma, lam=lams[0, 0], stop_gradient=False).advantages

    sharded = shard_map(
        advantages, mesh=two_devices(), in_specs=(PartitionSpec(), COLUMNS), out_specs=COLUMNS
    )

    def expected(gamma):
        return sum(reference.advantages(rollout, gamma, lam).sum() for lam in (0.5, 0.8))

    total = jax.jit(jax.value_and_grad(lambda *factors: sharded(*factors).sum()))
    value, gradient = total(jnp.float32(0.9), jnp.array([[0.5, 0.8]]))
    assert_allclose(value, expected(0.9), **TOLERANCE)
    assert_allclose(gradient, (expected(0.9 + 1e-6) - expected(0.9 - 1e-6)) / 2e-6, **TOLERANCE)


@pytest.mark.parametrize("spec", [COLUMNS, PartitionSpec("batch")])
def test_arrays_may_be_sharded_by_column_or_by_time(spec, monkeypatch):
    monkeypatch.undo()  # Of `one_device`.
    rollout = random_rollout((6, 2 * WIDE_BATCH))
    sharded = jax.device_put(rollout, NamedSharding(two_devices(), spec))
    advantages = gae(**sharded, gamma=0.9, lam=0.8).advantages
    assert_allclose(advantages, reference.advantages(rollout, 0.9, 0.8), **TOLERANCE)


def test_a_single_row_that_is_wide_enough_for_threads():
    ones = np.ones((1, 2**13), np.float32)
    advantages = gae(ones, ones, ones, durations=2 * ones, gamma=0.5, lam=0.8).advantages
    assert_allclose(advantages, 0.25, **TOLERANCE)


def test_one_kernel_is_asked_for_only_where_no_gradient_passes():
    rollout = random_rollout((4, WIDE_BATCH))
    expected = reference.advantages(rollout, 0.9, 0.8)

    def loss(values, stop_gradient=True):
        given = rollout | {"values": values, "stop_gradient": stop_gradient}
        return (values * gae(**given, gamma=0.9, lam=0.8).advantages).sum()

    def asks(function):
        return "xla_cpu_small_call" in jax.jit(function).lower(rollout["values"]).as_text()

    assert asks(jax.grad(loss)) == ((0, 10) <= jax.__version_info__ < (0, 12))
    assert not asks(jax.grad(functools.partial(loss, stop_gradient=False)))
    assert_allclose(jax.jit(jax.grad(loss))(rollout["values"]), expected, **TOLERANCE)


@pytest.mark.parametrize(
    ("shape", "method"), [((0, 2), "scan"), ((3, 0), "scan"), ((1,), "associative")]
)
def test_empty_and_single_rows(shape, method):
    results = jax.jit(functools.partial(every_estimator, method=method))(random_rollout(shape))
    assert results.shape == (8, *shape)
    assert np.isfinite(results).all()


def test_float64_is_kept_and_float32_is_not_widened():
    narrow = random_rollout((9,))
    wide = narrow | {"rewards": narrow["rewards"].astype(np.float64)}
    options = {"gamma": 0.9, "lam": 0.8, "reward_at": "spread"}
    with enable_x64(True):
        result = gae(**wide, **options).advantages
        with_scalars = jax.jit(lambda one: gae(**narrow | {"durations": one}, gamma=one, lam=0.8))
        assert with_scalars(1.0).advantages.dtype == np.float32
    assert result.dtype == np.float64
    assert_allclose(np.asarray(result), reference.advantages(wide, **options), rtol=1e-13)


@pytest.mark.parametrize("ones", [jnp.ones(1000, jnp.bfloat16), np.ones(1000, jnp.bfloat16)])
def test_bfloat16_is_accumulated_in_float32(ones):
    result = gae(ones, ones, ones, durations=ones, gamma=0.999, lam=1).advantages
    assert result.dtype == np.float32
    assert_allclose(result[0], 0.999 * (1 - 0.999**1000) / (1 - 0.999), rtol=1e-4)


def test_lists_may_hold_traced_values():
    first = jax.jit(lambda amount: discounted_cumsum([1, amount], [amount], gamma=0.5)[0])
    assert_allclose(first(2.0), 1.5, rtol=1e-6)


def test_new_values_of_gamma_and_lam_do_not_compile_again(caplog):
    rollout = random_rollout((11,))
    with jax.log_compiles():
        gae(**rollout, gamma=0.9, lam=0.8)
        assert caplog.records
        caplog.clear()
        gae(**rollout, gamma=1, lam=0)
        gae(**rollout, discount_rate=0.1, lam=np.float32(0.5))
    assert not caplog.records
