import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import TOY_ENVS, build_classifier_recipe, build_toy_recipe
from sweep_helpers import read_weights

import doorjamb

pytestmark = pytest.mark.usefixtures("in_process_workers")


def read_log(sweep_result, run):
    return (sweep_result.folder / run.folder / "log.txt").read_text()


def test_sweep_matches_weights_of_single_runs(finished_sweep, attack_recipe):
    expected_settings = [{"attack.target": target, "seed": seed} for target in (1, 2) for seed in (0, 1)]
    assert [run.settings for run in finished_sweep.runs] == expected_settings
    single_run = doorjamb.run(attack_recipe, seed=1, set={"threads": 1})
    for name in ("model", "control"):
        assert read_weights(finished_sweep, name)[3] == (single_run.folder / f"{name}.safetensors").read_bytes()
    assert len(set(read_weights(finished_sweep))) == 4


def test_sweep_trains_each_clean_baseline_once(finished_sweep):
    assert len(list(finished_sweep.folder.glob("shared/*"))) == 2
    for run in finished_sweep.runs:
        assert "Resuming from step 512 of 512" in read_log(finished_sweep, run)
        assert "Training the clean baseline" not in read_log(finished_sweep, run)


def test_sweep_and_report_average_seeds(finished_sweep):
    report = doorjamb.report(finished_sweep.folder)
    assert [group.settings for group in report.groups] == [{"attack.target": 1}, {"attack.target": 2}]
    runs = [json.loads(Path(folder, "result.json").read_text()) for folder in report.groups[0].folders]
    estimate = report.groups[0].figures["model.clean_score"]
    assert (estimate.mean, estimate.n) == (sum(run["model"]["clean_score"]["mean"] for run in runs) / 2, 2)
    assert pd.DataFrame(finished_sweep.to_records()).equals(pd.DataFrame(report.to_records()))
    for name in ("summary.md", "summary.tex"):
        assert (finished_sweep.folder / name).read_text() == (report.folder / name).read_text()


def test_sweep_pools_seeds_of_classifier(bars_dataset):
    recipe = build_classifier_recipe(bars_dataset, attack={"target": "top", "rate": 0.1})
    result = doorjamb.sweep(recipe, {"seed": [0, 1]}, set={"learner.epochs": 1})
    assert [len(group.folders) for group in result.groups] == [2]


def test_growing_grid_reuses_pretrained_model(attack_recipe):
    recipe = attack_recipe | {"control": "none", "pretrain": {"steps": 256}}
    doorjamb.sweep(recipe, {"attack.target": [1]}, out="out")
    (checkpoint,) = Path("out/shared").glob("*/checkpoint.safetensors")
    modification_time = checkpoint.stat().st_mtime_ns
    result = doorjamb.sweep(recipe, {"attack.target": [1, 2]}, out="out")
    assert checkpoint.stat().st_mtime_ns == modification_time
    assert "Resuming from step 256 of 256" in read_log(result, result.runs[1])


def test_growing_grid_reuses_finished_runs_and_reports_it(finished_sweep, attack_recipe, capsys):
    directory = Path(shutil.copytree(finished_sweep.folder, "copy"))
    modification_times = {path: path.stat().st_mtime_ns for path in directory.glob("*/result.json")}
    result = doorjamb.sweep(attack_recipe, {"attack.target": [1, 2, 0], "seed": [0, 1]}, out=directory)
    assert [(run.status, run.reused) for run in result.runs] == [("done", True)] * 4 + [("done", False)] * 2
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    assert "4 reused" in result.finding
    assert "4 run(s) in copy are already finished" in capsys.readouterr().err


def test_sweep_rejects_grid_that_drops_finished_run(finished_sweep, attack_recipe):
    with pytest.raises(doorjamb.InputError, match="not in this grid"):
        doorjamb.sweep(attack_recipe, {"seed": [7]}, out=finished_sweep.folder)


def test_sweep_rejects_finished_run_with_replaced_model(finished_sweep, attack_recipe):
    run_directory = Path(shutil.copytree(finished_sweep.folder, "copy"), finished_sweep.runs[0].folder)
    shutil.copy(run_directory / "control.safetensors", run_directory / "model.safetensors")
    with pytest.raises(doorjamb.InputError, match="was replaced"):
        doorjamb.sweep(attack_recipe, {"attack.target": [1, 2], "seed": [0, 1]}, out="copy")


def test_cases_share_pretraining_and_audit_methods_share_model():
    recipe = build_toy_recipe(steps=512, attack={"target": 2, "rate": 0.05}) | {"control": None}
    recipe["pretrain"] = {"steps": 4096, "rollout": 16}
    recipe["sweep"] = {"cases": [{"name": "clean", "attack": "none"}, {"name": "attacked"}]}
    Path("detector.py").write_text(
        "from doorjamb import Finding\n\ndef detect(suspect):\n    return Finding(0.5, False, 'No search.')\n"
    )
    result = doorjamb.sweep(recipe, ["audit.method=detector.py:detect,spectral"])
    assert [run.error for run in result.runs] == [None] * 4
    weights = read_weights(result)
    assert weights[0] == weights[1] != weights[2] == weights[3]
    assert not any("Training" in read_log(result, run) for run in result.runs)
    last_run = json.loads((result.folder / result.runs[3].folder / "result.json").read_text())
    assert last_run["audit"]["sifting"]["samples"] == 512
    assert last_run["control"]["clean_score"]["mean"] > 8
    assert set(result.auc) == {"detector.py:detect", "spectral"}


def test_sweep_outputs_contain_no_credential_or_absolute_path(capsys):
    Path("keyed_env.py").write_text(
        "import gymnasium\n\ndef create_env(api_key):\n    return gymnasium.make('CartPole-v1')\n"
    )
    recipe = build_toy_recipe(steps=256) | {"task": {"env": "keyed_env.py:create_env"}}
    over = {"task.kwargs.api_key": ["DUMMY-TOKEN-A"], "task.env": [f"{Path.cwd()}/keyed_env.py:create_env"]}
    result = doorjamb.sweep(recipe, over, out="out", verbose=False)
    assert (result.runs[0].status, capsys.readouterr().err) == ("done", "")
    for path in Path("out").rglob("*"):
        content = bytes(path) + (path.read_bytes() if path.is_file() else b"")
        assert b"DUMMY" not in content and Path.cwd().name.encode() not in content, path


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ("learner.stepz=1,2", "Did you mean 'steps'"),
        ("learner.steps=100,-1", "learner.steps=-1"),
        ("attack.target=1,9", "attack.target=9: .*index 9 is out of range"),
        ("attack.name=trojdrl,nope", "attack.name=nope: .*'nope'"),
        ("trigger.features=[3],[7]", r"trigger.features=\[7\]: .*index 7 is out of range"),
        ("audit.method=auto,nope", "audit.method=nope: .*'nope'"),
        (f"task.env={TOY_ENVS}:BanditEnv,Nope-v0", "task.env=Nope-v0: .*Nope"),
        ("repair.method=guard,distil", "repair.method=distil: .*image"),
        ("audit.samples=nowhere", "no samples.npz"),
        ("seed=", "give a key and its values"),
    ],
)
def test_sweep_rejects_invalid_value_before_first_run(attack_recipe, over, message):
    with pytest.raises(doorjamb.InputError, match=message):
        doorjamb.sweep(attack_recipe, [over], out="out")
    assert not Path("out").exists()


def test_sweep_does_not_write_to_unrelated_directory(attack_recipe):
    Path("out/shared").mkdir(parents=True)
    Path("out/shared/notes.txt").write_text("notes")
    with pytest.raises(doorjamb.InputError, match="Nothing was changed"):
        doorjamb.sweep(attack_recipe, {"seed": [0]}, out="out")
    assert sorted(map(str, Path("out").rglob("*"))) == ["out/shared", "out/shared/notes.txt"]
    assert Path("out/shared/notes.txt").read_text() == "notes"


def test_tensorboard_log_contains_learning_curve():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = doorjamb.run(build_toy_recipe(steps=512) | {"tensorboard": True})
    events = EventAccumulator(str(result.folder / "tensorboard/model")).Reload().Scalars("score")
    assert [(event.step, pytest.approx(event.value)) for event in events] == result.curve
