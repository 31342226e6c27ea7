"""The examples in the README, the docs and `examples/` run, and the docs cover the API."""

import re
import runpy
from pathlib import Path

import pytest
from libraries import require_imports_of

import jgradcheck
import jgradcheck.graph
import jgradcheck.testing

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives to the headings of a page."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


RECIPES = ROOT / "docs" / "recipes.md"
SETUP, *SECTIONS = RECIPES.read_text().split("\n## ")
SCRIPTS = [page for page in PAGES if blocks(page.read_text(), "python") and page != RECIPES]


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    """`pytester` would unload what JAX imports on the way, and some of that cannot load twice."""
    monkeypatch.chdir(tmp_path)

    def run(code):
        (script := tmp_path / "script.py").write_text(code, encoding="utf-8")
        runpy.run_path(str(script))

    return run


@pytest.mark.slow
@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.splitlines()[0])
def test_recipe(section, run_script):
    code = "\n\n".join(blocks(SETUP + section, "python"))
    require_imports_of(code)
    assert "assert" in code
    run_script(code)


@pytest.mark.slow
@pytest.mark.parametrize("page", SCRIPTS, ids=lambda p: p.name)
def test_page(page, run_script, request, capsys):
    code = "\n\n".join(blocks(page.read_text(), "python"))
    require_imports_of(code)
    if "def test_" in code:
        pytester = request.getfixturevalue("pytester")
        script = pytester.makepyfile(**{"test_" + page.stem.replace("-", "_"): code})
        assert pytester.inline_run(script).ret == pytest.ExitCode.OK
        return
    run_script(code)
    printed = capsys.readouterr().out
    headlines = [text.splitlines()[0] for text in blocks(page.read_text(), "text")]
    verdicts = [line for line in headlines if line.startswith(("Gradient", "Your gradient"))]
    assert [line for line in verdicts if line not in printed] == []


@pytest.mark.slow
def test_the_main_example(capsys):
    example = ROOT / "examples" / "check_a_model.py"
    require_imports_of(example.read_text())
    runpy.run_path(str(example), run_name="__main__")
    assert "Culprit: `rms_norm`" in capsys.readouterr().out


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text()
    public = [*jgradcheck.__all__, *jgradcheck.graph.__all__, *jgradcheck.testing.__all__]
    assert [name for name in public if not re.search(rf"`{name}\b", reference)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    broken = []
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []
