"""Check every custom rule of a program alone."""

from dataclasses import replace

from jgradcheck._check import Tally, inspector_for
from jgradcheck._diagnosis.rules import innermost
from jgradcheck._options import Options
from jgradcheck._program.suspects import is_rule, reached
from jgradcheck._subject import Subject


def audit_rules(subject: Subject, options: Options) -> Tally:
    if subject.program is None:
        subject.fn(*subject.xs)  # The function's own error, if that is why it has no trace.
        raise TypeError(
            "`fn` cannot be traced, so its rules cannot be found. Use `check`, which runs such a "
            "function step by step, on `fn` or on each rule."
        )
    tally = Tally()
    inspector = inspector_for(subject, options, tally.meter, detailed=True)
    found = inspector.inspect(reached(subject.program, range(len(subject.xs)), is_rule))
    for inspection in found:
        name = inspection.suspect.definition.name
        tally.leaves += [replace(leaf, path=f"{name}: {leaf.path}") for leaf in inspection.leaves]
    tally.culprits += [inspection.culprit() for inspection in innermost(found)]
    tally.add_rules(inspector)
    tally.routes.append("each rule alone")
    if not found:
        tally.notes.append("No custom rule was checked. Use `check` for the function as a whole.")
    return tally
