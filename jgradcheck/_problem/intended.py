"""Departures from the true derivative that the user has declared: stops, and custom rules.

Each is cut out of the function. What is left has no departure, and is judged like any other.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import jax

from jgradcheck._options import Declaration
from jgradcheck._problem.arguments import listing
from jgradcheck._program.analyses.authors import authors, decorated_in, registered_by
from jgradcheck._program.core import source
from jgradcheck._program.core.rules import rule_kind
from jgradcheck._program.core.source import Line
from jgradcheck._program.core.trace import Flat, Program
from jgradcheck._program.core.walk import Site, bodies, is_float, sites
from jgradcheck._program.transforms import variants
from jgradcheck._program.transforms.cut import can_cut

ALL_STOPS = "stop_gradient"


@dataclass(frozen=True)
class Departure:
    """An equation whose derivative may differ from its function's on purpose.

    Attributes:
        owners: The functions that it can be declared by, the usual one first.
    """

    site: Site
    owners: tuple[Line, ...]

    @property
    def is_stop(self) -> bool:
        return self.site.name == "stop_gradient"

    @property
    def name(self) -> str:
        """How to declare it."""
        owner = self.owners[0]
        return owner.named_function if self.is_stop else owner.name

    def __str__(self) -> str:
        if self.is_stop:
            return f"the stop_gradient in `{self.name}` at {self.owners[0]}"
        if rule_kind(self.site):
            return f"the {rule_kind(self.site)} rule `{self.name}` at {self.owners[0]}"
        return f"the sampler `{self.name}` at {source.user_line(self.site) or self.owners[0]}"

    @staticmethod
    def at(site: Site) -> "Departure | None":
        if not any(is_float(var.aval) for var in site.eqn.outvars) or not can_cut(site):
            return None
        if rule_kind(site):
            return Departure(site, (authors(site).function, *source.library_calls(site)))
        if site.name == "random_gamma":  # By the name of JAX's function, such as `dirichlet`.
            calls = [source.definition(up) for up in site.ancestors() if up.name == "jit"]
            lines = [line for line in reversed(calls) if line.in_jax]
            names = [*(line.name.lstrip("_") for line in lines), "gamma", site.name]
            return Departure(site, tuple(Line(name, "<unknown>", 0) for name in names))
        # JAX's own stops, such as that on a softmax's maximum, change no derivative.
        if site.name == "stop_gradient" and not source.in_jax_library(site):
            nearest = source.user_line(site) or source.jax_line(site)
            return Departure(site, (*source.library_calls(site), nearest))
        return None


def declared(program: Program, items: Iterable[Declaration]) -> list[list[Departure]]:
    """The departures that each item stands for."""
    present = _departures(program)
    return [_matching(item, present) for item in items]


def _departures(program: Program) -> list[Departure]:
    return list(filter(None, map(Departure.at, sites(program.jaxpr))))


def _matching(item: Declaration, present: Sequence[Departure]) -> list[Departure]:
    """A function's stops are those in its own lines, and not those of the functions it calls.

    Otherwise a loss that holds one stop on purpose would vouch for every stray one in its model.
    The stops of an installed library also belong to the user's line that calls it.
    """
    stops = [departure for departure in present if departure.is_stop]
    rules = [departure for departure in present if not departure.is_stop]
    if item == ALL_STOPS or item is jax.lax.stop_gradient:
        return stops + [rule for rule in rules if rule.name == ALL_STOPS]
    if callable(item) and (registered := registered_by(item)) is not None:
        custom = (rule for rule in rules if bodies(rule.site.eqn))
        return [rule for rule in custom if authors(rule.site).registered is registered]
    name = name_of(item)
    if isinstance(item, FunctionType) and name == "<lambda>":  # Its name tells it from no other.
        lines = {(item.__code__.co_filename, line) for *_, line in item.__code__.co_lines()}
        return [stop for stop in stops if stop.owners[-1].file_and_line in lines]

    def owned(departures: Sequence[Departure], test: Callable[[Line], bool]) -> list[Departure]:
        return [departure for departure in departures if any(map(test, departure.owners))]

    own = owned(rules, lambda line: line.name == name)
    own += owned(stops, lambda line: line.is_in(name, nested=False))
    # A function with no stop of its own may define the body of a scan, and a class its methods.
    return own or owned(stops, lambda line: line.is_in(name, nested=True))


def name_of(item: Declaration) -> str:
    """The name that an item of `intended` goes by."""
    if isinstance(item, str):
        return item
    # Equinox's wrappers take neither the name of their function nor its `__wrapped__`.
    line = source.defined_at(item)
    return (decorated_in(item) or line).name if line.in_library else line.name


def trusted(program: Program, items: Sequence[Declaration]) -> list[Departure]:
    """The departures that are declared. Every item must stand for one."""
    found = declared(program, items)
    for item, departures in zip(items, found, strict=True):
        if not departures:
            raise ValueError(
                f"`intended` item {name_of(item)!r} matches nothing. {_choices(program)}"
            )
    return [departure for departures in found for departure in departures]


def _choices(program: Program) -> str:
    present = [departure for departure in _departures(program) if not departure.owners[0].in_jax]
    present.sort(key=lambda departure: departure.owners[0].in_library)
    if not present:
        return (
            "The function has no custom rule or stop_gradient of its own, so leave `intended` out."
        )
    names = [repr(name) for name in dict.fromkeys(departure.name for departure in present)]
    return f"Name a custom rule, or the function that holds a stop_gradient: {listing(names)}."


def without(fn: Flat, point: Sequence[Any], items: Sequence[Declaration]) -> Flat:
    """`fn` with its declared departures cut out. It has the same value at the point."""

    def remainder(*xs: Any) -> list[Any]:
        program = Program.trace(fn, xs)
        found = [departure.site for group in declared(program, items) for departure in group]
        return list(variants.trusting(program, point, found)(*xs))

    return remainder


def note(departures: Sequence[Departure]) -> str:
    return f"Trusted as intended: {'; '.join(dict.fromkeys(map(str, departures)))}."
