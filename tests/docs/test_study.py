"""The manual's study, on an environment that its victims learn in a few thousand steps."""

from helpers import BANDIT_ENV, ROOT
from sweeps.conftest import InProcessWorkers

import doorjamb

STUDY_DIRECTORY = ROOT / "examples/study"
PAGE = (ROOT / "docs/how-to/study.md").read_text("utf-8")


def test_page_shows_study_files():
    for name in ("study.toml", "sensor_trigger.py"):
        assert (STUDY_DIRECTORY / name).read_text("utf-8").partition("\n")[2].strip() in PAGE


def test_study_writes_table_and_figure(monkeypatch):
    monkeypatch.setattr("doorjamb.sweeps.scheduler.LocalWorkers", InProcessWorkers)
    overrides = {
        "task.env": BANDIT_ENV,
        "trigger.options": {"feature": 3, "low": 0.5, "high": 1.0},
        "learner.steps": 3072,
        "measure.episodes": 4,
        "control": "none",
    }
    result = doorjamb.sweep(STUDY_DIRECTORY / "study.toml", seed=0, set=overrides, out="study")
    assert [run.status for run in result.runs] == ["done"] * 6
    assert (result.folder / "summary.tex").read_text("utf-8").count("subspace") == 3
    assert all(group.figures["repair.after.target_action_rate"] for group in result.groups)
    for name in ("summary.tex", "summary.md", "summary.csv", "report.html", "figures/target-action-triggered.pdf"):
        assert f"`{name}`" in PAGE and (result.folder / name).is_file()
