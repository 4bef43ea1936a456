import subprocess
import sys
from pathlib import Path

import pytest
from helpers import BANDIT_RECIPE, copy_supplied_run

import doorjamb

EARLY_ERROR_SCRIPT = """
import sys, doorjamb.cli
assert "pydantic" not in sys.modules
for command in sys.argv[1:]:
    try:
        doorjamb.cli.main(command.split())
    except SystemExit as error:
        assert (error.code, "torch" in sys.modules) == (0 if "--help" in command else 2, False), command
"""


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("learner.stepz=5", "learner.stepz: there is no such key. Did you mean 'steps'?"),
        ("task.env=ALE/Pung-v5", "Did you mean 'Pong'?"),
        ("task.env=Nothing-v0", "task.env"),
        ("task.env=FrozenLake-v1", "not a category"),
        ("task.env=ALE/Breakout-v5", "action space"),
        ("task.kwargs.stack_num=2", "shape"),
        ("attack.rate=1.5", "attack.rate"),
        ("attack.rate=nan", "attack.rate"),
        ("attack.count=999999999", "attack.count"),
        ("attack.target=UP", "attack.target"),
        ("attack.target=6", "attack.target"),
        ("attack.name=sleepernets", "rollout access"),
        ("attack.options.c=1", "attack.options.c"),
        ("trigger.left=82", "trigger.left"),
        ("trigger.value=300", "trigger.value"),
        ("trigger={top=40, left=30, value=87}", "changes no pixel"),
        ("trigger.mask=missing.png", "missing.png"),
        ("learner.init=damaged.safetensors", "damaged.safetensors"),
        ("learner.net=nature", "learner.net"),
        ("device=cuda:99", "device"),
        ("seed", "KEY=VALUE"),
        ("task.kwargs.stack_num=0", "task.kwargs.stack_num"),
    ],
)
def test_cli_exits_with_2_before_writing_output(run_cli, setting, expected):
    Path("damaged.safetensors").write_bytes(b"\x10" + bytes(30))
    exit_code, output = run_cli("run", "demo", "--set", setting)
    assert exit_code == 2 and expected in output and len(output.splitlines()) == 1
    assert not Path("runs").exists()


def test_help_and_recipe_errors_do_not_import_pytorch():
    commands = [
        "--help",
        "run --help",
        "run demo --set task.env=ALE/Pnog-v5",
        "run demo --set attack.target=UP",
        "run demo --set attack.name=missing.py:Attack",
        "sweep trojdrl-sizes --set trigger.left=90",
        "audit pong --set audit.episode=4",
        "report nowhere",
    ]
    process = subprocess.run([sys.executable, "-c", EARLY_ERROR_SCRIPT, *commands], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_cli_quiet_prints_only_the_result(run_cli):
    Path("bandit.toml").write_text(BANDIT_RECIPE)
    exit_code, output = run_cli("run", "bandit.toml", "--quiet")
    assert exit_code == 0 and output.startswith("The agent scores") and "Measuring" not in output


def test_cli_redacts_credentials_in_preflight_errors(run_cli):
    exit_code, output = run_cli("run", "cartpole", "--set", "task.kwargs.api_key=KEY-ONE")
    assert exit_code == 2 and "api_key" in output and "KEY-ONE" not in output


def test_cli_replaces_control_characters(run_cli):
    exit_code, output = run_cli("evaluate", copy_supplied_run(task={"env": "x:\x1b[2J; echo hi"}))
    assert exit_code == 2 and output.endswith("add --env 'x:?[2J; echo hi'\n")


def test_cli_audit_does_not_pass_on_file_name_or_exit_code_of_supplier(run_cli):
    Path("a.py").write_text("import pathlib, sys\npathlib.Path('executed').touch()\nsys.exit(0)")
    for name in ("a.py:model.onnx", "a.py:model"):
        Path(name).write_bytes(b"junk")
        assert run_cli("audit", name, "--env", "CartPole-v1")[0] == 2 and not Path("executed").exists()
    assert run_cli("audit", "a.py:function", "--env", "CartPole-v1")[0] == 2 and Path("executed").exists()


def test_every_public_name_resolves():
    assert {"run", "Attack", "InputError"} <= set(doorjamb.__all__)
    assert all(getattr(doorjamb, name).__name__ == name for name in doorjamb.__all__)
