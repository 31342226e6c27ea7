"""The arguments of an execution, with the code that checks the loss there."""

import inspect
import json
import linecache
from pathlib import Path
from typing import Any

import jax

from jgradcheck._options import Options
from jgradcheck._problem.arguments import argument_of, is_floating
from jgradcheck._problem.intended import name_of
from jgradcheck._program.core.source import bound_name
from jgradcheck._report.results import Witness
from jgradcheck._report.witness_file import ARGUMENTS_IN_CODE
from jgradcheck._watch.gradients.history import Execution
from jgradcheck._watch.gradients.loss import Loss
from jgradcheck._watch.settings import qualified


def witness_of(execution: Execution, arguments: tuple[Any, ...], options: Options) -> Witness:
    loss = execution.loss
    name, definition = _definition(loss)
    count, keywords = len(loss.entry.args), list(loss.entry.kwargs)
    bound = ", ".join(f"{key}={key}" for key in keywords)
    call = [f"functools.partial({name}, {bound})" if bound else name, *loss.names[:count]]
    call.append(f"wrt={json.dumps(_wrt(loss, arguments), ensure_ascii=False)}")
    call += ["has_aux=True"] * loss.entry.has_aux
    if options.intended:
        call.append(f"intended={json.dumps(list(map(name_of, options.intended)))}")
    lines = [
        *["import functools"] * bool(bound),
        "import jgradcheck",
        definition,
        "",
        f"{', '.join(loss.names)}{',' * (len(loss.names) == 1)} = {ARGUMENTS_IN_CODE}",
        f"print(jgradcheck.check({', '.join(call)}))",
    ]
    return Witness(
        args=arguments,
        context=None,
        summary=f"the arguments of step {execution.step:,}",
        code="\n".join(lines),
        names=tuple(loss.names),
    )


def _definition(loss: Loss) -> tuple[str, str]:
    """A name for the loss, and the line that imports it or a comment on where to find it."""
    function, line = loss.entry.function, loss.line
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    name = bound_name(function) or ""
    if namespace.get(name) is function and Path(line.file).is_file():
        # Importing a script that has no guard would run the whole training again.
        has_guard = "__main__" in "".join(linecache.getlines(line.file))
        module = qualified(name, line.file).rpartition(".")[0]
        if module and (namespace["__name__"] != "__main__" or has_guard):
            return name, f"from {module} import {name}"
    name = line.name if line.name.isidentifier() else "loss"
    closure = f" It closes over {', '.join(loss.closure.names)}." if loss.closure.names else ""
    return name, f"# Define `{name}` as at {line}.{closure}"


def _wrt(loss: Loss, arguments: tuple[Any, ...]) -> list[str]:
    """The differentiated leaves, by their argument where that has no other floats."""
    paths = [loss.paths[k] for k in loss.differentiated]
    leaves = enumerate(jax.tree.leaves(arguments))
    held = (k for k, leaf in leaves if is_floating(leaf) and k not in loss.differentiated)
    mixed = {argument_of(loss.paths[k]) for k in held}
    return list(dict.fromkeys(x if argument_of(x) in mixed else argument_of(x) for x in paths))
