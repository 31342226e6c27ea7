"""Find where a leaf can change what a random draw does, other than smoothly.

At such a place the function jumps, and the gradient of one draw misses what the jump adds to the
slope of the mean. Dropout has no such place: its mask is settled before any leaf has a say.
"""

import re
from dataclasses import dataclass, field

import jax.numpy as jnp

from jgradcheck._program.core import primitives, source
from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import Site, is_float, propagate, sites, union

_STEPS = (primitives.STEPS - {"eq", "ne"}) | {"top_k"}  # A continuous draw is never exactly equal.
# The comparisons in these files of JAX's join pieces that fit together.
_CONTINUOUS_LIBRARIES = re.compile(r"_src.(nn|scipy.special|ops|lax.other|numpy.linalg)")


@dataclass
class Draws:
    """What a program does with its random numbers. A site's mask has the leaves that reach it.

    Attributes:
        branches: The comparisons, choices and roundings that both a draw and a leaf decide.
        samplers: The rejection samplers that a leaf is a parameter of.
        stops: The user's calls of `stop_gradient` on something that depends on a leaf.
        is_continuous: Whether the result depends on a draw from a continuous distribution.
    """

    branches: dict[Site, int] = field(default_factory=dict)
    samplers: dict[Site, int] = field(default_factory=dict)
    stops: dict[Site, int] = field(default_factory=dict)
    is_continuous: bool = False

    @property
    def needs_averaging(self) -> bool:
        """Whether the gradient's mean may be wrong though each draw's is right, or the reverse."""
        return bool(self.branches or self.samplers or (self.stops and self.is_continuous))


def is_random(program: Program) -> bool:
    return any(site.name.startswith("random_") for site in sites(program.jaxpr))


def draws_of(program: Program, leaves: int) -> Draws:
    """For a pruned program whose first arguments are that many leaves."""
    found, drawn = Draws(), 1 << leaves

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        mask, results = union(operands), site.eqn.outvars
        reached = mask & ~drawn
        if site.name == "random_gamma" and reached:
            found.samplers[site] = reached
        if site.name == "random_gamma" or _makes_uniform(site):
            return [mask | drawn] * len(results)
        if site.name == "stop_gradient" and reached and not source.in_jax_library(site):
            found.stops[site] = reached
        if not _is_step(site):
            return None
        if not reached:  # The outcome is settled, and is data from here on.
            return [mask & ~drawn if not is_float(var.aval) else mask for var in results]
        if mask & drawn and not _is_in_continuous_library(site):
            found.branches[site] = reached
        return None

    outputs = propagate(program.jaxpr, program.masks_of(range(leaves)), transfer)
    found.is_continuous = bool(union(outputs) & drawn)
    return found


def _makes_uniform(site: Site) -> bool:
    """`jax.random` makes every continuous draw from bits that it reads as a float."""
    return site.name == "bitcast_convert_type" and is_float(site.eqn.outvars[0].aval)


def _is_step(site: Site) -> bool:
    eqn = site.eqn
    if site.name == "convert_element_type":
        return is_float(eqn.invars[0].aval) and jnp.issubdtype(eqn.params["new_dtype"], jnp.integer)
    sorts_along = site.name == "sort" and len(eqn.invars) > 1
    has_floats = any(is_float(atom.aval) for atom in eqn.invars)
    return has_floats and (sorts_along or site.name in _STEPS | primitives.CALLBACKS)


def _is_in_continuous_library(site: Site) -> bool:
    for level in (site, *site.ancestors()):
        for line in source.own_frames(level):
            if not line.in_jax:
                return False
            if _CONTINUOUS_LIBRARIES.search(line.file):
                return True
    return False
