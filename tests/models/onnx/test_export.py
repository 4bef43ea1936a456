from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from doorjamb import InputError, RunError
from doorjamb.config.model import ModelSettings
from doorjamb.core.spaces import InputSpace
from doorjamb.models.formats.onnx.export import export_onnx
from doorjamb.models.formats.onnx.loading import load_onnx_model
from doorjamb.models.model import Model, ModelSpec

VECTOR_SPEC = ModelSpec(kind="policy", inputs=InputSpace((3,), "vector"), act="greedy")


class ExportDependentModule(nn.Module):
    def forward(self, x):
        return x + 1 if torch.onnx.is_in_onnx_export() else x


class DataDependentModule(nn.Module):
    def forward(self, x):
        return torch.from_numpy(x.numpy() + 1) if x.sum() > 0 else x


def test_export_has_dynamic_batch_and_loads_again(run_onnxruntime):
    layers = nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.Flatten(), nn.RMSNorm(16), nn.Linear(16, 2)
    module, inputs = nn.Sequential(*layers).eval(), 255 * torch.rand(7, 3, 4, 4)
    spec = ModelSpec(kind="policy", inputs=InputSpace((3, 4, 4), "stack"), act="sample")
    assert export_onnx(Model(module, spec, "network"), Path("model.onnx")) < 1e-4
    np.testing.assert_allclose(run_onnxruntime(inputs)[0], module(inputs).detach(), atol=1e-4)
    assert list(Path().iterdir()) == [Path("model.onnx")]
    assert b".py" not in Path("model.onnx").read_bytes()
    loaded = load_onnx_model(Path("model.onnx"), ModelSettings())
    torch.testing.assert_close(loaded.module(inputs), module(inputs))
    assert loaded.spec.act == "sample"


def test_export_of_fixed_batch_graph_has_dynamic_batch(export_model, run_onnxruntime):
    network, inputs = nn.Sequential(nn.Linear(3, 4), nn.Unflatten(1, (2, 2)), nn.Flatten()), torch.rand(7, 3)
    export_onnx(export_model(network, inputs[:1], dynamic_batch=False), Path("model.onnx"))
    np.testing.assert_allclose(run_onnxruntime(inputs)[0], network(inputs).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("model", "error_class", "message"),
    [
        (Model(ExportDependentModule(), VECTOR_SPEC, "network"), RunError, "differs from the model"),
        (Model(DataDependentModule(), VECTOR_SPEC, "network"), InputError, "cannot be exported"),
        (Model(nn.Identity(), ModelSpec(), "network"), InputError, "shape of its inputs"),
    ],
)
def test_failed_export_writes_nothing(model, error_class, message):
    with pytest.raises(error_class, match=message):
        export_onnx(model, Path("model.onnx"))
    assert not list(Path().iterdir())
