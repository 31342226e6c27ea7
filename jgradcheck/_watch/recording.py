"""What has been recorded of each rule, and whether more is wanted. This bounds the memory."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from jgradcheck._watch import limits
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
    """

    call_site: str
    test: str
    calls: int = 0
    trouble: str = ""
    limits_met: set[str] = field(default_factory=set)
    settings: set[Any] = field(default_factory=set)
    taken: dict[str, Counter[tuple[str, Any, bool]]] = field(default_factory=dict)

    def wants(self, signature: str, settings: Any, test: str, differentiated: bool) -> bool:
        """Whether such a call should be kept as a sample.

        Calls under autodiff have a quota of their own, because only they show which operands need a
        derivative.
        """
        if signature not in self.taken:
            return self._has_room(len(self.taken), limits.SIGNATURES, "shapes and dtypes")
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

    def take(self, call: Call, test: str, differentiated: bool) -> bool:
        """Count a call as a sample, if one is wanted."""
        if not self.wants(call.signature, call.settings, test, differentiated):
            return False
        self.taken.setdefault(call.signature, Counter())[test, call.settings, differentiated] += 1
        self.settings.add(call.settings)
        return True


@dataclass(frozen=True)
class Capture:
    """A tap whose inputs are concrete, and are our own copies.

    Attributes:
        calls: The calls inside it that are to be checked.
        x64: Whether JAX had 64-bit types.
        mesh: The mesh that was set, if any.
    """

    tap: Call | EnclosingRun
    calls: frozenset[Call]
    test: str
    x64: bool
    mesh: Any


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
