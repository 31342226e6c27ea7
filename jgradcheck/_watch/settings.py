"""`[tool.jgradcheck]` of `pyproject.toml`, and which rules the names in it stand for."""

import linecache
import re
import reprlib
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

STATES_TO_FAIL_ON = ("inconclusive", "not called")
_EXAMPLE = 'Write, for example: intended = ["reverse_gradient"]'


@dataclass(frozen=True)
class Settings:
    """What a project declares about its rules.

    Attributes:
        intended: Rules that differ on purpose. They are not checked.
        known_failures: Rules that are wrong and not yet mended. They must keep failing.
        fail_on: Which of `STATES_TO_FAIL_ON` fail the run, besides a wrong rule.
    """

    intended: tuple[str, ...] = ()
    known_failures: tuple[str, ...] = ()
    fail_on: tuple[str, ...] = ()

    @property
    def declared(self) -> tuple[str, ...]:
        return *self.intended, *self.known_failures

    @staticmethod
    def nearest(start: Path) -> "Settings":
        """Those of the nearest `pyproject.toml`, from `start` upwards."""
        candidates = (folder / "pyproject.toml" for folder in (start, *start.parents))
        if (path := next(filter(Path.is_file, candidates), None)) is None:
            return Settings()
        table, keys = _table(path), [field.name for field in fields(Settings)]
        for key, value in table.items():
            if key not in keys:
                raise ValueError(
                    f"In {path}, [tool.jgradcheck] has no key `{key}`. Its keys are "
                    f"{', '.join(keys)}. {_EXAMPLE}"
                )
            if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
                raise ValueError(
                    f"In {path}, `{key}` of [tool.jgradcheck] must be a list of names, not "
                    f"{reprlib.repr(value)}. {_EXAMPLE}"
                )
        if unknown := [
            state for state in table.get("fail_on", ()) if state not in STATES_TO_FAIL_ON
        ]:
            raise ValueError(
                f"In {path}, `fail_on` of [tool.jgradcheck] holds {unknown[0]!r}. Choose from "
                f"{' and '.join(map(repr, STATES_TO_FAIL_ON))}; a wrong rule always fails the run."
            )
        return Settings(**{key: tuple(value) for key, value in table.items()})


def _table(path: Path) -> dict:
    try:
        tool = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool", {})
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    except RecursionError:
        raise ValueError(f"{path} cannot be read: its values are nested too deeply.") from None
    table = tool.get("jgradcheck", {}) if isinstance(tool, dict) else {}
    if not isinstance(table, dict):
        raise ValueError(f"In {path}, `tool.jgradcheck` must be a table: [tool.jgradcheck].")
    return table


def loss_in(item: str) -> str:
    """An item such as `grad(shop.train.loss)` stands for the gradients of a loss. Else empty."""
    return item[len("grad(") : -1] if item.startswith("grad(") and item.endswith(")") else ""


def matches(item: str, names: Sequence[str], file: str) -> bool:
    """Whether an item stands for a rule that has one of these `names`, and is defined in `file`.

    A bare name stands for every rule of that name. A qualified one starts with the rule's module,
    or the end of that, and may go on with classes or functions of that file: `shop.nn.Dense.act`.
    """
    *qualifier, name = item.split(".")
    if name not in names:
        return False
    source = "".join(linecache.getlines(file))
    while qualifier and not _is_module(qualifier, file):
        if not re.search(rf"\b(class|def) {re.escape(qualifier.pop())}\b", source):
            return False
    return True


def _is_module(qualifier: list[str], file: str) -> bool:
    if qualifier == ["__main__"]:
        return file in (getattr(sys.modules["__main__"], "__file__", None), sys.argv[0])
    return _parts(Path(file))[-len(qualifier) :] == qualifier


def _parts(path: Path) -> list[str]:
    return list(path.parent.parts) + ([] if path.stem == "__init__" else [path.stem])


def qualified(name: str, file: str) -> str:
    """The name that stands for the rule in this file alone."""
    path = Path(file).resolve()
    packages = next(k for k, up in enumerate(path.parents) if not (up / "__init__.py").is_file())
    module = _parts(path)[-max(packages + (path.stem != "__init__"), 1) :]
    return ".".join([*module, name]) if all(map(str.isidentifier, module)) else name
