"""Find the parts of a program that can be checked alone, to see which makes a gradient wrong.

These *suspects* are the custom rules, and the composite operations such as `eigh` whose built-in
derivative is more than elementary calculus.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jgradcheck._program.analyses.authors import authors
from jgradcheck._program.core import hijax, primitives, source
from jgradcheck._program.core.control_flow import CONTROL_FLOW
from jgradcheck._program.core.isolate import isolated
from jgradcheck._program.core.rules import closed_over_count, has_forward_mode, rule_kind
from jgradcheck._program.core.sharding import placed_as
from jgradcheck._program.core.source import Line
from jgradcheck._program.core.trace import Flat, Program
from jgradcheck._program.core.walk import (
    Site,
    bodies,
    follow,
    in_kernel,
    is_call,
    is_float,
    is_ref,
    opened,
    propagate,
    sites,
    union,
)
from jgradcheck._program.core.written import Written, held_operands, written_at
from jgradcheck._program.interpreters.tap import watcher

# A rule in a loop may run thousands of times. To bound the cost, we check only this many calls.
_MAX_CALLS_CHECKED = 32


@dataclass(frozen=True)
class Suspect:
    """One call of a custom rule or a composite operation in a program.

    Attributes:
        masks: For each operand, the leaves whose derivative flows into it.
        live: The positions of the results that the program's derivative depends on. The derivatives
            of the other results are never used, so a rule need not get them right.
    """

    site: Site
    masks: tuple[int, ...]
    live: tuple[int, ...]

    @property
    def kind(self) -> str | None:
        """Such as `"custom_vjp"` or `"primitive"`. None if its derivative is built in."""
        return self.written.kind if self.written else rule_kind(self.site)

    @cached_property
    def written(self) -> Written | None:
        return written_at(self.site)

    @property
    def has_forward_mode(self) -> bool:
        return has_forward_mode(self.site.eqn)

    @property
    def is_custom(self) -> bool:
        """Whether it is a custom rule, or a hijax primitive that is not JAX's own."""
        is_hijax = hijax.hijax_object(self.site.eqn) is not None
        return bool(self.kind) or (is_hijax and not self.definition.in_jax)

    @cached_property
    def definition(self) -> Line:
        """Where its function is defined."""
        if self.written:
            return self.written.function
        if self.kind:
            return authors(self.site).function
        if is_call(self.site.eqn):
            return source.definition(self.site)
        if (written := hijax.hijax_object(self.site.eqn)) is not None:
            return replace(source.defined_at(written.expand), name=type(written).__name__)
        return Line(self.site.name, "<unknown>", 0)

    @property
    def derivative(self) -> Line | None:
        """The backward or JVP function of a custom rule, unless it is JAX's own."""
        return authors(self.site).derivative if self.kind and not self.written else None

    @property
    def derivative_role(self) -> str:
        """What a report calls that function: "backward" or "JVP"."""
        instance = hijax.original(hijax.hijax_object(self.site.eqn))
        has_backward_method = hijax.written_methods(instance, hijax.BACKWARD_METHODS)
        return "backward" if self.kind == "custom_vjp" or has_backward_method else "JVP"

    @property
    def call(self) -> Line | None:
        """The user's line that calls it."""
        return source.user_line(self.site)

    @property
    def irreplaceable(self) -> bool:
        """Whether plain autodiff cannot go through its function, so that it cannot be taken out."""
        return primitives.is_irreplaceable(self.site)

    @property
    def inner(self) -> list[Site]:
        """The equations of its function."""
        return [site for body in bodies(self.site.eqn) for site in sites(body)]

    @property
    def quantises(self) -> bool:
        """Whether it rounds or takes a sign, as a straight-through estimator does."""
        return any(primitives.is_quantiser(site.eqn) or site.name == "sign" for site in self.inner)

    @property
    def is_identity(self) -> bool:
        """Whether its function computes nothing, as in a gradient reversal or a clip."""
        return all(
            site.name in ("copy", "convert_element_type") or is_call(site.eqn)
            for site in self.inner
        )

    @property
    def samples(self) -> bool:
        """Whether its function draws random numbers."""
        return any(site.name in ("random_bits", "random_gamma") for site in self.inner)

    @property
    def elementwise(self) -> bool:
        """Whether it has one live result, whose entries are computed independently."""
        simple = all(
            site.name in primitives.ELEMENTWISE or is_call(site.eqn) for site in self.inner
        )
        return simple and len(self.live) == 1

    def contains(self, other: "Suspect") -> bool:
        return self.site in other.site.ancestors()

    @property
    def moving(self) -> list[int]:
        """The positions of the operands that are differentiated."""
        eqn = self.site.eqn
        first = closed_over_count(eqn)
        floats = (i for i, v in enumerate(eqn.invars) if is_float(v.aval) and not is_ref(v.aval))
        if self.written and (held := held_operands(self.site.name, eqn.params)):
            # Its solves run in the backward pass even if only the matrix is differentiated.
            return [i for i in floats if i >= held]
        return [i for i in floats if i >= first and self.masks[i]]

    @property
    def names(self) -> list[str]:
        """The names of the `moving` operands."""
        eqn = self.site.eqn
        known = opened(bodies(eqn)[0]).debug_info.arg_names if is_call(eqn) else None
        first = closed_over_count(eqn)
        return [(known and known[i]) or f"args[{i - first}]" for i in self.moving]

    def output_names(self) -> list[str]:
        return [f"output[{i}]" for i in self.live] if len(self.site.eqn.outvars) > 1 else ["output"]

    def alone(self, operands: Sequence[Any]) -> Flat:
        """The call as a function of its `moving` operands, with the others as given."""
        return isolated(self.site, operands, self.moving, self.live)

    def derivative_sites(self) -> list[Site]:
        """The equations of its own derivative."""

        def derivative(*operands: Any) -> Any:
            results, pull = jax.vjp(self.alone(operands), *(operands[i] for i in self.moving))
            return pull(results)

        avals = (var.aval for var in self.site.eqn.invars)
        return list(
            sites(jax.make_jaxpr(derivative)(*(getattr(a, "inner_aval", a) for a in avals)))
        )


def reached(
    program: Program, leaves: Sequence[int], wanted: Callable[[Site], bool]
) -> list[Suspect]:
    """The `wanted` equations that the derivatives of `leaves` pass through, outermost first."""
    found: dict[Site, tuple[int, ...]] = {}
    count = max(leaves, default=-1) + 1
    # The lowest `count` bits stand for the leaves. Each result of a suspect gets a higher bit, so
    # the masks of the outputs show which of those results are live.
    marks: dict[tuple[Site, int], int] = {}

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        masks = [m * is_float(v.aval) for m, v in zip(operands, site.eqn.invars, strict=True)]
        if site.name == "stop_gradient" or not any(masks):
            return [0] * len(site.eqn.outvars)
        if not wanted(site):
            return None
        found[site] = tuple(mask & ((1 << count) - 1) for mask in masks)
        results = enumerate(follow(site, masks, transfer))
        return [m | marks.setdefault((site, i), 1 << (count + len(marks))) for i, m in results]

    arriving = union(propagate(program.jaxpr, program.masks_of(leaves), transfer))

    def live(site: Site) -> tuple[int, ...]:
        floats = (i for i, var in enumerate(site.eqn.outvars) if is_float(var.aval))
        return tuple(i for i in floats if marks[site, i] & arriving)

    return [Suspect(site, masks, live(site)) for site, masks in found.items() if live(site)]


def rules_of(program: Program, *, of_every_kind: bool = False) -> list[Suspect]:
    """The custom rules that the derivatives of a program's arguments pass through.

    With `of_every_kind`, that includes those of `written.py`.
    """

    def is_wanted(site: Site) -> bool:
        return is_rule(site) or (of_every_kind and _is_written_rule(site))

    return reached(program, range(len(program.jaxpr.invars) - len(program.consts)), is_wanted)


def is_rule(site: Site) -> bool:
    """Whether an equation is a custom rule that can be checked alone. One in a kernel cannot."""
    return rule_kind(site) is not None and not in_kernel(site)


def _is_written_rule(site: Site) -> bool:
    """A library's primitive inside a custom rule is left to the check of that rule.

    It may be right only as that rule uses it, as the buffers in Equinox's loops are.
    """
    written = written_at(site) if _can_stand_alone(site) else None
    if written is None:
        return False
    return not (written.function.installed and any(map(rule_kind, site.ancestors())))


def is_composite(site: Site) -> bool:
    """Whether an equation has a built-in derivative that is more than elementary calculus."""
    if not _can_stand_alone(site) or any(rule_kind(up) for up in site.ancestors()):
        return False
    if site.name == "jit" and source.definition(site).in_jax:
        return any(_is_intricate(inner) for inner in sites(bodies(site.eqn)[0]))
    # An equation with bodies, such as a linear solve, has operands that depend on each other: a
    # matrix and its factors. So only the function around it can be checked alone.
    return _is_intricate(site) and not bodies(site.eqn)


def _is_intricate(site: Site) -> bool:
    """Whether an equation has float results, and a primitive that `jax.lax` does not export."""
    if is_call(site.eqn) or site.name in CONTROL_FLOW | {"stop_gradient", "add_any"}:
        return False
    elementary = getattr(jax.lax, site.name.replace("-", "_") + "_p", None) is site.eqn.primitive
    return not elementary and any(is_float(var.aval) for var in site.eqn.outvars)


def _can_stand_alone(site: Site) -> bool:
    return not in_kernel(site) and not any(is_ref(var.aval) for var in site.eqn.invars)


def operand_watcher(
    program: Program, suspects: Sequence[Suspect]
) -> Callable[[Sequence[Any]], dict[Suspect, list[list[Any]]]]:
    """A function that runs the program in its own dtypes, and records the suspects' operands.

    It takes the program's arguments. For each suspect, it returns the operands of some of its
    calls.
    """
    watched = {suspect.site for suspect in suspects}

    def probe(site: Site, operands: Sequence[Any], results: Sequence[Any]) -> Any:
        if site not in watched:
            return None
        return recordable(site, operands)

    watch = watcher(program, probe)

    def operands(args: Sequence[Any]) -> dict[Suspect, list[list[Any]]]:
        seen = watch(*args) if suspects else {}
        calls = {suspect: spread(seen.get(suspect.site, [])) for suspect in suspects}
        placed = [*args, *program.consts]
        return {
            s: [restored(s.site.eqn.invars, call, placed) for call in calls[s]] for s in suspects
        }

    return operands


def recordable(site: Site, operands: Sequence[Any]) -> list[Any]:
    """An equation's operands as ordinary arrays: the contents of a `Ref`, and the bits of a key."""
    pairs = zip(site.eqn.invars, operands, strict=True)
    values = (x[...] if is_ref(var.aval) else x for var, x in pairs)
    return [jax.random.key_data(x) if is_key(x.dtype) else x for x in values]


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def spread(calls: list[Any]) -> list[Any]:
    """An evenly spaced selection of `calls`, which includes the first and the last."""
    picks = np.linspace(0, len(calls) - 1, min(len(calls), _MAX_CALLS_CHECKED)).round()
    return [calls[int(i)] for i in picks]


def restored(atoms: Sequence[Any], call: Sequence[Any], placed: Sequence[Any]) -> list[Any]:
    """Turn the values that were recorded for `atoms` back into device arrays and keys.

    A value that belongs on a mesh is put on the mesh of one of the `placed` arrays.
    """

    def restore(value: Any, aval: Any) -> Any:
        if not is_key(aval.dtype):
            return placed_as(np.asarray(value), aval, placed)
        impls: list[Any] = []
        jax.eval_shape(lambda key: impls.append(jax.random.key_impl(key)), aval)
        return jax.random.wrap_key_data(jax.device_put(np.asarray(value)), impl=impls[0])

    return [restore(value, var.aval) for value, var in zip(call, atoms, strict=True)]


def by_definition(suspects: Sequence[Suspect]) -> list[list[Suspect]]:
    """The calls of each rule."""
    definitions = dict.fromkeys(suspect.definition for suspect in suspects)
    return [[s for s in suspects if s.definition == definition] for definition in definitions]


def outermost(suspects: Sequence[Suspect]) -> list[Suspect]:
    """Those that lie inside no other. A rule overrides the rules that its function calls."""
    sites = {suspect.site for suspect in suspects}
    return [s for s in suspects if sites.isdisjoint(s.site.ancestors())]
