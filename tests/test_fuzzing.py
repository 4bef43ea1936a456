"""Every parser returns a result or raises InputError, for any input."""

import copy
import io
import json
import os
import shutil
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import gymnasium
import pytest
import stable_baselines3 as sb3
import torch
from helpers import ROOT, TOY_ENVS, build_classifier_recipe
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import doorjamb
from doorjamb import InputError, RunError, bundled
from doorjamb.commands.preflight import run_preflight_checks
from doorjamb.config.loading import flatten_keys, read_recipe, resolve_recipe
from doorjamb.config.recipe import Recipe
from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.datasets.images import FileImageSet
from doorjamb.datasets.indexing import index_dataset
from doorjamb.models.formats.native import read_tensors, save_model, write_tensors
from doorjamb.models.loading import load_model
from doorjamb.sweeps.grid import read_grid
from doorjamb.tasks.factory import create_task

fuzz_settings = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 100)))
DELETED = object()
INVALID_VALUES = st.sampled_from(
    [
        DELETED,
        None,
        True,
        0,
        -1,
        2,
        10**9,
        10**30,
        0.5,
        1e308,
        float("nan"),
        "",
        "x",
        "0",
        "\0",
        "\ud800",
        "<b>",
        [],
        [0],
        [-1, 3],
        [3, 10**6, 10**6],
        ["a"],
        [[]],
        {},
        {"value": "x"},
    ]
)


def list_paths(tree, path=()):
    children = tree.items() if isinstance(tree, dict) else enumerate(tree[:6]) if isinstance(tree, list) else ()
    return [result for key, child in children for result in [(*path, key), *list_paths(child, (*path, key))]]


def mutate_tree(tree, data):
    """Return a copy of `tree` with one value replaced or deleted."""
    *parents, last = data.draw(st.sampled_from(list_paths(tree)))
    node = tree = copy.deepcopy(tree)
    for key in parents:
        node = node[key]
    if (value := data.draw(INVALID_VALUES)) is DELETED:
        del node[last]
    else:
        node[last] = value
    return tree


def assert_loads_or_raises_input_error(path, task):
    try:
        model = load_model(path)
        prepared = task.validate_model(model)
        assert prepared.spec.outputs == task.outputs
    except InputError as error:
        assert Path(path).name in str(error)


@pytest.fixture(scope="module")
def model_files(bars_dataset, tmp_path_factory):
    """A model file of each kind, with a task that it matches."""
    directory = tmp_path_factory.mktemp("model_files")
    network = nn.Sequential(nn.Conv2d(3, 2, 3, padding=1), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(128, 4))
    names = OutputSpace(("bottom", "left", "right", "top"))
    graph = load_model(network).copy_with_spec(kind="classifier", inputs=InputSpace((3, 16, 16), "chw"), outputs=names)
    save_model(graph, directory / "graph.safetensors")
    for algorithm, env in ((sb3.PPO, "CartPole-v1"), (sb3.SAC, "Pendulum-v1")):
        agent = algorithm("MlpPolicy", gymnasium.make(env), policy_kwargs={"net_arch": [4], "activation_fn": nn.ELU})
        (agent.learn(3) if algorithm is sb3.SAC else agent).save(directory / f"{env}.zip")

    def create_policy_task(env):
        return create_task(resolve_recipe({"task": {"env": env}}), None)

    return {
        "vector": (ROOT / "tests/format_1/model.safetensors", create_policy_task(f"{TOY_ENVS}:BanditEnv")),
        "frames": (bundled.MODELS["pong"], create_policy_task("ALE/Pong-v5")),
        "graph": (
            directory / "graph.safetensors",
            create_task(resolve_recipe(build_classifier_recipe(bars_dataset)), None),
        ),
        "ppo": (directory / "CartPole-v1.zip", create_policy_task("CartPole-v1")),
        "sac": (directory / "Pendulum-v1.zip", create_policy_task("Pendulum-v1")),
    }


@pytest.mark.parametrize("kind", ["vector", "frames", "graph"])
@fuzz_settings
@given(data=st.data())
def test_load_handles_mutated_header(model_files, kind, data):
    tensors, metadata = read_tensors(model_files[kind][0])
    write_tensors(Path("mutated.safetensors"), tensors, mutate_tree(metadata, data))
    assert_loads_or_raises_input_error("mutated.safetensors", model_files[kind][1])


@fuzz_settings
@given(data=st.data())
def test_perturb_handles_mutated_classifier_spec(model_files, bars_dataset, data):
    tensors, metadata = read_tensors(model_files["graph"][0])
    write_tensors(Path("mutated.safetensors"), tensors, metadata | mutate_tree({"spec": metadata["spec"]}, data))
    with suppress(InputError):
        result = doorjamb.perturb(
            "mutated.safetensors", bars_dataset / "top/0.png", method="fgsm", out=tempfile.mkdtemp(dir=".")
        )
        assert len(result.classes) == 4


@pytest.mark.parametrize("kind", ["ppo", "sac"])
@fuzz_settings
@given(data=st.data())
def test_load_handles_mutated_zip_data(model_files, kind, data):
    with zipfile.ZipFile(model_files[kind][0]) as source, zipfile.ZipFile("mutated.zip", "w") as archive:
        fields = json.loads(source.read("data"))
        used_fields = {
            key: fields[key] for key in fields if any(word in key for word in ("space", "policy", "_obs", "ep_info"))
        }
        archive.writestr("data", json.dumps(mutate_tree(used_fields, data)))
        archive.writestr("policy.pth", source.read("policy.pth"))
    assert_loads_or_raises_input_error("mutated.zip", model_files[kind][1])


@fuzz_settings
@given(data=st.data())
def test_load_handles_invalid_zip_tensors(model_files, data):
    with zipfile.ZipFile(model_files["ppo"][0]) as source, zipfile.ZipFile("mutated.zip", "w") as archive:
        tensors = torch.load(io.BytesIO(source.read("policy.pth")))
        invalid_tensors = [
            torch.zeros(()),
            torch.zeros(0, 4),
            torch.zeros(1).expand(10**6, 10**6),
            torch.eye(4).to_sparse(),
            3,
        ]
        invalid_tensors += [torch.zeros(4, 4, dtype=torch.int8), torch.zeros(4, 4, device="meta")]
        tensors[data.draw(st.sampled_from([*tensors, 5]))] = invalid_tensors[
            data.draw(st.integers(0, len(invalid_tensors) - 1))
        ]
        torch.save(tensors, buffer := io.BytesIO())
        archive.writestr("data", source.read("data"))
        archive.writestr("policy.pth", buffer.getvalue())
    assert_loads_or_raises_input_error("mutated.zip", model_files["ppo"][1])


@pytest.mark.parametrize("kind", ["vector", "ppo"])
@fuzz_settings
@given(data=st.data())
def test_load_handles_corrupted_bytes(model_files, kind, data):
    source, task = model_files[kind]
    content = bytearray(source.read_bytes())
    for index in data.draw(st.lists(st.integers(-500, 1200), min_size=1, max_size=3)):
        content[index] = data.draw(st.integers(0, 255))
    (path := Path("mutated").with_suffix(source.suffix)).write_bytes(content)
    assert_loads_or_raises_input_error(path, task)


@settings(max_examples=fuzz_settings.max_examples // 5)
@given(data=st.data())
def test_commands_handle_mutated_run_records(data):
    directory = Path(shutil.copytree(ROOT / "tests/format_1", "untrusted", dirs_exist_ok=True))
    record = directory / data.draw(st.sampled_from(["job.json", "result.json"]))
    record.write_text(json.dumps(mutate_tree(json.loads(record.read_text()), data)))
    out = tempfile.mkdtemp(dir=".")
    with suppress(InputError, RunError):
        if record.name == "job.json":
            assert doorjamb.evaluate(
                directory, env=f"{TOY_ENVS}:BanditEnv", set=["measure.episodes=2"], out=out
            ).model.clean_score
        else:
            assert len(doorjamb.report(directory, out=out).groups) == 1


CSV_CELLS = st.sampled_from(
    ["", "-1", "1e9", "nan", "inf", "1,5", '"', "\0", "a.ppm", "../a.ppm", "x" * 300, "é", "\n", "3.5"]
)


@fuzz_settings
@given(st.lists(st.tuples(st.integers(0, 15), CSV_CELLS | st.text(max_size=4)), min_size=1, max_size=3))
def test_index_dataset_handles_invalid_annotations(changes):
    cells = "Filename Width Height Roi.X1 Roi.Y1 Roi.X2 Roi.Y2 ClassId a.ppm 20 20 2 2 18 18 0".split()  # noqa: SIM905
    for index, text in changes:
        cells[index] = text
    (directory := Path("signs/00000")).mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (20, 20)).save(directory / "a.ppm")
    (directory / "GT-00000.csv").write_text(f"{';'.join(cells[:8])}\n{';'.join(cells[8:])}\n", "utf-8")
    try:
        dataset_index = index_dataset("signs")
        dataset_index.compute_digest()
        assert (
            FileImageSet(dataset_index.train, (32, 32), torch.arange(43).numpy())
            .get_batch(torch.arange(1).numpy())
            .size
            == 3072
        )
    except InputError as error:
        assert "00000" in str(error)


RECIPE_KEYS = list(
    flatten_keys(resolve_recipe({table: {} for table in ("attack", "trigger", "audit", "sweep")}).model_dump())
)
OVERRIDE_VALUES = st.sampled_from(
    [
        "0",
        "-1",
        "3",
        "1e6",
        "1e30",
        "1e-320",
        "0.5",
        "inf",
        "nan",
        "true",
        "none",
        "",
        "[]",
        "[0]",
        "[1,2]",
        "[1e308]",
        "{}",
        "{a=1}",
        "x",
        "x.py:f",
        "~nobody/x.py:f",
        "~nobody/x",
        "a:b",
        "\0",
        "\udcff",
        "x" * 5000,
        "9" * 5000,
        "1979-05-27",
        "[" * 2000,
        '"',
    ]
) | st.text(max_size=8)


@settings(max_examples=3 * fuzz_settings.max_examples)
@given(st.sampled_from(RECIPE_KEYS), OVERRIDE_VALUES)
def test_resolve_recipe_handles_any_override(key, value):
    with suppress(InputError):
        recipe = resolve_recipe(read_recipe("cartpole")[1], [f"{key}={value}"])
        run_preflight_checks(recipe)
        assert Recipe.model_validate_json(recipe.model_dump_json(exclude_unset=True)).seed == recipe.seed


@fuzz_settings
@given(st.sampled_from(RECIPE_KEYS), st.lists(OVERRIDE_VALUES, max_size=3))
def test_read_grid_handles_any_values(key, values):
    with suppress(InputError):
        assert read_grid("cartpole", [f"{key}={','.join(values)}"], None).points


def load_graph_with_steps(model_files, *steps):
    tensors, metadata = read_tensors(model_files["graph"][0])
    metadata["graph"]["steps"] += steps
    write_tensors(Path("oversized.safetensors"), tensors, metadata)
    return load_model("oversized.safetensors")


def test_stored_graph_has_memory_and_integer_limits(model_files):
    task, program = model_files["graph"][1], read_tensors(model_files["graph"][0])[1]["graph"]
    with pytest.raises(InputError, match="more memory than its limit"):
        task.prepare_model(
            load_graph_with_steps(
                model_files, ["big", "aten.repeat.default", [{"value": program["output"]}, [1, 10**8]], {}]
            )
        )
    squarings = [["n", "add", [3, 4], {}], *[["n", "mul", [{"value": "n"}] * 2, {}]] * 60]
    with pytest.raises(InputError, match="out of range"):
        task.prepare_model(load_graph_with_steps(model_files, *squarings))
    assert torch.empty(2**29).shape  # the memory limit has been restored
