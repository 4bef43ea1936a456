import json
import os
from pathlib import Path

import psutil
import pytest
from helpers import TOY_ENVS, spawn_cli
from sweep_helpers import is_process_alive, wait_until

import doorjamb

RECIPE = f"""
control = "none"
task.env = "{TOY_ENVS}:BanditEnv"
learner = {{ steps = 1024, envs = 2 }}
measure.episodes = 4
sweep.workers = 1
"""
CRASHING_ENV = f"""
import os, sys
sys.path.append({str(TOY_ENVS.parent)!r})
from toy_envs import BanditEnv

class CrashingEnv(BanditEnv):
    def compute_reward(self, action):
        return 1.0 if os.getpid() == {os.getpid()} else os._exit(9)
"""


@pytest.fixture(autouse=True)
def _write_recipe(tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE)


def test_failed_or_crashed_run_does_not_stop_other_runs(run_cli):
    Path("crash.py").write_text(CRASHING_ENV)
    over = f"task.env=crash.py:CrashingEnv,{TOY_ENVS}:NanRewardEnv,{TOY_ENVS}:BanditEnv"
    environment = dict(os.environ)
    exit_code, output = run_cli("sweep", "recipe.toml", "--over", over, "--out", "out")
    runs = json.loads(Path("out/result.json").read_text())["runs"]
    assert (exit_code, [run["status"] for run in runs]) == (1, ["failed", "failed", "done"])
    assert "died" in runs[0]["error"]
    assert "NaN" in runs[1]["error"]
    assert "1 of 3 runs are done" in output
    assert dict(os.environ) == environment
    assert "2 run(s) of out failed" in doorjamb.report("out").notes[0]


def test_killed_sweep_leaves_no_process_and_resumes(in_process_workers):
    process = spawn_cli("sweep", "recipe.toml", "--over", "seed=0,1,2", "--out", "out")
    wait_until(lambda: process.poll() is not None or list(Path("out").glob("*/result.json")))
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    wait_until(lambda: not any(map(is_process_alive, children)), 20)
    finished_results = {path: path.read_bytes() for path in Path("out").glob("*/result.json")}
    assert children and 0 < len(finished_results) < 3
    result = doorjamb.sweep("recipe.toml", "seed=0,1,2", out="out")
    assert [run.status for run in result.runs] == ["done"] * 3
    assert finished_results == {path: path.read_bytes() for path in finished_results}
