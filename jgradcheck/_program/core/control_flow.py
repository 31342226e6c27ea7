"""Take `scan`, `cond` and `while` equations apart, and build them again around other bodies.

An equation has one flat list of operands. Its parameters say which of them are constants, which
are carried from trip to trip, and so on. Only this module reads those parameters.

The operands that are passed in may be anything that stands for the equation's own, one for each:
arrays, bit masks, or pytrees of arrays. For example, an interpreter enters a scan like this::

    scan = ScanParts.of(eqn, operands)
    results = scan.rebuild(lambda body, inputs: interpret(body, inputs))

Equations are rebuilt with the public functions of `jax.lax`, so a new body may change the dtypes
and may read values from outside it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

CONTROL_FLOW = {"scan", "while", "cond"}
# The names that `lax.platform_dependent` may use for a backend, besides the backend's own.
_PLATFORM_ALIASES = {"gpu": {"cuda", "rocm"}}

# Evaluates one of an equation's jaxprs on a list of inputs, and returns the list of its results.
RunBody = Callable[[Any, list[Any]], Sequence[Any]]
# Where a value is a pytree, this picks the array in it that chooses a branch or ends a loop.
Decider = Callable[[Any], Any]


def _itself(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class ScanParts:
    """A `scan`. Its body maps `consts + carry + one row of xs` to `carry + one row of outputs`."""

    body: Any
    consts: list[Any]
    carry: list[Any]
    xs: list[Any]
    length: int
    reverse: bool

    @staticmethod
    def of(eqn: core.JaxprEqn, operands: Sequence[Any]) -> "ScanParts":
        params, (start, stop) = eqn.params, _scan_carries(eqn)
        return ScanParts(
            body=params["jaxpr"],
            consts=list(operands[:start]),
            carry=list(operands[start:stop]),
            xs=list(operands[stop:]),
            length=params["length"],
            reverse=params["reverse"],
        )

    def rebuild(self, run: RunBody) -> list[Any]:
        """Run the scan with `run` evaluating its body. Returns the carry, then the outputs.

        If `run` appends results of its own to the body's, they are stacked and returned last.
        """
        count = len(self.carry)

        def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            results = list(run(self.body, self.consts + carry + row))
            return results[:count], results[count:]

        carry, stacked = jax.lax.scan(step, self.carry, self.xs, self.length, self.reverse)
        return [*carry, *stacked]


@dataclass(frozen=True)
class CondParts:
    """A `cond`, which also stands for `lax.switch`. It runs `branches[index]` on `operands`."""

    branches: Sequence[Any]
    index: Any
    operands: list[Any]

    @staticmethod
    def of(eqn: core.JaxprEqn, operands: Sequence[Any]) -> "CondParts":
        return CondParts(eqn.params["branches"], operands[0], list(operands[1:]))

    def rebuild(self, run: RunBody, decider: Decider = _itself) -> list[Any]:
        """Run the `cond` with `run` evaluating its branches."""
        functions = [partial(run, branch, self.operands) for branch in self.branches]
        return list(self.switch(functions, decider))

    def switch(self, functions: Sequence[Callable[[], Any]], decider: Decider = _itself) -> Any:
        """Call the function that stands for the chosen branch. There is one for each branch."""
        return jax.lax.switch(decider(self.index), functions)


@dataclass(frozen=True)
class WhileParts:
    """A `while` loop. It replaces `carry` by the results of `body` for as long as `test` holds."""

    test: Any
    body: Any
    test_consts: list[Any]
    body_consts: list[Any]
    carry: list[Any]

    @staticmethod
    def of(eqn: core.JaxprEqn, operands: Sequence[Any]) -> "WhileParts":
        params = eqn.params
        body_start = params["cond_nconsts"]
        carry_start = body_start + params["body_nconsts"]
        return WhileParts(
            test=params["cond_jaxpr"],
            body=params["body_jaxpr"],
            test_consts=list(operands[:body_start]),
            body_consts=list(operands[body_start:carry_start]),
            carry=list(operands[carry_start:]),
        )

    def rebuild(self, run: RunBody, decider: Decider = _itself) -> list[Any]:
        """Run the loop with `run` evaluating its test and its body. Returns the last carry."""

        def any_running(carry: list[Any]) -> Any:
            running = self._running(run, decider, carry)
            axes = range(self._batch_rank)
            return jax.lax.reduce_or(running, axes) if axes else running

        return jax.lax.while_loop(any_running, partial(self._step, run, decider), self.carry)

    def rebuild_counting(self, run: RunBody, limit: int | None) -> tuple[Any, list[Any]]:
        """Like `rebuild`, but stops after `limit` trips. Returns the trips, and the last carry."""

        def may_continue(state: tuple[Any, list[Any]]) -> Any:
            trips, carry = state
            return jnp.any(self._running(run, _itself, carry)) & (limit is None or trips < limit)

        def step(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            trips, carry = state
            stepped = self._step(run, _itself, carry)
            return trips + np.int32(1), stepped

        return jax.lax.while_loop(may_continue, step, (np.int32(0), self.carry))

    @property
    def _batch_rank(self) -> int:
        """Under `vmap` the test may give one boolean for each example. Otherwise this is zero."""
        return self.test.out_avals[0].ndim

    def _running(self, run: RunBody, decider: Decider, carry: list[Any]) -> Any:
        (running,) = run(self.test, self.test_consts + carry)
        return decider(running)

    def _step(self, run: RunBody, decider: Decider, carry: list[Any]) -> list[Any]:
        stepped = list(run(self.body, self.body_consts + carry))
        if not self._batch_rank:
            return stepped
        # A batched loop goes on until its last example has finished. The examples that finish
        # earlier must keep the carry that they finished with.
        running = self._running(run, decider, carry)
        return jax.tree.map(partial(_select_examples, running), stepped, carry)


def _select_examples(running: Any, new: Any, old: Any) -> Any:
    mask = jax.lax.broadcast_in_dim(running, jnp.shape(new), tuple(range(running.ndim)))
    return jax.lax.select(mask, new, old)


def rebuild(
    eqn: core.JaxprEqn, operands: Sequence[Any], run: RunBody, decider: Decider = _itself
) -> list[Any]:
    """The results of a `scan`, `cond` or `while` equation whose jaxprs are evaluated by `run`."""
    if eqn.primitive.name == "scan":
        return ScanParts.of(eqn, operands).rebuild(run)
    if eqn.primitive.name == "cond":
        return CondParts.of(eqn, operands).rebuild(run, decider)
    return WhileParts.of(eqn, operands).rebuild(run, decider)


def bodies_with_operands(
    eqn: core.JaxprEqn, operands: Sequence[Any]
) -> list[tuple[Any, list[Any]]]:
    """Each jaxpr of a `scan`, `cond` or `while`, with the operands that its inputs come from."""
    if eqn.primitive.name == "scan":
        return [(ScanParts.of(eqn, operands).body, list(operands))]
    if eqn.primitive.name == "cond":
        cond = CondParts.of(eqn, operands)
        return [(branch, cond.operands) for branch in cond.branches]
    loop = WhileParts.of(eqn, operands)
    return [(loop.test, loop.test_consts + loop.carry), (loop.body, loop.body_consts + loop.carry)]


def known_trips(eqn: core.JaxprEqn) -> int:
    """The length of a `scan`. Any other equation counts as one trip, a `while` loop included."""
    return eqn.params["length"] if eqn.primitive.name == "scan" else 1


def platform_branch(eqn: core.JaxprEqn, backend: str) -> Any:
    """The branch of a `lax.platform_dependent` that `backend` takes. None for other equations."""
    platforms = eqn.params.get("branches_platforms") if eqn.primitive.name == "cond" else None
    if not platforms:
        return None
    names = {backend, *_PLATFORM_ALIASES.get(backend, ())}
    for branch, branch_platforms in zip(eqn.params["branches"], platforms, strict=True):
        is_default = branch_platforms is None
        if is_default or names & set(branch_platforms):
            return branch
    return None


def _scan_carries(eqn: core.JaxprEqn) -> tuple[int, int]:
    """Where the carries start and stop among a scan's operands.

    The parameters that count the carries differ between JAX versions, so we compare ranks instead.
    A constant or a carry has the same rank outside the body as inside it, while an array that is
    scanned over or stacked has one more axis outside.
    """
    body = eqn.params["jaxpr"]
    body = getattr(body, "jaxpr", body)
    consts_and_carries = _count_same_rank(eqn.invars, body.invars)
    carries = _count_same_rank(eqn.outvars, body.outvars)
    return consts_and_carries - carries, consts_and_carries


def _count_same_rank(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    ranks = [[len(getattr(v.aval, "shape", ())) for v in side] for side in (outer, inner)]
    return sum(a == b for a, b in zip(*ranks, strict=True))
