"""The places where a user writes a derivative without `custom_vjp`, `custom_jvp` or hijax.

Those are the JVP and transpose rules of a primitive, and the functions that are given to
`linear_call`, `custom_linear_solve` and `custom_root`. `audit` and `watch` check them alone, as
they do the rules of `rules.py`. Unlike those, they have no plain function that autodiff could go
through instead, so they cannot be taken out of a program.
"""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any

from jax.interpreters import ad

from jgradcheck._program.core import hijax, source
from jgradcheck._program.core.known import belongs_to_jax
from jgradcheck._program.core.source import Line
from jgradcheck._program.core.walk import Site

# The functions of JAX that take a hand-written derivative as an argument.
HELPERS = ("linear_call", "custom_linear_solve", "custom_root")
# Wrappers such as `ad.defjvp` and Equinox's keep the function that they got under such names.
_WRAPPED_NAMES = re.compile("rule|fn|f|fun|jvp|transpose")
_MAX_FUNCTIONS_SEARCHED = 16


@dataclass(frozen=True)
class Written:
    """Where such a derivative is written.

    Attributes:
        kind: `"primitive"`, or one of `HELPERS`.
        function: What it goes by: the primitive's name at its JVP rule, or the call of the helper.
        functions: A primitive's JVP and transpose rules.
    """

    kind: str
    function: Line
    functions: tuple[Any, ...] = ()


def of_primitive(primitive: Any) -> Written | None:
    """None if the primitive has no JVP rule, so that it cannot be differentiated alone."""
    if (jvp := ad.primitive_jvps.get(primitive)) is None:
        return None
    functions = (*_behind_wrappers(jvp), *_behind_wrappers(ad.primitive_transposes.get(primitive)))
    lines = [source.defined_at(function) for function in functions]
    line = next((line for line in lines if not line.in_jax), lines[0] if lines else None)
    return Written("primitive", replace(line, name=primitive.name), functions) if line else None


def _behind_wrappers(rule: Any) -> list[Any]:
    """The functions in a rule that wrap no further function."""
    found, innermost = [rule], []
    for item in itertools.islice(found, _MAX_FUNCTIONS_SEARCHED):
        if isinstance(item, partial):
            found += [*item.args, *item.keywords.values()] if _wraps(item.func) else [item.func]
        elif isinstance(item, tuple | list):
            found += item
        elif isinstance(item, FunctionType):
            cells = zip(item.__code__.co_freevars, item.__closure__ or (), strict=True)
            held = [cell.cell_contents for name, cell in cells if _WRAPPED_NAMES.fullmatch(name)]
            others = [x for x in held if callable(x) and _file(x) != _file(item)]
            found += others if _wraps(item) else []
            innermost += [] if others and _wraps(item) else [item]
    return innermost or [getattr(rule, "func", rule)] * (rule is not None)


def _wraps(function: Any) -> bool:
    return source.defined_at(function).in_library


def _file(function: Any) -> str:
    return source.defined_at(function).file


def of_helper(frames: Iterable[Line]) -> Written | None:
    """From the frames that led to an operation, innermost first. None unless a helper made it."""
    helper, rest = "", iter(frames)
    for line in rest:
        if not line.in_jax:
            return None
        if line.name in HELPERS:
            helper = line.name
            break
    callers = (line for line in rest if "traceback_util" not in line.file)
    return Written(helper, caller) if helper and (caller := next(callers, None)) else None


def is_root(rule: Any) -> bool:
    """Whether an object is the `custom_jvp` or the hijax primitive behind `custom_root`."""
    name = getattr(getattr(rule, "fun", None), "__name__", type(rule).__name__)
    return name in ("_custom_root", "CustomRoot") and rule.__module__.startswith("jax.")


def written_at(site: Site) -> Written | None:
    """The derivative of one of these kinds that was written outside JAX for an equation."""
    eqn = site.eqn
    if not belongs_to_jax(eqn.primitive):
        return of_primitive(eqn.primitive)
    may_be_root = site.name == "custom_jvp_call" or is_root(hijax.hijax_object(eqn))
    found = of_helper(source.own_frames(site)) if may_be_root or site.name in HELPERS else None
    return found if found and not found.function.in_jax else None


def held_operands(name: str, params: Mapping[str, Any]) -> int:
    """How many of the first operands of a primitive its written rule gives no derivative for.

    The matrix of a linear solve is among them. JAX itself derives that derivative, from the solves.
    """
    if name == "linear_call" and "num_res" in params:
        return params["num_callee_consts"] + params["num_res"]
    return sum(params.get("const_lengths", ())) if name == "custom_linear_solve" else 0
