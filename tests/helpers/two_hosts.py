"""One of two processes that check a function of an array sharded across both."""

import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jaxlib import _jax
from twins import sine

from jgradcheck import check

port, process, prefix = sys.argv[1:]
address = f"127.0.0.1:{port}"
# Left alone, Gloo would look up this machine's name and bind to that.
_jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(
    address,
    num_processes=2,
    process_id=int(process),
    coordinator_bind_address=address,
    cluster_detection_method="deactivate",
)
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("hosts",)), jax.P("hosts"))
values = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
x = jax.make_array_from_callback(values.shape, rows, lambda index: values[index])
for name, rule in [("sound", sine()), ("broken", sine(1.01))]:
    report = check(lambda x, rule=rule: rule(x) * x.sum(0), x)
    Path(f"{prefix}.{name}").write_text(report.to_json())
