"""Find the line of source that an equation came from, and whether it is the user's or a library's.

`labelled` goes the other way: it makes one of our own wrappers look like the user's function.
"""

import ast
import itertools
import linecache
import os
import re
import sysconfig
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax

from jgradcheck._program.core.walk import Site, bodies, opened

_JAX = os.path.dirname(jax.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep  # This package.
_HOOKS = _OURS + "_watch"  # While a watch is open, JAX's own calls pass through the files here.
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# The files in which JAX defines operations on arrays, and those of its higher-level libraries.
_JAX_OPERATIONS = re.compile(r"_src.(numpy|scipy|nn|ops|lax|random|image|third_party)")
_JAX_LIBRARIES = re.compile(r"_src.(numpy|scipy|nn|ops).")
# A comparison counts as the user's own if it passes only through the files of Python's operators,
# as `x < 0` does, or through functions that are little more than a comparison.
_OPERATOR_FILES = re.compile(r"_src.numpy.(array_methods|ufunc_api)")
_COMPARING_FUNCTIONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
_COMPARING_FUNCTIONS |= {"maximum", "minimum", "clip", "isclose", "allclose"}
# The files of those libraries' public functions and of linear algebra. Those of the operators and
# of indexing are left out, because their functions have names that the user never wrote.
_JAX_FUNCTIONS = re.compile(
    r"_src.((numpy|scipy|nn|ops).(?!array_methods|ufunc_api|indexing)|lax.linalg)"
)
_START_OF_TRACE = "trace_to_jaxpr"  # The names of the functions in which JAX starts one hold this.
_MAX_QUOTED_EXPRESSION = 60  # Characters. A longer expression would swamp its sentence.


@dataclass(frozen=True)
class Line:
    """A line of source, and the name of the function that holds it.

    Attributes:
        scope: The function's qualified name, where that is known.
    """

    name: str
    file: str
    line: int
    scope: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def in_jax(self) -> bool:
        return self.file.startswith(_JAX)

    @property
    def installed(self) -> bool:
        """Whether the line is in an installed package."""
        return "site-packages" in self.file or "dist-packages" in self.file

    @property
    def in_library(self) -> bool:
        """Whether the line is in an installed package, in JAX or in this package."""
        return self.installed or self.file.startswith((_JAX, _OURS))

    @property
    def file_and_line(self) -> tuple[str, int]:
        return self.file, self.line

    @property
    def named_function(self) -> str:
        """The name of the function that holds the line, such as `Agent.target`.

        A lambda or a comprehension counts as part of the function around it.
        """
        nesting = (self.scope or self.name).split(".<locals>.")
        return next((name for name in reversed(nesting) if "<" not in name), self.name)

    def is_in(self, function: str, *, nested: bool) -> bool:
        """Whether the line lies in a function of that name.

        With `nested`, it may also lie in anything that is defined inside that function or class.
        """
        if nested:
            return f".{function}." in f".{self.scope}"
        return function == self.name or f".{self.named_function}".endswith(f".{function}")


def stack(site: Site) -> list[Line]:
    """The lines that led to an equation, innermost first, without JAX's, Python's and ours."""
    lines = (line for level in (site, *site.ancestors()) for line in own_frames(level))
    return [
        line
        for line in lines
        if not line.file.startswith((_JAX, _OURS, "<frozen"))
        and (line.installed or not line.file.startswith(_STANDARD_LIBRARY))
    ]


def user_stack(site: Site) -> list[Line]:
    """The stack without the lines of installed libraries, unless that would leave it empty."""
    lines = stack(site)
    return [line for line in lines if not line.installed] or lines


def user_line(site: Site) -> Line | None:
    """The innermost line of the user's code behind an equation."""
    return next(iter(user_stack(site)), None)


def library_calls(site: Site) -> list[Line]:
    """The lines of installed libraries between an equation and the user's line."""
    lines, nearest = stack(site), user_line(site)
    return lines[: lines.index(nearest)] if nearest else []


def jax_line(site: Site) -> Line:
    """The outermost line of JAX's own operations that led to an equation.

    This is the best that we can name when the function under test is itself JAX's, so that the user
    has no line in the stack.
    """
    lines = [line for line in own_frames(site) if _JAX_OPERATIONS.search(line.file)]
    libraries = [line for line in lines if _JAX_LIBRARIES.search(line.file)]
    return (libraries or lines or [Line("<unknown>", "<unknown>", 0)])[-1]


def jax_function(site: Site) -> str | None:
    """The function of JAX's that the user's line calls to reach an equation, such as `eigh`."""
    frames = (line for level in (site, *site.ancestors()) for line in own_frames(level))
    inside = itertools.takewhile(lambda line: line.in_jax, frames)
    named = [x.name for x in inside if _JAX_FUNCTIONS.search(x.file) and x.name[0] not in "_<"]
    return named[-1] if named else None


def expression(site: Site) -> ast.expr | None:
    """The innermost expression outside JAX that led to an equation, if its source can be read.

    The traceback alone does not name `jnp.arccos`, because JAX inlines that function. But Python
    records which columns of the caller's line were running.
    """
    if not (lines := stack(site)):
        return None
    tracebacks: list[Any] = [up.eqn.source_info.traceback for up in (site, *site.ancestors())]
    for traceback in (each for each in tracebacks if each is not None):
        for code, instruction in zip(*traceback.raw_frames(), strict=True):
            first, start, last, end = traceback.code_addr2location(code, instruction)
            if (code.co_filename, first) == lines[0].file_and_line:
                return _parsed(linecache.getlines(code.co_filename)[first - 1 : last], start, end)
    return None


def _parsed(lines: list[str], start: int, end: int) -> ast.expr | None:
    """The expression from a column of the first line to one of the last. Columns count bytes."""
    text = "".join(lines).encode()
    after = len(lines[-1].encode()) - end if lines else 0
    try:
        return ast.parse(b"(" + text[start : len(text) - after] + b")", mode="eval").body
    except (SyntaxError, ValueError):  # It is a statement such as `x /= y`, or the file changed.
        return None


def written_operation(site: Site) -> str | None:
    """The operation behind an equation as its caller knows it, such as `arccos` or `x / y`."""
    if function := jax_function(site):
        return function
    node = expression(site)
    if isinstance(node, ast.Call):
        return getattr(node.func, "attr", None) or getattr(node.func, "id", None)
    text = ast.unparse(node) if isinstance(node, ast.BinOp | ast.Compare | ast.Subscript) else ""
    return text if 0 < len(text) <= _MAX_QUOTED_EXPRESSION else None


def is_users_own(site: Site) -> bool:
    """Whether a comparison was written outside JAX.

    `x < 0` and `jnp.maximum(x, 0)` were. A comparison that is a detail of a function such as
    `jnp.sinc`, or of a built-in derivative, was not.
    """
    frames = (line for level in (site, *site.ancestors()) for line in own_frames(level))
    inside = list(itertools.takewhile(lambda line: line.in_jax, frames))
    libraries = [
        line for line in inside if _JAX_LIBRARIES.search(line.file) or "random" in line.file
    ]
    is_direct = all(
        _OPERATOR_FILES.search(line.file) or line.name in _COMPARING_FUNCTIONS for line in libraries
    )
    made_by_a_rule = any(
        line.name.endswith(("_jvp", "_jvp_rule")) and "lax" in line.file for line in inside
    )
    return is_direct and not made_by_a_rule and user_line(site) is not None


def in_jax_library(site: Site) -> bool:
    """Whether an equation is part of a function of `jax.numpy`, `jax.scipy` or `jax.nn`."""
    frames = itertools.takewhile(lambda line: line.in_jax, own_frames(site))
    return any(_JAX_LIBRARIES.search(line.file) for line in frames)


def position(site: Site) -> Hashable:
    """A key that is equal for sites with the same `own_frames`, down to their columns."""
    return _position(site.eqn.source_info.traceback)


@lru_cache(maxsize=1024)  # A model's layers share their tracebacks.
def _position(traceback: Any) -> Hashable:
    frames = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    own = itertools.takewhile(lambda frame: _START_OF_TRACE not in frame[0].co_name, frames)
    return tuple((x.co_filename, x.co_qualname, traceback.code_addr2location(x, k)) for x, k in own)


def own_frames(site: Site) -> Iterator[Line]:
    """The frames of an equation's traceback, from the innermost to the start of its own trace."""
    # JAX caches the trace of a jitted function. The frames outside that trace are those of
    # whichever call was traced first, which need not be the call that this site belongs to.
    traceback = site.eqn.source_info.traceback
    frames: Any = traceback.frames if traceback else []
    for frame in itertools.takewhile(lambda f: _START_OF_TRACE not in f.function_name, frames):
        if frame.file_name.startswith(_HOOKS):
            continue
        scope = frame.function_name
        yield Line(scope.rpartition(".")[2], frame.file_name, frame.line_num, scope)


def definition(site: Site) -> Line:
    """Where the function that a call or custom rule wraps is defined."""
    return described(opened(bodies(site.eqn)[0]).debug_info)


def described(debug_info: Any) -> Line:
    """Where a function is defined, read from the debugging information that JAX keeps for it."""
    info = debug_info.func_src_info or "<unknown>"
    found = re.fullmatch(r"(.*?) at (.*):(\d+)", info)
    return Line(found[1], found[2], int(found[3])) if found else Line(info, "<unknown>", 0)


def defined_at(fn: Callable[..., Any]) -> Line:
    """Where a function, a partial or wrapper of one, or a callable object is defined."""
    fn = _innermost(fn)
    code = getattr(fn, "__code__", None) or getattr(type(fn).__call__, "__code__", None)
    name = getattr(fn, "__name__", type(fn).__name__)
    if code is None:
        return Line(name, "<unknown>", 0)
    return Line(name, code.co_filename, code.co_firstlineno)


def bound_name(fn: Callable[..., Any]) -> str | None:
    """The name by which code calls `fn`. After `f = jax.custom_vjp(g)` it is `f`, and not `g`."""
    name, namespace = defined_at(fn).name, getattr(_innermost(fn), "__globals__", {})
    if namespace.get(name, fn) is fn:
        return name
    return next((key for key, value in namespace.items() if value is fn), None)


def _innermost(fn: Callable[..., Any]) -> Callable[..., Any]:
    while inner := getattr(fn, "__wrapped__", None) or getattr(fn, "func", None):
        fn = inner
    return fn


def labelled(wrapper: Callable[..., Any], line: Line) -> Callable[..., Any]:
    """Mark `wrapper` so that a custom rule built on it is reported at `line`, not in our code."""

    def label(*args: Any) -> None:
        """Never called: JAX reads the name, file and line of what a function wraps."""

    label.__code__ = label.__code__.replace(co_filename=line.file, co_firstlineno=line.line)
    label.__name__ = wrapper.__name__ = re.sub(r"\s", "_", line.name)
    wrapper.__wrapped__ = label  # type: ignore[attr-defined]
    return wrapper
