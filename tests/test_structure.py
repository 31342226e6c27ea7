"""The shape of the package: its layers, its imports and its class names.

Each check is a function from source files to a list of complaints. It runs on the real package,
and on a small made-up one that shows that it can fail.
"""

import ast
import subprocess
import sys
from collections import defaultdict
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = "jgradcheck"
ROOT = Path(__file__).resolve().parents[1]

# Lowest first. A module may import from its own layer and from those before it. `__init__` is the
# package's own `__init__.py`, which gathers the public names.
LAYERS = [
    "_runtime",
    "_report",
    "_numerics",
    "_options",
    "_judge",
    "_program.core",
    "_program.interpreters",
    "_program.transforms",
    "_program.analyses",
    "_problem",
    "_evaluate",
    "_measure",
    "_explain",
    "_run",
    "_explore",
    "_api",
    "_classic",
    "_rules",
    "graph",
    "_watch",
    "__init__",
    "testing",
    "__main__",
]
LAYERS_WITHOUT_JAX = ("_judge", "_numerics", "_report")
MAY_USE_JAX_INTERNALS = ("_watch.internals",)


@cache
def package_sources():
    """The text of each file, by a name such as `_watch.internals` or `graph.__init__`."""
    folder = ROOT / PACKAGE
    return {
        ".".join(path.relative_to(folder).with_suffix("").parts): path.read_text(encoding="utf-8")
        for path in sorted(folder.rglob("*.py"))
    }


@cache
def nodes_of(text):
    return list(ast.walk(ast.parse(text)))


def imported_names(module, text):
    """The full dotted name of all that a file imports, also in functions or for type checkers."""
    for node in nodes_of(text):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            relative_to = [PACKAGE, *module.split(".")][: -node.level] if node.level else []
            origin = ".".join(filter(None, [*relative_to, node.module]))
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def defining_module(name, sources):
    """The file that a dotted name comes from. None if it is from another package."""
    top, *parts = name.split(".")
    if top != PACKAGE:
        return None
    prefixes = (parts[:length] for length in range(len(parts), -1, -1))
    files = (".".join(file) for prefix in prefixes for file in (prefix, [*prefix, "__init__"]))
    return next(file for file in files if file in sources)


def import_graph(sources):
    """For each module, the modules of the package that it imports."""
    return {
        module: {defining_module(name, sources) for name in imported_names(module, text)} - {None}
        for module, text in sources.items()
    }


def layer_of(module):
    """Its position in `LAYERS`, or None if it is in none."""
    for position, layer in enumerate(LAYERS):
        # The `__init__.py` of a folder of several layers counts as the lowest of them.
        is_folder_above = module == f"{layer.partition('.')[0]}.__init__"
        if module == layer or module.startswith(f"{layer}.") or is_folder_above:
            return position
    return None


def layer_violations(sources):
    if unlisted := [module for module in sources if layer_of(module) is None]:
        return [f"{module} is in no layer" for module in unlisted]
    return [
        f"{module} imports {imported}"
        for module, imports in import_graph(sources).items()
        for imported in sorted(imports)
        if layer_of(imported) > layer_of(module)
    ]


def import_cycles(sources):
    graph, cycles = import_graph(sources), []
    while True:
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]  # Now each module imports the next.
            cycles.append(" -> ".join(cycle))
            graph[cycle[0]].remove(cycle[1])
        else:
            return cycles


def shared_class_names(sources):
    homes = defaultdict(list)
    for module, text in sources.items():
        for node in nodes_of(text):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(module)
    return [f"{name} is in {' and '.join(found)}" for name, found in homes.items() if found[1:]]


def users_of_jax_internals(sources):
    def uses_them(module, text):
        names = [text, *imported_names(module, text)]  # The text misses `from jax import _src`.
        return any("jax._src" in name for name in names)

    return [
        m for m, text in sources.items() if m not in MAY_USE_JAX_INTERNALS and uses_them(m, text)
    ]


def first_to_load_jax(modules, folder):
    """Import the modules in a new process. Returns the first that loads JAX, or an empty string."""
    code = (
        "import importlib, sys\n"
        "for name in sys.argv[1:]:\n"
        "    importlib.import_module(name)\n"
        "    if 'jax' in sys.modules:\n"
        "        print(name)\n"
        "        break\n"
    )
    command = [sys.executable, "-c", code, *modules]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout.strip()


def test_imports_run_downwards():
    assert layer_violations(package_sources()) == []


def test_no_modules_import_each_other():
    assert import_cycles(package_sources()) == []


def test_no_two_classes_share_a_name():
    assert shared_class_names(package_sources()) == []


def test_only_the_watch_uses_jax_internals():
    assert users_of_jax_internals(package_sources()) == []


def test_the_judge_the_numerics_and_the_reports_do_not_load_jax():
    modules = [
        f"{PACKAGE}.{module}".removesuffix(".__init__")
        for module in package_sources()
        if module.partition(".")[0] in LAYERS_WITHOUT_JAX
    ]
    assert {module.split(".")[1] for module in modules} == set(LAYERS_WITHOUT_JAX)
    assert first_to_load_jax(modules, ROOT) == ""


# Each check can fail.

SOUND = {
    "__init__": "from jgradcheck._api import check",
    "_api": "from jgradcheck._report import text\nclass Options: ...",
    "_report.__init__": "",
    "_report.text": "import math",
    "_watch.internals": "from jax._src import core",
}
IMPORTS_OF_THE_API = pytest.mark.parametrize(
    ("statement", "imported"),
    [
        ("from jgradcheck._api import check", "_api"),
        ("from jgradcheck import _api", "_api"),
        ("import jgradcheck._api as api", "_api"),
        ("from .._api import check", "_api"),
        ("def late():\n    from jgradcheck._api import check", "_api"),
        ("if TYPE_CHECKING:\n    from jgradcheck._api import check", "_api"),
        ("import jgradcheck", "__init__"),
        ("from jgradcheck import check", "__init__"),
    ],
)


@pytest.mark.parametrize(
    "check", [layer_violations, import_cycles, shared_class_names, users_of_jax_internals]
)
def test_a_sound_package_draws_no_complaint(check):
    assert check(SOUND) == []


@IMPORTS_OF_THE_API
def test_an_upward_import_is_caught(statement, imported):
    sources = SOUND | {"_report.text": statement}
    assert layer_violations(sources) == [f"_report.text imports {imported}"]


@pytest.mark.parametrize("module", ["_new", "_runner", "_program.loose"])
def test_a_module_outside_the_layers_is_caught(module):
    assert layer_violations(SOUND | {module: ""}) == [f"{module} is in no layer"]


@IMPORTS_OF_THE_API
def test_a_cycle_is_caught(statement, imported):
    (cycle,) = import_cycles(SOUND | {"_report.text": statement})
    assert f"_report.text -> {imported}" in cycle


def test_a_shared_class_name_is_caught():
    sources = SOUND | {"_report.text": "def make():\n    class Options: ..."}
    assert shared_class_names(sources) == ["Options is in _api and _report.text"]


@pytest.mark.parametrize("text", ["import jax._src.core", "from jax import _src", "jax._src.core"])
def test_another_use_of_jax_internals_is_caught(text):
    assert users_of_jax_internals(SOUND | {"_api": text}) == ["_api"]


def test_a_module_that_loads_jax_indirectly_is_caught(tmp_path):
    # An empty `jax.py` stands in for the real one, which is slow to import.
    files = {"jax": "", "plain": "", "helper": "import jax", "indirect": "import helper"}
    for name, text in files.items():
        (tmp_path / f"{name}.py").write_text(text)
    assert first_to_load_jax(["plain", "indirect"], tmp_path) == "indirect"
