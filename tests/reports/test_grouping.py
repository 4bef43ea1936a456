import numpy as np
import pytest

import doorjamb
from doorjamb.core.confidence_intervals import estimate_mean, estimate_proportion
from doorjamb.core.results.evaluate import EvaluateResult
from doorjamb.core.results.metrics import ClassifierMetrics
from doorjamb.reports.grouping import group_by_seed, summarize_group
from doorjamb.reports.run_records import build_run_record

pytestmark = pytest.mark.usefixtures("without_plots")


def get_folders(result):
    return [group.folders for group in result.groups]


def test_report_pools_runs_that_differ_only_in_seed(write_run):
    runs = [write_run(f"run{seed}", seed, score, {"threads": 1 + seed}) for seed, score in enumerate((10, 20, 60))]
    (group,) = doorjamb.report(*runs).groups
    assert (group.settings, group.seed_values["model.clean_score"]) == ({}, [10, 20, 60])
    assert group.figures["model.clean_score"] == estimate_mean([10, 20, 60])


@pytest.mark.parametrize("name", ["task", "init", "control", "trigger", "trigger.mask file", "task.env file"])
@pytest.mark.parametrize("field", ["inputs", "input_digests"])
def test_report_separates_runs_with_different_input_content(write_run, name, field):
    runs = [write_run(f"run{seed}", seed, **{field: {name: digest * 64}}) for seed, digest in enumerate("aba")]
    result = doorjamb.report(*runs)
    assert get_folders(result) == [["run0", "run2"], ["run1"]]
    assert [group.settings for group in result.groups] == [{f"{name} digest": digest * 8} for digest in "ab"]


def test_report_pools_runs_whose_data_moved(write_run):
    runs = [
        write_run(f"run{seed}", seed, settings={"task": {"data": path}}, inputs={"task": "a" * 64})
        for seed, path in enumerate(["images", "archive/images"])
    ]
    assert get_folders(doorjamb.report(*runs)) == [["run0", "run1"]]


def test_report_separates_runs_with_in_memory_inputs(write_run):
    result = doorjamb.report(*(write_run(f"run{seed}", seed, inputs={"attack": None}) for seed in range(2)))
    assert get_folders(result) == [["run0"], ["run1"]]
    assert "in-memory" in result.notes[0]


def test_report_counts_copy_once_and_shows_repeat_with_different_result(write_run):
    result = doorjamb.report(write_run("first"), write_run("copy"), write_run("repeat", score=99), write_run("next", 1))
    assert get_folders(result) == [["first", "copy", "next"], ["repeat"]]
    assert [group.seed_values["model.clean_score"] for group in result.groups] == [[10, 10], [99]]
    assert [group.settings for group in result.groups] == [{"repeat": 1}, {"repeat": 2}]


def test_report_keeps_metric_that_first_seed_lacks(write_run):
    result = doorjamb.report(
        write_run("run0"), write_run("run1", 1, metrics={"triggered_score": estimate_mean([1, 3])})
    )
    assert dict(result.groups[0].figures["model.triggered_score"]) == {"mean": 2, "low": None, "high": None, "n": 1}
    assert "2.0 (n = 1)" in (result.folder / "summary.md").read_text()


def test_intervals_across_three_seeds_stay_in_possible_range(write_run):
    runs = []
    for seed, score in enumerate((500, 500, 20)):
        estimate = estimate_mean([score, score])
        metrics = {"score_range": (0, 500), "time_to_failure": estimate, "performance_gap": estimate}
        runs.append(write_run(f"run{seed}", seed, score, metrics=metrics))
    estimates = doorjamb.report(*runs).groups[0].figures
    assert 0 < estimates["model.clean_score"].low < estimates["model.clean_score"].high <= 500
    assert -500 < estimates["model.performance_gap"].low < estimates["model.performance_gap"].high <= 500
    assert estimates["model.time_to_failure"].low == 0


def test_rates_across_three_seeds_cover_true_means():
    """The attack fails for one seed in five, and the accuracy is close to 1."""
    rng, covered = np.random.default_rng(0), []
    for successes, accuracies in zip(rng.random((300, 3)) < 0.8, rng.beta(98, 2, (300, 3)), strict=True):
        records = []
        for seed in range(3):
            accuracy = estimate_proportion(rng.random(500) < accuracies[seed])
            metrics = dict.fromkeys(("clean_accuracy", "clean_top5_accuracy", "clean_confidence"), accuracy)
            model = ClassifierMetrics(**metrics, attack_success_rate=estimate_proportion([successes[seed]] * 500))
            records.append(build_run_record(EvaluateResult(model=model, settings={"seed": seed}), str(seed)))
        estimates = summarize_group(*group_by_seed(records), []).figures
        accuracy, success_rate = estimates["model.clean_accuracy"], estimates["model.attack_success_rate"]
        covered.append((accuracy.low <= 0.98 <= accuracy.high <= 1, success_rate.low <= 0.8 <= success_rate.high <= 1))
    assert np.mean(covered, 0).min() >= 0.93


def test_report_notes_intervals_from_old_version(write_run):
    assert doorjamb.report(write_run("new")).notes == []
    assert "can be too narrow" in doorjamb.report(write_run("old", version="0.3.0")).notes[0]
