"""The real-valued leaves of an environment that is a pytree, which a run keeps in its state."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgae.core.records import is_traced
from jaxgae.core.types import EnvParameters
from jaxgae.envs.protocol import Env

# A larger array is data, such as a table of prices, and every seed would get a copy.
_MOST_ENTRIES = 10_000
_TOLERANCE = 1e-3


def numeric_parameters(env: Env) -> EnvParameters:
    """Return the leaves by their dotted paths. An environment that is no pytree has none."""
    found = {
        name: leaf
        for name, leaf in _named_leaves(env)
        if isinstance(leaf, float | np.generic | np.ndarray | jax.Array)
        if jnp.issubdtype(getattr(leaf, "dtype", float), jnp.floating)
        if np.size(leaf) <= _MOST_ENTRIES
    }
    delicate = _too_fine_for_float32(
        {k: x for k, x in found.items() if not isinstance(x, jax.Array)}
    )
    return {
        name: (jnp if is_traced(leaf) else np).asarray(leaf, jnp.result_type(leaf))
        for name, leaf in found.items()
        if name not in delicate
    }


def _too_fine_for_float32(numbers: EnvParameters) -> set[str]:
    """Name those whose rounding would spoil a difference, such as 1 - p or closes - opens.

    As Python constants they are combined in float64, so they stay constants.
    """
    values = {
        name: np.ravel(x).astype(float)[np.isfinite(np.ravel(x))] for name, x in numbers.items()
    }
    every = np.unique(np.concatenate([[1.0], *values.values()]))
    with np.errstate(over="ignore"):
        error = np.abs(every - every.astype(np.float32))
    spoiled = np.maximum(error[:-1], error[1:]) > _TOLERANCE * np.diff(every)
    delicate = np.concatenate([every[:-1][spoiled], every[1:][spoiled], every[error > _TOLERANCE]])
    return {name for name, own in values.items() if np.isin(own, delicate[delicate != 1]).any()}


def with_parameters(env: Env, parameters: EnvParameters) -> Env:
    if not parameters:
        return env
    leaves = [parameters.get(name, leaf) for name, leaf in _named_leaves(env)]
    return jax.tree.unflatten(jax.tree.structure(env), leaves)


def structure(env: Env, parameters: EnvParameters) -> list[Hashable]:
    """Return what is equal for two environments that differ only in their parameters' values."""

    def fixed(name: str, leaf: object) -> Hashable:
        if name in parameters:
            return parameters[name].shape, parameters[name].dtype
        if isinstance(leaf, np.ndarray | np.generic | jax.Array):
            return leaf.shape, leaf.dtype, np.asarray(leaf).tobytes()
        return (type(leaf), leaf) if isinstance(leaf, str | int | float) else object()

    return [jax.tree.structure(env), *(fixed(*entry) for entry in _named_leaves(env))]


def _named_leaves(env: Env) -> list[tuple[str, object]]:
    return [
        (jax.tree_util.keystr(path, simple=True, separator="."), leaf)
        for path, leaf in jax.tree.leaves_with_path(env)
    ]
