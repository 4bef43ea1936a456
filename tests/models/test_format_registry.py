import hashlib
from pathlib import Path

import numpy as np
import pytest
import torch

import doorjamb
from doorjamb.models import loading
from doorjamb.models.model import Model, ModelSpec
from doorjamb.utils.registry import Registry


def load_npy_model(path, settings):
    layer = torch.nn.Linear(4, 2, bias=False)
    layer.weight.data = torch.tensor(np.load(path))
    return Model(layer, ModelSpec(), str(path))


@pytest.fixture(autouse=True)
def _register_format(monkeypatch):
    formats = Registry("model", __name__, {"Linear_NPY": "load_npy_model"})
    monkeypatch.setattr(loading, "MODEL_FORMATS", formats)


def test_minimal_loader_gets_file_digest():
    with (path := Path("model.linear_npy")).open("wb") as file:
        np.save(file, np.eye(2, 4, dtype=np.float32))
    model = loading.load_model(path)
    assert model.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    assert model.module(torch.tensor([[1, 2, 3, 4]])).tolist() == [[1, 2]]


def test_loader_exception_becomes_input_error():
    Path("model.linear_npy").write_text("not an array")
    with pytest.raises(doorjamb.InputError, match=r"model\.linear_npy cannot be read"):
        doorjamb.load("model.linear_npy")
