import json
from pathlib import Path

import filelock
import pytest
from helpers import build_toy_recipe, read_files, write_files

import doorjamb
from doorjamb.config.loading import resolve_recipe
from doorjamb.core.results.audit import AuditResult
from doorjamb.core.results.run import RunResult
from doorjamb.storage.output_directory import OutputDirectory


def write_outputs(names, result_type=AuditResult, tables=None, inputs=None, model="a.onnx", input_paths=()):
    output = OutputDirectory(result_type, "", resolve_recipe(tables or {}), inputs or {}, "out", {"model": model})
    with output.acquire_directory(names, input_paths) as directory:
        write_files(directory, dict.fromkeys([*names, "result.json"], "output"))


@pytest.mark.parametrize(
    "contents",
    [
        {"samples.npz": "mine"},
        {"tensorboard/model/events": "mine"},
        {".git/HEAD": "mine"},
        {"job.json": "mine"},
        {"job.json": '{"name": "nightly"}'},
        {"job.json": '{"format": 1, "verb": "deploy", "settings": {}}'},
        {"job.json/notes.txt": "mine"},
    ],
)
@pytest.mark.parametrize("result_type", [RunResult, AuditResult])
def test_acquire_leaves_foreign_directory_unchanged(contents, result_type):
    write_files("out", contents)
    files = read_files("out")
    with pytest.raises(doorjamb.InputError, match="Nothing was changed"):
        write_outputs([], result_type)
    assert read_files("out") == files


def test_acquire_deletes_stale_outputs_but_not_added_files():
    write_outputs(["a.png", "b.png"])
    Path("out/notes.txt").write_text("mine")
    write_outputs(["a.png"], inputs={"task": "changed"})
    assert {path.name for path in Path("out").glob("[!.]*")} == {"a.png", "job.json", "notes.txt", "result.json"}
    with pytest.raises(doorjamb.InputError, match=r"overwrite out/notes\.txt"):
        write_outputs(["notes.txt"])


def test_acquire_never_deletes_input():
    write_outputs(["a.png"])
    Path("link.png").symlink_to("out/a.png")
    with pytest.raises(doorjamb.InputError, match=r"overwrite out/a\.png"):
        write_outputs([], input_paths=[Path("link.png")])
    assert Path("out/result.json").exists()


def test_acquire_ignores_recorded_outputs_outside_directory():
    write_outputs([])
    Path("mine.txt").write_text("mine")
    job = json.loads(Path("out/job.json").read_text())
    Path("out/job.json").write_text(
        json.dumps(job | {"outputs": ["../mine.txt", "..", str(Path("mine.txt").absolute())]})
    )
    write_outputs([])
    assert Path("mine.txt").exists()


@pytest.mark.parametrize(
    ("change", "expected"),
    [({"result_type": RunResult}, "`audit`"), ({"tables": {"seed": 1}}, "seed"), ({"model": "b.onnx"}, "model")],
)
def test_acquire_rejects_outputs_of_different_command(change, expected):
    write_outputs([])
    with pytest.raises(doorjamb.InputError, match=f"{expected}.*Nothing was changed"):
        write_outputs([], **change)


def test_acquire_rejects_locked_directory():
    Path("out").mkdir()
    with filelock.FileLock("out/.lock"), pytest.raises(doorjamb.InputError, match="Another command"):
        write_outputs([])


def test_acquire_does_not_write_through_symlink():
    write_files(".", {"mine.txt": "mine", "out/.lock": ""})
    Path("out/.job.json.partial").symlink_to(Path("mine.txt").absolute())
    write_outputs([])
    assert Path("mine.txt").read_text() == "mine"


def test_run_that_failed_before_any_output_releases_directory():
    with pytest.raises(doorjamb.RunError, match="No update"):
        doorjamb.run(build_toy_recipe("NanRewardEnv", rollout=400, steps=8000), out="run")
    assert doorjamb.run(build_toy_recipe(steps=16), out="run").steps == 16
