"""Checks of an estimator's arguments, on the way to its compiled, time-major core.

They use NumPy, so a concrete value is checked even in the middle of a traced function. A traced
scalar that is out of range becomes NaN.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxgae.estimators.decay import Factor, RewardAt, rate_of
from jaxgae.estimators.recurrence import LamPer, Method, Options, Steps

Array: TypeAlias = jax.Array | np.ndarray
Numbers: TypeAlias = ArrayLike | Sequence["Numbers"]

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
    **inputs: Numbers | None,
) -> Result:
    """Check `options` and `inputs`, then return `core(steps, options, *parameters)`.

    Args:
        core: An estimator for `Steps` that have one float type and time on axis 0.
        parameters: Its factors, such as gamma, already checked. Only lam may be an array.
        options: As the user gave them.
        inputs: Fields of `Steps`, as the user gave them.
    """
    check_choice("lam_per", options.lam_per, LamPer)
    check_choice("reward_at", options.reward_at, RewardAt)
    check_choice("method", options.method, Method)
    if options.stop_gradient not in (True, False):
        raise TypeError(f"stop_gradient must be True or False, got {options.stop_gradient!r}")

    arrays = _checked_arrays(inputs)
    time_axis = checked_time_axis(options.time_axis, "rewards", arrays["rewards"])
    for parameter in jax.tree.leaves(parameters):
        if getattr(parameter, "ndim", 0):
            check_shape("lam", parameter, "rewards", arrays["rewards"].shape)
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


def as_array(name: str, numbers: Numbers | None) -> Array:
    """Return an array of real numbers, left on the host or the device where it is."""
    array: Array
    if isinstance(numbers, jax.Array):
        array = numbers
    else:
        try:
            is_traced = any(map(_is_traced, jax.tree.leaves(numbers)))
            array = jnp.asarray(numbers) if is_traced else np.asarray(numbers)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        found = "None" if numbers is None else f"dtype {array.dtype}"
        raise TypeError(f"{name} must be made of real numbers, got {found}")
    return array


def check_shape(name: str, array: Array, other_name: str, shape: tuple[int, ...]) -> None:
    """Refuse any shape but the one given: broadcasting would pair rows with the wrong times."""
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape} to match {other_name}, got {array.shape}")


def check_choice(name: str, choice: object, choices: object) -> None:
    """Refuse anything that the `Literal` type `choices` does not list."""
    if not isinstance(choice, str) or choice not in get_args(choices):
        raise ValueError(f"{name} must be one of {get_args(choices)}, got {choice!r}")


def checked_time_axis(time_axis: int, name: str, array: Array) -> int:
    """Return the time axis of `array`, counted from the front."""
    if array.ndim == 0:
        raise ValueError(f"{name} must have a time axis, got a scalar")
    try:
        axis = operator.index(time_axis)
    except TypeError:
        raise TypeError(f"time_axis must be a fixed integer, got {time_axis!r}") from None
    if not -array.ndim <= axis < array.ndim:
        raise ValueError(f"time_axis={axis} is out of range for {name} of shape {array.shape}")
    return axis % array.ndim


def check_durations(name: str, durations: Array) -> None:
    """Refuse concrete durations that are negative or not finite."""
    known = _on_host(durations)
    if known is None or known.size == 0:
        return
    with np.errstate(invalid="ignore"):  # Comparing a bfloat16 NaN would warn.
        if not (known.min() >= 0 and known.max() < math.inf):
            _refuse(name, "finite and >= 0", known, (known >= 0) & (known < math.inf))


def as_flags(name: str, flags: Numbers | None) -> Array:
    """Return booleans, from booleans or from zeros and ones."""
    array = as_array(name, flags)
    if array.dtype == bool:
        return array
    known = _on_host(array)
    if known is not None and not (valid := (known == 0) | (known == 1)).all():
        _refuse(name, "bool or 0/1", known, valid)
    return array.astype(bool)


def as_scalar(
    name: str, number: ArrayLike | None, *, maximum: float = math.inf
) -> float | jax.Array:
    """Return a number in [0, maximum]: a Python float, unless it is traced."""
    if type(number) is not float and type(number) is not int:
        array = as_array(name, number)
        if array.ndim:
            raise ValueError(f"{name} must be a scalar, got shape {array.shape}; vmap over it")
        known = _on_host(array)
        if known is None:
            traced = cast(jax.Array, array).astype(jnp.promote_types(array.dtype, jnp.float32))
            # A product, so that the gradient is NaN as well as the value.
            return traced * jnp.where((traced >= 0) & (traced <= maximum), 1, jnp.nan)
        number = float(known)
    if not 0 <= number <= maximum:
        raise ValueError(f"{name} must be in [0, {maximum}], got {number}")
    return float(number)


def as_factor(name: str, number: ArrayLike) -> Factor:
    """Return gamma or lam, ready to be raised to a power."""
    factor = as_scalar(name, number, maximum=1)
    if isinstance(factor, float):
        return Factor(rate_of(factor))
    return Factor(rate_of(factor), at_zero=jnp.where(factor == 0, factor, 0))


def as_lam(lam: Numbers) -> Factor:
    """Return one lam for all steps, or one for each."""
    if type(lam) is float or not (array := as_array("lam", lam)).ndim:
        return as_factor("lam", cast(ArrayLike, lam))
    if (known := _on_host(array)) is None:
        valid = (array >= 0) & (array <= 1)
        # Any rate below 0 marks its row as bad. NaN would also reach the gradient of gamma.
        rate = jnp.where(valid, rate_of(jnp.where(valid, array, 1)), -1e-30)
        return Factor(rate, at_zero=jnp.where(array == 0, array, 0))
    known = known.astype(float)
    if not (valid := (known >= 0) & (known <= 1)).all():
        _refuse("lam", "in [0, 1]", known, valid)
    with np.errstate(divide="ignore"):
        return Factor(-np.log(known))


def as_discount(gamma: ArrayLike | None, discount_rate: ArrayLike | None) -> Factor:
    """Return gamma from whichever of its two forms was given."""
    if (gamma is None) == (discount_rate is None):
        raise ValueError("give exactly one of gamma and discount_rate")
    if gamma is None:
        return Factor(as_scalar("discount_rate", discount_rate))
    return as_factor("gamma", gamma)


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def _on_host(array: Array) -> np.ndarray | None:
    """Return the values, or None if they are traced or lie partly in other processes."""
    if isinstance(array, np.ndarray):
        return array
    if _is_traced(array) or not array.is_fully_addressable:
        return None
    with jax.transfer_guard_device_to_host("allow"):
        return np.asarray(array)


def _refuse(name: str, requirement: str, array: np.ndarray, valid: np.ndarray) -> None:
    index = np.unravel_index(np.argmin(valid), array.shape)
    place = f" at index {[int(position) for position in index]}" if index else ""
    raise ValueError(f"{name} must be {requirement}, got {array[index]}{place}")


def _checked_arrays(inputs: dict[str, Numbers | None]) -> dict[str, Array]:
    arrays = {
        name: as_flags(name, given) if name in _FLAGS else as_array(name, given)
        for name, given in inputs.items()
        if given is not None or name not in ("durations", *_FLAGS)
    }
    for name, array in arrays.items():
        if array.ndim or name != "durations":
            check_shape(name, array, "rewards", arrays["rewards"].shape)
    if "durations" in arrays:
        check_durations("durations", arrays["durations"])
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

    def time_major(given: ArrayLike, dtype: DTypeLike = dtype) -> jax.Array:
        array = jnp.asarray(given, dtype)
        return jnp.moveaxis(array, options.time_axis, 0) if array.ndim else array

    fields = {
        name: time_major(given, bool if name in _FLAGS else dtype)
        for name, given in (_DEFAULTS | arrays).items()
    }
    parameters = jax.tree.map(time_major, parameters)
    result = core(Steps(**fields), options, *parameters)
    return jax.tree.map(lambda array: jnp.moveaxis(array, 0, options.time_axis), result)
