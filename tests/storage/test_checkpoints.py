import errno
import json
import os
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
from helpers import BANDIT_RECIPE, build_toy_recipe, spawn_cli

import doorjamb
from doorjamb.storage import checkpoints


@pytest.mark.parametrize(("env", "attack"), [("FrameStackBanditEnv", {}), ("BanditEnv", {"name": "sleepernets"})])
def test_interrupted_run_resumes_with_exact_poisoned_count(env, attack, monkeypatch, capsys):
    recipe = build_toy_recipe(env, 6000, {"target": 2, "count": 333} | attack)
    write_tensors, saved_steps = checkpoints.write_tensors, []

    def write_and_interrupt(path, tensors, metadata):
        write_tensors(path, tensors, metadata)
        saved_steps.append(int(tensors["steps"]))
        if len(saved_steps) == 11:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "write_tensors", write_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        doorjamb.run(recipe)
    result = doorjamb.run(recipe)
    assert "Resuming from step 2,816" in capsys.readouterr().err
    assert saved_steps[11] == 2816 + 256 and (result.steps, result.poisoned_steps) == (6000, 333)
    assert result.model.clean_score.mean > 8


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT], ids=lambda stop_signal: stop_signal.name)
def test_run_resumes_after_signal(run_cli, stop_signal):
    Path("bandit.toml").write_text(BANDIT_RECIPE)
    arguments = ("run", "bandit.toml", "--out", "run", "--set", "learner.steps=20000")
    with spawn_cli(*arguments) as process:
        while not Path("run/checkpoint.safetensors").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(stop_signal)
        output = process.communicate()[0]
    if stop_signal == signal.SIGINT:
        assert process.returncode == 130 and "again to resume" in output and "Traceback" not in output
    exit_code, output = run_cli(*arguments)
    assert exit_code == 0 and "Resuming" in output and "poisoned 1,000" in output


@pytest.mark.parametrize("successful_writes", [0, 1, 3, 7])
def test_run_resumes_after_full_disk(run_cli, successful_writes):
    Path("bandit.toml").write_text(BANDIT_RECIPE)
    disk_full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with mock.patch("os.fsync", side_effect=[None] * successful_writes + [disk_full]):
        exit_code, output = run_cli("run", "bandit.toml", "--out", "run")
    assert exit_code == 1 and "No space left" in output and "run the same command again" in output
    assert not [path for path in Path("run").iterdir() if path.suffix == ".partial" or path.name == "result.json"]
    assert run_cli("run", "bandit.toml", "--out", "run")[0] == 0
    assert json.loads(Path("run/result.json").read_text())["poisoned_steps"] == 100
