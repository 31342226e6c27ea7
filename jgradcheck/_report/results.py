"""What a check returns. Code outside `_report` imports all the parts of a report from here."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from jgradcheck._report import storage
from jgradcheck._report.data import Cause as Cause
from jgradcheck._report.data import Culprit as Culprit
from jgradcheck._report.data import Estimator as Estimator
from jgradcheck._report.data import LeafResult as LeafResult
from jgradcheck._report.data import Number as Number
from jgradcheck._report.data import ReportData, RuleData
from jgradcheck._report.data import Search as Search
from jgradcheck._report.data import Verdict as Verdict
from jgradcheck._report.data import Witness as Witness
from jgradcheck._report.data import worst as worst
from jgradcheck._report.html import render as render_html
from jgradcheck._report.text import render as render_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True)
class RuleResult(RuleData):
    """A hand-written derivative that was checked alone, at the values that it saw.

    Attributes:
        name: The decorated function.
        kind: `"custom_vjp"`, `"custom_jvp"`, `"hijax"`, `"primitive"`, `"linear_call"`,
            `"custom_linear_solve"` or `"custom_root"`. It is `"grad"` for a place where a watched
            program takes a gradient, and `name` is then that of the loss.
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
        step: Which execution gave the verdict, from 1. Each trip of a loop counts as one.
        checked: How many executions were checked.
        executions: How many there were.
        known_failure: Whether it is listed in `known_failures`.
    """

    report: "Report | None" = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(ReportData):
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
        route: The precision and device at which differences were taken, such as `"float64 on cpu"`.
        kind: The call that made the report: `"check"`, `"compare"`, `"audit"`, `"explore"` or
            `"watch"`.
        witness: Where `explore` found the gradient wrong. The leaves and culprits are from there.
            For a watch of gradients, the step that went wrong.
        search: What `explore` tried.
        preface: What must be read before the verdict, if anything: that the function is a training
            step, whose own gradient was not judged.
        objections: For a watch, each reason why it fails.
        known_failures: For a watch, the value of that setting that would match this run. None if
            it does already.
        averaged_over: The path of the key that `average_over` named. `evaluations` counts draws.
        false_alarm_chance: With that, the most chance of finding a bias where there is none.
    """

    rules: tuple[RuleResult, ...] = ()

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return render_text(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return render_html(self)

    def plot(self) -> "Figure":
        """The error against the step size, and where the wrong entries lie. Needs Matplotlib."""
        from jgradcheck._report.plot import draw

        return draw(self)

    def to_json(self) -> str:
        """The report as versioned JSON text, which `from_json` loads."""
        return storage.dumps(self)

    @staticmethod
    def from_json(text: str) -> "Report":
        """The report that `to_json` wrote."""
        return storage.loads(text, Report)
