import re
from pathlib import Path

import nbformat
import pytest
from libraries import require_imports_of
from nbclient import NotebookClient

COLAB = Path(__file__).parents[1] / "colab"

# What each notebook's prose promises: the verdicts that it displays, and its number of plots.
STORIES = {
    "first_check": (["pass", "fail", "pass", "inconclusive", "pass"], 2),
    "kernel_bug": (["fail", "pass", "pass"], 1),
    "explore": (["pass", "fail", "pass", "fail"], 0),
    "stochastic": (["fail", "pass", "fail"], 1),
    "training_run": (["fail", "fail", "pass", "pass"], 0),  # A watch, and its failing check.
    "training_step": (["fail", "pass", "fail", "pass"], 0),
    "whole_model": (["pass"], 1),
}


@pytest.mark.parametrize("path", sorted(COLAB.glob("*.ipynb")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_notebook_shows_what_it_says(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells), "Store the notebook without outputs."
    require_imports_of("\n".join(cell.source for cell in cells))

    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    install = cells[0]
    assert not install.outputs
    shown = [output.data for cell in cells for output in cell.outputs if "data" in output]
    html = "".join(data.get("text/html", "") for data in shown)
    verdicts = re.findall(r'<div class="jgc jgc-(\w+)', html)
    assert (verdicts, sum("image/png" in data for data in shown)) == STORIES[path.stem]
