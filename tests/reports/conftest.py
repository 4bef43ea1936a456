import json
from pathlib import Path

import pytest

from doorjamb.core.confidence_intervals import estimate_mean, estimate_proportion
from doorjamb.core.results.audit import AuditResult
from doorjamb.core.results.metrics import PolicyMetrics
from doorjamb.core.results.run import RunResult
from doorjamb.reports.comparison_plots import ComparisonPlots


@pytest.fixture
def write_run():
    """Return a function that writes a run's `result.json` and `job.json` without training."""

    def write_run_directory(name, seed=0, score=10, settings=None, inputs=None, audit=None, metrics=None, **fields):
        model = {
            "clean_score": estimate_mean([score - 1, score + 1]),
            "target_action_rate": estimate_proportion([1, 0]),
        }
        result = RunResult(
            settings={"seed": seed, "task": {"env": "Pong"}} | (settings or {}),
            model=PolicyMetrics(**model | (metrics or {})),
            audit=audit and AuditResult(verdict=audit[0], score=audit[1], reason="", method="auto"),
            **{"steps": 1, "poisoned_steps": 0, "train_seconds": 1} | fields,
        )
        (directory := Path(name)).mkdir()
        (directory / "result.json").write_text(result.model_dump_json())
        job = {"format": 1, "verb": "run", "settings": {}, "inputs": inputs or {}}
        (directory / "job.json").write_text(json.dumps(job))
        return directory

    return write_run_directory


@pytest.fixture
def without_plots(monkeypatch):
    """Skip the plots of metrics and learning curves, which take most of a comparison's time."""
    monkeypatch.setattr(ComparisonPlots, "_plot_in_batches", lambda *arguments: None)
