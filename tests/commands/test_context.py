import logging
import os
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import BANDIT_ENV, BANDIT_MODEL, build_classifier_recipe, build_toy_recipe, read_files, write_files

import doorjamb
from doorjamb.commands.context import open_command
from doorjamb.config.loading import resolve_recipe

AUTHENTICATED_ENV = """
from toy_envs import BanditEnv
def make_env(api_key, server):
    assert "<redacted>" not in api_key + server
    if api_key.startswith("expired"):
        raise PermissionError(f"{server} rejected {api_key}")
    return BanditEnv()
"""


def build_authenticated_recipe(api_key):
    write_files("project", {"env.py": AUTHENTICATED_ENV})
    kwargs = {"api_key": api_key, "server": "postgres://alice:hunter22@db.invalid/games"}
    return build_toy_recipe(steps=16) | {
        "task": {"env": f"{Path('project/env.py').absolute()}:make_env", "kwargs": kwargs}
    }


def test_outputs_contain_no_credentials_or_absolute_paths(caplog):
    result = doorjamb.run(build_authenticated_recipe("KEY-ONE"), init=BANDIT_MODEL)
    for path, content in read_files(result.folder).items():
        for private in ("KEY-ONE", "hunter22", str(Path.cwd()), str(BANDIT_MODEL.parent)):
            assert private.encode() not in content, path
    assert result.settings["task"]["env"] == "project/env.py:make_env"
    assert result.settings["task"]["kwargs"]["server"] == "postgres://<redacted>@db.invalid/games"

    (result.folder / "result.json").unlink()
    assert doorjamb.run(build_authenticated_recipe("KEY-TWO"), init=BANDIT_MODEL).folder == result.folder
    doorjamb.run(build_authenticated_recipe("KEY-THREE"), init=BANDIT_MODEL)
    assert "a change of task.kwargs.api_key, task.kwargs.server is not detected" in caplog.text
    with pytest.raises(doorjamb.InputError, match=r"--set task\.kwargs\.api_key=VALUE"):
        doorjamb.evaluate(result.folder, env="project/env.py:make_env")


def test_error_and_its_traceback_contain_no_credentials():
    api_key = "expired-1234"
    with pytest.raises(doorjamb.InputError, match="rejected <redacted>") as error_info:
        doorjamb.run(build_authenticated_recipe(api_key))
    printed = "".join(traceback.format_exception(error_info.value))
    assert api_key not in printed and "hunter22" not in printed


def test_status_messages_contain_no_credentials(capsys, caplog):
    with open_command(resolve_recipe({"task": {"kwargs": {"password": "opensesame"}}}), uses_torch=False):
        logging.getLogger("doorjamb.example").warning("Cannot render: %s in %s", "opensesame", Path.cwd() / "a.py")
    assert capsys.readouterr().err.splitlines() == caplog.messages == ["Cannot render: <redacted> in a.py"]


def test_exception_in_user_code_shows_its_line():
    with pytest.raises(doorjamb.InputError, match=r'toy_envs.py, line \d+: return \{\}\["missing"\]'):
        doorjamb.run(build_toy_recipe("KeyErrorEnv"))


def test_verbose_false_is_silent(capfd, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    for _ in range(2):
        doorjamb.run(build_toy_recipe(steps=16), verbose=False)
    assert capfd.readouterr() == ("", "")
    doorjamb.run(build_toy_recipe(steps=16))
    assert "already finished" in capfd.readouterr().err


def test_run_gives_same_weights_in_any_host_state():
    recipe = build_toy_recipe(steps=256)
    expected = doorjamb.run(recipe, out="default")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"), np.errstate(all="raise"):
            result = doorjamb.run(recipe, out="modified")
    finally:
        torch.set_default_dtype(torch.float32)
    assert (result.model_sha256, result.model) == (expected.model_sha256, expected.model)


def test_evaluate_finds_data_of_run_from_another_working_directory(bars_dataset, monkeypatch):
    environment = dict(os.environ)
    trained = doorjamb.run(build_classifier_recipe(bars_dataset), set={"learner.epochs": 1}, out=Path("run").absolute())
    assert not any(str(bars_dataset).encode() in content for content in read_files("run").values())
    monkeypatch.chdir("run")
    assert doorjamb.evaluate(trained.folder).model == trained.model
    assert dict(os.environ) == environment


def test_evaluate_accepts_function_with_undefined_annotations():
    code = "from toy_envs import BanditEnv\ndef make_env(render_mode: Undefined = None) -> Unknown: return BanditEnv()"
    write_files(".", {"env.py": code})
    result, expected = (doorjamb.evaluate(BANDIT_MODEL, env=env) for env in ("env.py:make_env", BANDIT_ENV))
    assert result.model == expected.model
