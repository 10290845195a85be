"""A loop in Python, for steps that cannot be compiled."""

from collections.abc import Callable

import jax
import numpy as np

from jaxgae.core.types import Numbers, PyTree


def python_scan(step: Callable, carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
    """Do what `jax.lax.scan` does, with NumPy rows in and NumPy arrays out."""
    leaves, structure = jax.tree.flatten(jax.device_get(inputs))
    rows = []
    for row in zip(*leaves, strict=True):
        carry, output = step(carry, jax.tree.unflatten(structure, row))
        rows.append(output)
    return carry, jax.tree.map(_stack_rows, *rows)


def _stack_rows(*rows: Numbers) -> np.ndarray:
    return np.array(list(map(np.asarray, rows)))
