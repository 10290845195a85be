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


def numeric_parameters(env: Env) -> EnvParameters:
    """Return the leaves by their dotted paths. An environment that is no pytree has none."""
    found = {}
    for name, leaf in _named_leaves(env):
        is_array = isinstance(leaf, float | np.generic | np.ndarray | jax.Array)
        if is_array and jnp.issubdtype(dtype := getattr(leaf, "dtype", float), jnp.floating):
            xp = jnp if is_traced(leaf) else np
            found[name] = xp.asarray(leaf, jax.dtypes.canonicalize_dtype(dtype))
    return {name: value for name, value in found.items() if value.size <= _MOST_ENTRIES}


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
