"""The path from a public estimator's raw arguments to its compiled, time-major core."""

import functools
from collections.abc import Callable, Iterable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgae.estimators import checks
from jaxgae.estimators.decay import Factor, RewardAt
from jaxgae.estimators.recurrence import Method
from jaxgae.estimators.steps import LamPer, Options, Steps

Result = TypeVar("Result")
Scalars: TypeAlias = tuple[Factor | ArrayLike, ...]

_FLAGS = ("terminated", "truncated")
_DEFAULTS = {
    "values": 0.0,
    "next_values": 0.0,
    "durations": 1.0,
    "terminated": False,
    "truncated": False,
}


def estimate(
    core: Callable[..., Result],
    parameters: Scalars,
    options: Options,
    **inputs: checks.Numbers | None,
) -> Result:
    """Check `options` and `inputs`, then return `core(steps, options, *parameters)`.

    Args:
        core: An estimator for `Steps` that have one float type and time on axis 0.
        parameters: Its scalars, such as gamma, already checked.
        options: As the user gave them.
        inputs: Fields of `Steps`, as the user gave them.
    """
    checks.check_choice("lam_per", options.lam_per, LamPer)
    checks.check_choice("reward_at", options.reward_at, RewardAt)
    checks.check_choice("method", options.method, Method)
    if options.stop_gradient not in (True, False):
        raise TypeError(f"stop_gradient must be True or False, got {options.stop_gradient!r}")

    arrays = _checked_arrays(inputs)
    time_axis = checks.checked_time_axis(options.time_axis, "rewards", arrays["rewards"])
    dtype = _float_type(
        array.dtype
        for name, array in arrays.items()
        # A bare Python number, traced or not, has no precision of its own.
        if type(inputs[name]) is not float and not getattr(array, "weak_type", False)
    )
    for name, array in arrays.items():
        # Left to JAX, 64-bit integers such as nanoseconds would wrap around to 32 bits.
        if isinstance(array, np.ndarray) and name not in _FLAGS:
            arrays[name] = array.astype(dtype, copy=False)
    return _run(core, options._replace(time_axis=time_axis), dtype, arrays, parameters)


def _checked_arrays(inputs: dict[str, checks.Numbers | None]) -> dict[str, checks.Array]:
    arrays = {
        name: checks.as_flags(name, given) if name in _FLAGS else checks.as_array(name, given)
        for name, given in inputs.items()
        if given is not None or name not in ("durations", *_FLAGS)
    }
    for name, array in arrays.items():
        if array.ndim or name != "durations":
            checks.check_shape(name, array, "rewards", arrays["rewards"].shape)
    if "durations" in arrays:
        checks.check_durations("durations", arrays["durations"])
    return arrays


def _float_type(dtypes: Iterable[np.dtype]) -> np.dtype:
    """Return the widest float type given, at least float32; for integers alone, JAX's default."""
    sizes = [dtype.itemsize for dtype in dtypes if dtype.kind not in "biu"]
    return jax.dtypes.canonicalize_dtype(np.float64 if max(sizes, default=8) >= 8 else np.float32)


@functools.partial(jax.jit, static_argnames=("core", "options", "dtype"))
def _run(
    core: Callable[..., Result],
    options: Options,
    dtype: np.dtype,
    arrays: dict[str, jax.Array],
    parameters: Scalars,
) -> Result:
    if options.stop_gradient:
        arrays, parameters = jax.lax.stop_gradient((arrays, parameters))
    fields = {}
    for name, given in (_DEFAULTS | arrays).items():
        array = jnp.asarray(given, bool if name in _FLAGS else dtype)
        fields[name] = jnp.moveaxis(array, options.time_axis, 0) if array.ndim else array
    parameters = jax.tree.map(lambda scalar: jnp.asarray(scalar, dtype), parameters)
    result = core(Steps(**fields), options, *parameters)
    return jax.tree.map(lambda array: jnp.moveaxis(array, 0, options.time_axis), result)
