import jax

# Two simulated devices, for the tests of sharding.
jax.config.update("jax_num_cpu_devices", 2)
