"""Read the backward pass that JAX builds for a function, without running it.

We find its equations, the values that the forward pass saves for it, and which leaves it reaches.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jgradcheck._program.core.control_flow import CONTROL_FLOW, bodies_with_operands
from jgradcheck._program.core.rules import rule_kind
from jgradcheck._program.core.source import Line, user_line
from jgradcheck._program.core.trace import Flat, Program
from jgradcheck._program.core.walk import (
    Site,
    bodies,
    is_call,
    is_float,
    opened,
    propagate,
    union,
)

_CHECKPOINTS = {"checkpoint", "remat2"}
# These only mark a value that a checkpoint policy saves; the work was done before them.
_MARKERS = {"name", "reduce_precision"}
# These map floats to floats, but JAX knows their derivative to be zero.
_STAIRCASES = {"ceil", "floor", "round", "sign"}


@dataclass(eq=False)
class TracedArray:
    """An array in a program.

    Attributes:
        origin: The primitive that computes it, or else "argument", "constant" or "literal".
        line: The user's line that computes it, if there is one.
        text: Its value as text, if it is a literal.
    """

    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    origin: str
    line: Line | None = None
    text: str = ""


class Equation(NamedTuple):
    """One equation of a backward pass.

    Attributes:
        depth: How many loops and branches are around it. Each of those is listed before its body.
        recomputed: Whether it repeats work of the forward pass, because of a `jax.checkpoint`.
    """

    primitive: str
    inputs: list[TracedArray]
    outputs: list[TracedArray]
    line: Line | None
    depth: int
    recomputed: bool


class Flow(NamedTuple):
    """How the outputs depend on one leaf.

    Attributes:
        used: Whether the value of some output depends on the leaf.
        reached: Whether a cotangent reaches the leaf in the backward pass.
        stops: The lines of the `stop_gradient` calls that keep cotangents from it. This is empty
            unless they are the only reason that it is not reached.
    """

    used: bool
    reached: bool
    stops: list[Line | None]


class Backward(NamedTuple):
    """A backward pass. It maps `saved` and `cotangents` to `gradients`, one for each leaf."""

    leaves: list[TracedArray]
    saved: list[TracedArray]
    cotangents: list[TracedArray]
    equations: list[Equation]
    gradients: list[TracedArray]
    flows: list[Flow]


def read_backward(fn: Flat, args: Sequence[Any]) -> Backward:
    """Trace `fn` and its VJP at `args`. Nothing is run."""
    forward, backward, outputs = _halves(fn, args)
    leaves = [_value(var.aval, "argument") for var in forward.jaxpr.invars[-len(args) :]]
    constants = [_value(var.aval, "constant") for var in forward.jaxpr.invars[: -len(args)]]
    handed = _inline(forward.jaxpr, constants + leaves, [])
    cotangents = [_value(var.aval, "argument") for var in backward.jaxpr.invars[-outputs:]]
    listed: list[_Listed] = []
    gradients = _inline(backward.jaxpr, handed + cotangents, listed)

    carries: dict[Site, int] = {}  # Nonzero for each equation that depends on a cotangent.

    def note(site: Site, operands: list[int]) -> None:
        carries[site] = union(operands)

    reached = propagate(backward.jaxpr, [0] * len(handed) + [1] * outputs, note)
    equations = [
        Equation(site.name, reads, writes, user_line(site), depth, _recomputed(site, carries))
        for site, reads, writes, depth in listed
    ]
    saved = [value for value in dict.fromkeys(handed) if value.origin != "literal"]
    flows = _flows(Program.trace(fn, args), reached)
    return Backward(leaves, saved, cotangents, equations, gradients, flows)


def _halves(fn: Flat, args: Sequence[Any]) -> tuple[Program, Program, int]:
    """Trace the two halves of a VJP.

    Returns the program that computes the saved values, the program that computes the gradients from
    those and the cotangents, and the number of outputs of `fn`.
    """
    found = []

    def forward(*xs: Any) -> list[Any]:
        ys, pullback = jax.vjp(fn, *xs)
        residuals, tree = jax.tree.flatten(pullback)

        def backward(*inputs: Any) -> Sequence[Any]:
            saved, cotangents = inputs[: len(residuals)], inputs[len(residuals) :]
            return jax.tree.unflatten(tree, saved)(list(cotangents))

        # We trace it inside `forward`, because a custom rule may close over values of this trace.
        program = Program.trace(backward, [*residuals, *ys])
        found.append((program, len(ys)))
        return [*program.consts, *residuals]

    return Program.trace(forward, args), *found[0]


def _recomputed(site: Site, carries: dict[Site, int]) -> bool:
    return not carries[site] and any(outer.name in _CHECKPOINTS for outer in site.ancestors())


def _value(aval: Any, origin: str, line: Line | None = None, text: str = "") -> TracedArray:
    if not hasattr(aval, "dtype"):  # An effect's token.
        return TracedArray((), "token", 0, origin, line, text)
    size = math.prod(aval.shape) * aval.dtype.itemsize
    return TracedArray(tuple(aval.shape), str(aval.dtype), size, origin, line, text)


_Listed = tuple[Site, list[TracedArray], list[TracedArray], int]


def _inline(
    jaxpr: Any,
    operands: Sequence[TracedArray],
    listed: list[_Listed],
    parent: Site | None = None,
    depth: int = 0,
) -> list[TracedArray]:
    """Append a jaxpr's equations to `listed`, with calls inlined, and return its results."""
    jaxpr = opened(jaxpr)
    known = {var: _value(var.aval, "constant") for var in jaxpr.constvars}
    known.update(zip(jaxpr.invars, operands, strict=True))

    def read(atom: Any) -> TracedArray:
        if isinstance(atom, core.Literal):
            return _value(atom.aval, "literal", text=str(np.asarray(atom.val)))
        return known[atom]

    for eqn in jaxpr.eqns:
        site, reads = Site(eqn, parent), [read(atom) for atom in eqn.invars]
        # A `shard_map` is not inlined, because its body sees shards and not the caller's arrays.
        if is_call(eqn) and site.name != "shard_map":
            writes = _inline(bodies(eqn)[0], reads, listed, site, depth)
        else:
            line = user_line(site)
            writes = [_value(var.aval, site.name, line) for var in eqn.outvars]
            listed.append((site, reads, writes, depth))
            if site.name in _MARKERS:
                _credit(writes[0], reads[0])
            for body, inputs in _nested(site, reads):
                results = _inline(body, inputs, listed, site, depth + 1)
                if site.name in {"scan", "shard_map"}:
                    for write, result in zip(writes, results, strict=True):
                        if result not in inputs:
                            _credit(write, result)
        known.update(zip(eqn.outvars, writes, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _credit(value: TracedArray, source: TracedArray) -> None:
    """Attribute `value` to the primitive that computed `source`, if one did."""
    if source.line:
        value.origin, value.line = source.origin, source.line


def _nested(site: Site, operands: list[TracedArray]) -> list[tuple[Any, list[TracedArray]]]:
    """The bodies of a loop, branch or shard_map, with the operands that their inputs stand for."""
    if site.name in CONTROL_FLOW:
        return bodies_with_operands(site.eqn, operands)
    return [(bodies(site.eqn)[0], operands)] if site.name == "shard_map" else []


def _flows(program: Program, reached: Sequence[int]) -> list[Flow]:
    count = len(reached)
    masks = program.masks_of(range(count))
    used = union(propagate(program.jaxpr, masks, lambda site, operands: None))
    direct, stops = _differentiable_dependencies(program, masks, count)
    flows = []
    for leaf, mask in enumerate(reached):
        bit = 1 << leaf
        first = [] if mask or direct & bit else [stop for stop in stops if stop.reads & bit]
        # Not every stop matters: a softmax has a harmless one of its own. So we prefer the stops
        # whose result reaches the outputs directly, since removing one lets a gradient through.
        blocking = [stop for stop in first if stop.bit & direct] or first
        lines = list(dict.fromkeys(user_line(stop.site) for stop in blocking))
        flows.append(Flow(bool(used & bit), bool(mask), lines))
    return flows


class _Stop(NamedTuple):
    """A `stop_gradient`, with the bit that stands for its result and the mask of its operand."""

    site: Site
    bit: int
    reads: int


def _differentiable_dependencies(
    program: Program, masks: list[int], count: int
) -> tuple[int, list[_Stop]]:
    """The mask of what the outputs depend on differentiably, and the stops that they depend on.

    The bits of a stop's operand do not pass through it. Its result gets a new bit of its own
    instead, above the `count` bits of the leaves.
    """
    fresh = (1 << position for position in itertools.count(count))
    bits: defaultdict[Site, int] = defaultdict(lambda: next(fresh))
    reads: dict[Site, int] = {}

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        if site.name == "stop_gradient":
            reads[site] = operands[0]
            return [bits[site]]
        if bodies(site.eqn) and not rule_kind(site):
            return None
        mask = 0 if site.name in _STAIRCASES else union(operands)
        return [mask if is_float(var.aval) else 0 for var in site.eqn.outvars]

    direct = live = union(propagate(program.jaxpr, masks, transfer))
    stops = [_Stop(site, bit, reads[site]) for site, bit in bits.items()]
    settled = 0
    # Work backwards from the outputs through the stops. One pass is enough, unless a loop feeds a
    # stop from another that comes later in the program.
    while live != settled:
        settled = live
        for stop in reversed(stops):
            live |= stop.reads if stop.bit & live else 0
    return direct, [stop for stop in stops if stop.bit & live]
