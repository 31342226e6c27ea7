"""Split a program into consecutive pieces, each of which needs only a few of its large arrays.

A model uses its weights one layer at a time, and its backward pass gives their gradients in the
same way. If the program runs piece by piece, a weight can be widened just before its piece and a
gradient can be reduced just after, so that neither exists whole in float64.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend import core

from jgradcheck._program.core.isolate import of_equations
from jgradcheck._program.core.walk import is_ref, union

# These only cast or rearrange one array. Applied to an input, they are done again in every piece
# that needs the result. Otherwise a transposed weight would be kept until the backward pass.
_VIEWS = {"convert_element_type", "reduce_precision", "copy", "stop_gradient", "transpose"}
_VIEWS |= {"reshape", "squeeze", "broadcast_in_dim", "slice", "split", "rev"}
_VIEWS |= {"sharding_constraint", "reshard"}


@dataclass(frozen=True, eq=False)
class Piece:
    """Some consecutive equations of a program.

    Attributes:
        jaxpr: It takes `inputs` and then `reads`, and returns `writes` and then `outputs`.
        inputs: Positions among the program's inputs.
        reads: Values of earlier pieces.
        writes: Values for later pieces.
        outputs: Positions among the program's outputs.
        expired: Those of `reads` that no later piece needs.
        depends: A bit mask of the program's inputs that its results can depend on.
    """

    jaxpr: core.Jaxpr
    inputs: Sequence[int]
    reads: Sequence[core.Var]
    writes: Sequence[core.Var]
    outputs: Sequence[int]
    expired: Sequence[core.Var]
    depends: int


def into_pieces(jaxpr: core.Jaxpr, least: float) -> list[Piece]:
    """Pieces that each read or deliver at least `least` entries of the inputs and outputs."""
    has_state = jaxpr.effects or any(is_ref(v.aval) for eqn in jaxpr.eqns for v in eqn.outvars)
    plan = _Plan(jaxpr)
    return list(plan.pieces(plan.cuts(math.inf if has_state else least)))


def entries(variables: Iterable[Any]) -> int:
    return sum(getattr(var.aval, "size", 0) for var in variables)


def _variables(atoms: Iterable[Any]) -> list[core.Var]:
    return list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, core.Literal)))


class _Plan:
    """A jaxpr whose views of inputs are set apart from its other equations.

    Attributes:
        views: For each input and each view of one: that input, and the equations that lead from it.
        last_use: For each variable, the position of the last equation that reads it.
    """

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self.jaxpr, self.eqns = jaxpr, list[core.JaxprEqn]()
        self.views: dict[core.Var, tuple[core.Var, tuple]] = {v: (v, ()) for v in jaxpr.invars}
        for eqn in jaxpr.eqns:
            operands = _variables(eqn.invars)
            if eqn.primitive.name in _VIEWS and len(operands) == 1 and operands[0] in self.views:
                source, steps = self.views[operands[0]]
                self.views |= dict.fromkeys(eqn.outvars, (source, (*steps, eqn)))
            else:
                self.eqns.append(eqn)
        self.last_use = {v: k for k, eqn in enumerate(self.eqns) for v in _variables(eqn.invars)}

    def cuts(self, least: float) -> Iterator[range]:
        """The equations of each piece.

        A cut frees the inputs and outputs that the piece holds, but stores the values that cross
        it, which the compiler might have fused away. We cut only where it frees more.
        """
        outputs = set(_variables(self.jaxpr.outvars))
        start, held, crossing = 0, set[core.Var](), set[core.Var]()
        freed = stored = 0
        for k, eqn in enumerate(self.eqns[:-1]):
            operands = _variables(eqn.invars)
            new = {self.views[v][0] for v in operands if v in self.views} - held
            new |= outputs.intersection(eqn.outvars)
            ended = {v for v in operands if v in crossing and self.last_use[v] == k}
            begun = {v for v in eqn.outvars if v in self.last_use}
            held |= new
            crossing ^= ended | begun
            freed, stored = freed + entries(new), stored + entries(begun) - entries(ended)
            if freed >= least and stored < freed:
                yield range(start, k + 1)
                start, held, crossing, freed, stored = k + 1, set(), set(), 0, 0
        yield range(start, len(self.eqns))

    def pieces(self, cuts: Iterable[range]) -> Iterator[Piece]:
        positions = {var: k for k, var in enumerate(self.jaxpr.invars)}
        waiting, depends_of = dict(enumerate(self.jaxpr.outvars)), dict[core.Var, int]()
        for cut in cuts:
            eqns, is_last = self.eqns[cut.start : cut.stop], cut.stop == len(self.eqns)
            made = dict.fromkeys(var for eqn in eqns for var in eqn.outvars)
            # An output that is a literal or a view comes with the last piece.
            ready = [k for k, y in waiting.items() if is_last or _is_among(y, made)]
            delivered = [waiting.pop(k) for k in ready]
            used = _variables([*(atom for eqn in eqns for atom in eqn.invars), *delivered])
            views = [self.views[var] for var in used if var in self.views]
            sources = _variables(source for source, _ in views)
            steps = {id(eqn): eqn for _, chain in views for eqn in chain}.values()
            reads = [var for var in used if var not in self.views and var not in made]
            writes = [var for var in made if self.last_use.get(var, 0) >= cut.stop]
            inputs = [positions[var] for var in sources]
            depends = union([1 << k for k in inputs] + [depends_of[var] for var in reads])
            depends_of |= dict.fromkeys(writes, depends)
            ends = [*sources, *reads], [*writes, *delivered]
            jaxpr = of_equations(*ends, [*steps, *eqns], self.jaxpr.effects)
            expired = [var for var in reads if self.last_use[var] < cut.stop]
            yield Piece(jaxpr, inputs, reads, writes, ready, expired, depends)


def _is_among(atom: Any, variables: dict[core.Var, None]) -> bool:
    return not isinstance(atom, core.Literal) and atom in variables
