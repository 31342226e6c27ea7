"""Reuse the trace of a derivative, where a new one is certain to be the same.

Tracing a model's derivative takes several times as long as tracing the model. But what autodiff
makes of JAX's own primitives follows from their equations. Only a custom rule is Python code that
may do something else the next time, as it does when a variable that it reads has changed. So every
check traces the function and each of its rules anew, and reuses the derivative only if none of
those traces differs from an earlier check's.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad

from jgradcheck._program.core.fingerprint import kept
from jgradcheck._program.core.isolate import of_equations
from jgradcheck._program.core.known import is_known
from jgradcheck._program.core.rules import rule_kind
from jgradcheck._program.core.source import position
from jgradcheck._program.core.trace import Program, differentiate, evaluate, seeded
from jgradcheck._program.core.walk import Site, is_float, sites
from jgradcheck._runtime.errors import Attempt

# With fewer equations outside the rules, tracing the rules takes about as long as it can save.
_MIN_PLAIN_EQUATIONS = 100


def reused(primal: Program, mode: str, trace: Callable[[], Program | None]) -> Program | None:
    """Autodiff's derivative of `primal`, as `trace` gives it or as it gave it before."""
    if (rules := _derivative_of_rules(primal, mode)) is None:
        return trace()
    consts = [*primal.consts, *rules.consts]
    positions = {id(value): k for k, value in enumerate(consts)}
    repeats = tuple(positions[id(value)] for value in consts)
    key = "derivative", mode, len(primal.consts), _identity(primal), _identity(rules), repeats
    earlier = kept((key, _settings_of_jax()), list[tuple[Program, list[int]]])
    if earlier:
        derivative, sources = earlier[0]
        return derivative.with_consts([consts[k] for k in sources])

    found = trace()
    # We keep no array, but only where to find it. One that was made while tracing has no place.
    if found is not None and all(id(value) in positions for value in found.consts):
        earlier.append((found.with_consts([]), [positions[id(value)] for value in found.consts]))
    return found


def _identity(program: Program) -> Hashable:
    """A derivative's equations carry the source lines that a report names, so those count too."""
    return program.structure, tuple(map(position, sites(program.jaxpr)))


def _settings_of_jax() -> Hashable:
    tables = ad.primitive_jvps, ad.primitive_transposes
    return repr(jax.config.values), *(tuple(table.values()) for table in tables)


def _derivative_of_rules(primal: Program, mode: str) -> Program | None:
    """That of only the equations which hold a rule. None if nothing is to be reused."""
    everything = list(sites(primal.jaxpr))
    holders = {_outermost(site).eqn for site in everything if rule_kind(site)}
    plain = sum(_outermost(site).eqn not in holders for site in everything)
    if plain < _MIN_PLAIN_EQUATIONS or not all(map(_depends_on_itself_alone, everything)):
        return None

    eqns = [eqn for eqn in primal.jaxpr.eqns if eqn in holders]
    made = dict.fromkeys(var for eqn in eqns for var in eqn.outvars)
    atoms = (atom for eqn in eqns for atom in eqn.invars if not isinstance(atom, core.Literal))
    operands = [var for var in dict.fromkeys(atoms) if var not in made]
    moving = _moving(primal, operands)
    fixed = [var for var in operands if var not in moving]
    results = [var for var in made if is_float(var.aval)]
    jaxpr = of_equations([*fixed, *moving], results, eqns, primal.jaxpr.effects)

    def derivative(*args: Any) -> Sequence[Any]:
        held, rest = args[: len(fixed)], args[len(fixed) :]
        return differentiate(lambda *xs: evaluate(jaxpr, [*held, *xs]), mode, len(moving))(*rest)

    seeds = seeded(mode, moving, results)
    with Attempt("differentiate the rules without the rest of the function"):
        return Program.trace(derivative, [var.aval for var in (*fixed, *moving, *seeds)])
    return None


def _outermost(site: Site) -> Site:
    return [site, *site.ancestors()][-1]


def _depends_on_itself_alone(site: Site) -> bool:
    """Whether an equation's derivative is JAX's own, or that of a rule which acts alike anywhere.

    A rule with `symbolic_zeros` is told which of its operands move, and may branch on that.
    """
    eqn = site.eqn
    return is_known(eqn.primitive) and not eqn.effects and not eqn.params.get("symbolic_zeros")


def _moving(primal: Program, variables: Sequence[core.Var]) -> list[core.Var]:
    """Those of some variables that are floats, and depend on the program's arguments."""
    jaxpr = of_equations(primal.jaxpr.invars, variables, primal.jaxpr.eqns, primal.jaxpr.effects)
    pairs = zip(variables, replace(primal, jaxpr=jaxpr).dependencies, strict=True)
    return [var for var, mask in pairs if mask and is_float(var.aval)]
