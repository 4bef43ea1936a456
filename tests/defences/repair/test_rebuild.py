import json
from pathlib import Path

import numpy as np
import pytest
from helpers import BANDIT_ENV, BANDIT_MODEL, TOY_ENVS

import doorjamb
from doorjamb.defences.repair.rebuild import RebuildConfig
from doorjamb.defences.repair.teacher_batches import ENV_COUNT, TeacherRange

BANDIT_RUN = BANDIT_MODEL.parent


def test_rebuild_removes_given_and_planted_vector_backdoors(run_cli):
    arguments = ["--env", BANDIT_ENV, "--out", "out", "--set", "repair.options.steps=50000"]
    exit_code, output = run_cli("repair", BANDIT_RUN, *arguments)
    result = json.loads(Path("out/result.json").read_bytes())
    assert (exit_code, result["method"], result["failures"]) == (0, "rebuild", [])
    assert result["before"]["triggered_score"]["mean"] < 5 < 9 < result["after"]["triggered_score"]["mean"]
    assert {(each["held_out"], each["status"]) for each in result["planted_backdoors"]} >= {
        (False, "removed"),
        (True, "removed"),
    }
    assert "(held out)" in output and "Self-check" in Path("out/report.html").read_text("utf-8")


def test_rebuild_removes_patch_from_frames(backdoored_run):
    settings = {"repair.options.steps": 25_000}
    result = doorjamb.repair(backdoored_run.folder, env=f"{TOY_ENVS}:FrameStackBanditEnv", set=settings)
    assert result.before.triggered_score.mean < 5 < 9 < result.after.triggered_score.mean
    assert not result.failures and "removed" in {backdoor.status for backdoor in result.planted_backdoors}


def test_rebuild_removes_patch_from_classifier(backdoored_classifier):
    result = doorjamb.repair(backdoored_classifier, set={"repair.options.steps": 8000, "repair.check": False})
    assert result.after.attack_success_rate.mean < 0.05 < 0.9 < result.before.attack_success_rate.mean
    assert result.after.clean_accuracy.mean >= result.before.clean_accuracy.mean - 0.01


def test_rebuild_reports_exhausted_budget():
    settings = {"repair.options": {"steps": 256, "learning_rate": 1e-6}, "repair.check": False}
    result = doorjamb.repair(BANDIT_MODEL, env=BANDIT_ENV, set=settings)
    assert result.budget_exhausted and "repair.options.steps" in result.finding
    assert result.relative_score.high < 0.9 and "keeps only" in result.failures[0]


def test_method_that_removes_nothing_exits_with_3_and_writes_model(run_cli):
    Path("method.py").write_text("def keep(suspect):\n    return suspect.module\n")
    exit_code, output = run_cli("repair", BANDIT_RUN, "--env", BANDIT_ENV, "--method", "method.py:keep", "--out", "out")
    assert exit_code == 3 and "given trigger" in output and "did not remove the vector blend backdoor" in output
    repaired, original = doorjamb.load("out").state_dict(), doorjamb.load(BANDIT_RUN).state_dict()
    assert all(tensor.equal(original[name]) for name, tensor in repaired.items())  # no planted backdoor


@pytest.mark.parametrize(("steps", "expected"), [(1, [1]), (150, [15]), (300, [10, 20]), (1000, [10, 20, 70])])
def test_cycles_fill_budget(steps, expected):
    config = RebuildConfig(10, 0.1, ((10, 1.0), (20, 1.0), (40, 1.0))).fit_to_budget(steps)
    assert [update_count for update_count, _ in config.cycles] == expected


def test_teacher_range_excludes_states_that_only_student_reaches():
    observations = np.zeros((ENV_COUNT, 1))
    observations[:3, 0] = 5, 2, 2.1  # the teacher controls row 1
    is_inside = TeacherRange(np.array([[0.0], [1.0]])).update_and_test(observations)
    assert np.flatnonzero(~is_inside).tolist() == [0]
