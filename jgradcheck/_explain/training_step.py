"""The usual mistakes in a gradient that the user computes.

A hint is given only for a leaf that is wrong, and only if the trace holds the thing to look for.
"""

import math
from collections.abc import Iterator

import numpy as np

from jgradcheck._judge.findings import Fault
from jgradcheck._measure.judged import Judged
from jgradcheck._numerics.arrays import norm
from jgradcheck._numerics.dataflow import BFLOAT16, FLOAT16
from jgradcheck._program.analyses import training_step as trace_of_step

_MIN_LOSS_SCALE = 2**7  # Those in use are powers of two from about here up.
_MAX_ERROR_OF_SOLVER = 1e-3  # The loosest tolerance that solvers have by default.
_HALF_PRECISION = {FLOAT16: "float16", BFLOAT16: "bfloat16"}

_ONE_SHARE = (
    "It is one device's share: on its way out of the `shard_map` or `pmap`, nothing sums or "
    "averages this leaf's gradient over the devices. Look for a missing `psum` or `pmean`."
)
_MEAN_OF_MEANS = (
    "The line {} divides by a count over one microbatch or device. If those counts differ, a "
    "mean of such means is not the mean over the batch: divide by the total count."
)
_IMPLICIT_SUM = " Under `check_vma`, `jax.grad` itself sums a replicated leaf over the devices."
_APPROXIMATE = "If it is approximate by design, as a solver's adjoint is, allow that with `rtol`."
_SKIPPED = (
    "Your gradient is right in float64, but is zero in its own dtypes. It tests its result with "
    "`isfinite`, so it may be skipping an overflow: check with a smaller loss scale."
)
_OVERFLOWS = (
    "Your gradient is right in float64, but is not finite in float16. Look for a loss scale that "
    "is too large."
)
_FLUSHED = (
    "Your gradient is right in float64, but {} entries are flushed to zero{}. Look for a "
    "loss scale that is missing, too small, or removed before the cast back to float32."
)


def mistakes_by_factor(judged: Judged, factor: float) -> Iterator[tuple[float, str]]:
    """The factors that the gradient's own structure could put in it, each with its sentence."""
    traces = judged.subcheck.evaluators.traces
    if traces is None:
        return
    devices = trace_of_step.device_counts(traces.derivative)
    parts = dict.fromkeys(devices, "devices")
    if (passes := trace_of_step.microbatches(traces.derivative)) > 1:
        parts = {count * passes: "microbatches on all devices" for count in devices} | parts
        parts[passes] = "devices, and of microbatches" if passes in devices else "microbatches"
    remark = _IMPLICIT_SUM if trace_of_step.sums_implicitly(traces.derivative) else ""
    for count, what in parts.items():
        mistake = f"look for a sum in place of a mean over them.{remark}"
        yield count, f"That is the number of {what}: {mistake}"
        yield 1 / count, f"The number of {what} is {count}: look for a mean that is taken twice."
    power = round(math.log2(abs(factor)))
    if 2 ** abs(power) >= _MIN_LOSS_SCALE and traces.flows[judged.leaf].working == FLOAT16:
        mistake = "never removed" if power > 0 else "removed twice"
        yield 2.0**power, f"That is 2^{power}: look for a loss scale that is {mistake}."


def hint(judged: Judged, *, has_pattern: bool) -> str:
    """What the trace shows about a wrong formula. Empty if it shows nothing."""
    subcheck, traces = judged.subcheck, judged.subcheck.evaluators.traces
    if traces is None or subcheck.mode != "rev":
        is_slight = not has_pattern and judged.finding.error < _MAX_ERROR_OF_SOLVER
        return _APPROXIMATE if is_slight else ""
    count, result = len(subcheck.base.xs), len(subcheck.base.outputs.arrays) + judged.leaf
    if trace_of_step.unreduced_results(traces.derivative, count)[result]:
        return _ONE_SHARE
    if has_pattern:
        return ""
    line = trace_of_step.division_by_local_count(traces.derivative, count, result)
    return _MEAN_OF_MEANS.format(line) if line else ""


def loss_sentence(judged: Judged, usual: str) -> str:
    """For a gradient that is lost to rounding: the `usual` sentence, or one about its range."""
    assert judged.group is not None
    own = judged.subcheck.evaluators.own
    real, true = own.derivative(judged.leaf), judged.group.evaluator.derivative(judged.leaf)
    dtype = _HALF_PRECISION.get(own.flows[judged.leaf].working)
    flushed, traces = (real == 0) & (true != 0), judged.subcheck.evaluators.traces
    if not real.any() and traces and trace_of_step.tests_for_overflow(traces.derivative):
        return _SKIPPED
    if not np.isfinite(real).all() and dtype == "float16":
        return _OVERFLOWS
    if judged.finding.reason is Fault.LOST_IN_DTYPE and 2 * norm(true[flushed]) > norm(real - true):
        count = f"{np.count_nonzero(flushed):,} of {flushed.size:,}"
        return _FLUSHED.format(count, f" in {dtype}" if dtype else "")
    return f"{usual} Its narrowest dtype is {dtype}." if dtype else usual
