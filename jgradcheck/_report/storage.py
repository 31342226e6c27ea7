"""Store reports as strict, versioned JSON.

Writing and reading both follow the type annotations of the dataclasses, so a new field needs no
code here.
"""

import json
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from functools import cache
from numbers import Complex, Real
from types import GenericAlias, NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from jgradcheck._report import arrays
from jgradcheck._report.data import ReportData, Verdict, worst

# Adding a field with a default keeps the version: readers skip the keys that they do not know.
FORMAT_VERSION = 1

# JSON has no literal for these. They are spelled as both Python and JavaScript parse them.
_NON_FINITE = ("NaN", "Infinity", "-Infinity")

Record = TypeVar("Record")
_annotations: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def dumps(report: ReportData) -> str:
    """The JSON text of `report`."""
    return _write(_document(report))


def loads(text: str, kind: type[Record]) -> Record:
    """The report that `dumps` wrote, as an instance of the class `kind`."""
    document = _read(text, "`text`")
    if "tests" in document:
        raise ValueError(
            "`text` holds a whole test run, not one report. "
            "Read its file with `jgradcheck.testing.load_reports`."
        )
    return _decode(document, kind, "report")


def dumps_run(reports: Mapping[str, Sequence[ReportData]], missing: Sequence[str] = ()) -> str:
    """The JSON text of a test run, from each test's reports and the tests that lost theirs."""
    verdicts = [report.verdict for made in reports.values() for report in made]
    verdicts += [Verdict.INCONCLUSIVE for _ in missing]
    return _write(
        {
            "format_version": FORMAT_VERSION,
            "verdict": worst(verdicts) if verdicts else None,
            "tests": {test: [_document(r) for r in made] for test, made in reports.items()},
            "missing": list(missing),
        }
    )


def loads_run(text: str, source: str, kind: type[Record]) -> dict[str, tuple[Record, ...]]:
    """The reports that `dumps_run` wrote, of class `kind`. Errors call the text `source`."""
    tests = _read(text, source).get("tests")
    if not isinstance(tests, dict):
        raise ValueError(
            f"{source} holds no test run. Read a single report with `Report.from_json`."
        )
    reports = GenericAlias(tuple, (kind, ...))
    return {test: _decode(made, reports, f"tests[{test!r}]") for test, made in tests.items()}


def dumps_record(record: Any) -> str:
    """Any dataclass with fields like those of a report, to send to another process of a run."""
    return _write(_encode(record, type(record)))


def loads_record(text: str, kind: type[Record]) -> Record:
    return _decode(json.loads(text), kind, kind.__name__)


def _document(report: ReportData) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "verdict": report.verdict} | _encode(
        report, ReportData
    )


def _write(document: dict[str, Any]) -> str:
    return json.dumps(document, allow_nan=False)


def _read(text: str, source: str) -> dict[str, Any]:
    if not isinstance(text, str | bytes):
        raise TypeError(
            f"{source} must be JSON text, not {type(text).__name__}. For a file, pass its contents."
        )
    foreign = f"{source} is not JSON that jgradcheck wrote"
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{foreign}: {error}.") from None
    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError(f"{foreign}: it has no valid `format_version`.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{source} has format_version {version}, and this jgradcheck reads up to "
            f"{FORMAT_VERSION}. Upgrade jgradcheck."
        )
    return document


def _encode(value: Any, kind: Any) -> Any:
    if value is None:
        return None
    if kind is Any:
        return arrays.encode(value)
    if isinstance(kind, UnionType):
        return _encode(value, _member(kind, is_complex=_is_complex(value)))
    if is_dataclass(kind):
        return {name: _encode(getattr(value, name), k) for name, k in _annotations(kind).items()}
    if get_origin(kind) is tuple:
        return [_encode(v, k) for v, k in zip(value, _item_kinds(kind, len(value)), strict=True)]
    if kind is complex:
        return {"real": _encode(value.real, float), "imag": _encode(value.imag, float)}
    if kind is float and not math.isfinite(value):
        return json.dumps(float(value))
    return kind(value)


def _decode(data: Any, kind: Any, where: str) -> Any:
    if kind is Any:
        with suppress(AttributeError, ArithmeticError, LookupError, TypeError, ValueError):
            return arrays.decode(data)
    elif isinstance(kind, UnionType):
        if data is None and NoneType in get_args(kind):
            return None
        return _decode(data, _member(kind, is_complex=isinstance(data, dict)), where)
    elif get_origin(kind) is tuple:
        if isinstance(data, list) and len(kinds := _item_kinds(kind, len(data))) == len(data):
            return tuple(_decode(item, kinds[i], f"{where}[{i}]") for i, item in enumerate(data))
    elif is_dataclass(kind):
        if isinstance(data, dict):
            return _decode_record(data, kind, where)
    elif kind is complex:
        return complex(*(_decode(data.get(p), float, f"{where}.{p}") for p in ("real", "imag")))
    elif kind is float:
        in_range = type(data) is int and abs(data) <= sys.float_info.max
        if in_range or type(data) is float or data in _NON_FINITE:
            return float(data)
    elif issubclass(kind, Enum):
        if data in list(kind):
            return kind(data)
    elif type(data) is kind:
        return data
    raise ValueError(f"The stored report is damaged: {where} cannot be {data!r:.60}.")


def _decode_record(data: dict[str, Any], kind: Any, where: str) -> Any:
    for field in fields(kind):
        if field.default is MISSING and field.name not in data:
            raise ValueError(f"The stored report is damaged: {where}.{field.name} is missing.")
    known = {name: k for name, k in _annotations(kind).items() if name in data}
    return kind(**{name: _decode(data[name], k, f"{where}.{name}") for name, k in known.items()})


def _is_complex(value: Any) -> bool:
    # NumPy's complex64 is no subclass of `complex`, but it is registered as a complex number.
    return isinstance(value, Complex) and not isinstance(value, Real)


def _member(union: UnionType, *, is_complex: bool) -> Any:
    """The type that a value takes in `T | None` or in `float | complex`."""
    members = get_args(union)
    return complex if is_complex and complex in members else members[0]


def _item_kinds(kind: Any, length: int) -> tuple[Any, ...]:
    kinds = get_args(kind)
    return kinds[:1] * length if kinds[-1] is ... else kinds
