"""Find what each input leaf flows through on its way to the outputs.

The tolerance for a leaf depends on that. In `sin(a) + callback(b.astype(bfloat16))`, for example,
`a` meets only float32 arithmetic that can be widened. But `b` meets an opaque operation in
bfloat16, so its differences are far less accurate.

We list the features of each equation, follow the leaves through the program to see which of them
meet each feature, and sum up the answer for each leaf as a `Dataflow`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jgradcheck._numerics.dataflow import FLOAT64, Dataflow
from jgradcheck._program.core import hijax, primitives
from jgradcheck._program.core.control_flow import CondParts, WhileParts, platform_branch
from jgradcheck._program.core.dtypes import narrowest, roundoff, roundoffs
from jgradcheck._program.core.features import expanded_sites
from jgradcheck._program.core.fingerprint import kept
from jgradcheck._program.core.rules import rule_kind
from jgradcheck._program.core.trace import Flat, Program
from jgradcheck._program.core.walk import (
    WIDENED_KERNELS,
    Site,
    in_kernel,
    is_float,
    is_jaxpr,
    opened,
    propagate,
    sites,
    union,
)
from jgradcheck._runtime.errors import Attempt, marking_own_bugs
from jgradcheck._runtime.scope import interruptible


class _Trait(Enum):
    """A kind of operation that a leaf can flow through."""

    RULE = auto()  # Its derivative is written by hand.
    STOP = auto()  # A `stop_gradient`.
    SOLVER = auto()  # A loop that stops at a tolerance.
    SOLVER_PARAMETER = auto()  # A constant of such a loop, and not only its first state.
    SAMPLER = auto()  # A rejection sampler.
    QUANTISED = auto()  # `round`, `floor`, `ceil` or a cast to integers.
    STEPPED = auto()  # Any piecewise-constant operation.
    THRESHOLD = auto()  # An inequality with something other than zero, which can mark off a band.
    PIECEWISE = auto()  # The derivative may jump here, at a kink or a step.
    DISCONTINUOUS = auto()  # The result itself may jump, as that of a comparison does.
    FOREIGN = auto()  # An opaque operation that runs code we cannot see, such as a callback.
    BITS = auto()  # A bit cast, or an opaque operation inside a kernel.


class _Source(Enum):
    """Where a rounding happens."""

    DTYPE = auto()  # In the dtype of an operand or a result.
    HIDDEN = auto()  # Inside a product, as with TF32, or in `reduce_precision`. No dtype shows it.
    OPAQUE = auto()  # In an opaque operation of the function whose differences are taken.
    OTHER_OPAQUE = auto()  # In an opaque operation that bears only on the derivative.


class _Rounding(NamedTuple):
    """A rounding that a leaf can flow through, with its unit roundoff."""

    source: _Source
    roundoff: float


_Feature = _Trait | _Rounding
# For each feature, the leaves that flow through it: bit i stands for leaf i.
_Reach = dict[_Feature, int]

# These describe the function's values, so they mean nothing when only the derivative has them.
_TRAITS_OF_VALUES = {_Trait.STEPPED, _Trait.THRESHOLD, _Trait.QUANTISED, _Trait.STOP}
# A derivative can jump only if it holds one of these.
_MAY_JUMP = {_Trait.DISCONTINUOUS, _Trait.FOREIGN, _Trait.BITS}


def dataflows(
    primals: Sequence[Program],
    derivative: Program,
    count: int,
    backend: str,
    *,
    hand_written: bool = False,
) -> list[Dataflow]:
    """The `Dataflow` of each of a function's `count` leaves.

    Args:
        primals: The function, followed by its surrogate if it has one. Differences are taken on
            the last of these.
        derivative: The function's derivative, as it is claimed.
        count: The number of leaves.
        backend: Where the user runs it, which decides how products are rounded.
        hand_written: Whether the whole derivative is, so that every leaf lies behind a rule.
    """
    structures = tuple((each.structure, len(each.consts)) for each in (*primals, derivative))
    key = "dataflows", structures, count, backend, hand_written
    return kept(key, lambda: _dataflows(primals, derivative, count, backend, hand_written))


def _dataflows(
    primals: Sequence[Program], derivative: Program, count: int, backend: str, hand_written: bool
) -> list[Dataflow]:
    # Code that no output needs has no bearing on the tolerance. Examples are the metrics that
    # `has_aux` leaves out, and the target behind a `stop_gradient` that was declared as intended.
    primals, derivative = [program.pruned for program in primals], derivative.pruned
    reach: _Reach = defaultdict(int, {_Trait.RULE: 2**count - 1} if hand_written else {})
    for program in primals:
        is_differenced = program is primals[-1]
        for feature, leaves in _reach(program, program.masks_of(range(count)), backend).items():
            reach[feature if is_differenced else _outside_differences(feature)] |= leaves

    # A feature that only the derivative has must have come from a custom rule. We do not know from
    # which, so it counts for every leaf that flows through any rule.
    behind_rules = reach[_Trait.RULE]
    in_derivative = _all_features(derivative, backend)
    for feature in map(_outside_differences, in_derivative):
        if isinstance(feature, _Rounding) and feature.source is _Source.OTHER_OPAQUE:
            reach[feature] |= behind_rules
        elif feature not in reach and feature not in _TRAITS_OF_VALUES:
            reach[feature] = behind_rules

    # A function can hold a kink and still have a continuous derivative. A softmax does: it takes a
    # maximum, but only subtracts it, and so its derivative has no comparison.
    if in_derivative.isdisjoint(_MAY_JUMP):
        reach[_Trait.PIECEWISE] = 0

    constants = {u for program in (*primals, derivative) for u in _rounded_constants(program)}
    return [
        _dataflow({feature for feature, leaves in reach.items() if leaves >> leaf & 1}, constants)
        for leaf in range(count)
    ]


def _outside_differences(feature: _Feature) -> _Feature:
    """What a feature counts as when it lies in a program whose differences are not taken."""
    if isinstance(feature, _Rounding) and feature.source is _Source.OPAQUE:
        return _Rounding(_Source.OTHER_OPAQUE, feature.roundoff)
    return feature


def _dataflow(features: set[_Feature], constant_roundoffs: set[float]) -> Dataflow:
    """Sum up the features that one leaf flows through."""

    def roundoffs_in(*sources: _Source) -> set[float]:
        roundings = (feature for feature in features if isinstance(feature, _Rounding))
        return {FLOAT64} | {found.roundoff for found in roundings if found.source in sources}

    return Dataflow(
        working=max(roundoffs_in(_Source.DTYPE, _Source.HIDDEN)),
        constants=max(roundoffs_in(_Source.DTYPE) & (constant_roundoffs | {FLOAT64})),
        opaque=max(roundoffs_in(_Source.OPAQUE)),
        opaque_in_derivative=max(roundoffs_in(_Source.OPAQUE, _Source.OTHER_OPAQUE)),
        foreign=_Trait.FOREIGN in features,
        only_kernels=features.isdisjoint({_Trait.FOREIGN, _Trait.BITS}),
        rule=_Trait.RULE in features,
        stop=_Trait.STOP in features,
        solver=_Trait.SOLVER in features,
        starts_solver=_Trait.SOLVER in features and _Trait.SOLVER_PARAMETER not in features,
        sampler=_Trait.SAMPLER in features,
        quantised=_Trait.QUANTISED in features,
        stepped=not features.isdisjoint({_Trait.STEPPED, _Trait.FOREIGN}),
        threshold=not features.isdisjoint({_Trait.THRESHOLD, _Trait.FOREIGN}),
        piecewise=_Trait.PIECEWISE in features,
    )


def _all_features(program: Program, backend: str) -> set[_Feature]:
    """The features that any argument of a program flows through."""
    constants = len(program.consts)
    masks = [0] * constants + [1] * (len(program.jaxpr.invars) - constants)
    return set(_reach(program, masks, backend))


def _reach(program: Program, masks: list[int], backend: str) -> _Reach:
    """For each feature of a program, the leaves that flow through it."""
    reach: _Reach = defaultdict(int)

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        if (expanded := primitives.expansion(site.eqn, program.x64)) is not None:
            reach[_Trait.RULE] |= union(operands)  # Such a primitive has a hand-written derivative.
            return propagate(expanded, operands, transfer, site)
        if (branch := platform_branch(site.eqn, backend)) is not None:
            return propagate(branch, CondParts.of(site.eqn, operands).operands, transfer, site)
        # Only floats carry a derivative, except where a float is rebuilt from its bits.
        is_bit_cast = site.name == "bitcast_convert_type"
        pairs = zip(operands, site.eqn.invars, strict=True)
        leaves = union([mask for mask, var in pairs if is_bit_cast or is_float(var.aval)])
        if leaves:
            features: list[_Feature] = list(_roundings(site, operands, backend, program.x64))
            features += _traits(site)
            for feature in features:
                reach[feature] |= leaves
            if _Trait.SOLVER in features:
                parameters = WhileParts.of(site.eqn, operands).body_consts
                reach[_Trait.SOLVER_PARAMETER] |= union(parameters)
        return None

    propagate(program.jaxpr, masks, transfer)
    return dict(reach)


def _roundings(site: Site, masks: list[int], backend: str, x64: bool) -> Iterator[_Rounding]:
    """The roundings in one equation. `masks` says which leaves flow into each operand."""
    eqn = site.eqn
    pairs = zip(eqn.invars, masks, strict=True)
    operands = [atom for atom, mask in pairs if mask or not _is_scale(atom.aval)]
    own = roundoffs(var.aval for var in (*operands, *eqn.outvars))
    if primitives.is_opaque(eqn) and not in_kernel(site):
        own.add(primitives.lowered_roundoff(eqn, x64))
    yield from (_Rounding(_Source.DTYPE, u) for u in own)
    if _is_opaque_on_floats(eqn) or in_kernel(site):
        yield from (_Rounding(_Source.OPAQUE, u) for u in own)
    if (dtype := primitives.product_dtype(eqn, backend)) is not None:
        yield _Rounding(_Source.HIDDEN, roundoff(dtype))
    if site.name == "reduce_precision":
        yield _Rounding(_Source.HIDDEN, 2.0 ** -(eqn.params["mantissa_bits"] + 1))


def _traits(site: Site) -> Iterator[_Trait]:
    """The traits of one equation."""
    eqn = site.eqn
    is_opaque = _is_opaque_on_floats(eqn)
    if is_opaque and site.name not in WIDENED_KERNELS:  # We can see the equations inside those.
        if site.name == "bitcast_convert_type" or in_kernel(site):
            yield _Trait.BITS
        else:  # Code that we cannot see may have kinks.
            yield from (_Trait.FOREIGN, _Trait.PIECEWISE)
    if rule_kind(site) or is_opaque:
        yield _Trait.RULE
    if site.name == "stop_gradient":
        yield _Trait.STOP
    if primitives.is_solver(eqn):
        yield _Trait.SOLVER
    if primitives.is_sampler(site):
        yield _Trait.SAMPLER
    if primitives.is_quantiser(eqn):
        yield from (_Trait.QUANTISED, _Trait.STEPPED, _Trait.PIECEWISE)
    if site.name in primitives.STEPS:
        yield from (_Trait.STEPPED, _Trait.PIECEWISE)
    if site.name in ("lt", "le", "gt", "ge") and not any(map(_is_zero, eqn.invars)):
        yield _Trait.THRESHOLD
    if site.name in primitives.SELECTIONS:
        yield _Trait.PIECEWISE
    if primitives.is_discontinuous(eqn):
        yield _Trait.DISCONTINUOUS


def _is_zero(atom: Any) -> bool:
    return isinstance(atom, core.Literal) and not np.any(atom.val)


def _is_opaque_on_floats(eqn: core.JaxprEqn) -> bool:
    return primitives.is_opaque(eqn) and any(is_float(var.aval) for var in eqn.outvars)


def _is_scale(aval: Any) -> bool:
    """Whether a dtype holds only powers of two, by which a product is scaled without rounding."""
    return is_float(aval) and jnp.finfo(aval.dtype).nmant == 0


def keeps_rounded_constants(original: Program, retraced: Program) -> bool:
    """Whether a trace with wider inputs still holds constants that were rounded to a narrow dtype.

    Tracing `0.1 * x` again with a float64 `x` gives the float64 value of 0.1. A constant that the
    function had already computed in float32 stays as it was, and shows in both traces.
    """
    before, after = (
        {np.asarray(a.val, np.complex128).tobytes() for a in _inexact_literals(program)}
        for program in (original, retraced)
    )
    return bool(before & after) or max(_rounded_constants(retraced), default=0) > FLOAT64


def _inexact_literals(program: Program) -> Iterator[Any]:
    atoms = (atom for site in expanded_sites(program) for atom in site.eqn.invars)
    literals = (atom for atom in atoms if isinstance(atom, core.Literal))
    return (literal for literal in literals if is_float(literal.aval) and not _is_exact(literal))


def _rounded_constants(program: Program) -> set[float]:
    """The unit roundoffs of the constants that may have been rounded when they were traced."""
    found = roundoffs(var.aval for var in program.jaxpr.invars[: len(program.consts)])
    for site in expanded_sites(program):
        held = [*site.eqn.params.values(), hijax.body(site.eqn)]
        held.append(primitives.expansion(site.eqn, program.x64))
        inner = (value for value in held if is_jaxpr(value) and hasattr(value, "consts"))
        found |= roundoffs(var.aval for jaxpr in inner for var in opened(jaxpr).constvars)
    return found | roundoffs(literal.aval for literal in _inexact_literals(program))


def _is_exact(literal: Any) -> bool:
    """Whether a literal cannot have been rounded: a power of two, a small integer or not finite."""
    size = np.abs(np.asarray(literal.val).astype(np.complex128))
    whole = (size == np.floor(size)) & (size * roundoff(literal.aval.dtype) <= 1)
    return bool(np.all(whole | (np.frexp(size)[0] == 0.5) | ~np.isfinite(size)))


def narrowest_cast(fn: Flat, xs: Sequence[Any]) -> float:
    """The unit roundoff of the narrowest dtype inside a function that cannot be traced.

    Even if the function needs concrete values, its backward pass can usually be traced, and that
    repeats the function's casts in reverse. Otherwise the answer is the roundoff of float64.
    """

    @marking_own_bugs()
    def function(*xs: Any) -> Sequence[Any]:
        return fn(*xs)

    # The function may have no reverse mode, or its backward pass may need concrete values too.
    with Attempt("trace the backward pass") as attempt, interruptible():
        ys, pull = jax.block_until_ready(jax.vjp(function, *xs))
        backward = jax.make_jaxpr(pull)(ys)
    if attempt.error is not None:
        return FLOAT64
    return narrowest(var.aval for site in sites(backward) for var in site.eqn.outvars)
