"""Describe the branches that a search never reached."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from jax.extend import core

from jgradcheck._program.analyses.suspects import Suspect, is_rule, reached
from jgradcheck._program.core import source
from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import Site
from jgradcheck._program.interpreters import margins

_SYMBOLS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
# A comparison's margin is its left operand minus its right. This says whether each is true for a
# margin below, at and above zero. A `max` or `min` counts as true where it takes its first operand.
_TRUE_FOR = {
    "lt": (1, 0, 0),
    "le": (1, 1, 0),
    "gt": (0, 0, 1),
    "ge": (0, 1, 1),
    "eq": (0, 1, 0),
    "ne": (1, 0, 1),
    "max": (0, 1, 1),
    "min": (1, 1, 0),
    "clamp": (0, 1, 1),
}


def unreached(outcomes: Sequence[tuple[Site, np.ndarray]], primal: Program) -> list[str]:
    """A phrase for each branch of the user's code that went one way only, or never ran."""
    arguments = range(len(primal.jaxpr.invars) - len(primal.consts))
    rules = reached(primal, arguments, is_rule)
    totals = defaultdict[tuple[str, str], np.ndarray](lambda: np.zeros(2))
    for site, counts in outcomes:
        # `x != x` tests for NaN. No candidate is NaN, so it is not worth reporting.
        is_nan_test = site.eqn.invars[0] is site.eqn.invars[1]
        if source.is_users_own(site) and not is_nan_test:
            true = counts @ _TRUE_FOR[site.name]
            totals[_test(site), _where(site, rules)] += true, counts.sum() - true
    return [
        f"`{test}` {_state(true, false)} {where}"
        for (test, where), (true, false) in totals.items()
        if not (true and false)
    ]


def _state(true: float, false: float) -> str:
    return "never ran" if not (true or false) else f"was never {'false' if true else 'true'}"


def _test(site: Site) -> str:
    names = [
        f"{np.asarray(atom.val).item():g}" if isinstance(atom, core.Literal) else "..."
        for atom in site.eqn.invars
    ]
    if site.name == "clamp":
        return " <= ".join(names)
    symbol = {"max": ">=", "min": "<="}.get(site.name) or _SYMBOLS[site.name]
    return f" {symbol} ".join(names)


def _where(site: Site, rules: Sequence[Suspect]) -> str:
    """Where a comparison is, as a phrase.

    JAX gives the equations of a backward function the source line of the forward call. For those we
    look up the rule, and name its backward function.
    """
    line = source.user_line(site) or source.jax_line(site)
    for rule in rules if margins.in_backward_pass(site) else ():
        if rule.call == source.user_line(site) and rule.derivative:
            return f"in the backward function of `{rule.definition.name}` at {rule.derivative}"
    return f"in `{line.name}` at {line}"
