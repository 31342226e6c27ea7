"""The context "under jax.checkpoint", where a rule with `defremat` has another derivative."""

from collections.abc import Iterator
from functools import wraps
from typing import Any

import jax

from jgradcheck._explore.trial import Function, Script, Trial
from jgradcheck._program.core.rules import has_remat_rule
from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import sites
from jgradcheck._runtime.errors import call_user

_CODE = """\
def checkpointed(fn):
    return wraps(fn)(lambda *args: jax.checkpoint(lambda: fn(*args))())"""


def under_checkpoint(program: Program, plain: Trial) -> Iterator[Trial]:
    """The trial, if the program has such a rule. Any other derivative is the same there."""
    if any(has_remat_rule(site.eqn) for site in sites(program.jaxpr)):
        script = Script(_CODE, fn="checkpointed({})")
        yield plain.wrapped(checkpointed, "under jax.checkpoint", script)


def checkpointed(fn: Function) -> Function:
    """`fn` under `jax.checkpoint`. We close over its arguments, since some may not be arrays."""

    @wraps(fn, updated=())
    def wrapper(*args: Any) -> Any:
        return jax.checkpoint(lambda: call_user(fn, *args))()

    return wrapper
