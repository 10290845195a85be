import collections
import dataclasses
import gc
import os
import signal
import subprocess
import sys

import jax
import pytest

from jaxgae.core import backend, programs
from tests.toys import UNTUNED

# Two simulated devices, for the tests of sharding.
jax.config.update("jax_num_cpu_devices", 2)
# The programs here are tiny, so compiling them is nearly all of the cost.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)
QUICK_COMPILING = (
    "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1 "
    "--xla_disable_hlo_passes=tree_reduction_rewriter"
)
# Imports and tracing make millions of objects that stay, and Python searches them repeatedly.
OBJECTS_BETWEEN_COLLECTIONS = 100_000
gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
# These start first, so that the workers end together.
LONGEST = ("test_processes.py", "test_docs.py", "test_experiments.py", "test_examples.py")


def pytest_configure(config):
    # A shell starts a background job with Ctrl-C ignored, and some tests send that signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # For the workers and the tests' own processes, whose idle threads would spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # The workers then share compiled programs, with each other and with the next run.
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


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Files with slow tests come first, and the quick ones fill the gaps at the end."""
    slow = collections.Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: (item.path.name not in LONGEST, -slow[item.path]))
    gc.freeze()


def pytest_runtest_setup():
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)  # The command lowers it in this process too.


@pytest.fixture(scope="session", autouse=True)
def untuned_compiler():
    """In this process, only the tests with `tuned` compile as users do."""
    # Toy environments are split between the devices too.
    with backend.forced(dataclasses.replace(backend.CPU, tunes_compiler=False, least_step_flops=0)):
        yield


@pytest.fixture
def tuned():
    """For a run that is long enough to repay a slower compilation."""
    with backend.forced(backend.CPU):
        yield


@pytest.fixture(scope="session")
def preamble():
    """Code that makes another process compile as this one does, and share its programs on disk."""
    shared = "num_cpu_devices", "compilation_cache_dir", "persistent_cache_min_compile_time_secs"
    values = {f"jax_{name}": jax.config.values[f"jax_{name}"] for name in shared}
    return UNTUNED + "".join(f"jax.config.update{pair!r};" for pair in values.items()) + "\n"


@pytest.fixture
def unplotted(monkeypatch):
    """Drawing a run's curves takes longer than a short run does."""
    monkeypatch.setattr("jaxgae.reports.plots.plot_curves", lambda rows, path: None)


@pytest.fixture
def fresh_programs():
    """For a test that patches jaxgae's traced code, which a kept program would not notice."""
    programs.forget()
    yield
    programs.forget()


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA is asked for a program."""
    found = []

    def listen(event, duration, **details):
        if "backend_compile" in event:
            found.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield found
    jax.monitoring.unregister_event_duration_listener(listen)
