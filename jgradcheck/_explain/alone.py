"""Find faulty rules and operations by checking each alone, at the operands that it really gets."""

from collections import Counter
from collections.abc import Iterator, Sequence

from jgradcheck._measure.rules import Inspection, Inspector
from jgradcheck._program.analyses.suspects import Suspect, outermost, reached
from jgradcheck._program.core import primitives, source
from jgradcheck._program.core.rules import rule_kind
from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import Site, bodies, in_combiner, in_kernel, is_ref, union
from jgradcheck._report.results import Verdict

# Checking a suspect alone takes up to a second, mostly to compile it. We check at most this many.
_MAX_SUSPECTS = 128
# JAX's elementary operations are a last resort and a program has thousands, so fewer are checked.
_MAX_OPERATIONS = 16
# These only move, select, add or multiply values. Their derivatives leave no room for a mistake.
_TRIVIAL = {"add", "add_any", "sub", "mul", "neg", "select_n", "copy", "convert_element_type"}
_TRIVIAL |= {"reshape", "transpose", "squeeze", "broadcast_in_dim", "slice", "concatenate", "rev"}
_TRIVIAL |= {"pad", "split", "reduce_sum", "max", "min", "abs", *primitives.PRODUCTS}


class RuleSearch:
    """Checks suspects alone, within a budget.

    Attributes:
        out_of_budget: Whether a suspect was left unchecked because the budget was spent.
    """

    def __init__(self, inspector: Inspector) -> None:
        self._inspector, self._limit = inspector, len(inspector.done) + _MAX_SUSPECTS
        self.out_of_budget = False

    def faulty(
        self, suspects: Sequence[Suspect], others: Sequence[Suspect], leaves: int
    ) -> list[Inspection]:
        """The faulty `suspects`, and the faulty `others` that lie inside those.

        We do not look inside a sound rule, because it overrides the rules that its function calls.
        `leaves` is a bit mask of the leaves that need a culprit.
        """
        found: list[Inspection] = []
        pending = outermost(suspects)
        while pending:
            wrong: list[Inspection] = []
            worthwhile = self._worth_checking(pending, wrong, leaves)
            for inspection in self._inspector.each(worthwhile, pending):
                wrong += [inspection] if inspection.verdict is Verdict.FAIL else []
            found += wrong
            pending = outermost([s for s in others if any(x.suspect.contains(s) for x in wrong)])
        return found

    def _worth_checking(
        self, suspects: Sequence[Suspect], wrong: Sequence[Inspection], leaves: int
    ) -> Iterator[Suspect]:
        """One call of each rule, and then the other calls. The caller adds to `wrong` meanwhile.

        We skip a call if another call of its rule already explains all the leaves that reach it.
        """
        for suspect in dict.fromkeys([*self._inspector.likeliest(suspects), *suspects]):
            alike = [x for x in wrong if x.suspect.definition == suspect.definition]
            explained = union([x.affected for x in alike if x.plainly_wrong])
            if suspect in self._inspector.done:
                yield suspect
            elif explained and not union(suspect.masks) & leaves & ~explained:
                continue
            elif len(self._inspector.done) < self._limit:
                yield suspect
            else:
                self.out_of_budget = True

    def faulty_operation(self, program: Program, leaves: Sequence[int]) -> Inspection | None:
        """The first of JAX's elementary operations on the path of `leaves` that fails alone.

        Their derivatives are right for ordinary operands. But that of `x[i]` is not when `i` is out
        of bounds, and that of `arcsinh` overflows long before the function does. We check one call
        from each line, and start with the rarest operations, which are the least tried.
        """
        found = reached(program, leaves, _is_elementary)
        calls = {(s.site.name, *source.stack(s.site)[:1]): s for s in reversed(found)}
        lines = Counter(s.site.name for s in calls.values())
        ranked = sorted(
            calls.values(), key=lambda s: (s.site.name in primitives.ELEMENTARY, lines[s.site.name])
        )
        chosen = ranked[: min(_MAX_OPERATIONS, max(self._limit - len(self._inspector.done), 0))]
        for inspection in self._inspector.each(chosen, chosen):
            if inspection.verdict is Verdict.FAIL:
                return inspection
        self.out_of_budget |= len(ranked) > len(chosen)
        return None


def _is_elementary(site: Site) -> bool:
    """Whether an equation is one primitive with a derivative that is in use and is not trivial."""
    if site.name in _TRIVIAL or any(is_ref(var.aval) for var in site.eqn.invars):
        return False
    if in_kernel(site) or in_combiner(site) or any(map(rule_kind, site.ancestors())):
        return False
    # The body of a scatter or a reduction only combines two scalars.
    return not bodies(site.eqn) or in_combiner(Site(site.eqn, site))
