"""Run a program with one of its random branches forced the other way.

No sample can show what an event does that is too rare to come up. Forcing the event does.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jgradcheck._program.core import primitives
from jgradcheck._program.core.control_flow import rebuild
from jgradcheck._program.core.walk import Site, is_call
from jgradcheck._program.interpreters.widen import AtLeastSingle

# A categorical draw is an argmax of logits plus noise. A category that is further behind than this
# has a chance under 1e-7, or is masked.
_FURTHEST_LOGIT = 16
_REBUILT = ("scan", "cond")


def can_force(site: Site) -> bool:
    """Not in a `while` loop, which as a rejection sampler would only draw again."""
    around = site.ancestors()
    is_reached = all(
        up.name in _REBUILT or (is_call(up.eqn) and up.name != "shard_map") for up in around
    )
    return is_reached and site.name in primitives.COMPARISONS | {"argmax"}


class Forcing(AtLeastSingle):
    """Changes one entry of the result of one of some branches.

    Args:
        chosen: The position of that branch, which may be traced. With -1, nothing changes.
        luck: A random integer that chooses the entry.
    """

    def __init__(
        self, x64: bool, trip_limit: int, branches: Sequence[Site], chosen: Any, luck: Any
    ) -> None:
        super().__init__(x64, trip_limit)
        self._positions = {site: k for k, site in enumerate(branches)}
        self._enclosing = {up for site in branches for up in site.ancestors()}
        self._chosen, self._luck = chosen, luck

    def apply(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        if site.name in _REBUILT and site in self._enclosing:
            # Only through JAX's public functions can a body read `chosen` and `luck`.
            return rebuild(site.eqn, operands, partial(self.run, parent=site))
        if site not in self._positions or not site.eqn.outvars[0].aval.size:  # type: ignore[attr-defined]
            return super().apply(site, operands)
        is_forced = self._chosen == self._positions[site]
        if site.name == "argmax":
            (x,), axes = operands, site.eqn.params["axes"]
            is_within_reach = x >= jnp.max(x, axes, keepdims=True) - _FURTHEST_LOGIT
            wins = is_forced & is_within_reach & self._one_of(x.shape)
            return super().apply(site, [jnp.where(wins, jnp.inf, x)])
        (outcome,) = super().apply(site, operands)
        return [outcome ^ (is_forced & self._one_of(outcome.shape))]

    def _one_of(self, shape: tuple[int, ...]) -> jax.Array:
        positions = jnp.arange(jnp.zeros(shape).size, dtype="uint32").reshape(shape)
        return positions == self._luck % positions.size
