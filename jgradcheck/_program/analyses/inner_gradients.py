"""Find the gradients that a program takes inside itself, as a training step does."""

from collections.abc import Iterator
from typing import Any

from jgradcheck._program.core import primitives
from jgradcheck._program.core.rules import rule_kind
from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import Site, bodies, is_call, opened, propagate, union

_SUMS = {"add", "sub", "add_any"}


def is_backward(site: Site) -> bool:
    """Whether an equation belongs to a backward pass. JAX says so in the name that it gives it."""
    return "transpose(jvp(" in str(site.eqn.source_info.name_stack)


def backward_sites(jaxpr: Any, parent: Site | None = None) -> Iterator[Site]:
    """The outermost equations of backward passes, but not those inside a solver or a rule."""
    for site in (Site(eqn, parent) for eqn in opened(jaxpr).eqns):
        if is_backward(site):
            yield site
        elif _is_plain_nesting(site):
            for body in bodies(site.eqn):
                yield from backward_sites(body, site)


def _is_plain_nesting(site: Site) -> bool:
    is_nesting = site.name in ("scan", "cond", "shard_map") or is_call(site.eqn)
    return is_nesting and not rule_kind(site)


def is_training_step(program: Program) -> bool:
    """Whether a program takes a gradient, and either returns updated arguments or nothing of it.

    Differentiating such a program says nothing about that gradient. It does say something where
    the gradient itself is the result, as with forces, or leads to it, as in MAML.
    """
    backward = set(backward_sites(program.jaxpr))
    if not backward:
        return False
    # The first bit marks what depends on an inner gradient, and the second what depends on an
    # argument. The third marks an argument that has at most been moved, cast, decayed or added to.
    gradient, argument, kept = 1, 2, 4
    is_of_arguments = False

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        nonlocal is_of_arguments
        found, count = union(operands), len(site.eqn.outvars)
        if site in backward:
            is_of_arguments |= bool(found & argument)
            return [found & ~kept | gradient] * count
        is_decay = site.name == "mul" and not all(mask & argument for mask in operands)
        is_arithmetic = site.name in primitives.ARITHMETIC - _SUMS and not is_decay
        if is_arithmetic or (bodies(site.eqn) and not _is_plain_nesting(site)):
            return [found & ~kept] * count
        return None

    arguments = program.jaxpr.invars[len(program.consts) :]
    masks = [0] * len(program.consts) + [argument | kept] * len(arguments)
    outputs = propagate(program.jaxpr, masks, transfer)
    shapes = {getattr(var.aval, "shape", None) for var in arguments}
    pairs = zip(program.outputs, outputs, strict=True)
    updates = any(m & gradient and m & kept and y.shape in shapes for y, m in pairs)
    return is_of_arguments and (updates or not union(outputs) & gradient)
