"""Copies of a module's functions, each with one condition changed."""

import ast
import copy
import inspect
from contextlib import contextmanager


def conditions(function):
    """The tests of a function's `if`s, and the operands of its `and`s and `or`s."""
    for node in ast.walk(function):
        if isinstance(node, ast.If | ast.IfExp):
            yield from ((node, "test", value) for value in (False, True))
        if isinstance(node, ast.BoolOp):
            neutral = isinstance(node.op, ast.And)
            for position, operand in enumerate(node.values):
                if not isinstance(operand, ast.Constant):  # That is a default, not a condition.
                    yield node, position, neutral


def mutants(module):
    """For each condition, forced true or false in turn: words for it, and a scope where it is."""
    functions = [n for n in ast.parse(inspect.getsource(module)).body if type(n) is ast.FunctionDef]
    for function in functions:
        for index in range(len(list(conditions(function)))):
            mutant = copy.deepcopy(function)
            node, where, value = list(conditions(mutant))[index]
            original = node.test if where == "test" else node.values[where]
            words = f"{function.name}: `{ast.unparse(original)}` as {value}"
            # The condition still runs, so that names that it binds exist.
            forced = ast.parse(f"({ast.unparse(original)}, {value})[1]", mode="eval").body
            if where == "test":
                node.test = forced
            else:
                node.values[where] = forced
            yield words, _replaced(module, mutant)


@contextmanager
def _replaced(module, definition):
    scope, function = dict(vars(module)), getattr(module, definition.name)
    exec(ast.unparse(definition), scope)
    original, function.__code__ = function.__code__, scope[definition.name].__code__
    try:
        yield
    finally:
        function.__code__ = original
