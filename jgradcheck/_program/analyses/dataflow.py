"""What lies between each input leaf and the outputs, as far as it bears on the tolerance."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jgradcheck._numerics.dataflow import FLOAT64, Dataflow
from jgradcheck._program.core import primitives
from jgradcheck._program.core.control_flow import CondParts, platform_branch
from jgradcheck._program.core.dtypes import narrowest, roundoff, roundoffs
from jgradcheck._program.core.features import expanded_sites
from jgradcheck._program.core.rules import rule_kind
from jgradcheck._program.core.trace import Flat, Program
from jgradcheck._program.core.walk import (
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


def dataflows(
    primals: Sequence[Program], derivative: Program, count: int, backend: str
) -> list[Dataflow]:
    """The path of each of `count` leaves through a function, its surrogate and its derivative."""
    # Metrics that `has_aux` leaves out, or the target behind a declared stop, have no bearing.
    primals, derivative = [program.pruned for program in primals], derivative.pruned
    reach: dict[Any, int] = defaultdict(int)
    for program in primals:
        for feature, mask in _reach(program, program.masks_of(range(count)), backend).items():
            differenced = program is primals[-1] or feature[0] != "island"
            reach[feature if differenced else ("backward island", feature[1])] |= mask
    # What only the derivative has came from a custom rule, so it bears on the leaves behind one.
    everything = [0] * len(derivative.consts)
    everything += [1] * (len(derivative.jaxpr.invars) - len(everything))
    in_derivative = _reach(derivative, everything, backend)
    for feature in in_derivative:
        if isinstance(feature, tuple) and feature[0] == "island":
            reach["backward island", feature[1]] |= reach["rule"]
        elif feature not in reach and feature not in ("stepped", "quantised", "stop"):
            reach[feature] = reach["rule"]
    # A derivative without a branch is continuous, as where a maximum is only subtracted.
    if in_derivative.keys().isdisjoint({"branch", "foreign", "bits"}):
        reach["piecewise"] = 0
    rounded = {u for program in (*primals, derivative) for u in _rounded_constants(program)}
    return [_path({f for f, mask in reach.items() if mask >> i & 1}, rounded) for i in range(count)]


def _path(features: set[Any], rounded: set[float]) -> Dataflow:
    def found(*kinds: str) -> set[float]:
        return {FLOAT64} | {f[1] for f in features if isinstance(f, tuple) and f[0] in kinds}

    flags = ("foreign", "rule", "stop", "solver", "sampler", "quantised", "stepped", "piecewise")
    return Dataflow(
        working=max(found("dtype", "product")),
        constants=max(found("dtype") & (rounded | {FLOAT64})),
        opaque=max(found("island")),
        opaque_in_derivative=max(found("island", "backward island")),
        only_kernels=not features & {"foreign", "bits"},
        **{flag: flag in features for flag in flags},
    )


def _reach(program: Program, masks: list[int], backend: str) -> dict[Any, int]:
    """For each feature of a program, the leaves that meet it."""
    reach: dict[Any, int] = defaultdict(int)

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        if (expanded := primitives.expansion(site.eqn, program.x64)) is not None:
            reach["rule"] |= union(operands)  # Its derivative is written by hand.
            return propagate(expanded, operands, transfer, site)
        if (branch := platform_branch(site.eqn, backend)) is not None:
            return propagate(branch, CondParts.of(site.eqn, operands).operands, transfer, site)
        pairs = zip(operands, site.eqn.invars, strict=True)
        bits = site.name == "bitcast_convert_type"
        mask = union([mask for mask, var in pairs if bits or is_float(var.aval)])
        if mask:
            for feature in _features(site, operands, backend, program.x64):
                reach[feature] |= mask
        return None

    propagate(program.jaxpr, masks, transfer)
    return dict(reach)


def _features(site: Site, masks: list[int], backend: str, x64: bool) -> Iterator[Any]:
    eqn = site.eqn
    pairs = zip(eqn.invars, masks, strict=True)
    operands = [atom for atom, mask in pairs if mask or not _is_scale(atom.aval)]
    own = roundoffs(var.aval for var in (*operands, *eqn.outvars))
    if primitives.is_opaque(eqn) and not in_kernel(site):
        own.add(primitives.lowered_roundoff(eqn, x64))
    yield from (("dtype", u) for u in own)
    if (dtype := primitives.product_dtype(eqn, backend)) is not None:
        yield "product", roundoff(dtype)
    if site.name == "reduce_precision":
        yield "product", 2.0 ** -(eqn.params["mantissa_bits"] + 1)
    island = primitives.is_opaque(eqn) and any(is_float(var.aval) for var in eqn.outvars)
    if island or in_kernel(site):
        yield from (("island", u) for u in own)
    if island and site.name != "pallas_call":
        bits = site.name == "bitcast_convert_type" or in_kernel(site)
        yield from ("bits",) if bits else ("foreign", "piecewise")
    if rule_kind(site) or island:
        yield "rule"
    if site.name == "stop_gradient":
        yield "stop"
    if primitives.is_solver(eqn):
        yield "solver"
    if primitives.is_sampler(site):
        yield "sampler"
    if primitives.is_quantiser(eqn):
        yield from ("quantised", "stepped", "piecewise")
    if site.name in primitives.STEPS:
        yield from ("stepped", "piecewise")
    if site.name in primitives.SELECTIONS:
        yield "piecewise"
    if primitives.is_discontinuous(eqn):
        yield "branch"


def _is_scale(aval: Any) -> bool:
    """Whether a dtype holds only powers of two, by which a product is scaled without rounding."""
    return is_float(aval) and jnp.finfo(aval.dtype).nmant == 0


def keeps_rounded_constants(original: Program, retraced: Program) -> bool:
    """Whether a trace with wider inputs still holds constants that were rounded beforehand."""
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
    """The roundoffs of the constants that may have been rounded when they were traced."""
    found = roundoffs(var.aval for var in program.jaxpr.invars[: len(program.consts)])
    for site in expanded_sites(program):
        held = [*site.eqn.params.values(), primitives.expansion(site.eqn, program.x64)]
        inner = (value for value in held if is_jaxpr(value) and hasattr(value, "consts"))
        found |= roundoffs(var.aval for jaxpr in inner for var in opened(jaxpr).constvars)
    return found | roundoffs(literal.aval for literal in _inexact_literals(program))


def _is_exact(literal: Any) -> bool:
    """Whether a literal is a power of two, a small integer or infinite: as it was written."""
    size = np.abs(np.asarray(literal.val).astype(np.complex128))
    whole = (size == np.floor(size)) & (size * roundoff(literal.aval.dtype) <= 1)
    return bool(np.all(whole | (np.frexp(size)[0] == 0.5) | ~np.isfinite(size)))


def narrowest_cast(fn: Flat, xs: Sequence[Any]) -> float:
    """The roundoff inside a function that cannot be traced, as its backward pass shows it."""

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
