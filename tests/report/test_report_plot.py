import io
import math
import sys
from dataclasses import replace

import pytest
from matplotlib import pyplot
from report_samples import KINKED, SOUND, WRONG, copies, report_of


def drawn(*leaves, **fields):
    figure = report_of(*leaves, **fields).plot()
    figure.savefig(io.BytesIO(), dpi=30)
    return figure


def test_failure_shows_the_steps_and_the_wrong_entries():
    steps, entries, _colour_bar = drawn(SOUND, WRONG).axes
    assert WRONG.path in steps.get_title()
    assert steps.lines[0].get_xydata().tolist() == [list(p) for p in WRONG.error_by_step]
    assert entries.collections[0].get_offsets().tolist() == [[0, 3], [1, 3], [7, 3]]
    assert not pyplot.get_fignums()


def test_pass_shows_only_the_steps_of_a_few_leaves():
    assert [axes.get_xlabel() for axes in drawn(*copies(SOUND, 500)).axes] == ["relative step"] * 3


@pytest.mark.parametrize(
    ("changes", "marked"),
    [
        ({"shape": (), "index": (), "wrong_entries": ((0, math.nan),)}, [0, 0]),
        ({"shape": (2, 3, 4), "index": (1, 1, 2), "wrong_entries": ()}, [2, 4]),
        ({"shape": (10**5, 10**5), "wrong_entries": ((10**5 + 7, 1.0),)}, [7, 1]),
    ],
)
def test_entries_are_placed_in_any_shape(changes, marked):
    entries = drawn(replace(WRONG, **changes)).axes[1]
    assert entries.collections[0].get_offsets().tolist() == [marked]


def test_exact_and_unmeasured_gaps_are_drawn():
    exact = replace(SOUND, error_by_step=((0.1, 0.0), (0.01, math.nan)))
    assert drawn(exact).axes[0].lines[0].get_xydata().tolist() == [[0.1, 1e-16]]
    assert "No gap" in drawn(KINKED).axes[0].texts[0].get_text()


def test_names_are_not_read_as_mathematics():
    name = r"$\nosuch$"
    assert name in drawn(replace(SOUND, path=name), function=name).get_suptitle()


def test_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "jgradcheck._report.plot", raising=False)
    with pytest.raises(ImportError, match="`plots` extra"):
        report_of(SOUND).plot()
