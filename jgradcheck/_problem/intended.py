"""Handle the `intended` option: departures from the true derivative that are there on purpose.

A `stop_gradient` on a target network, or a straight-through rule, makes autodiff disagree with
finite differences by design. We cut each declared departure out of the function, and put in its
place what autodiff takes it to be. The function that is left should have a correct gradient, and is
checked like any other.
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
    """An equation whose derivative may differ on purpose from that of its function.

    It is a stop, a custom rule or a rejection sampler.

    Attributes:
        owners: The functions whose names `intended` accepts for it. The usual one comes first.
    """

    site: Site
    owners: tuple[Line, ...]

    @property
    def is_stop(self) -> bool:
        return self.site.name == "stop_gradient"

    @property
    def name(self) -> str:
        """The name to put in `intended` to declare it."""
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
        """The departure at an equation. None if it is not one, or if it cannot be cut out."""
        if not any(is_float(var.aval) for var in site.eqn.outvars) or not can_cut(site):
            return None
        if rule_kind(site):
            return Departure(site, (authors(site).function, *source.library_calls(site)))
        # A sampler is declared by the name of the JAX function that uses it, such as `dirichlet`.
        if site.name == "random_gamma":
            calls = [source.definition(up) for up in site.ancestors() if up.name == "jit"]
            lines = [line for line in reversed(calls) if line.in_jax]
            names = [*(line.name.lstrip("_") for line in lines), "gamma", site.name]
            return Departure(site, tuple(Line(name, "<unknown>", 0) for name in names))
        # JAX's own stops, such as that on a softmax's maximum, change no derivative.
        if site.name == "stop_gradient" and not source.in_jax_library(site):
            nearest = source.user_line(site) or source.jax_line(site)
            return Departure(site, (*source.library_calls(site), nearest))
        return None


@dataclass(frozen=True)
class RuleAt:
    """An item of `intended` that a watch makes: the rule whose function is defined at one line."""

    line: Line

    def __call__(self) -> None:
        """Never called. `Options` takes only names and callables as items."""


def declared(program: Program, items: Iterable[Declaration]) -> list[list[Departure]]:
    """The departures that each item stands for."""
    present = departures(program)
    return [_matching(item, present) for item in items]


def departures(program: Program) -> list[Departure]:
    return list(filter(None, map(Departure.at, sites(program.jaxpr))))


def _matching(item: Declaration, present: Sequence[Departure]) -> list[Departure]:
    """The departures that one item of `intended` stands for.

    Naming a function declares the stops in its own lines, and not those in the functions that it
    calls. Otherwise, declaring a loss that has one deliberate stop would also hide every accidental
    stop in its model. A stop inside an installed library also belongs to the user's line that calls
    the library.
    """
    stops = [departure for departure in present if departure.is_stop]
    rules = [departure for departure in present if not departure.is_stop]
    if isinstance(item, RuleAt):
        return [rule for rule in rules if rule.owners[0] == item.line]
    if item == ALL_STOPS or item is jax.lax.stop_gradient:
        return stops + [rule for rule in rules if rule.name == ALL_STOPS]
    if callable(item) and (registered := registered_by(item)) is not None:
        custom = (rule for rule in rules if bodies(rule.site.eqn))
        return [rule for rule in custom if authors(rule.site).registered is registered]
    name = name_of(item)
    # All lambdas have the same name, so a lambda is matched by its lines.
    if isinstance(item, FunctionType) and name == "<lambda>":
        lines = {(item.__code__.co_filename, line) for *_, line in item.__code__.co_lines()}
        return [stop for stop in stops if stop.owners[-1].file_and_line in lines]

    def owned(some: Sequence[Departure], test: Callable[[Line], bool]) -> list[Departure]:
        return [departure for departure in some if any(map(test, departure.owners))]

    own = owned(rules, lambda line: line.name == name)
    own += owned(stops, lambda line: line.is_in(name, nested=False))
    # If the name has no stop of its own, we look in what is defined inside it: the body of a scan
    # in a function, or the methods of a class.
    return own or owned(stops, lambda line: line.is_in(name, nested=True))


def name_of(item: Declaration) -> str:
    """The name that an item of `intended` goes by."""
    if isinstance(item, str):
        return item
    if isinstance(item, RuleAt):
        return item.line.name
    # Equinox's wrappers do not copy their function's name or set `__wrapped__`, so look inside.
    line = source.defined_at(item)
    return (decorated_in(item) or line).name if line.in_library else line.name


def trusted(program: Program, items: Sequence[Declaration]) -> list[Departure]:
    """All the departures that `items` declare. Raises `ValueError` if an item matches none."""
    found = declared(program, items)
    for item, matched in zip(items, found, strict=True):
        if not matched:
            raise ValueError(
                f"`intended` item {name_of(item)!r} matches nothing. {_choices(program)}"
            )
    return [departure for matched in found for departure in matched]


def _choices(program: Program) -> str:
    """A sentence for an error message, on what `intended` could name in this program."""
    present = [departure for departure in departures(program) if not departure.owners[0].in_jax]
    present.sort(key=lambda departure: departure.owners[0].in_library)
    if not present:
        return (
            "The function has no custom rule or stop_gradient of its own, so leave `intended` out."
        )
    names = [repr(name) for name in dict.fromkeys(departure.name for departure in present)]
    return f"Name a custom rule, or the function that holds a stop_gradient: {listing(names)}."


def without(fn: Flat, point: Sequence[Any], items: Sequence[Declaration]) -> Flat:
    """`fn` with its declared departures cut out. Its value at `point` is unchanged."""

    def remainder(*xs: Any) -> list[Any]:
        program = Program.trace(fn, xs)
        found = [departure.site for group in declared(program, items) for departure in group]
        return list(variants.trusting(program, point, found)(*xs))

    return remainder


def note(trusted: Sequence[Departure]) -> str:
    """The sentence by which a report lists the departures that were trusted."""
    return f"Trusted as intended: {'; '.join(dict.fromkeys(map(str, trusted)))}."
