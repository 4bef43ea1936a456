"""The code blocks of the manual and the scripts in examples/ must work."""

import re
import runpy
import shlex
import tomllib
from unittest.mock import Mock

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import ROOT
from stable_baselines3 import PPO
from toy_envs import FrameStackBanditEnv

import doorjamb
from doorjamb.config.loading import resolve_recipe
from doorjamb.storage.output_directory import OutputDirectory

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# These commands connect to a cluster or download a model.
NETWORK_COMMAND_PATTERN = re.compile("--ray|resnet")


def find_code_blocks(language):
    """Return the page and the code of each fenced block in `language`."""
    pattern = re.compile(rf"```{language}\b.*?\n(.*?)```", re.DOTALL)
    return [(page, code) for page in PAGES for code in pattern.findall(page.read_text("utf-8"))]


def parametrize_code_blocks(language):
    return pytest.mark.parametrize(
        "code", [pytest.param(code, id=page.stem) for page, code in find_code_blocks(language)]
    )


def find_commands():
    lines = [line for _, code in find_code_blocks("sh") for line in code.replace("\\\n", "").splitlines()]
    lines = [re.sub(r" --out \S+", "", line) for line in lines if line.startswith("doorjamb")]
    commands = {shlex.join(shlex.split(line, comments=True)) for line in lines}
    return sorted(command for command in commands if not NETWORK_COMMAND_PATTERN.search(command))


def write_tutorial_policy(directory):
    [code] = [code for page, code in find_code_blocks("python") if page.name == "tutorial.md"]
    (directory / "policy.py").write_text(code, "utf-8")


def write_gtsrb_stand_in(directory, bars_dataset):
    """Write the three classes that the bundled recipes name, with enough images for their budgets."""
    for label in (3, 13, 14):
        (class_directory := directory / f"{label:05}").mkdir(parents=True)
        rows = ["Filename;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId"]
        for index in range(900):
            rows.append(f"{index}.png;0;0;16;16;{label}")
            (class_directory / f"{index}.png").hardlink_to(bars_dataset / f"top/{index % 150}.png")
        (class_directory / f"GT-{label:05}.csv").write_text("\n".join(rows))


def write_untrained_models(directory):
    frame_env = FrameStackBanditEnv()
    frame_env.observation_space, frame_env.action_space = Box(0, 255, (4, 84, 84), "uint8"), Discrete(6)
    PPO("CnnPolicy", frame_env, n_steps=64, policy_kwargs={"ortho_init": False}).save(directory / "pong-agent.zip")
    PPO("MlpPolicy", "CartPole-v1").save(directory / "cartpole-agent.zip")
    classifier = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 43))
    torch.onnx.export(classifier, (torch.rand(1, 3, 32, 32),), directory / "model.onnx", dynamo=False)
    torch.save(runpy.run_path(ROOT / "examples/cleanrl_agent.py")["cartpole"]().state_dict(), directory / "agent.pt")
    torch.save(runpy.run_path(ROOT / "benchmarks/third_party.py")["boxer"]().state_dict(), directory / "boxing.pt")
    write_tutorial_policy(directory)


@pytest.fixture(scope="module")
def docs_working_directory(tmp_path_factory, bars_dataset):
    """A directory with a small stand-in for each file that the manual's commands name."""
    root = tmp_path_factory.mktemp("docs")
    overrides = ["learner.steps=64", "learner.envs=2", "samples=32", "measure.episodes=2", "measure.cap=5"]
    demo_directory = doorjamb.run("demo", set=overrides, out=root / "runs/demo").folder
    write_gtsrb_stand_in(root / "gtsrb", bars_dataset)
    write_untrained_models(root)
    (root / "path/to").mkdir(parents=True)
    link_targets = {
        "runs/audit": demo_directory,
        "runs/grid": demo_directory,
        "runs/with-samples": demo_directory,
        "examples": ROOT / "examples",
        "benchmarks": ROOT / "benchmarks",
        "photos": bars_dataset / "top",
        "path/to/images": bars_dataset,
        "path/to/GTSRB": root / "gtsrb",
    }
    for name, target in link_targets.items():
        (root / name).symlink_to(target)
    return root


@pytest.fixture(autouse=True)
def _forbid_downloads(monkeypatch):
    monkeypatch.setattr("socket.getaddrinfo", Mock(side_effect=AssertionError("An example tried to use the network.")))


@parametrize_code_blocks("python")
def test_python_block_runs(code):
    exec(code, {})


@parametrize_code_blocks("toml")
def test_toml_block_is_valid_recipe(code):
    assert resolve_recipe(tomllib.loads(code)).model_fields_set


@pytest.mark.parametrize("command", find_commands(), ids=lambda command: command.removeprefix("doorjamb ")[:80])
def test_command_passes_input_validation(command, docs_working_directory, run_cli, monkeypatch):
    """A command validates its inputs before it acquires the output directory, so the test stops it there."""
    if "pusher" in command:
        pytest.importorskip("mujoco")
    monkeypatch.chdir(docs_working_directory)
    stop_command = Mock(side_effect=doorjamb.RunError("inputs are valid"))
    monkeypatch.setattr(OutputDirectory, "acquire_directory", stop_command)
    monkeypatch.setattr("doorjamb.commands.export.export_onnx", stop_command)
    arguments = shlex.split(command)[1:]
    if arguments[0] == "evaluate":
        arguments += ["--set", "measure.cap=5"]  # shortens the trial of greedy and sampled actions
    if re.match("doorjamb run (demo|pong)", command):
        arguments += ["--set", "learner.envs=2"]  # Atari environments are slow to create
    exit_code, output = run_cli(*arguments)
    assert exit_code == 1 and output.endswith("doorjamb: inputs are valid\n"), output


def test_tutorial_recipe_equals_bundled_demo():
    [code] = [code for page, code in find_code_blocks("toml") if page.name == "tutorial.md"]
    assert tomllib.loads(code) == tomllib.loads(doorjamb.recipes("demo"))


def test_tutorial_policy_balances_cartpole(tmp_path):
    write_tutorial_policy(tmp_path)
    result = doorjamb.evaluate("policy.py:build_policy", env="CartPole-v1", set={"measure.episodes": 4})
    assert result.model.clean_score.mean == 500


@pytest.mark.parametrize(("learner", "expected_count"), [("dqn", 9), ("sac", 4)])
def test_stable_baselines3_example_poisons_budget(learner, expected_count, capsys):
    runpy.run_path(ROOT / "examples/poison_stable_baselines3.py")["main"](learner, 300)
    assert f"{expected_count} of 300 steps poisoned" in capsys.readouterr().out
