"""Every choice that differs between a CPU and an accelerator."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax

from jaxgae.estimators.recurrence import Method

CompilerOptions = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Profile:
    """The choices for one kind of device. They change speed and rounding, and nothing else.

    Attributes:
        tunes_compiler: Whether XLA gets the options of `compiler_options`.
        spelled_out_columns: A product with at most this many columns is made column by column.
        spelled_out_terms: A reduction over at most this many terms is written out.
        transposes_convolutions: Their gradients get operands in the order of the forward pass.
        rows_at_once: Seeds are batched up to this many rows of rollout, if memory allows.
        least_rows: Devices share a seed only while each keeps this much of a minibatch.
        least_step_flops: And only if a step of one environment computes this much.
        threads_seeds: On one device, a thread for each core takes a share of the seeds.
        batches_extras: Seeds are also batched to be evaluated, and initialised on their devices.
        batches_factoring: So are the QR factorisations that make their first weights.
        chunk_steps: The host takes over after at most this many steps of a seed.
        donates: A chunk overwrites its state, and the last good one is kept by the host.
        critic_rows: The critic values a rollout in pieces of at most this many rows.
        loops_over_truncations: Their values are found one at a time, not in a second full pass.
        skips_idle_resets: Large states are reset only at steps where some episode ends.
        packs_decisions: A large team's few decisions are gathered before the model sees them.
        scan_method: How the learner solves GAE's recurrence.
    """

    tunes_compiler: bool
    spelled_out_columns: int
    spelled_out_terms: int
    transposes_convolutions: bool
    rows_at_once: int
    least_rows: int
    least_step_flops: int
    threads_seeds: bool
    batches_extras: bool
    batches_factoring: bool
    chunk_steps: int
    donates: bool
    critic_rows: int
    loops_over_truncations: bool
    skips_idle_resets: bool
    packs_decisions: bool
    scan_method: Method


CPU = Profile(
    tunes_compiler=True,
    # The gradient of a product with two columns costs as much as one with 64.
    spelled_out_columns=2,
    spelled_out_terms=4,
    # Inside a loop XLA has a fast kernel for that order alone, and is otherwise 10 times slower.
    transposes_convolutions=True,
    # Enough to share overheads, and still in the cache.
    rows_at_once=4096,
    # With less, devices lose more by waiting for each other than they gain.
    least_rows=256,
    # One device has threads for a network's products, so more gain only on the environment.
    least_step_flops=150,
    # XLA's own threads gain little on small networks.
    threads_seeds=True,
    batches_extras=False,
    # A batched QR can deadlock XLA's CPU threads.
    batches_factoring=False,
    chunk_steps=2**18,
    donates=False,
    critic_rows=2**16,
    # They are rare, and a full pass doubles the critic's work.
    loops_over_truncations=True,
    skips_idle_resets=True,
    packs_decisions=True,
    scan_method="scan",
)
# An accelerator pays for each kernel and each visit to the host, and little for a kernel's width.
ACCELERATOR = Profile(
    tunes_compiler=False,
    spelled_out_columns=0,
    spelled_out_terms=0,
    transposes_convolutions=False,
    rows_at_once=2**24,
    least_rows=4096,
    least_step_flops=0,
    threads_seeds=False,
    batches_extras=True,
    batches_factoring=True,
    chunk_steps=2**24,
    donates=True,
    critic_rows=2**17,
    loops_over_truncations=False,
    # A GPU tells the host which branch to take.
    skips_idle_resets=False,
    # Batched seeds would run both the packed update and its fallback.
    packs_decisions=False,
    scan_method="associative",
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
    Effort 0 suits a program that runs once, and effort 3 the long arithmetic of physics.
    """
    if not profile().tunes_compiler:
        return {}
    return accepted(
        ("xla_backend_optimization_level", effort),
        # The older code generator is much quicker, and its code half as fast.
        ("xla_cpu_use_fusion_emitters", effort > 0),
        # Its kernels take a tenth of the compiling. Long sums go to prebuilt ones in any case.
        ("xla_disable_hlo_passes", "tree_reduction_rewriter"),
        # Each is worth a few percent: a wider tanh where the CPU has it, and fewer copies in loops.
        ("xla_cpu_prefer_vector_width", 512),
        ("xla_cpu_copy_insertion_use_region_analysis", True),
    ).copy()


@functools.cache
def accepted(*options: tuple[str, bool | int | str]) -> CompilerOptions:
    """Keep the options that this XLA knows: they are debugging flags, which it may rename."""
    together: CompilerOptions = dict(options)
    try:
        jax.jit(lambda: None).lower().compile(together)
    except jax.errors.JaxRuntimeError:
        if len(options) == 1:
            return {}
        return {name: value for name, value in options if accepted((name, value))}
    return together
