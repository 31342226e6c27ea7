"""What a check returns."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
    # Undecided.
    KINK = "kink"
    JUMP = "jump"
    UNDEFINED = "undefined"
    NOT_REPEATABLE = "not repeatable"
    UNRESOLVED = "unresolved"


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
        analytic: Autodiff's derivative of that output in that entry.
        numeric: The same from differences. In `FORWARD_DIFFERS` the two are values of the output.
        uncertainty: The error bar of `numeric`.
        slopes: The slopes from the left and from the right.
        error_by_step: (relative step, relative gap) for each step tried, coarse to fine.
        wrong_entries: (flat index, relative gap) for each entry that was measured alone and is
            wrong. It is a sample when the leaf is large.
    """

    path: str
    order: int
    mode: str
    verdict: Verdict
    error: float
    sensitivity: float
    rounding: float = field(default=math.nan, compare=False)  # NaN would make equal results differ.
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
class RuleResult:
    """A `custom_vjp` or `custom_jvp` rule that was checked alone, at the values that it saw.

    Attributes:
        name: The decorated function.
        kind: `"custom_vjp"` or `"custom_jvp"`.
        file: The file that defines it.
        line: The line in that file.
        call_site: `file:line` of the call, if it is known.
        verdict: The worst outcome over its operands and calls.
        error: The largest relative gap.
        sensitivity: As for a leaf, for the least sensitive operand that has a gradient.
        calls: How often Python called it, which under `jit` is once for each trace. None, and the
            rest are empty, unless the report is of a watch.
        test: The test that supplied the arguments behind the verdict.
        signatures: The sets of shapes and dtypes that were checked.
        intended: Whether it is declared to differ. Then it is not checked, and is inconclusive.
        detail: Why it is undecided, or what was left out.
        replay: A command that shows its fault again.
        report: The check behind the verdict.
    """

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
    report: "Report | None" = None


@dataclass(frozen=True, kw_only=True)
class Witness:
    """The simplest place that `explore` found where the gradient is wrong.

    Attributes:
        args: Arguments for the function.
        context: None if `check(fn, *args)` shows the fault, else a phrase such as `"under vmap"`.
        summary: What matters about the arguments, such as `"x[2] is exactly 0"`.
        code: Python that shows the fault again.
    """

    args: tuple[Any, ...] = field(compare=False)  # Arrays have no one truth value; `code` has them.
    context: str | None
    summary: str
    code: str


@dataclass(frozen=True, kw_only=True)
class Search:
    """What `explore` tried.

    Attributes:
        points: Sets of values and integers, the example included.
        shapes: Other shapes that the function accepts.
        contexts: Other ways of using it, such as under `vmap`.
        skipped: Those of all three that had no derivative to judge, or that it refused.
        unreached: The branches of the function and its rules that no point took.
    """

    points: int
    shapes: int
    contexts: int
    skipped: int
    unreached: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """The result of a check. It is true when the verdict is `"pass"`.

    Attributes:
        function: The name of the function that was checked.
        verdict: The worst outcome among the leaves.
        leaves: One result for each leaf, order and mode.
        culprits: The rules or lines at fault.
        rules: The custom rules that were checked alone. For a watch, every rule.
        notes: What else is worth knowing. A note never changes the verdict.
        evaluations: Calls of the function; a batch of 8 counts as 8.
        seed: The seed that replays the check.
        backend: Where the gradient under test ran: `"cpu"`, `"gpu"` or `"tpu"`.
        route: How differences were taken, such as `"float64 on cpu"`.
        kind: The call that made the report: `"check"`, `"compare"`, `"audit"`, `"explore"` or
            `"watch"`.
        witness: Where `explore` found the gradient wrong. The leaves and culprits are from there.
        search: What `explore` tried.
    """

    function: str
    verdict: Verdict
    leaves: tuple[LeafResult, ...]
    culprits: tuple[Culprit, ...] = ()
    rules: tuple[RuleResult, ...] = ()
    notes: tuple[str, ...] = ()
    evaluations: int = 0
    seed: int = 0
    backend: str = "cpu"
    route: str = ""
    kind: str = "check"
    witness: Witness | None = None
    search: Search | None = None

    @property
    def ok(self) -> bool:
        """Whether the verdict is `"pass"`."""
        return self.verdict is Verdict.PASS

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        from jgradcheck._report.text import render

        return render(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from jgradcheck._report.html import render

        return render(self)

    def plot(self) -> "Figure":
        """The error against the step size, and where the wrong entries lie. Needs Matplotlib."""
        from jgradcheck._report.plot import draw

        return draw(self)

    def to_json(self) -> str:
        """The report as versioned JSON text, which `from_json` loads."""
        from jgradcheck._report.storage import dumps

        return dumps(self)

    @staticmethod
    def from_json(text: str) -> "Report":
        """The report that `to_json` wrote."""
        from jgradcheck._report.storage import loads

        return loads(text)
