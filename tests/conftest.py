import jax

# Two simulated devices, for the tests of sharding.
jax.config.update("jax_num_cpu_devices", 2)
# The programs here are tiny, so compiling them is nearly all of the cost.
jax.config.update("jax_disable_most_optimizations", True)
