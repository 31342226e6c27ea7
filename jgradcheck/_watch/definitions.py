"""The rules that a file defines, read from its source, so that uncalled ones can be listed."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_KINDS = {
    "custom_jvp": "custom_jvp",
    "filter_custom_jvp": "custom_jvp",
    "custom_vjp": "custom_vjp",
    "filter_custom_vjp": "custom_vjp",
    "custom_gradient": "custom_vjp",
    "fn_with_custom_grad": "custom_vjp",
}
_REGISTRARS = {"defvjp", "defjvp", "defjvps", "def_jvp", "def_fwd", "def_bwd"}
_REGISTRARS |= {"defvjp_with_logs", "defvjp_with_accums", "defremat", "defremat_with_logs"}
# A class with one of these bases is a hijax primitive. It is a rule if it writes a derivative.
_HIJAX_BASES = {"HiPrim", "VJPHiPrimitive"}
_HIJAX_DERIVATIVES = {"vjp_bwd", "vjp_bwd_retval", "jvp", "linearized"}
_HELPERS = {"linear_call", "custom_linear_solve", "custom_root"}
_PRIMITIVE_REGISTRARS = {"defjvp", "defjvp2", "deflinear", "deflinear2", "defbilinear"}
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Definition:
    """One rule in the source.

    Attributes:
        lines: The first lines of the functions in this file that it is made of.
        wraps: The name of the function that a call such as `jax.custom_vjp(f)` is given.
    """

    name: str
    kind: str
    file: str
    line: int
    lines: frozenset[int]
    wraps: str = ""


def definitions(file: str) -> list[Definition]:
    """The rules that a file defines.

    Raises `OSError`, `SyntaxError` or `ValueError` for a file that cannot be read.
    """
    source = Path(file).read_bytes()
    if not any(word in source for word in (b"custom_", b"HiPrim", b"linear_call", b"Primitive(")):
        return []
    module = ast.parse(source, file)
    imports = (
        x for node in ast.walk(module) if isinstance(node, ast.ImportFrom) for x in node.names
    )
    kinds = _KINDS | {x.asname: _KINDS[x.name] for x in imports if x.asname and x.name in _KINDS}
    return list(_in_scope(file, kinds, [module]))


def _in_scope(file: str, kinds: dict[str, str], scopes: list[ast.AST]) -> Iterator[Definition]:
    """The rules in `scopes[0]`. The rest are the functions, classes and module around it."""
    nodes = list(_own_nodes(scopes[0]))
    targets = {id(n.value): _last_name(n.targets[0]) for n in nodes if isinstance(n, ast.Assign)}
    targets |= {id(n.value): _last_name(n.target) for n in nodes if isinstance(n, ast.AnnAssign)}
    in_decorators = {
        id(x) for n in nodes for d in getattr(n, "decorator_list", ()) for x in ast.walk(d)
    }
    for node in nodes:
        if isinstance(node, _Function):
            if kind := next(filter(None, (_kind(d, kinds) for d in node.decorator_list)), None):
                lines = {_first_line(node), *_registered(node.name, nodes, scopes)}
                yield Definition(node.name, kind, file, _first_line(node), frozenset(lines))
        elif isinstance(node, ast.Call) and (helper := _last_name(node.func)) in _HELPERS:
            lines = set(range(node.lineno, (node.end_lineno or node.lineno) + 1))
            name = getattr(scopes[0], "name", "<module>")
            yield Definition(name, helper, file, node.lineno, frozenset(lines))
        elif isinstance(node, ast.Call) and _last_name(node.func) == "Primitive":
            given = getattr(node.args[0], "value", None) if node.args else None
            if isinstance(given, str) and targets.get(id(node)) in _differentiated(nodes):
                yield Definition(given, "primitive", file, node.lineno, frozenset(), given)
        elif isinstance(node, ast.Call) and node.args and id(node) not in in_decorators:
            kind = _kind(node.func, kinds)
            # Given only its backward function, `fn_with_custom_grad` makes a decorator.
            if kind and _last_name(node.func) != "fn_with_custom_grad":
                wraps = _last_name(node.args[0])
                name = targets.get(id(node)) or wraps or "<lambda>"
                lines = {*_functions_in(node, scopes), *_registered(name, nodes, scopes)}
                yield Definition(name, kind, file, node.lineno, frozenset(lines), wraps)
        elif isinstance(node, ast.ClassDef) and _HIJAX_BASES & set(map(_last_name, node.bases)):
            methods = {x.name: _first_line(x) for x in node.body if isinstance(x, _Function)}
            if methods.keys() & _HIJAX_DERIVATIVES:
                yield Definition(node.name, "hijax", file, node.lineno, frozenset(methods.values()))
        if isinstance(node, _Function | ast.ClassDef):
            yield from _in_scope(file, kinds, [node, *scopes])


def _differentiated(nodes: list[ast.AST]) -> set[str]:
    """The variables that hold a primitive for which a JVP rule is registered."""
    calls = (x for x in nodes if isinstance(x, ast.Call) and x.args)
    items = (x for x in nodes if isinstance(x, ast.Subscript))
    return {_last_name(x.args[0]) for x in calls if _last_name(x.func) in _PRIMITIVE_REGISTRARS} | {
        _last_name(x.slice) for x in items if _last_name(x.value) == "primitive_jvps"
    }


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """All that is in a scope, without the bodies of the scopes in it."""
    pending = list(getattr(scope, "body", []))
    for node in pending:
        yield node
        is_scope = isinstance(node, _Function | ast.ClassDef)
        pending += getattr(node, "decorator_list", []) if is_scope else ast.iter_child_nodes(node)


def _kind(maker: ast.expr, kinds: dict[str, str]) -> str | None:
    """The kind of rule that `jax.custom_vjp`, `partial(jax.custom_vjp, ...)` and so on make."""
    if not isinstance(maker, ast.Call):
        return kinds.get(_last_name(maker))
    is_partial = _last_name(maker.func) == "partial" and maker.args
    if is_partial:
        return _kind(maker.args[0], kinds)
    # In `jax.custom_vjp(f)(x)`, the inner call has made the rule, and the outer only calls it.
    makes_decorator = not maker.args or _last_name(maker.func) == "fn_with_custom_grad"
    return _kind(maker.func, kinds) if makes_decorator else None


def _last_name(node: ast.AST) -> str:
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _first_line(function: _Function) -> int:
    """The line at which Python says that a function starts: that of its first decorator."""
    return min(node.lineno for node in (function, *function.decorator_list))


def _registered(rule: str, nodes: list[ast.AST], scopes: list[ast.AST]) -> Iterator[int]:
    """The first lines of the functions that are passed to `rule.defvjp` and similar methods."""

    def registers(node: ast.AST) -> bool:
        is_registrar = isinstance(node, ast.Attribute) and node.attr in _REGISTRARS
        return is_registrar and _last_name(getattr(node, "value", node)) == rule

    for node in nodes:
        if isinstance(node, ast.Call) and registers(node.func):
            yield from _functions_in(node, scopes)
        elif isinstance(node, _Function):
            parts = (part for decorator in node.decorator_list for part in ast.walk(decorator))
            if any(map(registers, parts)):
                yield _first_line(node)


def _functions_in(call: ast.Call, scopes: list[ast.AST]) -> Iterator[int]:
    """The lambdas among a call's arguments, and the nearest functions that they name."""
    for node in (x for argument in (*call.args, *call.keywords) for x in ast.walk(argument)):
        if isinstance(node, ast.Lambda):
            yield node.lineno
        elif name := _last_name(node):
            around = (x for scope in scopes for x in _own_nodes(scope) if isinstance(x, _Function))
            named = next((function for function in around if function.name == name), None)
            if named:
                yield _first_line(named)
