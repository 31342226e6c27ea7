"""Which code is watched. No package is imported."""

import os
import sys
import sysconfig
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

_OURS = Path(__file__).resolve().parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


@dataclass(frozen=True, eq=False)
class Scope:
    """The files to watch.

    Attributes:
        names: The packages, as they were named. With none, it is all but the installed libraries.
        roots: Their folders and files.
    """

    names: tuple[str, ...]
    roots: tuple[Path, ...]

    @staticmethod
    def of(packages: Sequence[str], folders: Sequence[Path] = ()) -> "Scope":
        """Packages are looked for on `sys.path`, and then in `folders` and the current one."""
        for name in packages:
            if not isinstance(name, str):
                raise TypeError(
                    f'Name each package by a string, such as "my_package", not {name!r:.60}.'
                )
        names = tuple(dict.fromkeys(packages))
        places = [str(place) for f in (*folders, Path.cwd()) for place in (f, f / "src")]
        return Scope(names, tuple(root for name in names for root in _locate(name, places)))

    def holds(self, file: str) -> bool:
        return _holds(self, file)

    @staticmethod
    def lies_outside(item: str, files: Collection[str]) -> bool:
        """Whether a qualified name's module exists, and is not among some watched files."""
        modules = (item.rsplit(".", count)[0] for count in range(1, item.count(".") + 1))
        paths = next(filter(None, (list(_module_paths(m, [os.getcwd()])) for m in modules)), [])
        roots = [Path(path).resolve() for path in paths]
        return bool(roots) and not any(Path(f).is_relative_to(r) for f in files for r in roots)

    def files(self) -> list[str]:
        """The source files in which to look for rules that were never called."""
        if not self.names:
            loaded = (
                vars(m).get("__file__")
                for m in list(sys.modules.values())
                if hasattr(m, "__dict__")
            )
            files = {file for file in loaded if isinstance(file, str) and file.endswith(".py")}
            return sorted(os.path.realpath(file) for file in files if self.holds(file))
        found = (
            file
            for root in self.roots
            for file in (root.rglob("*.py") if root.is_dir() else [root])
        )
        return sorted({str(file) for file in found if self.holds(str(file))})


@cache
def _holds(scope: Scope, file: str) -> bool:
    path = Path(file).resolve()
    if scope.names:
        inside = (path.relative_to(root) for root in scope.roots if path.is_relative_to(root))
        return not file.startswith("<") and any(map(_is_part, inside))
    is_library = path.is_relative_to(_OURS) or path.is_relative_to(_STANDARD_LIBRARY)
    return not (is_library or _is_installed(path) or file.startswith(("<frozen", "<unknown")))


def _is_part(inside: Path) -> bool:
    """Whether a file in a package's folder is part of it, and not a test or an environment."""
    is_test = inside.name.startswith("test_") or inside.name.endswith("_test.py")
    return not is_test and not _is_installed(inside)


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _locate(name: str, places: Sequence[str]) -> list[Path]:
    if roots := [Path(root).resolve() for root in _module_paths(name, places)]:
        return roots
    if name and (Path(name).is_dir() or (name.endswith(".py") and Path(name).is_file())):
        return [Path(name).resolve()]
    raise ValueError(
        f"There is no package {name!r} to watch. Name it as you would import it, or give the path "
        "of its folder."
    )


def _module_paths(name: str, places: Sequence[str]) -> Iterator[str]:
    top, *rest = name.split(".")
    if not all(part.isidentifier() for part in (top, *rest)):
        return
    if file := getattr(sys.modules.get(name), "__file__", None):  # `__main__` has no spec.
        yield from getattr(sys.modules[name], "__path__", [file])
        return
    if top == "__main__":
        return
    # Python takes any folder of that name, such as a checkout, for a namespace package. So we
    # prefer a match that has a file.
    specs = list(filter(None, [find_spec(top), PathFinder.find_spec(top, places)]))
    spec = min(specs, key=lambda spec: not spec.has_location, default=None)
    for part in rest:
        folders = list(spec.submodule_search_locations or []) if spec else []
        spec = PathFinder.find_spec(part, folders)
    if spec and spec.submodule_search_locations:
        yield from spec.submodule_search_locations
    elif spec and spec.has_location and spec.origin:
        yield spec.origin
