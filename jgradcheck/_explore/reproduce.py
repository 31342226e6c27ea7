"""Write the Python code that reproduces a find."""

import keyword
import math
import re
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._explore.trial import Trial
from jgradcheck._options import Options
from jgradcheck._problem.arguments import parameter_names
from jgradcheck._problem.gradient import UsersGradient
from jgradcheck._problem.intended import name_of
from jgradcheck._problem.vectors import to_host
from jgradcheck._program.core.source import bound_name

# The most entries of one argument to print. More would bury the rest of the report.
_MOST_ENTRIES = 256
_WIDTH = 84
_INDENT = "x = jnp.array("
# The names that the generated code defines or imports, which the user's must not hide.
_TAKEN = {"jax", "jnp", "jgradcheck", "report", "leaves", "tree", "shifts", "batch", "kept"}
_TAKEN |= {"factors", "mapped", "examples", "of_one", "mean_of_sides", "weighted", "is_float"}
_TAKEN |= {"np", "used", "eager", "without_aux", "wraps"}

_IMPORTS = {
    "wraps(": "from functools import wraps",
    "jax.": "import jax",
    "jnp.": "import jax.numpy as jnp",
    "np.": "import numpy as np",
    "jgradcheck.": "import jgradcheck",
}
_WITHOUT_AUX = """\
def without_aux(fn):
    return wraps(fn)(lambda *args: fn(*args)[0])"""


class _TooLong(Exception):
    """A value has no short literal."""


def code(
    trial: Trial,
    fn: Callable[..., Any],
    user_options: Options,
    reference: Callable[..., Any] | None = None,
) -> str:
    """A script that makes the trial's check. It assumes that `fn` is defined under its name."""
    gradient = user_options.grad if isinstance(user_options.grad, UsersGradient) else None
    if gradient:  # The script makes the user's own call, and not its prepared form.
        fn, grad, wrt = gradient.given
        trial = replace(trial, options=replace(trial.options, grad=grad, wrt=wrt))
    script, name = trial.script, _name(fn, "fn")
    plain = _name(reference, "reference") if reference else name
    plain = "reference" if reference and plain == name else plain
    args = trial.witness_args or trial.args
    names = [
        each if _is_free(each) and each not in (name, plain) else f"arg{k}"
        for k, each in enumerate(parameter_names(fn, len(args)))
    ]
    values = [
        f"{each} = {_literal_or(value, f'report.witness.args[{k}]')}"
        for k, (each, value) in enumerate(zip(names, args, strict=True))
    ]
    too_long = "...  # Too long to print: for each leaf's position, a step out of the branch."
    values += [f"{each} = {_literal_or(value, too_long)}" for each, value in script.values.items()]

    drops_aux = user_options.has_aux and not trial.options.has_aux
    output = "without_aux({})" if drops_aux else "{}"
    listed = ", ".join(names)
    call = [script.fn.format(output.format(name)), script.args.format(args=listed)]
    if trial.options.surrogate is not None:
        other = _name(user_options.surrogate, "surrogate") if user_options.surrogate else name
        call.append(f"surrogate={(script.surrogate or script.fn).format(output.format(other))}")
    if trial.reference is not None:
        other = (script.surrogate or script.fn).format(output.format(plain))
        if script.call:
            call.append(f"reference={other}")
        else:
            call.insert(1, other)
    call += [*script.keywords, *_options(trial)]
    called = script.call or ("check" if trial.reference is None else "compare")
    helpers = [_WITHOUT_AUX] if drops_aux else []
    if script.helpers:
        helpers.append(script.helpers.format(args=listed))
    gap = "\n\n\n" if helpers else "\n"
    body = gap.join(["\n".join(values), *helpers, f"jgradcheck.{called}({', '.join(call)})"])
    body = body.replace("jnp.", "np.") if gradient and gradient.of_value.in_numpy else body
    imports = [line for use, line in _IMPORTS.items() if re.search(rf"\b{re.escape(use)}", body)]
    return "\n".join([*imports, "", body])


def _name(fn: Callable[..., Any], otherwise: str) -> str:
    return name if (name := bound_name(fn)) and _is_free(name) else otherwise


def _is_free(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and name not in _TAKEN


def _options(trial: Trial) -> list[str]:
    """The options that differ from their defaults, as keywords. Functions are given by name."""

    def spelled(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key!r}: {spelled(item)}" for key, item in value.items()) + "}"
        if callable(value):
            return _name(value, "...")
        return 'float("inf")' if value == math.inf else repr(value)

    given = {field.name: getattr(trial.options, field.name) for field in fields(Options)}
    given["intended"] = tuple(map(name_of, trial.options.intended))
    del given["progress"], given["surrogate"]
    defaults = Options()
    return [f"{key}={spelled(v)}" for key, v in given.items() if v != getattr(defaults, key)]


def _literal_or(value: Any, otherwise: str) -> str:
    if sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(value)) > _MOST_ENTRIES:
        return otherwise
    try:
        return _literal(value)
    except _TooLong:
        return otherwise


def _literal(value: Any) -> str:
    if type(value) is dict:
        return "{" + ", ".join(f"{key!r}: {_literal(item)}" for key, item in value.items()) + "}"
    if type(value) in (list, tuple):
        items = ", ".join(map(_literal, value))
        return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return _array(value)
    if isinstance(value, float):
        return number(value, np.dtype(jax.dtypes.canonicalize_dtype(float)), as_float=True)
    if isinstance(value, bool | int | complex | str | None):
        return repr(value)
    raise _TooLong


def _array(value: Any) -> str:
    if not (jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool) or not value.size:
        raise _TooLong
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(value.dtype))
    words = np.vectorize(lambda x: number(x, dtype), otypes=[object])(to_host(value))
    formats: Any = {"all": str}
    text = np.array2string(words, _WIDTH, separator=", ", prefix=_INDENT, formatter=formats)
    text = text.replace("\n\n", "\n")
    return f'jnp.array({text}, "{dtype.name}")'


def number(value: Any, dtype: np.dtype, *, as_float: bool = False) -> str:
    """The shortest text that gives this value of a dtype."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return str(np.asarray(value).astype(dtype))
    if jnp.issubdtype(dtype, jnp.complexfloating):
        parts = (number(part, np.finfo(dtype).dtype) for part in (value.real, value.imag))
        return f"complex({', '.join(parts)})"
    value = float(value)
    if not math.isfinite(value):
        return str(value).replace("inf", "jnp.inf").replace("nan", "jnp.nan")
    texts = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    shortest = repr(next(text for text in texts if dtype.type(text) == dtype.type(value)))
    return shortest if as_float else shortest.removesuffix(".0")
