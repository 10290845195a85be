import jax

# Two simulated devices, for the tests of sharding.
jax.config.update("jax_num_cpu_devices", 2)
# The programs here are tiny, so compiling them is nearly all of the cost.
jax.config.update("jax_disable_most_optimizations", True)


def pytest_configure(config):
    # Tests that differ only in scalar settings then share one compiled program.
    if cache := getattr(config, "cache", None):
        jax.config.update("jax_compilation_cache_dir", str(cache.mkdir("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)
