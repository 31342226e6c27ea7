"""Copies of a module's functions, methods and properties, each with one condition changed."""

import ast
import inspect
from contextlib import contextmanager
from types import CodeType


def mutants(module):
    """For each condition, forced true or false in turn: words for it, and a scope where it is."""
    for definition, function in _functions(ast.parse(inspect.getsource(module)), module):
        for condition, value in conditions(definition):
            where = f"{function.__qualname__}, line {condition.lineno}"
            words = f"{where}: `{ast.unparse(condition)}` as {value}"
            yield words, _replaced(function, _compiled(definition, condition, value, module))


def conditions(definition):
    """Each condition in a function, with a value to force on it.

    The test of an `if` or a `while` gets both values, and so does a comparison that is returned or
    named. An operand of `and` or `or` gets the value that takes it out of the expression.
    """
    values = {}
    for node in ast.walk(definition):  # It visits a node before its children.
        if isinstance(node, ast.If | ast.IfExp | ast.While):
            if not isinstance(node.test, ast.Constant):  # `while True` is no condition.
                values[node.test] = (False, True)
        elif isinstance(node, ast.comprehension):
            values |= dict.fromkeys(node.ifs, (False, True))
        elif isinstance(node, ast.BoolOp):
            # A constant operand is a default, not a condition.
            operands = (x for x in node.values if not isinstance(x, ast.Constant))
            values |= dict.fromkeys(operands, (isinstance(node.op, ast.And),))
        elif isinstance(node, ast.Compare):
            values.setdefault(node, (False, True))
    return [(condition, value) for condition in values for value in values[condition]]


def _functions(tree, owner):
    """Each definition in a module or a class, with the function that it made."""
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            yield from _functions(node, getattr(owner, node.name))
        elif isinstance(node, ast.FunctionDef):
            member = vars(owner)[node.name]
            yield node, member.fget if isinstance(member, property) else inspect.unwrap(member)


def _compiled(definition, condition, value, module):
    """The code of a function in which `condition` has that value."""
    # The condition still runs, so that names that it binds exist.
    pair = ast.Tuple([condition, ast.Constant(value)], ast.Load())
    forced = ast.copy_location(ast.Subscript(pair, ast.Constant(1), ast.Load()), condition)
    _Swap(condition, ast.fix_missing_locations(forced)).visit(definition)
    code = compile(ast.Module([definition], []), module.__file__, "exec")
    _Swap(forced, condition).visit(definition)
    return next(x for x in code.co_consts if type(x) is CodeType and x.co_name == definition.name)


class _Swap(ast.NodeTransformer):
    def __init__(self, old, new):
        self._old, self._new = old, new

    def visit(self, node):
        return self._new if node is self._old else self.generic_visit(node)


@contextmanager
def _replaced(function, code):
    """Changing the code in place reaches the modules that imported the function by name too."""
    original, function.__code__ = function.__code__, code
    try:
        yield
    finally:
        function.__code__ = original


def assert_conditions_are_guarded(module, tests):
    """The tests pass, and some test fails for each mutant of the module."""

    def all_pass():
        try:
            for test in tests:
                test()
        except AssertionError:
            return False
        return True

    assert all_pass()
    survived = {}
    for words, mutant in mutants(module):
        with mutant:
            survived[words] = all_pass()
    assert survived and not any(survived.values()), survived
