"""Listens to JAX, and keeps the arguments of some calls of the rules that are watched."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from jgradcheck._program.core.walk import jaxprs_in
from jgradcheck._program.core.written import HELPERS, is_root, of_primitive
from jgradcheck._runtime.x64 import x64_enabled
from jgradcheck._watch import bound_rules, internals, limits
from jgradcheck._watch.callers import KnownRule, calling_frame, functions_of, state_of, tracers_in
from jgradcheck._watch.executions import Executions
from jgradcheck._watch.guard import Guard
from jgradcheck._watch.hijax_rules import as_rule, derivative_of
from jgradcheck._watch.identity import Identity
from jgradcheck._watch.internals import Run
from jgradcheck._watch.recording import Capture, Recording, RuleRecord
from jgradcheck._watch.scope import Scope
from jgradcheck._watch.sources import Source, Unrecordable, is_array, is_tracer, source_of
from jgradcheck._watch.state import settings_among
from jgradcheck._watch.taps import Anchored, Anchors, Call, EnclosingRun, serials


class Recorder:
    """A `Listener` that fills a `Recording`.

    All its own work runs inside a `Guard`, so an error is noted for the report and never reaches
    the user. The user's operation, `run`, is always called outside one.
    """

    def __init__(self, scope: Scope, running_test: Callable[[], str]) -> None:
        self.recording, self._test = Recording(), running_test
        self._scope, self._anchors = scope, Anchors()
        self._known: WeakKeyDictionary[Any, tuple[int, KnownRule | None]] = WeakKeyDictionary()
        self._primitives: dict[Any, bool] = {}
        self._arrays: dict[int, np.ndarray] = {}  # The last copy of each closed-over NumPy array.
        self._thread = threading.local()

    def rule(self, called: Any, args: Sequence[Any], kwargs: Mapping[str, Any], run: Run) -> Any:
        def rule_and_operands() -> tuple[Any, Sequence[Any]] | None:
            if is_root(called):
                return bound_rules.of_root(called, args)
            return (rule, args) if (rule := as_rule(called)) else None

        return self._calling(rule_and_operands, kwargs, run)

    def primitive(self, primitive: Any, params: Any, operands: Sequence[Any], run: Run) -> Any:
        if self._may_be_rule(primitive):

            def rule_and_operands() -> tuple[Any, Sequence[Any]] | None:
                rule = bound_rules.of_bind(primitive, params, self._scope.holds)
                return (rule, operands) if rule else None

            run = partial(self._calling, rule_and_operands, {}, run)
        if not (primitive.multiple_results and self._anchors):
            return run()
        return self._enclosing((primitive, params), lambda: jaxprs_in(params), operands, None, run)

    def jaxpr(self, jaxpr: Any, inputs: Any, executions: Executions | None, run: Run) -> Any:
        if not self._anchors:
            return run()
        return self._enclosing(jaxpr, lambda: [jaxpr], inputs, executions, run)

    def _may_be_rule(self, primitive: Any) -> bool:
        """A quick test, since every operation of the program passes through here."""
        if primitive not in self._primitives:
            self._primitives[primitive] = primitive.name in HELPERS
            with Guard("find the rules of a primitive"):
                found = of_primitive(primitive)
                self._primitives[primitive] |= bool(
                    found and self._scope.holds(found.function.file)
                )
        return self._primitives[primitive]

    def _calling(self, rule_and_operands: Callable[[], Any], kwargs: Any, run: Run) -> Any:
        """Run what may be a call of a rule, and record it if it is a watched one."""
        call, record, steps = None, None, dict[Call, int]()
        with Guard("record a call of a rule") as guard:
            rule, args = rule_and_operands() or (None, ())
            known = rule and self._if_watched(rule)
            if known and (record := self._count(known)):
                call, step = self._call(rule, known, record, known.positional(args, kwargs))
                steps = {call: step} if call else {}
        if guard.error:
            self._note(guard, [record] if record else [])
        return self._tapping(call, steps, run) if call else run()

    def _if_watched(self, rule: Any) -> KnownRule | None:
        """What is known of a rule, or None if it is defined outside the watched code."""
        derivative = derivative_of(rule)
        if derivative is None:  # JAX is about to raise its own error for this.
            return None
        # A derivative can be registered again, which makes the object another rule.
        derivative_id, known = self._known.get(rule, (None, None))
        if derivative_id != id(derivative):
            identity = Identity.of(rule)
            lines = [*identity.lines, *identity.given]
            self.recording.touched.update(
                x.file_and_line for x in lines if self._scope.holds(x.file)
            )
            is_watched = any(self._scope.holds(line.file) for line in identity.lines)
            known = KnownRule(rule, identity) if is_watched else None
            self._known[rule] = id(derivative), known
        return known

    def _count(self, known: KnownRule) -> RuleRecord | None:
        """Count a call, and return the rule's record.

        A rule's forward or JVP function often calls the rule itself. That only repeats the call
        that led to it, so it is not counted, and the result is None.
        """
        caller = calling_frame(self._scope, known)
        record = self.recording.records.get(known.identity)
        if record is None:
            call_site = f"{caller.f_code.co_filename}:{caller.f_lineno}" if caller else ""
            record = self.recording.records[known.identity] = RuleRecord(call_site, self._test())
        elif caller and known.is_own(caller.f_code):
            return None
        record.calls += 1
        return record

    def _call(
        self, rule: Any, known: KnownRule, record: RuleRecord, args: Sequence[Any]
    ) -> tuple[Call | None, int]:
        """A call for recording, or None if the rule has enough of its kind, and the call's step."""
        leaves, tree = jax.tree.flatten(args)
        leaves = [source_of(leaf) if is_array(leaf) else leaf for leaf in leaves]
        sources = [leaf for leaf in leaves if isinstance(leaf, Source)]
        signature = ", ".join(_type_name(x.aval.dtype, x.aval.shape) for x in sources)
        # A Python float is usually data. It counts as a setting only in `nondiff_argnums`.
        given = [x for x in leaves if not isinstance(x, float)]
        given += [args[k] for k in rule.nondiff_argnums]
        settings = settings_among(given), known.settings(rule, self._scope, self._test())
        # A call that is being traced into a jaxpr may be wanted at any execution of that jaxpr.
        if any(source.is_staged for source in sources):
            step, is_wanted = 1, record.follows(signature)
        else:
            step, test = record.count_direct(signature, self._test()), self._test()
            is_first = record.wants(
                signature, settings, test, any(x.differentiated for x in sources)
            )
            is_wanted = is_first or record.wants_step(signature, step)
        if not is_wanted:
            return None, step
        roots = [*functions_of(rule), *(x for x in leaves if not isinstance(x, Source))]
        tracers, state = tracers_in(roots), state_of(roots, self._scope)
        if (tracers or state.holds_tracer) and internals.checks_for_leaks():
            raise Unrecordable("it closes over traced values, and JAX was checking for leaks")
        closure = [(tracer, source_of(tracer)) for tracer in tracers]
        self.recording.bytes_held += state.copy_arrays(self._arrays, self._room())
        return Call(known.identity, rule, tree, leaves, closure, state, signature, settings), step

    def _room(self) -> int:
        return limits.BYTES - self.recording.bytes_held

    def _enclosing(
        self,
        operation: Any,
        bodies: Callable[[], Sequence[Any]],
        inputs: Any,
        executions: Executions | None,
        run: Run,
    ) -> Any:
        """Run an operation that holds jaxprs. If there are taps in them, tap this run as well."""
        # While JAX transforms a jaxpr, it runs the parts again. The taps in those parts belong to
        # the outer run, so until that ends we ignore every call that is older than it.
        handled_until = getattr(self._thread, "handled_until", -1)
        taps, new, enclosing, steps = list[Anchored](), list[Anchored](), None, dict[Call, int]()
        with Guard("record the run of a jaxpr") as guard:
            taps = [tap for jaxpr in bodies() for tap in self._anchors.within(jaxpr)]
            new = [t for t in taps if any(call.serial > handled_until for call, _ in t.tap.calls())]
            sources = [source_of(x) for x in inputs] if new and executions is None else []
            is_staged = any(source.is_staged for source in sources)
            steps = {} if is_staged else self._steps(EnclosingRun(operation, [], new), executions)
            if is_staged or any(self._is_wanted(call, step) for call, step in steps.items()):
                enclosing = EnclosingRun(operation, sources or list(map(source_of, inputs)), new)
        if guard.error:
            self._note_all(guard, EnclosingRun(operation, [], new))
        if not taps:
            return run()
        self._thread.handled_until = next(serials)
        try:
            return self._tapping(enclosing, steps, run) if enclosing else run()
        finally:
            self._thread.handled_until = handled_until

    def _steps(self, enclosing: EnclosingRun, executions: Executions | None) -> dict[Call, int]:
        """Count one execution of each rule in a program, and give each call in it its step."""
        steps, of_rule = dict[Call, int](), dict[tuple[Identity, str], int]()
        for call, _ in enclosing.calls():
            record, rule = self.recording.records[call.identity], (call.identity, call.signature)
            if executions is not None:
                record.functions.add(executions)
                of_rule[rule] = executions.count
            elif rule not in of_rule:
                of_rule[rule] = record.count_direct(call.signature, self._test())
            steps[call] = of_rule[rule]
        return steps

    def _is_wanted(self, call: Call, step: int) -> bool:
        record, test = self.recording.records[call.identity], self._test()
        uses = (record.wants(call.signature, call.settings, test, use) for use in (True, False))
        return record.wants_step(call.signature, step) or any(uses)

    def _tapping(self, tap: Call | EnclosingRun, steps: Mapping[Call, int], run: Run) -> Any:
        """Run an operation, and keep its tap.

        If the operation was only traced, the tap is anchored in the jaxpr that is being built. If
        it ran on concrete arrays, it is captured with copies of those.
        """
        with Guard("copy the arguments of a rule") as guard:
            staged = [source.value for source in tap.sources if source.is_staged]
            copied = tap if staged else self._copied(tap)  # Now, since the run may donate them.
        if guard.error:
            self._note_all(guard, tap)
            return run()
        result = run()
        with Guard("keep the arguments of a rule") as guard:
            if isinstance(copied, EnclosingRun):
                copied = replace(copied, results=[jax.typeof(y) for y in result])
            # The results are the better anchors. The inputs may all be variables of an outer jaxpr,
            # and a tap anchored on those would be read even if its own branch is never taken.
            if anchors := _variables(result) or staged:
                self._anchors.add(copied, anchors)
            else:
                self._capture(copied, steps)
        if guard.error:
            self._note_all(guard, tap)
        return result

    def _copied(self, tap: Call | EnclosingRun) -> Call | EnclosingRun:
        if _size(tap) > self._room():
            raise Unrecordable(
                f"its arrays did not fit in the {limits.BYTES >> 30} GiB that are kept"
            )
        if isinstance(tap, EnclosingRun):
            return replace(tap, sources=list(map(_copy, tap.sources)))
        leaves = [_copy(leaf) if isinstance(leaf, Source) else leaf for leaf in tap.leaves]
        return replace(tap, leaves=leaves, closure=[(t, _copy(s)) for t, s in tap.closure])

    def _capture(self, copied: Call | EnclosingRun, steps: Mapping[Call, int]) -> None:
        """Keep a tap with concrete inputs, if any of the calls in it is wanted as a sample."""
        calls, recording = list(copied.calls()), self.recording
        # Take calls from both ends in turn, since the first and the last layer of a model see the
        # most different values.
        by_turns = dict.fromkeys(x for pair in zip(calls, calls[::-1], strict=True) for x in pair)
        taken = {}
        for call, use in by_turns:
            step = steps.get(call) or max(
                steps.values()
            )  # A call that was copied is another object.
            if recording.records[call.identity].take(call, self._test(), use, step):
                taken[call] = step
        if taken:
            context = self._test(), x64_enabled(), internals.present_meshes()
            recording.captures.append(Capture(copied, taken, *context))
            recording.bytes_held += _size(copied)

    def _note_all(self, guard: Guard, tap: Call | EnclosingRun) -> None:
        """Note an error on each rule that is called in a tap."""
        records = []
        with Guard("list the rules that an error affects"):  # This may be the code that failed.
            records = [self.recording.records[call.identity] for call, _ in tap.calls()]
        self._note(guard, records)

    def _note(self, guard: Guard, records: Sequence[RuleRecord]) -> None:
        reason = guard.reason("its arguments could not be recorded")
        for record in records:
            record.trouble = reason
        if guard.is_own_bug and not records:
            self.recording.lost.add(f"Some calls may have been missed, because {reason}.")


@lru_cache(maxsize=1024)
def _type_name(dtype: Any, shape: tuple[int, ...]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"


def _variables(result: Any) -> list[Any]:
    """The jaxpr variables that the tracers in a result stand for."""
    found = []
    for tracer in filter(is_tracer, jax.tree.leaves(result)):
        with suppress(Unrecordable):
            found.append(source_of(tracer))
    return [source.value for source in found if source.is_staged]


def _size(tap: Call | EnclosingRun) -> int:
    return sum(getattr(source.value, "nbytes", 0) for source in tap.sources)


def _copy(source: Source) -> Source:
    """Copy an array, because the user may later delete it, donate it or write into it.

    `device_put` makes the copy without compiling anything.
    """
    if isinstance(source.value, np.ndarray):
        return replace(source, value=source.value.copy())
    if not isinstance(source.value, jax.Array):
        return source
    with internals.outside_traces(), jax.transfer_guard("allow"):
        return replace(source, value=jax.device_put(source.value, may_alias=False))
