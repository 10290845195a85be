"""How hard XLA should work on a program."""

from typing import Any

import jax


def effort(level: int) -> dict[str, Any]:
    """Return compiler options for a CPU, where the time goes to matrix kernels that are prebuilt.

    Level 1 runs a trainer as fast as the default and compiles it in about two thirds of the time.
    Level 0 suits a program that runs once.
    """
    return {"xla_backend_optimization_level": level} if jax.default_backend() == "cpu" else {}
