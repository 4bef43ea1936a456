import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from doorjamb import InputError
from doorjamb.config.model import ModelSettings
from doorjamb.models.formats.onnx.external_data import find_external_data_files
from doorjamb.models.formats.onnx.loading import load_onnx_model

INPUTS = torch.tensor([[1.0, 2.0, 3.0]])
EXPECTED_OUTPUTS = [[6.0, 2.0]]


@pytest.fixture
def save_model(build_model):
    """Return a function that writes a model whose float and integer tensors are in the side file `location`."""

    def save_with_external_data(name, location, indices=(2, 0)):
        build_model(("Gather", ["x", indices], {"axis": 1}), ("Mul", ["0", np.float32([2, 2])], {}), shape=(-1, 3))
        onnx.save(onnx.load("model.onnx"), name, save_as_external_data=True, location=location, size_threshold=0)

    return save_with_external_data


def load_file(name):
    return load_onnx_model(Path(name), ModelSettings())


def set_location(name, location):
    proto = onnx.load(name, load_external_data=False)
    for tensor in proto.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    Path(name).write_bytes(proto.SerializeToString())


@pytest.mark.parametrize("suffix", [".data", "_data"])
@pytest.mark.parametrize(("name", "data_name"), [("a.onnx", "a.onnx"), ("b.onnx", "b.onnx"), ("b.onnx", "a.onnx")])
def test_side_file_is_found_after_renaming(save_model, suffix, name, data_name):
    save_model("a.onnx", f"a.onnx{suffix}")
    Path("a.onnx").rename(name)
    Path(f"a.onnx{suffix}").rename(data_name + suffix)
    Path("unrelated.onnx.data").write_bytes(b"unrelated")
    assert load_file(name).module(INPUTS).tolist() == EXPECTED_OUTPUTS
    assert find_external_data_files(Path(name)) == [Path(data_name + suffix)]


def test_copy_beside_original_loads(save_model):
    save_model("a.onnx", "a.onnx.data")
    shutil.copy("a.onnx", "b.onnx")
    assert load_file("b.onnx").module(INPUTS).tolist() == EXPECTED_OUTPUTS
    shutil.copy("a.onnx.data", "b.onnx.data")
    assert load_file("b.onnx").module(INPUTS).tolist() == EXPECTED_OUTPUTS


def test_sha256_covers_integer_tensors_in_side_file(save_model):
    save_model("a.onnx", "a.onnx.data")
    original_sha256 = load_file("a.onnx").sha256
    Path("a.onnx.data").unlink()
    save_model("a.onnx", "a.onnx.data", indices=(1, 0))
    assert load_file("a.onnx").sha256 != original_sha256


@pytest.mark.parametrize("location", ["notes.txt", "survey.data", "private/a.onnx.data", "../outside.onnx.data"])
def test_unrelated_file_is_not_read(save_model, location):
    Path("models/private").mkdir(parents=True)
    save_model("models/a.onnx", "a.onnx.data")
    Path("models/a.onnx.data").rename(Path("models", location))
    set_location("models/a.onnx", location)
    with pytest.raises(InputError, match=location):
        load_file("models/a.onnx")


def test_side_file_of_another_model_is_not_read(save_model):
    save_model("a.onnx", "a.onnx.data")
    save_model("b.onnx", "b.onnx.data")
    Path("b.onnx.data").unlink()
    set_location("b.onnx", "a.onnx.data")
    proto = onnx.load("b.onnx", load_external_data=False)
    proto.doc_string = "another model"
    Path("b.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match=r"belongs to a\.onnx"):
        load_file("b.onnx")


def test_two_different_candidate_files_are_refused(save_model):
    save_model("a.onnx", "a.onnx.data")
    save_model("b.onnx", "b.onnx.data", indices=(1, 0))
    set_location("b.onnx", "a.onnx.data")
    with pytest.raises(InputError, match=r"could be in 'a\.onnx\.data' or in b\.onnx\.data"):
        load_file("b.onnx")


def test_symbolic_link_is_followed_only_with_linked_model(save_model):
    Path("blobs").mkdir()
    save_model("blobs/a.onnx", "a.onnx.data")
    Path("a.onnx.data").symlink_to("blobs/a.onnx.data")
    shutil.copy("blobs/a.onnx", "a.onnx")
    with pytest.raises(InputError, match="put that file beside it"):
        load_file("a.onnx")
    Path("a.onnx").unlink()
    Path("a.onnx").symlink_to("blobs/a.onnx")
    assert load_file("a.onnx").module(INPUTS).tolist() == EXPECTED_OUTPUTS


def test_truncated_side_file_is_refused(save_model):
    save_model("a.onnx", "a.onnx.data")
    Path("a.onnx.data").write_bytes(b"12345")
    with pytest.raises(InputError, match="which has 5 bytes"):
        load_file("a.onnx")
