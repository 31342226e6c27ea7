import gc
import os

import jax
import pytest

# JAX's caches fill the heap as the tests go on, and Python's default would search it all the time.
gc.set_threshold(50_000, 20, 50)

# For the tests of sharding and of float64 on the host. Everything else runs on the first device.
jax.config.update("jax_num_cpu_devices", 8)

# The tests mostly compile small programs, and these flags save over half of that time. Later
# versions have dropped the last one, and XLA aborts on a flag that it does not know.
QUICK_COMPILATION = [
    "--xla_backend_optimization_level=0",
    "--xla_cpu_parallel_codegen_split_count=1",
]
if jax.__version__.startswith("0.10."):
    QUICK_COMPILATION.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILATION))


@pytest.fixture
def keep_compiled_code(monkeypatch):
    """For watches of new functions: other tests should not have to compile theirs again."""
    monkeypatch.setattr("jax.clear_caches", lambda: None)
