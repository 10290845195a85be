import dataclasses
import os
import subprocess
import sys

import jax
import pytest

from jaxgae.core import backend

# Two simulated devices, for the tests of sharding.
jax.config.update("jax_num_cpu_devices", 2)
# The programs here are tiny, so compiling them is nearly all of the cost.
jax.config.update("jax_disable_most_optimizations", True)
QUICK_COMPILING = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"


def pytest_configure(config):
    # Tests that differ only in scalar settings then share one compiled program.
    if cache := getattr(config, "cache", None):
        jax.config.update("jax_compilation_cache_dir", str(cache.mkdir("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if "XLA_FLAGS" not in os.environ:
        # XLA aborts a process over a flag that it does not know, so another one tries them.
        tried = subprocess.run(
            [sys.executable, "-c", "import jax; jax.devices()"],
            env={**os.environ, "XLA_FLAGS": QUICK_COMPILING},
            capture_output=True,
        )
        os.environ["XLA_FLAGS"] = "" if tried.returncode else QUICK_COMPILING


@pytest.fixture(scope="session", autouse=True)
def untuned_compiler():
    """The tests that start real processes compile as users do, and so do those with `tuned`."""
    with backend.forced(dataclasses.replace(backend.CPU, tunes_compiler=False)):
        yield


@pytest.fixture
def tuned():
    """For a run that is long enough to repay a slower compilation."""
    with backend.forced(backend.CPU):
        yield
