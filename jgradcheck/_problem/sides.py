"""The two sides of a check: what gives the values, and what gives the claimed derivative.

A check takes finite differences of the values, and compares them with the claim. Measuring and
judging know the two sides only through the base classes here, so a new kind of check is a new
subclass, which a function of `pose.py` puts in a `Problem`.

Both sides work on flat functions, from a list of leaves to a list of floating-point outputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from jgradcheck._numerics.dataflow import FLOAT64
from jgradcheck._program.core.source import Line
from jgradcheck._program.core.trace import Flat, differentiate, linearise


class Values:
    """What differences are taken on. By default that is the function under test itself.

    Attributes:
        is_surrogate: Whether it is another function, so that a rule may be meant to differ from
            the function that it belongs to.
        is_linear: Whether it is a tangent map, which says nothing about points nearby.
    """

    is_surrogate: ClassVar[bool] = False
    is_linear: ClassVar[bool] = False

    def function(self, fn: Flat, xs: Sequence[Any], mode: str) -> Flat:
        """The function to take differences of, when `fn` is checked at `xs`."""
        return fn

    def transformed(self, transform: Callable[[Flat], Flat]) -> "Values":
        """The values for `transform(fn)`, such as the derivative of `fn` at a higher order."""
        return self


@dataclass(frozen=True)
class Surrogate(Values):
    """Another function, whose derivative the claim is meant to be."""

    other: Flat
    is_surrogate = True

    def function(self, fn: Flat, xs: Sequence[Any], mode: str) -> Flat:
        return self.other

    def transformed(self, transform: Callable[[Flat], Flat]) -> Values:
        return replace(self, other=transform(self.other))


class ReferenceTangents(Surrogate):
    """The tangent map of a reference. Its differences give that reference's own autodiff."""

    is_linear = True

    def function(self, fn: Flat, xs: Sequence[Any], mode: str) -> Flat:
        return linearise(self.other, xs, mode)


class Claim:
    """What gives the derivative under test. By default that is JAX's autodiff of the function.

    Attributes:
        author: The user's function that computes the derivative, which every subclass must set.
            Such a claim is judged as one hand-written rule around the whole function, and is
            named as the culprit unless autodiff of the function is wrong too.
        takes_options: Whether the call that made it has the options of `check`, so that a report
            may advise them.
        in_numpy: Whether it is NumPy code, which computes in float64 whatever the leaves' dtypes.
        roundoff: The unit roundoff of arithmetic in it that no trace shows, as far as it is known.
    """

    author: Line | None = None
    takes_options = True
    in_numpy = False
    roundoff = FLOAT64

    def derivative(self, fn: Flat, mode: str, count: int) -> Flat:
        """A function from `count` leaves and their seeds, to the outputs and then the derivatives.

        In mode "rev" the seeds are cotangents, one for each output, and the derivatives are
        gradients, one for each leaf. In "fwd" and "lin" both are tangents.
        """
        return differentiate(fn, mode, count)
