"""The custom rules that one leaf's derivative passes through, and plain autodiff without them."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._evaluate.evaluators import Evaluators
from jgradcheck._judge.differences import Location
from jgradcheck._judge.evidence import PartResult, PlainSlope
from jgradcheck._judge.thresholds import MAX_SENSITIVITY_FOR_PASS
from jgradcheck._measure.noise import DerivativeNoise
from jgradcheck._measure.rules import Inspector, part_result
from jgradcheck._measure.subcheck import Subcheck
from jgradcheck._numerics.arrays import only, size_of
from jgradcheck._program.analyses.suspects import Suspect
from jgradcheck._program.analyses.training_step import dtype_of_pass
from jgradcheck._program.core.dtypes import roundoff
from jgradcheck._program.core.walk import union
from jgradcheck._program.interpreters.widen import Rounded
from jgradcheck._program.transforms import variants
from jgradcheck._report.results import Verdict
from jgradcheck._runtime.errors import Attempt


class LeafRules:
    """Implements `RuleEvidence`."""

    def __init__(self, subcheck: Subcheck, leaf: int, inspector: Inspector) -> None:
        self._subcheck, self.leaf, self._inspector = subcheck, leaf, inspector
        # The leaf as a bit mask. A higher order's seed stands for all of the user's leaves.
        self._mask = 1 << leaf if leaf < len(subcheck.base.xs) else -1

    @cached_property
    def _rules(self) -> list[Suspect]:
        return [rule for rule in self._inspector.outermost if union(rule.masks) & self._mask]

    @cached_property
    def _irreplaceable(self) -> list[Suspect]:
        return [rule for rule in self._rules if rule.irreplaceable]

    def plain_slope(self, at: Location) -> PlainSlope | None:
        claimed, plain = self._subcheck.evaluators.widened, self._subcheck.without_rules_or_stops
        if plain is None and self._subcheck.base.claim.author:
            # Autodiff cannot replace what the caller supplied, so it is an irreplaceable rule.
            return PlainSlope(0.0, at.size, complete=False)
        if plain is None or plain.widened is None or claimed is None:
            return None
        vector = at.direction if at.entry is None else only(at.direction, at.entry)
        ours, theirs = (e.terms(self.leaf, vector, at.weights) for e in (claimed, plain.widened))
        noise = DerivativeNoise(plain.widened, self.leaf)
        if not np.isfinite(theirs).all():  # A rule may be there because plain autodiff gives NaN.
            change = math.inf
        elif not ours.any() and noise.is_all_noise(vector, at.weights):
            change = 0.0
        else:
            change = size_of(ours - theirs)
        return PlainSlope(change, max(size_of(ours), at.size), complete=not self._irreplaceable)

    def checked_alone(self, *, irreplaceable: bool = False) -> list[PartResult]:
        inspections = self._inspector.inspect(self._irreplaceable if irreplaceable else self._rules)
        return [found.result(self._mask) for found in inspections]

    def first_calls_alone(self) -> list[PartResult]:
        results = []
        for found in self._inspector.each(self._inspector.likeliest(self._rules), self._rules):
            results.append(found.result(self._mask))
            if results[-1].verdict is Verdict.FAIL:
                break
        return results

    def code_around(self) -> PartResult:
        subcheck, base = self._subcheck, self._subcheck.base
        assert base.program is not None
        options = replace(subcheck.options, max_rounding=math.inf)
        with Attempt("cut the rules out"):  # That fails inside a linear solve, for example.
            fn = variants.around(base.program, base.xs, [rule.site for rule in self._irreplaceable])
            copy = subcheck.of_copy(fn, options)
            return part_result([self._inspector.judge_leaf(copy, self.leaf)])
        return part_result([])

    def _narrower_pass(self, plain: Evaluators) -> object:
        """In mixed precision: the dtype of a supplied gradient's pass, if that is narrower."""
        traces, count = self._subcheck.evaluators.traces, len(self._subcheck.base.xs)
        dtype = traces and dtype_of_pass(traces.derivative, count)
        return dtype if dtype and roundoff(dtype) > plain.own.flows[self.leaf].working else None

    def plain_autodiff(self, error_of: Callable[[Evaluator], float]) -> Evaluator | None:
        """What the rules' rounding is held to. None if plain autodiff cannot serve for that."""
        subcheck = self._subcheck
        is_kernel = bool(self._irreplaceable)
        reference = subcheck.reference if is_kernel else None
        if (plain := reference or subcheck.without_rules) is None:
            return None
        # Without a reference, autodiff has no plain version of a kernel to run, so we emulate one.
        baseline = plain.rounded_as_function if is_kernel and not reference else plain.own
        if subcheck.base.claim.author and plain.widened and (dtype := self._narrower_pass(plain)):
            baseline = plain.widened.with_interpreter(Rounded, subcheck.base.backend, 1.0, dtype)
        if baseline is None or math.isinf(error := error_of(baseline)):
            return None
        if error <= MAX_SENSITIVITY_FOR_PASS:
            return baseline
        # Without its rule, a straight-through estimator has another gradient altogether.
        same_formula = plain.widened and error_of(plain.widened) <= MAX_SENSITIVITY_FOR_PASS
        return baseline if same_formula else None
