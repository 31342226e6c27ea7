"""The search: screen many candidates, let the judge confirm the worst, and simplify a find."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from jgradcheck._explore import reproduce
from jgradcheck._explore.among_shapes import among_shapes
from jgradcheck._explore.among_values import AmongValues
from jgradcheck._explore.contexts import contexts
from jgradcheck._explore.plan import POINTS_PER_COMPILATION
from jgradcheck._explore.repeated import modes_to_repeat, repeated_find
from jgradcheck._explore.screen import Screen
from jgradcheck._explore.searcher import Searcher
from jgradcheck._explore.space import Point, Space
from jgradcheck._explore.trial import Find, Function, Trial
from jgradcheck._options import Options, SearchOptions
from jgradcheck._report.results import Report, Verdict, Witness
from jgradcheck._runtime.errors import Attempt
from jgradcheck._runtime.progress import Meter

_ORDINARY = "the arguments are ordinary"
# A slow kernel must not use up the time of the whole search in this one context.
_SHARE_FOR_REPEATS = 1 / 4


def search_around(
    fn: Function, args: Sequence[Any], options: Options, search: SearchOptions, meter: Meter
) -> Report:
    """Check the example, then search around it. The report is that of the first find, if any."""
    integers, plain = "integers" in search.vary, search.reference
    space = Space(fn, args, options, search.within, integers=integers, plain_version=plain)
    example = Trial.at(space, space.args(space.example))
    # The example is checked first, so that the function's own errors come through.
    ordinary = example.report(fn)
    searcher = Searcher(space, search, meter, passed=ordinary.ok)
    # A fault that comes and goes would make the result of any check a matter of luck, that of the
    # example included. So we look for one before anything else.
    find = _in_repeated_runs(searcher, example) if "contexts" in search.vary else None
    if find is None and ordinary.verdict is Verdict.FAIL:
        witness = _witness(Find(example, "it is wrong at the example itself"), space)
        report = replace(ordinary, witness=witness, evaluations=0)
        searcher.skipped = 0
    elif (find := find or _first_find(searcher)) is not None:
        searcher.unreached = ()
        report = replace(find.report(fn), witness=_witness(find, space))
    elif ordinary.ok or searcher.sound is None:
        report = replace(ordinary, notes=(*ordinary.notes, *searcher.notes), evaluations=0)
    else:
        report = searcher.trial(searcher.space.args(searcher.sound)).report(fn)
        note = "The example could not be judged, so the figures are for a point near it."
        report = replace(report, notes=(*report.notes, note, *searcher.notes))
    evaluations = ordinary.evaluations + searcher.evaluations + report.evaluations
    return replace(report, search=searcher.record(), evaluations=evaluations)


def _witness(find: Find, space: Space) -> Witness:
    trial = find.trial
    return Witness(
        args=trial.witness_args or trial.args,
        context=trial.context,
        summary=find.summary,
        code=reproduce.code(trial, space.fn, space.options, space.plain_version),
    )


def _in_repeated_runs(searcher: Searcher, example: Trial) -> Find | None:
    searcher.meter.doing = "repeating"
    for mode, traces in modes_to_repeat(example):
        stage = searcher.clock.stage("repeated runs", _SHARE_FOR_REPEATS)
        with stage, Attempt("take the derivative repeatedly"):
            find = repeated_find(example, mode, traces, searcher.clock, searcher.checks)
            searcher.contexts += 1
            if find is not None:
                return find
    return None


def _first_find(searcher: Searcher) -> Find | None:
    """Look among values first, then among contexts, then among shapes."""
    with searcher.clock.stage("all other values, contexts and shapes"):
        searcher.start()
    for what, finds in _stages(searcher):
        with searcher.clock.stage(what):
            if (find := next(finds, None)) is not None:
                return find
    return searcher.raised


def _stages(searcher: Searcher) -> Iterator[tuple[str, Iterator[Find]]]:
    """For each stage, what is left out if its time runs out, and its finds."""
    for screen in searcher.screens:
        yield "the full checks of some screened points", AmongValues(searcher, screen).finds()
    if (sound := searcher.sound) is None:
        # Contexts and shapes are tried at a point where the gradient is right. Without one, we
        # could not tell whether they or the point caused a failure.
        return
    # A supplied gradient gets no cotangent, and is called only in the way that its author wrote.
    has_contexts = "contexts" in searcher.vary and searcher.space.options.grad is None
    for screen in searcher.screens if has_contexts else ():
        yield "the remaining contexts", _among_contexts(searcher, screen, sound)
    for screen in searcher.screens if "shapes" in searcher.vary else ():
        yield "the remaining shapes", among_shapes(searcher, screen, sound)


def _among_contexts(searcher: Searcher, screen: Screen, point: Point) -> Iterator[Find]:
    searcher.meter.doing = "trying contexts"
    searcher.clock.require()
    for trial in contexts(screen, point):
        verdict = searcher.verdict(trial) if trial else Verdict.PASS
        searcher.contexts += 1
        searcher.skipped += verdict is Verdict.INCONCLUSIVE
        searcher.meter.count(POINTS_PER_COMPILATION // 4)
        if trial and verdict is Verdict.FAIL:
            yield Find(trial, _ORDINARY)
        if trial and verdict is Verdict.INCONCLUSIVE and searcher.raised is None:
            searcher.raised = searcher.raising(trial, _ORDINARY)
        searcher.clock.require()
