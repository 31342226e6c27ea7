"""The base interpreter: run a program equation by equation, safely at perturbed points.

Subclasses change the dtypes or record the values. We never differentiate an interpreted run. To
evaluate a derivative we trace it first and interpret that trace, in which the custom rules have
already been applied. So a custom rule is a plain call here.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jgradcheck._program.core import primitives
from jgradcheck._program.core.control_flow import WhileParts
from jgradcheck._program.core.isolate import run_equation, with_constants_as_inputs
from jgradcheck._program.core.trace import with_refs
from jgradcheck._program.core.walk import (
    Site,
    bodies,
    dtype_of,
    is_call,
    is_float,
    is_jaxpr,
    is_ref,
    manual_axes,
    opened,
)
from jgradcheck._program.interpreters import callbacks
from jgradcheck._runtime.errors import marking_own_bugs


class Interpreter:
    """Evaluates a jaxpr in its own dtypes, and gives NaN where a point is outside the domain.

    A finite-difference step can leave the function's domain. A callback may then raise or hang, and
    a solver's loop may never converge. Their results become NaN instead.

    Attributes:
        x64: Whether the program was traced with 64-bit types enabled.
        trip_limit: The trips after which a solver's loop is stopped. None for no limit.
        every_loop: Whether that limit also holds for loops that only count integers.
        blank: The value that the floats of a failed callback or a stopped loop get.
    """

    every_loop = False
    blank = np.nan

    def __init__(self, x64: bool, trip_limit: int | None = None) -> None:
        self.x64 = x64
        self.trip_limit = trip_limit

    def __call__(self, jaxpr: core.Jaxpr, inputs: Sequence[Any]) -> list[Any]:
        with marking_own_bugs():
            return self.run(jaxpr, with_refs(jaxpr, [self.cast(x) for x in inputs]), None)

    def dtype(self, dtype: Any) -> Any:
        """The dtype that stands in for a floating-point `dtype`."""
        return dtype

    def cast(self, value: Any) -> Any:
        return _convert(value, self.dtype(value.dtype)) if is_float(value) else value

    def run(self, jaxpr: Any, inputs: Sequence[Any], parent: Site | None) -> list[Any]:
        """The results of a jaxpr. `parent` is the equation whose body it is, if there is one."""
        consts = [self.cast(value) for value in getattr(jaxpr, "consts", ())]
        jaxpr = opened(jaxpr)
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

        def read(atom: Any) -> Any:
            if not isinstance(atom, core.Literal):
                return known[atom]
            value = np.asarray(atom.val, dtype_of(atom))
            return value.astype(self.dtype(value.dtype)) if is_float(value) else value

        with callbacks.chained():
            for eqn in jaxpr.eqns:
                with eqn.ctx.manager:
                    results = self.apply(Site(eqn, parent), [read(atom) for atom in eqn.invars])
                known.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def apply(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        """The results of one equation."""
        eqn = site.eqn
        if site.name in primitives.DEBUGGING:
            return []  # Hundreds of evaluations should not print hundreds of times.
        if site.name == "shard_map":
            return self._shard_map(site, operands)
        if site.name == "run_scoped":
            return self._run_scoped(site, operands)
        if site.name == "while":
            return self.loop(site, operands)[1]
        if is_call(eqn):
            return self.run(bodies(eqn)[0], operands, site)
        if (expanded := primitives.expansion(eqn, self.x64)) is not None:
            return self.run(expanded, operands, site)
        if primitives.is_opaque(eqn):
            return self._opaque(site, operands)
        return self.bind(site, operands)

    def bind(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        """The results of one of JAX's own primitives."""
        params = {k: self.parameter(site, k, value) for k, value in site.eqn.params.items()}
        return _bind(site.eqn, operands, params)

    def parameter(self, site: Site, name: str, value: Any) -> Any:
        """The value to bind a primitive's parameter with. Any jaxprs in it are interpreted too."""
        if is_jaxpr(value):
            return self._rewritten(value, site)
        if isinstance(value, tuple) and any(map(is_jaxpr, value)):
            items = [self.parameter(site, name, item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        return value

    def loop(self, site: Site, operands: list[Any]) -> tuple[Any, list[Any]]:
        """How many trips a `while` loop makes, and its results."""
        limit = self.trip_limit if self.every_loop or primitives.is_solver(site.eqn) else None
        loop = WhileParts.of(site.eqn, operands)
        trips, carry = loop.rebuild_counting(partial(self.run, parent=site), limit)
        if limit is not None:
            carry = [self._unless_cut_off(x, trips < limit) for x in carry]
        return trips, carry

    def _unless_cut_off(self, value: Any, ended: Any) -> Any:
        if is_float(value):
            return jnp.where(ended, value, self.blank)
        if self.every_loop and jnp.issubdtype(value.dtype, jnp.integer):
            return jnp.where(ended, value, np.nan_to_num(self.blank).astype(value.dtype))
        return value

    def _rewritten(self, jaxpr: Any, site: Site) -> Any:
        """A jaxpr that does what this interpreter does when it runs `jaxpr`."""
        avals = [self.aval(var.aval) for var in opened(jaxpr).invars]
        closed = jax.make_jaxpr(lambda *xs: self.run(jaxpr, xs, site))(*avals)
        return closed if isinstance(jaxpr, core.ClosedJaxpr) else closed.jaxpr

    def aval(self, aval: Any) -> Any:
        """The abstract value that stands in for `aval`."""
        if is_ref(aval):
            return aval.update(inner_aval=self.aval(aval.inner_aval))
        return aval.update(dtype=np.dtype(self.dtype(aval.dtype))) if is_float(aval) else aval

    def _shard_map(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        params = site.eqn.params
        return jax.shard_map(
            lambda *xs: tuple(self.run(params["jaxpr"], xs, site)),
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=manual_axes(site.eqn),
            check_vma=params["check_vma"],
        )(*operands)

    def _run_scoped(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        """Pallas's `run_scoped`. Its body takes new `Ref`s, and closes over the operands."""
        jaxpr = site.eqn.params["jaxpr"]
        explicit = with_constants_as_inputs(jaxpr)
        avals = [self.aval(var.aval) for var in jaxpr.invars]
        closed = jax.make_jaxpr(lambda *refs: self.run(explicit, [*operands, *refs], site))(*avals)
        return _bind(site.eqn, list(closed.consts), site.eqn.params | {"jaxpr": closed.jaxpr})

    def _opaque(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        """Run an opaque operation in its original dtypes, and cast its results to ours."""
        eqn = site.eqn
        narrow = [
            _convert(value, dtype_of(var)) if is_float(value) and not is_ref(var.aval) else value
            for var, value in zip(eqn.invars, operands, strict=True)
        ]
        if site.name in primitives.CALLBACKS:
            return [self.cast(result) for result in callbacks.call_guarded(eqn, narrow, self.blank)]
        return [self.cast(result) for result in run_equation(eqn, narrow)]


def _bind(eqn: core.JaxprEqn, operands: list[Any], params: dict[str, Any]) -> Sequence[Any]:
    results = eqn.primitive.bind(*operands, **params)
    return results if eqn.primitive.multiple_results else [results]


def _convert(value: Any, dtype: Any) -> Any:
    return value if value.dtype == dtype else jax.lax.convert_element_type(value, dtype)
