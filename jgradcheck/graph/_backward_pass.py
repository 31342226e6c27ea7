"""What `inspect_backward` returns."""

from dataclasses import dataclass

from jgradcheck.graph import _dot, _listing
from jgradcheck.graph._inspection import BackwardPassData


@dataclass(frozen=True, kw_only=True, repr=False)
class BackwardPass(BackwardPassData):
    """The backward pass that JAX builds for a function. It prints as a listing.

    Attributes:
        function: The function's name.
        leaves: One entry for each floating-point input that was differentiated.
        saved: The arrays that the forward pass hands over.
        operators: The primitives, in program order, with calls to jitted functions inlined.
    """

    def __str__(self) -> str:
        return _listing.render(self)

    __repr__ = __str__

    def to_dot(self) -> str:
        """The flow of data as text in Graphviz's DOT language."""
        return _dot.render(self)
