import gc
import os

import jax
import pytest

# JAX's caches fill the heap as the tests go on, and Python's default would search it all the time.
gc.set_threshold(50_000, 20, 50)

# For the tests of sharding and of float64 on the host. Everything else runs on the first device.
jax.config.update("jax_num_cpu_devices", 8)

# Writing the Python stack into the compiler's input takes time, and no test reads it there.
jax.config.update("jax_traceback_in_locations_limit", 0)

# The tests mostly compile small programs, and these flags save over half of that time. Later
# versions have dropped the last one, and XLA aborts on a flag that it does not know.
QUICK_COMPILATION = [
    "--xla_backend_optimization_level=0",
    "--xla_cpu_parallel_codegen_split_count=1",
]
if jax.__version__.startswith("0.10."):
    QUICK_COMPILATION.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILATION))


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Hide what earlier modules left in JAX's caches from the passes over all of Python's objects.

    The garbage collector makes such passes, and so does a check of a function without a trace.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture
def keep_compiled_code(monkeypatch):
    """For watches of new functions: other tests should not have to compile theirs again."""
    monkeypatch.setattr("jax.clear_caches", lambda: None)


@pytest.fixture
def compilations():
    events = []

    def listen(name, *args, **kwargs):
        events.extend([name] * name.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    return events
