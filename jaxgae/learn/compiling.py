"""How hard XLA should work on a program."""

from typing import Any

import jax


def effort(level: int) -> dict[str, Any]:
    """Return compiler options for a CPU, where the time goes to matrix kernels that are prebuilt.

    Level 1 runs a trainer as fast as the default and compiles it in about two thirds of the time.
    Level 0 suits a program that runs once.
    """
    if jax.default_backend() != "cpu":
        return {}
    return {
        "xla_backend_optimization_level": level,
        # Each is worth a few percent: a wider tanh where the CPU has it, and fewer copies in loops.
        "xla_cpu_prefer_vector_width": 512,
        "xla_cpu_copy_insertion_use_region_analysis": True,
    }
