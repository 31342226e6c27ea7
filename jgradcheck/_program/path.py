"""What lies between each input leaf and the outputs, as far as it bears on the tolerance."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jgradcheck._numerics.path import FLOAT64, Path
from jgradcheck._program import primitives
from jgradcheck._program.known import ISLANDS
from jgradcheck._program.trace import Flat, Program
from jgradcheck._program.walk import (
    CUSTOM_RULES,
    Site,
    in_kernel,
    is_float,
    is_jaxpr,
    is_ref,
    opened,
    propagate,
    sites,
    union,
)
from jgradcheck._runtime.scope import interruptible

_BATCHED_BY_JAX = ISLANDS - primitives.CALLBACKS


@cache
def roundoff(dtype: Any) -> float:
    """The largest relative error of rounding to `dtype`."""
    return float(jnp.finfo(dtype).eps) / 2


def narrowest(avals: Iterable[Any]) -> float:
    """The largest roundoff among some arrays or abstract values."""
    return max(_roundoffs(avals), default=FLOAT64)


def paths(primals: Sequence[Program], derivative: Program, count: int, backend: str) -> list[Path]:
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


def _path(features: set[Any], rounded: set[float]) -> Path:
    def found(*kinds: str) -> set[float]:
        return {FLOAT64} | {f[1] for f in features if isinstance(f, tuple) and f[0] in kinds}

    flags = ("foreign", "rule", "stop", "solver", "sampler", "quantised", "stepped", "piecewise")
    return Path(
        working=max(found("dtype", "product")),
        constants=max(found("dtype") & (rounded | {FLOAT64})),
        islands=max(found("island")),
        backward_islands=max(found("island", "backward island")),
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
        if (branch := primitives.platform_branch(site.eqn, backend)) is not None:
            return propagate(branch, operands[1:], transfer, site)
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
    own = _roundoffs(var.aval for var in (*operands, *eqn.outvars))
    if primitives.is_island(eqn) and not in_kernel(site):
        own.add(primitives.lowered_roundoff(eqn, x64))
    yield from (("dtype", u) for u in own)
    if (dtype := primitives.product_dtype(eqn, backend)) is not None:
        yield "product", roundoff(dtype)
    if site.name == "reduce_precision":
        yield "product", 2.0 ** -(eqn.params["mantissa_bits"] + 1)
    island = primitives.is_island(eqn) and any(is_float(var.aval) for var in eqn.outvars)
    if island or in_kernel(site):
        yield from (("island", u) for u in own)
    if island and site.name != "pallas_call":
        bits = site.name == "bitcast_convert_type" or in_kernel(site)
        yield from ("bits",) if bits else ("foreign", "piecewise")
    if site.name in CUSTOM_RULES or island:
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


def _roundoffs(avals: Iterable[Any]) -> set[float]:
    return {roundoff(aval.dtype) for aval in avals if is_float(aval)}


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
    found = _roundoffs(var.aval for var in program.jaxpr.invars[: len(program.consts)])
    for site in expanded_sites(program):
        held = [*site.eqn.params.values(), primitives.expansion(site.eqn, program.x64)]
        inner = (value for value in held if is_jaxpr(value) and hasattr(value, "consts"))
        found |= _roundoffs(var.aval for jaxpr in inner for var in opened(jaxpr).constvars)
    return found | _roundoffs(literal.aval for literal in _inexact_literals(program))


def _is_exact(literal: Any) -> bool:
    """Whether a literal is a power of two, a small integer or infinite: as it was written."""
    size = np.abs(np.asarray(literal.val).astype(np.complex128))
    whole = (size == np.floor(size)) & (size * roundoff(literal.aval.dtype) <= 1)
    return bool(np.all(whole | (np.frexp(size)[0] == 0.5) | ~np.isfinite(size)))


def narrowest_cast(fn: Flat, xs: Sequence[Any]) -> float:
    """The roundoff inside a function that cannot be traced, as its backward pass shows it."""
    try:
        with interruptible():
            ys, pull = jax.block_until_ready(jax.vjp(fn, *xs))
        backward = jax.make_jaxpr(pull)(ys)
    except Exception:  # There is no reverse mode, or it needs concrete values too.
        return FLOAT64
    return narrowest(var.aval for site in sites(backward) for var in site.eqn.outvars)


def is_batchable(program: Program) -> bool:
    """Whether vmap leaves a program as it is.

    Under vmap a `cond` runs both its branches, and so calls back where it must not. An
    opaque primitive's batching rule is other code, which the user may never have run. And JAX 0.10
    can write a batch into a `Ref` along the wrong axis.
    """

    def is_unsafe(site: Site) -> bool:
        has_ref = any(is_ref(var.aval) for var in site.eqn.invars)
        is_closed = primitives.expansion(site.eqn, program.x64) is None
        changes = primitives.is_island(site.eqn) and is_closed and site.name not in _BATCHED_BY_JAX
        return (changes or has_ref) and not in_kernel(site)

    return not any(map(is_unsafe, expanded_sites(program)))


def has_short_range(program: Program) -> bool:
    """Whether it computes in float16 or 8 bits, where ordinary numbers overflow and underflow."""
    avals: Iterator[Any] = (
        var.aval
        for site in expanded_sites(program)
        for var in (*site.eqn.invars, *site.eqn.outvars)
    )
    return any(is_float(a) and jnp.finfo(a.dtype).nexp < jnp.finfo(np.float32).nexp for a in avals)


def has_loop(program: Program) -> bool:
    return any(site.name == "while" for site in expanded_sites(program))


def has_solver(program: Program) -> bool:
    return any(primitives.is_solver(site.eqn) for site in expanded_sites(program))


def expanded_sites(program: Program) -> Iterator[Site]:
    """Every equation that runs, those behind libraries' own primitives included."""
    pending = [program.jaxpr]
    while pending:
        for site in sites(pending.pop()):
            if (expanded := primitives.expansion(site.eqn, program.x64)) is not None:
                pending.append(expanded)
            yield site


def footprint(program: Program) -> tuple[int, int]:
    """Roughly: the entries that one run must hold at once, and the entries that it computes."""
    held = sum(_size(var.aval) for var in program.jaxpr.invars[len(program.consts) :])
    largest = computed = 0
    for site in sites(program.jaxpr):
        size = sum(_size(var.aval) for var in site.eqn.outvars)
        largest = max(largest, size)
        computed += size * int(np.prod([up.eqn.params.get("length", 1) for up in site.ancestors()]))
    return held + 2 * largest, computed


def _size(aval: Any) -> int:
    return int(getattr(aval, "size", 0))
