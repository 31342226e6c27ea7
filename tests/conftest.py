import jax

# For the tests of sharding and of the host route. Everything else runs on the first device.
jax.config.update("jax_num_cpu_devices", 8)
