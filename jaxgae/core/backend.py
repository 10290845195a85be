"""Every choice that differs between a CPU and an accelerator."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterator
from typing import Any

import jax

CompilerOptions = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Profile:
    """The choices for one kind of device. They change speed and rounding, and nothing else.

    Attributes:
        tunes_compiler: Whether XLA gets the options of `compiler_options`.
        spelled_out_columns: A product with at most this many columns is made column by column.
        spelled_out_terms: A reduction over at most this many terms is written out.
        rows_at_once: Seeds are batched up to this many rows of rollout.
        least_rows: Devices share a seed only while each keeps this much of a minibatch.
    """

    tunes_compiler: bool
    spelled_out_columns: int
    spelled_out_terms: int
    rows_at_once: int
    least_rows: int


CPU = Profile(
    tunes_compiler=True,
    # The gradient of a product with two columns costs as much as one with 64.
    spelled_out_columns=2,
    spelled_out_terms=4,
    # Enough to share overheads, and still in the cache.
    rows_at_once=4096,
    # With less, devices lose more by waiting for each other than they gain.
    least_rows=256,
)
ACCELERATOR = Profile(
    tunes_compiler=False,
    spelled_out_columns=0,
    spelled_out_terms=0,
    rows_at_once=sys.maxsize,
    least_rows=0,
)

_forced: list[Profile] = []


def profile() -> Profile:
    if _forced:
        return _forced[-1]
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR


@contextlib.contextmanager
def forced(chosen: Profile) -> Iterator[None]:
    """Use one profile on any machine, for what is built and traced meanwhile."""
    _forced.append(chosen)
    try:
        yield
    finally:
        _forced.pop()


def compiler_options(effort: int) -> CompilerOptions:
    """Return options for a CPU, where the time goes to matrix kernels that are prebuilt.

    Effort 1 runs a trainer as fast as the default and compiles it in about two thirds of the time.
    Effort 0 suits a program that runs once.
    """
    if not profile().tunes_compiler:
        return {}
    return accepted(
        ("xla_backend_optimization_level", effort),
        # The older code generator is much quicker, and its code half as fast.
        ("xla_cpu_use_fusion_emitters", effort > 0),
        # Each is worth a few percent: a wider tanh where the CPU has it, and fewer copies in loops.
        ("xla_cpu_prefer_vector_width", 512),
        ("xla_cpu_copy_insertion_use_region_analysis", True),
    ).copy()


@functools.cache
def accepted(*options: tuple[str, bool | int]) -> CompilerOptions:
    """Keep the options that this XLA knows: they are debugging flags, which it may rename."""
    together: CompilerOptions = dict(options)
    try:
        jax.jit(lambda: None).lower().compile(together)
    except jax.errors.JaxRuntimeError:
        if len(options) == 1:
            return {}
        return {name: value for name, value in options if accepted((name, value))}
    return together
