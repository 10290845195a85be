"""Checks of the estimators' arguments.

They use NumPy, so a concrete value is checked even in the middle of a traced function. A traced
scalar that is out of range becomes NaN.
"""

import math
import operator
from collections.abc import Sequence
from typing import TypeAlias, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgae.estimators.decay import Factor, rate_of

Array: TypeAlias = jax.Array | np.ndarray
Numbers: TypeAlias = ArrayLike | Sequence["Numbers"]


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
