"""The notes at the end of a report. A note never changes a verdict."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jgradcheck._evaluate.batched import Batched
from jgradcheck._evaluate.evaluators import Evaluators
from jgradcheck._explain import origins
from jgradcheck._judge.findings import Doubt
from jgradcheck._measure.judged import Judged
from jgradcheck._measure.rules import Inspection
from jgradcheck._options import Declaration
from jgradcheck._problem.arguments import argument_of, listing
from jgradcheck._problem.intended import name_of
from jgradcheck._problem.problem import Problem
from jgradcheck._program.analyses.draws import draws_of, is_random
from jgradcheck._program.analyses.inner_gradients import is_training_step
from jgradcheck._program.core.source import defined_at
from jgradcheck._report.figures import ratio
from jgradcheck._report.results import Cause, LeafResult, Verdict


def line_to_paste(declared: Sequence[Declaration], deliberate: Sequence[str]) -> Iterator[str]:
    """The value of `intended` that also trusts the culprits that look deliberate."""
    if deliberate:
        names = list(dict.fromkeys([*map(name_of, declared), *deliberate]))
        yield f"If that is meant, pass intended={json.dumps(names, ensure_ascii=False)}"


def preface(fn: Callable[..., Any], problem: Problem) -> str:
    """For a plain check of a training step: what was differentiated, and what to call instead."""
    is_plain_check = problem.claim.author is None and problem.reference is None
    program = problem.as_written or problem.program
    if not (is_plain_check and program and is_training_step(program)):
        return ""
    name, arguments = defined_at(fn).name, dict.fromkeys(map(argument_of, problem.paths))
    return (
        f"The gradient that `{name}` takes inside was not judged. This check differentiated what "
        f"`{name}` returns, with respect to {listing(list(arguments))}. To judge that gradient, "
        "call `jgradcheck.check(loss, params, batch, grad=my_gradient)`, where `my_gradient` takes "
        "the loss's arguments and returns the gradient as the step computes it."
    )


def of_non_finite_arguments(problem: Problem, leaves: Sequence[LeafResult]) -> Iterator[str]:
    """Only where it may be the cause, since it takes a pass over all the arguments."""
    causes = Cause.UNDEFINED, Cause.NON_FINITE, Cause.UNRESOLVED
    if any(leaf.cause in causes for leaf in leaves) and (words := problem.non_finite()):
        yield f"The arguments are not all finite: {words}."


def of_non_finite_value(leaves: Sequence[Judged]) -> Iterator[str]:
    """For a function that has no finite output at all: the line where that begins."""
    subcheck = leaves[0].subcheck
    is_undefined = any(judged.finding.reason is Doubt.UNDEFINED for judged in leaves)
    if is_undefined and subcheck.options.order == 1 and not subcheck.evaluators.own.finite.any():
        for place in origins.of_value(subcheck.base)[:1]:
            yield f"The value stops being finite at {place.line}, at {place.operation}."


def of_one_draw(problem: Problem) -> Iterator[str]:
    program = problem.program
    if program and is_random(program) and draws_of(program.pruned, len(problem.xs)).needs_averaging:
        yield (
            "The function draws random numbers, and this verdict holds for this draw only. To "
            "judge the gradient's mean, pass the key's name, as in average_over=\"key\"."
        )


def of_evaluators(evaluators: Evaluators) -> Iterator[str]:
    widened = evaluators.widened
    if evaluators.traces is None and not evaluators.problem.eager:
        why = "cannot be compiled as a whole" if evaluators.jit_refused else "cannot be traced"
        author = evaluators.problem.claim.author
        subject = f"`{author.name}`" if author and evaluators.problem.program else "The function"
        yield f"{subject} {why}, so it ran step by step, unjitted."
    if evaluators.widening_error is not None:
        reason = str(evaluators.widening_error).strip().partition("\n")[0][:200]
        yield f"jgradcheck could not run the function in float64 ({reason})."
    if isinstance(widened, Batched) and widened.step_kernel.vmap_failed:
        yield "The function cannot be vmapped, so its steps ran in a loop."


def skipped_rules(inspections: Sequence[Inspection]) -> Iterator[str]:
    skipped = (found.suspect for found in inspections if not found.operands)
    if names := dict.fromkeys(suspect.definition.name for suspect in skipped):
        yield f"These rules could not be checked alone: {', '.join(names)}."


def gaps_within_tolerance(leaves: Sequence[Judged], prefix: str = "") -> Iterator[str]:
    """A note on the largest error that was measured beyond doubt, but is within the tolerance."""
    gaps = [
        (finding.failing_rtol, judged.subcheck.problem.paths[judged.leaf])
        for judged in leaves
        if judged.verdict is Verdict.PASS
        if (finding := judged.finding).failing_rtol is not None
    ]
    if gaps:
        rtol, path = max(gaps)
        yield (
            f"The gradient of {prefix}{path} is off by about {ratio(2 * rtol)} even in exact "
            f"arithmetic. That is within the tolerance for its dtype, but rtol={rtol:.1g} would "
            "fail it."
        )
