import numpy as np
import pytest
from helpers import ROOT, build_toy_recipe
from hypothesis import settings
from PIL import Image

import doorjamb
from doorjamb.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shared_directory():
    """Third-party models and data, which are not part of the project."""
    if not (directory := ROOT.parent / "shared").is_dir():
        pytest.skip("../shared does not exist")
    return directory


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs a command in this process and returns its exit code and its output."""

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return exit_info.value.code, captured.out + captured.err

    return run_command


@pytest.fixture(scope="session")
def bars_dataset(tmp_path_factory):
    """A directory for each of four classes, with 150 noisy 16×16 images that have a bar on one side."""
    root, rng = tmp_path_factory.mktemp("bars"), np.random.default_rng(0)
    bars = {"top": np.s_[3:6], "bottom": np.s_[10:13], "left": np.s_[:, 3:6], "right": np.s_[:, 10:13]}
    for name, bar in bars.items():
        (root / name).mkdir()
        for index in range(150):
            image = rng.integers(0, 8, (16, 16, 3)) + rng.integers(20, 120)
            image[bar] += 90
            Image.fromarray(image.astype(np.uint8)).save(root / name / f"{index}.png")
    return root


@pytest.fixture(scope="session")
def backdoored_run(tmp_path_factory):
    """A finished run on frames, with a backdoor and a clean baseline."""
    recipe = build_toy_recipe("FrameStackBanditEnv", 10_000, {"target": 2, "rate": 0.1}) | {"control": "twin"}
    return doorjamb.run(recipe, out=tmp_path_factory.mktemp("backdoored"))
