from dataclasses import fields, replace
from html.parser import HTMLParser

from report_samples import CULPRIT, EVERYTHING, KINKED, RULE, SOUND, WRONG, copies, report_of

from jgradcheck._report.html import render_run

MARKUP = '<blink title="x">a & `<blink>`</blink>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def with_markup(record):
    names = [f.name for f in fields(record) if type(getattr(record, f.name)) is str]
    return replace(record, **dict.fromkeys(names, MARKUP))


def test_the_evidence_is_all_there():
    text = Page(EVERYTHING._repr_html_()).text
    for part in (WRONG.path, "0.4121 ± 0.0003", WRONG.detail, "1.75+2j", CULPRIT.why, "seed=17"):
        assert part in text
    assert "layers.py:12, called at model.py:40" in text
    assert "off by 0.013%" in Page(report_of(SOUND)._repr_html_()).text


def test_users_text_stays_text():
    parts = {"culprits": (with_markup(CULPRIT),), "rules": (with_markup(RULE),), "notes": (MARKUP,)}
    failed = with_markup(report_of(with_markup(WRONG), with_markup(KINKED), **parts))
    passed = report_of(with_markup(SOUND), replace(SOUND, sensitivity=0.0))
    for html in (failed._repr_html_(), passed._repr_html_(), render_run({MARKUP: [failed]})):
        page = Page(html)
        assert "blink" not in page.tags
        assert MARKUP in page.text


def test_a_huge_model_has_a_bounded_table():
    page = Page(report_of(*copies(SOUND, 5000))._repr_html_())
    assert page.tags.count("tr") < 250
    assert "4,800 more" in page.text


def test_a_run_is_one_self_contained_page_with_the_worst_first():
    page = Page(render_run({"test_sound": [report_of(SOUND)], "test_broken": [EVERYTHING]}))
    assert "2 gradient checks: 1 fail, 1 pass" in page.text
    assert page.text.index("test_broken") < page.text.index("test_sound")
    assert not page.attributes & {"src", "href"}
    assert "script" not in page.tags
