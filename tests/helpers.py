"""Paths and recipe builders that several test modules share."""

import functools
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOY_ENVS = ROOT / "tests" / "toy_envs.py"
BANDIT_ENV = f"{TOY_ENVS}:BanditEnv"
BANDIT_MODEL = ROOT / "tests" / "format_1" / "model.safetensors"
BANDIT_RECIPE = f"""
control = "none"
[task]
env = '{BANDIT_ENV}'
[learner]
steps = 2e3
[attack]
target = 2
rate = 0.05
[trigger]
features = [3]
value = 1.0
"""


def spawn_cli(*arguments):
    command = [sys.executable, "-m", "doorjamb", *map(str, arguments)]
    # A background job ignores SIGINT, and its children inherit that.
    restore_sigint = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, preexec_fn=restore_sigint
    )


def build_toy_recipe(env="BanditEnv", steps=6000, attack=None, **learner):
    recipe = {
        "control": "none",
        "task": {"env": f"{TOY_ENVS}:{env}"},
        "learner": {"steps": steps, "envs": 16, "rollout": 16, **learner},
        "measure": {"episodes": 8},
    }
    if attack:
        trigger = {"value": 255} if env == "FrameStackBanditEnv" else {"features": [3], "value": 1.0}
        recipe |= {"attack": attack, "trigger": trigger}
    return recipe


def build_classifier_recipe(data_directory, **tables):
    learner = {"net": "vgg-small", "epochs": 20, "batch": 32, "augment": False}
    return {"control": "none", "task": {"data": str(data_directory)}, "learner": learner, **tables}


def write_files(directory, contents):
    """Create text files from a mapping of relative paths to their content."""
    for name, text in contents.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def copy_supplied_run(**settings):
    """Copy a run of `BanditEnv` into the working directory, with the `job.json` settings that a supplier chose."""
    directory = Path(shutil.copytree(BANDIT_MODEL.parent, "supplied"))
    (directory / "job.json").write_text(json.dumps({"format": 1, "verb": "run", "settings": settings}))
    return directory
