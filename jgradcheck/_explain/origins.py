"""Find where a derivative stops being finite or underflows, and which rule that place is in."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

from jgradcheck._judge.thresholds import MIN_ERROR_OF_LOST_ENTRY
from jgradcheck._measure.subcheck import Subcheck
from jgradcheck._problem.problem import Problem
from jgradcheck._program.analyses import forensics
from jgradcheck._program.analyses.forensics import Place
from jgradcheck._program.analyses.suspects import Suspect
from jgradcheck._program.core import source
from jgradcheck._program.core.walk import Site
from jgradcheck._runtime.errors import Attempt

NAN_ORIGIN = "The NaN or infinity that reaches the gradient originates in this line, at {}."
UNDERFLOW = "The derivative of this line underflows or stalls, at {}."


def out_of_range(subcheck: Subcheck, leaves: Sequence[int], *, finite: bool) -> list[Place]:
    """The operations that put the derivative of `leaves` out of its dtype's range.

    With `finite`, those are the ones that underflow, and the sums that stop growing. Otherwise they
    are the ones that make a NaN or an infinity.
    """
    own, traces = subcheck.evaluators.own, subcheck.evaluators.traces
    if traces is None or not leaves:
        return []
    count = len(own.outputs.arrays)
    if own.reverse:
        seeds: Sequence[Any] = own.cotangents(own.weights)
        outputs = [count + leaf for leaf in leaves]
    else:
        moves = {leaf: own.default_tangent(leaf) for leaf in leaves}
        seeds = own.leaves.with_zeros(moves, [x.dtype for x in own.xs])
        outputs = list(range(count, 2 * count))
    derivative, args = traces.derivative, [*own.xs, *seeds]
    if finite:
        share = MIN_ERROR_OF_LOST_ENTRY
        return forensics.lossy_operations(derivative, args, len(seeds), outputs, share)

    def inside_kernel(place: Place) -> Place:
        if forensics.kernel_of(place.site):
            with Attempt("look inside a kernel"):  # Pallas's interpreter cannot run every kernel.
                inner = forensics.first_nan_in_kernel(derivative, args, place.site)
                return Place.as_written(inner) if inner else place
        return place

    calls = subcheck.severity_watcher(*args)
    return list(map(inside_kernel, forensics.nan_origins(derivative, calls, len(seeds), outputs)))


def of_value(problem: Problem) -> list[Place]:
    """The operations that make the function's own value NaN or infinite."""
    if (program := problem.program) is not None:
        with Attempt("find where a value stops being finite", survives_own_bugs=True):
            calls = forensics.severity_watcher(program)(*problem.xs)
            return forensics.nan_origins(program, calls, 0, range(len(program.outputs)))
    return []


def in_rules(
    places: Sequence[Place], suspects: Sequence[Suspect]
) -> Iterator[tuple[Suspect, list[Place]]]:
    """The rules whose derivative holds some of `places`, each with those places.

    JAX's own rules are left out, since the user can only change the line that calls one. A traced
    derivative no longer shows which rule an equation came from. So we trace the derivative of each
    rule alone, and look for the same equations there.
    """
    left = list(places)
    # The calls of a rule from one place in the source all give the same answer.
    calls = {(s.definition, _stack(s.site), _expression(s.site)): s for s in reversed(suspects)}
    for suspect in reversed(calls.values()):
        if not left or suspect.definition.in_jax:
            continue
        own: list[Site] = []
        with Attempt("trace the derivative of a rule"):
            own = suspect.derivative_sites()
        if found := [place for place in left if any(_is_same(s, place.site) for s in own)]:
            left = [place for place in left if place not in found]
            yield suspect, found


def _is_same(alone: Site, in_program: Site) -> bool:
    """Whether two equations come from the same code. The second may have further callers."""
    if alone.name != in_program.name:
        return False
    stack = _stack(alone)
    has_same_lines = bool(stack) and _stack(in_program)[: len(stack)] == stack
    return has_same_lines and _expression(alone) == _expression(in_program)


def _stack(site: Site) -> tuple[source.Line, ...]:
    return tuple(source.stack(site))


def _expression(site: Site) -> str:
    node = source.expression(site)
    return ast.unparse(node) if node else ""


def within_rule(place: Place, suspect: Suspect) -> str:
    """Words for a place in a rule's derivative, such as "at `x / y`, on layers.py:12"."""
    kernel = forensics.kernel_of(place.site)
    in_kernel = f" in the kernel `{kernel.name}` at {kernel}" if kernel else ""
    # JAX often gives every equation of a rule the line that calls the rule. We then know only the
    # operation, and not where in the rule it is.
    if _stack(place.site)[:1] == _stack(suspect.site)[:1] or not _stack(place.site):
        is_whole_kernel = kernel and kernel != forensics.kernel_of(
            place.site.parent or suspect.site
        )
        name = source.jax_function(place.site) or place.site.name
        return in_kernel.strip() if is_whole_kernel else f"at a `{name}`{in_kernel}"
    name = source.written_operation(place.site) or place.site.name
    return f"at `{name}` on {_stack(place.site)[0]}" + (f",{in_kernel}" if kernel else "")
