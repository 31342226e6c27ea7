"""The search: screen many candidates, let the judge confirm the worst, and simplify a find."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from jgradcheck._explore import reproduce
from jgradcheck._explore.among_shapes import among_shapes
from jgradcheck._explore.among_values import AmongValues
from jgradcheck._explore.contexts import contexts
from jgradcheck._explore.plan import POINTS_PER_COMPILATION
from jgradcheck._explore.screen import Screen
from jgradcheck._explore.searcher import Searcher
from jgradcheck._explore.space import Point, Space
from jgradcheck._explore.trial import Find, Function, Trial
from jgradcheck._options import Options, SearchOptions
from jgradcheck._report.results import Report, Search, Verdict, Witness
from jgradcheck._runtime.progress import Meter


def search_around(
    fn: Function, args: Sequence[Any], options: Options, search: SearchOptions, meter: Meter
) -> Report:
    """Check the example, then search around it. The report is that of the first find, if any."""
    space = Space(fn, args, options, search.within, integers="integers" in search.vary)
    example = Trial(fn, space.args(space.example), options)
    # The example is checked first, so that the function's own errors come through.
    ordinary = example.report(fn)
    if ordinary.verdict is Verdict.FAIL:
        witness = _witness(Find(example, "it is wrong at the example itself"), space)
        only_example = Search(points=1, shapes=0, contexts=0, skipped=0)
        return replace(ordinary, witness=witness, search=only_example)

    searcher = Searcher(space, search, meter, passed=ordinary.ok)
    if (find := next(_finds(searcher), None)) is not None:
        searcher.unreached = ()
        report = replace(find.trial.report(fn), witness=_witness(find, space))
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
        code=reproduce.code(trial, space.fn, space.options),
    )


def _finds(searcher: Searcher) -> Iterator[Find]:
    """Yield finds lazily: among values first, then among contexts, then among shapes."""
    for screen in searcher.screens:
        yield from AmongValues(searcher, screen).finds()
    if (sound := searcher.sound) is None:
        # Contexts and shapes are tried at a point where the gradient is right. Without one, we
        # could not tell whether they or the point caused a failure.
        return
    for screen in searcher.screens if "contexts" in searcher.vary else ():
        yield from _among_contexts(searcher, screen, sound)
    for screen in searcher.screens if "shapes" in searcher.vary else ():
        yield from among_shapes(searcher, screen, sound)


def _among_contexts(searcher: Searcher, screen: Screen, point: Point) -> Iterator[Find]:
    searcher.meter.doing = "trying contexts"
    for trial in contexts(screen, point):
        verdict = searcher.verdict(trial) if trial else Verdict.PASS
        searcher.contexts += 1
        searcher.skipped += verdict is Verdict.INCONCLUSIVE
        searcher.meter.count(POINTS_PER_COMPILATION // 4)
        if trial and verdict is Verdict.FAIL:
            yield Find(trial, "the arguments are ordinary")
