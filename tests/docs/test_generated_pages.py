"""Generated pages and tables must match their source."""

import runpy

import pytest
from helpers import ROOT

RESULTS_PAGE = ROOT / "docs/results.md"


def test_reference_pages_match_source():
    for path, text in runpy.run_path(ROOT / "scripts/generate_reference.py")["render_pages"]().items():
        assert path.read_text("utf-8") == text, "Run `python scripts/generate_reference.py`."


def test_paper_tables_match_saved_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/papers")
    insert_tables = runpy.run_path(ROOT / "benchmarks/papers/update_results_page.py")["insert_tables"]
    page_text = RESULTS_PAGE.read_text("utf-8")
    assert insert_tables(page_text) == page_text, "Run `python benchmarks/papers/update_results_page.py`."


@pytest.mark.parametrize("script", ["tables.py", "run_repairs.py"])
def test_defence_tables_match_saved_results(script, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/population")
    monkeypatch.setattr("sys.argv", [script, "--table"])
    runpy.run_path(ROOT / "benchmarks/population" / script, run_name="__main__")
    for table in capsys.readouterr().out.strip().split("\n\n"):
        assert table.count("\n") >= 2  # a header, a rule and a row
        assert table in RESULTS_PAGE.read_text("utf-8")
