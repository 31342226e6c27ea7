"""The options of a check, validated before any work is done."""

import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, TypedDict

Wrt = int | str | Sequence[int | str] | Callable[[str], bool] | None
# A custom rule or its name, a function that holds stops or its name, or "stop_gradient".
Declaration = str | Callable[..., Any]

MODES = ("rev", "fwd", "lin")
VARIATIONS = ("values", "integers", "shapes", "contexts")
OF_EXPECTATIONS = ("average_over", "max_draws")  # The options that `explore` lacks.
ONLY_OF_CHECK = ("surrogate", "grad", *OF_EXPECTATIONS)  # Those that `compare` and `audit` lack.
_MIN_DRAWS = 1024  # With fewer, not even a tail can be judged.
SEARCH_SECONDS = 60.0  # About as long as anyone waits for one test.

# Even for the sine, order 8 takes seconds, order 10 minutes, and order 12 would take an hour.
_HIGHEST_ORDER = 10


class CommonOptions(TypedDict, total=False):
    """The keywords of `check` that `compare` and `audit` share, for editors and type checkers."""

    wrt: Wrt
    order: int
    modes: Sequence[str]
    rtol: float | None
    constrain: Mapping[str, str | Callable[[Any], Any]] | None
    exhaustive: bool
    seed: int
    max_memory: int | None
    progress: bool | None
    max_rounding: float | None
    has_aux: bool
    intended: Sequence[Declaration]


class SingleDrawOptions(CommonOptions, total=False):
    """The keywords of `check` that `explore` shares."""

    surrogate: Callable[..., Any] | None
    grad: Callable[..., Any] | bool | None


class CheckOptions(SingleDrawOptions, total=False):
    average_over: str | int | None
    max_draws: int | None


class ExploreOptions(SingleDrawOptions, total=False):
    within: Mapping[str, tuple[float, float]] | None
    vary: Sequence[str]
    budget: int | None
    timeout: float
    reference: Callable[..., Any] | None


@dataclass(frozen=True)
class Options:
    """See `check`."""

    wrt: Wrt = None
    order: int = 1
    modes: Sequence[str] = ("rev",)
    rtol: float | None = None
    surrogate: Callable[..., Any] | None = None
    constrain: Mapping[str, Any] | None = None
    exhaustive: bool = False
    seed: int = 0
    max_memory: int | None = None
    progress: bool | None = None
    max_rounding: float | None = None
    has_aux: bool = False
    intended: Sequence[Declaration] = ()
    grad: Callable[..., Any] | bool | None = None
    average_over: str | int | None = None
    max_draws: int | None = None

    @staticmethod
    def parse(options: Mapping[str, Any], *, without: Collection[str] = ()) -> "Options":
        known = [field.name for field in fields(Options) if field.name not in without]
        if unknown := [name for name in options if name not in known]:
            raise TypeError(
                f"`{unknown[0]}` is not an option here. The options are {', '.join(known)}; "
                "bind your function's own keyword arguments with functools.partial."
            )
        return Options(**options)

    def __post_init__(self) -> None:
        require_integer("order", self.order, least=1)
        if self.order > _HIGHEST_ORDER:
            raise ValueError(
                f"`order` must be at most {_HIGHEST_ORDER}, not {self.order}. Each order makes the "
                "program about three times larger, so it could not be built."
            )
        require_integer("seed", self.seed, least=0)
        object.__setattr__(self, "modes", _modes(self.modes))
        if self.rtol is not None:
            require_positive("rtol", self.rtol)
            if self.rtol < sys.float_info.epsilon:
                _reject("rtol", self.rtol, "at least 2.2e-16, the precision of float64", ValueError)
            object.__setattr__(self, "rtol", float(self.rtol))
        if self.max_memory is not None:
            require_positive("max_memory", self.max_memory)
        unlimited = isinstance(self.max_rounding, Real) and self.max_rounding == math.inf
        if self.max_rounding is not None and not unlimited:
            require_positive("max_rounding", self.max_rounding, "positive, or math.inf")
        if self.surrogate is not None and not callable(self.surrogate):
            _reject("surrogate", self.surrogate, "a function of the same arguments, or None")
        if self.constrain is not None and not isinstance(self.constrain, Mapping):
            _reject("constrain", self.constrain, "a dict such as {'a': 'symmetric'}, or None")
        for flag in ("exhaustive", "has_aux"):
            if not isinstance(getattr(self, flag), bool):
                _reject(flag, getattr(self, flag), "True or False")
        object.__setattr__(self, "intended", _declarations(self.intended))
        if not isinstance(self.progress, bool | None):
            _reject("progress", self.progress, "True, False or None")
        if self.grad is False:  # As with SciPy's `jac`.
            object.__setattr__(self, "grad", None)
        if self.grad is not None:
            self._validate_grad()
        if self.average_over is not None:
            self._validate_average()
        elif self.max_draws is not None:
            raise ValueError('`max_draws` needs `average_over`, as in average_over="key".')

    def _validate_average(self) -> None:
        if isinstance(self.average_over, bool) or not isinstance(self.average_over, str | Integral):
            _reject("average_over", self.average_over, 'the path or position of a key, as in "key"')
        if self.max_draws is not None:
            require_integer("max_draws", self.max_draws, least=_MIN_DRAWS)
        reasons = {
            "order": "only first derivatives are averaged",
            "modes": "the estimator is what reverse mode gives",
            "exhaustive": "the draws are spent on the directions where a bias would show",
            "max_rounding": "the estimator is judged in its own dtypes",
            "intended": "the stops and rules of an estimator are what is being judged",
        }
        for name, reason in reasons.items():
            if getattr(self, name) != getattr(Options, name):
                raise ValueError(
                    f"`{name}` cannot be used with `average_over`, since {reason}. Leave it out."
                )

    def _validate_grad(self) -> None:
        if not (callable(self.grad) or self.grad is True):
            wanted = "a function of the same arguments, or True if `fn` returns (value, gradient)"
            _reject("grad", self.grad, wanted)
        if self.order != 1:
            raise ValueError(
                f"`order={self.order}` cannot be used with `grad`, which is a first derivative. To "
                "check a Hessian, pass the gradient as `fn` and the Hessian as `grad`."
            )
        if self.modes != ("rev",):
            raise ValueError(
                "`modes` cannot be used with `grad`, since it chooses a mode of autodiff and "
                "`grad` takes autodiff's place. Leave `modes` out."
            )


@dataclass(frozen=True)
class SearchOptions:
    """See `explore`."""

    within: Mapping[str, Any]
    vary: Sequence[str]
    budget: int | None
    timeout: float = SEARCH_SECONDS
    reference: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.within, Mapping):
            _reject("within", self.within, "a dict such as {'x': (0, 1)}, or None")
        wanted = f"some of {', '.join(map(repr, VARIATIONS))}"
        if not isinstance(self.vary, Collection):
            _reject("vary", self.vary, wanted)
        vary = (self.vary,) if isinstance(self.vary, str) else tuple(self.vary)
        if not vary or any(kind not in VARIATIONS for kind in vary):
            _reject("vary", self.vary, wanted, ValueError)
        object.__setattr__(self, "vary", vary)
        if self.budget is not None:
            require_integer("budget", self.budget, least=1)
            object.__setattr__(self, "budget", int(self.budget))
        if not (isinstance(self.timeout, Real) and self.timeout == math.inf):
            if self.timeout is None:
                _reject("timeout", None, "a number of seconds, or math.inf for no limit")
            require_positive("timeout", self.timeout, "a positive number of seconds, or math.inf")
        if self.reference is not None and not callable(self.reference):
            _reject("reference", self.reference, "a function of the same arguments, or None")


def _reject(name: str, value: Any, wanted: str, error: type[Exception] = TypeError) -> None:
    raise error(f"`{name}` must be {wanted}, not {value!r:.80}.")


def require_integer(name: str, value: Any, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        _reject(name, value, f"an integer of {least} or more")
    if value < least:
        _reject(name, value, f"{least} or more", ValueError)


def require_positive(name: str, value: Any, wanted: str = "positive and finite") -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        _reject(name, value, "a positive number")
    if not 0 < value <= sys.float_info.max:
        _reject(name, value, wanted, ValueError)


def _declarations(intended: Any) -> tuple[Declaration, ...]:
    def is_item(item: Any) -> bool:
        return isinstance(item, str) or callable(item)

    items = [intended] if is_item(intended) else intended
    if not isinstance(items, Collection) or not all(map(is_item, items)):
        _reject("intended", intended, 'a list of custom rules and names, such as ["stop_gradient"]')
    return tuple(items)


def _modes(modes: Any) -> tuple[str, ...]:
    wanted = 'some of "rev", "fwd" and "lin", such as ("rev", "fwd")'
    if not isinstance(modes, Sequence):
        _reject("modes", modes, wanted)
    chosen = [modes] if isinstance(modes, str) else list(modes)
    if not chosen or any(mode not in MODES for mode in chosen):
        _reject("modes", modes, wanted, ValueError)
    return tuple(dict.fromkeys(chosen))
