"""What has been recorded of each rule, and whether more is wanted. This bounds the memory."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jgradcheck._watch import limits
from jgradcheck._watch.executions import Executions, is_sampled
from jgradcheck._watch.identity import Identity
from jgradcheck._watch.taps import Call, EnclosingRun


@dataclass
class RuleRecord:
    """The calls of one rule so far.

    Attributes:
        call_site: `file:line` of the first call.
        test: The test that made it.
        trouble: Why the arguments of some call could not be recorded.
        limits_met: A sentence for each limit that left some kind of call unchecked.
        settings: The sets of settings that have a sample.
        taken: For each signature, a count of samples by (test, settings, whether differentiated).
        later: A count of the samples beyond those, by signature and step.
        functions: The executions of each jitted function that it is in.
        direct: How often it has run outside any of those.
    """

    call_site: str
    test: str
    calls: int = 0
    trouble: str = ""
    limits_met: set[str] = field(default_factory=set)
    settings: set[Any] = field(default_factory=set)
    taken: dict[str, Counter[tuple[str, Any, bool]]] = field(default_factory=dict)
    later: Counter[tuple[str, int]] = field(default_factory=Counter)
    functions: set[Executions] = field(default_factory=set)
    direct: int = 0
    _steps: Counter[str] = field(default_factory=Counter)
    _test_of_steps: str = ""

    @property
    def executions(self) -> int:
        return self.direct + sum(function.count for function in self.functions)

    def count_direct(self, signature: str, test: str) -> int:
        """Count an execution outside a jitted function, and return its step within the test."""
        if test != self._test_of_steps:
            self._steps, self._test_of_steps = Counter(), test
        self.direct += 1
        self._steps[signature] += 1
        return self._steps[signature]

    def follows(self, signature: str) -> bool:
        """Whether calls of a signature may be wanted, now or at a later step."""
        known = signature in self.taken
        return known or self._has_room(len(self.taken), limits.SIGNATURES, "shapes and dtypes")

    def wants_step(self, signature: str, step: int) -> bool:
        has_room = self.later[signature, step] < limits.SAMPLES_PER_STEP
        return step > 1 and is_sampled(step) and has_room and signature in self.taken

    def wants(self, signature: str, settings: Any, test: str, differentiated: bool) -> bool:
        """Whether such a call should be kept as one of the first samples.

        Calls under autodiff have a quota of their own, because only they show which operands need a
        derivative.
        """
        if signature not in self.taken:
            return self.follows(signature)
        taken = self.taken[signature]
        alike = sum(count for (*_, use), count in taken.items() if use == differentiated)
        of_test = taken[test, settings, differentiated] if test else 0
        if alike < limits.SAMPLES and of_test < limits.SAMPLES_PER_TEST:
            return True
        is_new = settings not in self.settings
        return is_new and self._has_room(len(self.settings), limits.SETTINGS, "settings")

    def _has_room(self, count: int, limit: int, what: str) -> bool:
        if count >= limit:
            self.limits_met.add(f"Only its first {limit} sets of {what} were checked.")
        return count < limit

    def take(self, call: Call, test: str, differentiated: bool, step: int) -> bool:
        """Count a call as a sample, if one is wanted."""
        if self.wants_step(call.signature, step):
            self.later[call.signature, step] += 1
            return True
        if not self.wants(call.signature, call.settings, test, differentiated):
            return False
        self.taken.setdefault(call.signature, Counter())[test, call.settings, differentiated] += 1
        self.settings.add(call.settings)
        return True


@dataclass(frozen=True)
class Capture:
    """A tap whose inputs are concrete, and are our own copies.

    Attributes:
        calls: The calls inside it that are to be checked, each with the execution that this is.
        x64: Whether JAX had 64-bit types.
        meshes: Those that `jax.set_mesh` and `with mesh:` had set, if any.
    """

    tap: Call | EnclosingRun
    calls: Mapping[Call, int]
    test: str
    x64: bool
    meshes: tuple[Any, Any]


@dataclass
class Recording:
    """Everything that one watch has recorded.

    Attributes:
        touched: The file and line of each function behind any rule that was called.
        lost: A sentence for each bug of ours that struck before it was known which rule it affects.
    """

    records: dict[Identity, RuleRecord] = field(default_factory=dict)
    captures: list[Capture] = field(default_factory=list)
    touched: set[tuple[str, int]] = field(default_factory=set)
    lost: set[str] = field(default_factory=set)
    bytes_held: int = 0
