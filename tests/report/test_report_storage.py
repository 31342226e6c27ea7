import json
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from report_samples import EVERYTHING, SOUND, WRONG, any_report, report_of

from jgradcheck import Report
from jgradcheck._report.storage import dumps_run, loads_run


def exactly(report):
    """Unlike `==`, this equates NaNs and tells apart types and the two zeros."""
    return repr(astuple(report))


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(any_report)
def test_any_report_survives_strict_json(report):
    text = report.to_json()
    document = json.loads(text, parse_constant=refuse)
    assert (document["format_version"], document["verdict"]) == (1, report.verdict)
    assert exactly(Report.from_json(text)) == exactly(report)


def test_version_1_loads_for_ever():
    # Never rewrite this file: users have its like in their archives.
    text = (Path(__file__).parents[1] / "data" / "report_v1.json").read_text()
    assert exactly(Report.from_json(text)) == exactly(EVERYTHING)
    assert 'rounding":' not in text
    assert all(np.isnan(leaf.rounding) for leaf in Report.from_json(text).leaves)


def test_rounding_is_stored():
    text = report_of(replace(SOUND, rounding=0.02)).to_json()
    assert Report.from_json(text).leaves[0].rounding == 0.02


def test_numpy_scalars_are_stored_as_plain_numbers():
    leaf = replace(WRONG, error=np.float32(2), index=(np.int64(3), 1), analytic=np.complex64(1j))
    assert Report.from_json(report_of(leaf).to_json()) == report_of(replace(WRONG, analytic=1j))


def test_unknown_keys_are_skipped_and_absent_ones_take_their_defaults():
    document = json.loads(report_of(SOUND).to_json()) | {"added_later": 1}
    del document["seed"]
    assert Report.from_json(json.dumps(document)) == report_of(SOUND, seed=0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("report.json", "not JSON that jgradcheck wrote"),
        ("[1]", "no valid `format_version`"),
        ('{"format_version": true}', "no valid `format_version`"),
        ('{"format_version": 2}', "Upgrade jgradcheck"),
        ('{"format_version": 1}', r"report\.function is missing"),
        (EVERYTHING.to_json().replace('"kink"', '"x"'), r"leaves\[1\]\.cause cannot be 'x'"),
        (EVERYTHING.to_json().replace("0.4121", '"3"'), r"leaves\[2\]\.numeric cannot be '3'"),
        (EVERYTHING.to_json().replace("[24, 1.5]", "[24]"), r"wrong_entries\[0\] cannot be"),
        (EVERYTHING.to_json().replace("0.4121", str(10**400)), "numeric cannot be 1000"),
        ("[" * 200_000, "not JSON that jgradcheck wrote"),
        (dumps_run({}), "load_reports"),
    ],
    ids=lambda value: value[:24],
)
def test_foreign_text_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        Report.from_json(text)


def test_a_path_is_not_text():
    with pytest.raises(TypeError, match="pass its contents"):
        Report.from_json(Path("report.json"))


def test_a_run_has_the_worst_verdict_and_an_empty_run_has_none():
    run = {"a": (report_of(SOUND),), "b": (report_of(SOUND), report_of(WRONG))}
    assert loads_run(dumps_run(run), "run", Report) == run
    assert json.loads(dumps_run(run))["verdict"] == "fail"
    assert json.loads(dumps_run({}))["verdict"] is None
    with pytest.raises(ValueError, match=r"Report\.from_json"):
        loads_run(EVERYTHING.to_json(), "run", Report)
