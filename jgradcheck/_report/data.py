"""The fields of a report and of its parts, without the methods that print or store them.

The modules that write text, HTML, JSON and plots import this one. `results.py` imports those, and
adds the methods to make the public `Report`. This order keeps the imports free of cycles.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

Number = float | complex


class Verdict(StrEnum):
    """The outcome of a check, for one leaf or for the whole function."""

    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """A failure outweighs an undecided result, which outweighs a pass."""
    return max(verdicts, key=[Verdict.PASS, Verdict.INCONCLUSIVE, Verdict.FAIL].index)


class Cause(StrEnum):
    """Why a leaf did not pass. A failure that fits no pattern has no cause."""

    # Failures.
    FLIPPED_SIGN = "flipped sign"
    CONSTANT_FACTOR = "constant factor"
    MISSING_CONJUGATE = "missing conjugate"
    TRANSPOSED = "transposed"
    ZERO = "zero"
    NON_FINITE = "non-finite"
    LOST_IN_DTYPE = "lost in dtype"
    FORWARD_DIFFERS = "forward value differs"
    STRAIGHT_THROUGH = "straight-through"
    RAISES = "raises an error"
    # Undecided.
    KINK = "kink"
    JUMP = "jump"
    UNDEFINED = "undefined"
    NOT_REPEATABLE = "not repeatable"
    UNRESOLVED = "unresolved"


@dataclass(frozen=True, kw_only=True)
class Estimator:
    """What a check with `average_over` saw of one leaf's random gradient.

    Attributes:
        mean: The norm of its mean, at the point.
        deviation: Its standard deviation there: the root mean square distance from that mean.
        draws: How many draws went into the leaf's verdict.
        convergence: After each round, along a unit direction near the estimator's mean: the draws,
            the estimator's mean, its standard error, the true slope, and its standard error.
    """

    mean: float
    deviation: float
    draws: int
    convergence: tuple[tuple[int, float, float, float, float], ...] = ()


@dataclass(frozen=True, kw_only=True)
class LeafResult:
    """The result for one input array, at one order and in one mode.

    Attributes:
        path: The leaf in the user's names, such as `params['dense']['bias']`.
        order: The order of the derivative.
        mode: `"rev"` or `"fwd"`, or `"lin"` for `jax.linearize`.
        verdict: The outcome for this leaf.
        error: The gap between autodiff and differences, relative to the leaf's whole gradient. NaN
            where none could be measured.
        sensitivity: The smallest uniform relative error of the leaf's gradient that the check
            would have caught. Infinite where the gradient is zero.
        rounding: How far the gradient in your dtypes is from the exact one, relative to the leaf's
            gradient. NaN where it was not measured.
        cause: Why the leaf did not pass, if a known pattern fits.
        detail: The cause in a sentence or two, with what to try. For a pass it is empty, unless
            the leaf passes for a reason other than its sensitivity or a zero gradient.
        shape: The leaf's shape.
        dtype: The name of the leaf's dtype.
        index: The worst entry. It and the next six are None for a pass, where unknown, and where
            diagnosis ran out of its budget.
        extent: How much of the leaf is affected: `"one entry"`, `"row 3"`, `"the whole leaf"`.
        output: The output entry whose derivative is quoted, such as `output['loss']`.
        analytic: The derivative under test, of that output in that entry. It is computed in your
            dtypes, and with a cotangent of 1 unless `cotangent` says otherwise.
        numeric: The same from differences, or from what it is `compared_with`. In
            `FORWARD_DIFFERS` the two are values of the output.
        uncertainty: The error bound of `numeric`.
        slopes: The slopes from the left and from the right.
        error_by_step: (relative step, relative gap) for each step tried, coarse to fine.
        wrong_entries: (flat index, relative gap) for each entry that was measured alone and is
            wrong. It is a sample when the leaf is large.
        cotangent: The cotangent, or in forward mode the tangent, that gives `analytic` and
            `numeric`. It is 1 unless the entry is right for 1 and wrong for this one.
        entry_shows_fault: False if a leaf is wrong, but `analytic` and `numeric` are too close to
            show it. The text then leaves them out.
        supplied_by: The function that supplied the derivative under test. Empty for autodiff.
        compared_with: `"reference"`, `"surrogate"` or `"autodiff"`, if that gave `numeric`.
            Otherwise empty.
        jacobian_entry: If there are several outputs, the row and column of the quoted derivative
            in the leaf's Jacobian, with the outputs and the leaf each flattened.
        estimator: With `average_over`, the leaf's noise and the course of its draws. `analytic` is
            then the estimator's mean, along a unit direction if there is no `index`.
        analytic_uncertainty: The standard error of that mean. `uncertainty` is then one too.
    """

    path: str
    order: int
    mode: str
    verdict: Verdict
    error: float
    sensitivity: float
    # It is left out of `==`, because a NaN would make equal results differ.
    rounding: float = field(default=math.nan, compare=False)
    cause: Cause | None = None
    detail: str = ""
    shape: tuple[int, ...] = ()
    dtype: str = ""
    index: tuple[int, ...] | None = None
    extent: str | None = None
    output: str | None = None
    analytic: Number | None = None
    numeric: Number | None = None
    uncertainty: float | None = None
    slopes: tuple[Number, Number] | None = None
    error_by_step: tuple[tuple[float, float], ...] = ()
    wrong_entries: tuple[tuple[int, float], ...] = ()
    cotangent: float = 1.0
    entry_shows_fault: bool = True
    supplied_by: str = ""
    compared_with: str = ""
    jacobian_entry: tuple[int, int] | None = None
    estimator: Estimator | None = None
    analytic_uncertainty: float | None = None


@dataclass(frozen=True, kw_only=True)
class Culprit:
    """The rule or line that made a gradient wrong.

    Attributes:
        name: The decorated function of a custom rule, else the user's function holding the line.
        file: The source file.
        line: The line in it.
        call_site: `file:line` of the call, if it is known.
        why: The evidence, in a sentence.
    """

    name: str
    file: str
    line: int
    call_site: str | None
    why: str


@dataclass(frozen=True, kw_only=True)
class RuleData:
    """The fields of a `RuleResult`, which documents them."""

    name: str
    kind: str
    file: str
    line: int
    call_site: str | None
    verdict: Verdict
    error: float
    sensitivity: float
    calls: int | None = None
    test: str = ""
    signatures: tuple[str, ...] = ()
    intended: bool = False
    detail: str = ""
    replay: str = ""
    report: "ReportData | None" = None
    step: int | None = None
    checked: int = 0
    executions: int = 0
    known_failure: bool = False


@dataclass(frozen=True, kw_only=True)
class Witness:
    """Where the gradient is wrong: the simplest place that `explore` found, or a watched step.

    Attributes:
        args: Arguments for the function.
        context: None if `check(fn, *args)` shows the fault, else a phrase such as `"under vmap"`.
        summary: What matters about the arguments, such as `"x[2] is exactly 0"`.
        code: Python that shows the fault again.
        names: For a watched gradient, the name of each of `args`. The loss's own come first, and
            then any variables that it closes over.
    """

    # `==` on arrays gives no single truth value, so witnesses are compared by `code`, which has
    # them.
    args: tuple[Any, ...] = field(compare=False)
    context: str | None
    summary: str
    code: str
    names: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Search:
    """What `explore` tried.

    Attributes:
        points: Sets of values and integers, the example included.
        shapes: Other shapes that the function accepts.
        contexts: Other ways of using it, such as under `vmap`.
        skipped: How many of all these could not be judged, or made the function raise.
        unreached: The branches of the function and its rules that no point took.
        left_out: A phrase for each thing that the search would have tried, but could not afford.
        cut_short: Whether it ran out of time. Only then may the same seed give another result.
        against_reference: Whether it compared the function with a `reference`.
    """

    points: int
    shapes: int
    contexts: int
    skipped: int
    unreached: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    cut_short: bool = False
    against_reference: bool = False


@dataclass(frozen=True, kw_only=True, repr=False)
class ReportData:
    """The fields of a `Report`, which documents them."""

    function: str
    verdict: Verdict
    leaves: tuple[LeafResult, ...]
    culprits: tuple[Culprit, ...] = ()
    rules: tuple[RuleData, ...] = ()
    notes: tuple[str, ...] = ()
    evaluations: int = 0
    seed: int = 0
    backend: str = "cpu"
    route: str = ""
    kind: str = "check"
    witness: Witness | None = None
    search: Search | None = None
    preface: str = ""
    objections: tuple[str, ...] = ()
    known_failures: tuple[str, ...] | None = None
    averaged_over: str = ""
    false_alarm_chance: float | None = None

    @property
    def ok(self) -> bool:
        """Whether the verdict is `"pass"`."""
        return self.verdict is Verdict.PASS
