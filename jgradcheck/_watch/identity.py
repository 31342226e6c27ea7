"""Identify a rule by where it is written.

A factory makes a new `custom_vjp` or `custom_jvp` object at each call, and all are the same rule.
"""

from dataclasses import dataclass, field
from typing import Any

import jax

from jgradcheck._program.analyses.authors import (
    authors_of_object,
    authors_of_primitive,
    registered_by,
)
from jgradcheck._program.core.source import Line, defined_at
from jgradcheck._watch.bound_rules import BoundRule
from jgradcheck._watch.hijax_rules import PrimitiveRule

_BOUND = Line("bind", "<unknown>", 0)  # What JAX calls is no function of the user's.


@dataclass(frozen=True)
class Identity:
    """Where a rule is written.

    Attributes:
        function: The decorated function, behind any library's wrapper.
        derivative: Likewise the backward or JVP function. None where JAX writes it.
        given: The functions that JAX was given, which may be a wrapper's.
    """

    kind: str
    function: Line
    derivative: Line | None
    given: tuple[Line, ...] = field(compare=False)

    @staticmethod
    def of(rule: Any) -> "Identity":
        if isinstance(rule, BoundRule):
            lines = map(defined_at, rule.written.functions)
            return Identity(rule.written.kind, rule.written.function, None, (_BOUND, *lines))
        if isinstance(rule, PrimitiveRule):
            found = authors_of_primitive(rule.instance)
            methods = tuple(map(defined_at, [rule.fun, *rule.methods]))
            return Identity("hijax", found.function, found.derivative, methods)
        kind = "custom_vjp" if isinstance(rule, jax.custom_vjp) else "custom_jvp"
        given = defined_at(rule.fun), defined_at(registered_by(rule))
        return Identity(kind, *authors_of_object(rule), given)

    @property
    def lines(self) -> list[Line]:
        return [self.function, self.derivative] if self.derivative else [self.function]

    @property
    def is_wrapped(self) -> bool:
        """Whether JAX sees other arguments than the user's function does."""
        return self.function != self.given[0]
