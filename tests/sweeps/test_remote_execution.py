import io
import json
import pickle
import shutil
import tarfile
from pathlib import Path

import pytest
from helpers import TOY_ENVS, write_files
from sweep_helpers import read_weights

import doorjamb
from doorjamb.config.loading import find_referenced_paths
from doorjamb.sweeps import remote_execution, scheduler
from doorjamb.sweeps.remote_execution import execute_remotely, pack_directory, pack_input, receive_outputs


class ArchiveWorkers:
    """Transfers archives as `RayWorkers` does, and hides the driver's inputs while an item executes."""

    capacity = 1

    def __init__(self, thread_count):
        self._driver_directory = Path.cwd()

    def execute_item(self, item):
        inputs = [pack_input(*pair) for pair in find_referenced_paths(item.recipe.model_dump()).items()]
        arguments = pickle.loads(pickle.dumps((self._driver_directory, item, pack_directory(item.directory), *inputs)))
        hidden_directory = Path("envs").rename("hidden")
        error, archive = execute_remotely(doorjamb.__version__, *arguments)
        hidden_directory.rename("envs")
        receive_outputs(archive, item.directory)
        return error

    def close(self):
        pass


@pytest.fixture
def relative_recipe(attack_recipe, monkeypatch):
    monkeypatch.setattr(scheduler, "LocalWorkers", ArchiveWorkers)
    monkeypatch.setattr(remote_execution, "tune_allocator", lambda: None)
    Path("envs").mkdir()
    shutil.copy(TOY_ENVS, "envs")
    return attack_recipe | {"task": {"env": "envs/toy_envs.py:BanditEnv"}, "threads": 1}


def test_remote_runs_equal_local_run_and_are_reusable(relative_recipe):
    result = doorjamb.sweep(relative_recipe, {"attack.target": [1, 2]}, out="out")
    local_run, run_directory = doorjamb.run(relative_recipe), result.folder / result.runs[1].folder
    for name in ("model", "control"):
        assert read_weights(result, name)[1] == (local_run.folder / f"{name}.safetensors").read_bytes()
    remote_run = json.loads((run_directory / "result.json").read_text())
    assert (remote_run["settings"], remote_run["input_digests"]) == (local_run.settings, local_run.input_digests)
    assert not list(run_directory.glob("*checkpoint*"))
    assert doorjamb.sweep(relative_recipe, {"attack.target": [1, 2]}, out="out").runs[1].reused


def test_remote_error_names_driver_paths(relative_recipe):
    overrides = {"control": "none", "learner.envs": 2, "learner.steps": 1024}
    (run,) = doorjamb.sweep(relative_recipe, "task.env=envs/toy_envs.py:NanRewardEnv", set=overrides, out="out").runs
    assert "NaN" in run.error and f" out/{run.folder}/checkpoint.safetensors" in run.error


@pytest.mark.parametrize("is_directory", [True, False])
@pytest.mark.parametrize(
    "names", [["Env.zip", "Env/config.yml", "Env/vecnormalize.pkl"], ["model.safetensors", "training-images.bin"]]
)
def test_pack_input_includes_side_files_of_model(names, is_directory, tmp_path):
    write_files(tmp_path, dict.fromkeys([*names, "report.html"], ""))
    content = pack_input("learner.init", tmp_path if is_directory else tmp_path / names[0])
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        assert [Path("/", name) for name in archive.getnames()] == [tmp_path / name for name in names]
