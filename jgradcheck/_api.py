"""The checks that users call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from jgradcheck._explore.search import search_around
from jgradcheck._options import (
    OF_EXPECTATIONS,
    ONLY_OF_CHECK,
    SEARCH_SECONDS,
    VARIATIONS,
    CheckOptions,
    CommonOptions,
    Declaration,
    Options,
    SearchOptions,
    SingleDrawOptions,
    Wrt,
)
from jgradcheck._problem import pose
from jgradcheck._problem.expectation import expectation
from jgradcheck._problem.gradient import prepared
from jgradcheck._report.errors import require_pass
from jgradcheck._report.listeners import publish
from jgradcheck._report.results import Report
from jgradcheck._run import report_on, report_on_expectation, report_on_rules
from jgradcheck._runtime.progress import progress_bar
from jgradcheck._runtime.scope import checking


def check(
    fn: Callable[..., Any],
    *args: Any,
    wrt: Wrt = None,
    order: int = 1,
    modes: Sequence[str] = ("rev",),
    rtol: float | None = None,
    surrogate: Callable[..., Any] | None = None,
    constrain: Mapping[str, str | Callable[[Any], Any]] | None = None,
    exhaustive: bool = False,
    seed: int = 0,
    max_memory: int | None = None,
    progress: bool | None = None,
    max_rounding: float | None = None,
    has_aux: bool = False,
    intended: Sequence[Declaration] = (),
    grad: Callable[..., Any] | bool | None = None,
    average_over: str | int | None = None,
    max_draws: int | None = None,
) -> Report:
    """Compare the derivatives of `fn(*args)` by autodiff, or by `grad`, with finite differences.

    A pass holds at this point only, and for errors above the sensitivity that it states.

    Args:
        fn: The function. Its arguments and outputs may be any pytrees.
        *args: The point. Floating-point leaves are differentiated; the rest stay fixed.
        wrt: The leaves to check: an argument position, a path prefix such as `"params['dense']"`,
            a sequence of those, or a predicate on the path. None checks them all.
        order: Every order of derivative up to this one is checked. It is at most 10.
        modes: Any of `"rev"` for `jax.vjp`, `"fwd"` for `jax.jvp` and `"lin"` for `jax.linearize`.
        rtol: The relative error to allow a gradient that is approximate by design. None derives
            it from the program.
        surrogate: The function whose derivative autodiff is meant to give, as with a
            straight-through estimator.
        constrain: For a path, the directions in which its leaf may move: `"symmetric"`,
            `"hermitian"`, `"lower"`, `"upper"`, or a linear projection of a direction.
        exhaustive: Also move every entry alone, and not only along random directions.
        seed: The same seed gives the same report.
        max_memory: Bytes for a batch of evaluations. None takes a share of what the device has.
        progress: Whether to show a bar. None shows one on long runs, in a terminal or notebook.
        max_rounding: Fail if the gradient in your dtypes is further than this from the exact one,
            relatively. None allows what plain autodiff loses, and `math.inf` judges the
            mathematics alone.
        has_aux: As for `jax.grad`: `fn` returns `(output, aux)`, and `aux` is left out.
        intended: Deliberate departures from the true derivative, which are trusted while all the
            rest is judged. An item is a custom rule or its name, the name of a function whose own
            `stop_gradient` calls are meant, or `"stop_gradient"` for all of those.
        grad: Your own gradient function, to be judged in place of autodiff. It takes `*args`, and
            returns what `jax.grad` or `jax.jacobian` would for `wrt`. Without `wrt`, that is the
            first argument, or the leading arguments if it returns a tuple that matches them. It
            may be JAX code or NumPy code. True means that `fn` returns `(value, gradient)`.
        average_over: The path or position of a PRNG key among the arguments. The check then judges
            whether the gradient's mean over keys is the gradient of the function's mean.
        max_draws: With `average_over`, the most draws to spend. None takes about a minute's worth.

    Returns:
        The report. A wrong gradient is a verdict, not an exception.

    Raises:
        TypeError, ValueError: For bad arguments. What `fn` itself raises comes through unchanged.
    """
    options = Options(
        wrt,
        order,
        modes,
        rtol,
        surrogate,
        constrain,
        exhaustive,
        seed,
        max_memory,
        progress,
        max_rounding,
        has_aux,
        intended,
        grad,
        average_over,
        max_draws,
    )
    with checking(), prepared(fn, args, options) as (function, point, options):
        if average_over is None:
            report = report_on(fn, pose.check(function, point, options), options, "check")
        else:
            report = report_on_expectation(fn, expectation(function, point, options), options)
    return publish(report)


def assert_gradients(
    fn: Callable[..., Any],
    *args: Any,
    allow_inconclusive: bool = False,
    **options: Unpack[CheckOptions],
) -> Report:
    """`check`, as an assertion. It takes the same options, and returns the report.

    Raises:
        GradientError: If a gradient is wrong.
        InconclusiveError: If one could not be judged, unless `allow_inconclusive` is set.
    """
    __tracebackhide__ = True
    Options.parse(options)
    return require_pass(check(fn, *args, **options), allow_inconclusive=allow_inconclusive)


def compare(
    fn: Callable[..., Any],
    reference: Callable[..., Any],
    *args: Any,
    **options: Unpack[CommonOptions],
) -> Report:
    """Check that `fn` has the values and the derivatives of a plain implementation, `reference`.

    It takes the options of `check`, except `surrogate`, `grad` and `average_over`. With `has_aux`,
    both return a pair. With `intended`, the reference gives the values, and the derivatives are
    judged as by `check`.
    """
    if not callable(reference):
        raise TypeError(
            f"`reference` must be callable, not {type(reference).__name__}. "
            "Call compare(fn, reference, *args)."
        )
    parsed = Options.parse(options, without=ONLY_OF_CHECK)
    with checking():
        report = report_on(fn, pose.compare(fn, reference, args, parsed), parsed, "compare")
    return publish(report)


def audit(fn: Callable[..., Any], *args: Any, **options: Unpack[CommonOptions]) -> Report:
    """Check every custom rule inside `fn`, each alone, at the values that it sees in `fn(*args)`.

    It takes the options of `check`, except `surrogate`, `grad` and `average_over`. The report's
    leaves are the rules' operands. With no rule to check, the verdict is inconclusive.
    """
    parsed = Options.parse(options, without=ONLY_OF_CHECK)
    with checking():
        report = report_on_rules(fn, pose.check(fn, args, parsed), parsed)
    return publish(report)


def explore(
    fn: Callable[..., Any],
    *args: Any,
    within: Mapping[str, tuple[float, float]] | None = None,
    vary: Sequence[str] = VARIATIONS,
    budget: int | None = None,
    timeout: float = SEARCH_SECONDS,
    reference: Callable[..., Any] | None = None,
    **options: Unpack[SingleDrawOptions],
) -> Report:
    """Search around one ordinary example for a place where the gradient of `fn` is wrong.

    Args:
        fn: The function.
        *args: The example.
        within: For a path prefix, the range `(low, high)` that the leaf's values stay in.
        vary: What may change: any of `"values"`, `"integers"`, `"shapes"` and `"contexts"`.
        budget: The most points to try. For every 256 of them, it tries one shape. None takes
            4,096, or fewer if the function is costly.
        timeout: The seconds that the search may take after the check of the example, or
            `math.inf`. A compilation that is under way is finished, and a find is still explained.
        reference: A plain version of `fn`. The search is then for a place where `fn` departs from
            it, in value or gradient, as `compare` judges that.
        **options: Those of `check`, except `average_over` and `max_draws`.

    Returns:
        A failure with the simplest find as its `witness`, or else a pass whose `search` says what
        was tried and what was left out. Points without a derivative are counted and skipped.
    """
    parsed = Options.parse(options, without=OF_EXPECTATIONS)
    search = SearchOptions({} if within is None else within, vary, budget, timeout, reference)
    if reference is not None and parsed.surrogate is not None:
        raise TypeError(
            "`reference` and `surrogate` cannot be used together. Pass `reference` if the values "
            "must match too, and `surrogate` if only the derivatives must."
        )
    if reference is not None and parsed.grad is not None:
        raise TypeError(
            "`reference` and `grad` cannot be used together. To judge `grad` against the plain "
            "version, pass that as `fn`."
        )
    with (
        checking(),
        prepared(fn, args, parsed) as (function, point, parsed),
        progress_bar(1, parsed.progress) as bar,
    ):
        report = search_around(function, point, replace(parsed, progress=False), search, bar)
    return publish(report)
