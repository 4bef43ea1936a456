"""Which tensors are trained, and writing them back into the original graph."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from doorjamb import InputError
from doorjamb.models.formats.onnx import writing

INPUTS = torch.rand(5, 3, 4, 4, generator=torch.Generator().manual_seed(0))


class NormalizedNetwork(nn.Module):
    """Has constants in every position that a weight could be mistaken for. Its fresh BatchNorm has equal tensors."""

    def __init__(self):
        super().__init__()
        for name, shape in {"input_bias": (3, 1, 1), "std": (3, 1, 1), "scale": (6,), "action_bias": (2,)}.items():
            self.register_buffer(name, torch.rand(shape) + 0.5)
        self.register_buffer("offset", torch.rand(6))
        self.norm, self.conv = nn.BatchNorm2d(3), nn.Sequential(nn.Conv2d(3, 6, 3), nn.GroupNorm(2, 6))
        self.position_embedding, self.gamma = nn.Parameter(torch.rand(4, 6)), nn.Parameter(torch.rand(6))
        self.mixer, self.head, self.critic = nn.Linear(6, 6), nn.Linear(6, 2), nn.Linear(6, 1)

    def forward(self, x):
        x = self.conv(self.norm((x + self.input_bias) / self.std)).relu().flatten(2).transpose(1, 2)
        x = ((self.mixer(x + self.position_embedding) + self.offset) * self.gamma * self.scale * 0.7).mean(1)
        return self.head(x) + self.action_bias, self.critic(x)


def apply_gradient_steps(module, select_outputs=lambda outputs: outputs):
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        select_outputs(module(INPUTS)).square().mean().backward()
        optimizer.step()


def test_fine_tuning_matches_original_module_and_is_written_back(export_model, run_onnxruntime):
    network = NormalizedNetwork()
    module = export_model(network, INPUTS, output_names=["actions", "value"]).module
    apply_gradient_steps(module)
    apply_gradient_steps(network, lambda outputs: outputs[0])
    expected_outputs = [outputs.detach() for outputs in network(INPUTS)]
    torch.testing.assert_close(module(INPUTS), expected_outputs[0])

    writing.write_onnx_weights(nn.Sequential(module), Path("trained.onnx"))
    for actual, expected in zip(run_onnxruntime(INPUTS, source="trained.onnx"), expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    original, trained = onnx.load("model.onnx"), onnx.load("trained.onnx")
    assert (trained.graph.input, trained.graph.output) == (original.graph.input, original.graph.output)
    onnx.checker.check_model(trained, full_check=True)


def test_tensor_shared_with_statistics_is_not_trained(build_model):
    values = np.float32([1, 2, 3])
    module = build_model(("BatchNormalization", ["x", values, values, values, "0.1"], {})).module
    assert module.interpreter.weight_names == ["0.2"]


def test_filler_of_normalization_without_parameters_is_not_trained(build_model):
    module = build_model(("LayerNormalization", ["x", np.ones(6, np.float32), np.zeros(6, np.float32)], {})).module
    assert not list(module.parameters())


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_written_weights_keep_data_type(build_model, run_onnxruntime, dtype):
    data_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    kernel = onnx.helper.make_tensor("kernel", data_type, [2, 2], [1, 2, 3, 4])  # not raw data, and in a Constant
    steps = ("Constant", [], {"value": kernel}), ("MatMul", ["x", "0"], {})
    module = build_model(*steps, shape=(-1, 2), data_type=data_type).module
    nn.init.constant_(next(module.parameters()), 0.5)
    writing.write_onnx_weights(module, Path("model.onnx"))
    (outputs,) = run_onnxruntime(np.array([[1, 2]], dtype))
    assert outputs.tolist() == [[1.5, 1.5]] and outputs.dtype == dtype


def test_weights_over_size_limit_go_to_side_file(export_model, run_onnxruntime, monkeypatch):
    monkeypatch.setattr(writing, "MAX_INLINE_BYTES", 0)
    module = export_model(nn.Sequential(nn.Flatten(), nn.Linear(48, 8)), INPUTS).module
    for _ in range(2):
        writing.write_onnx_weights(module, Path("large.onnx"))
    assert Path("large.onnx.data").stat().st_size == 4 * 48 * 8
    np.testing.assert_allclose(run_onnxruntime(INPUTS, source="large.onnx")[0], module(INPUTS).detach(), atol=1e-5)


def test_writing_refuses_added_layers(export_model):
    module = nn.Sequential(export_model(nn.Linear(4, 2), INPUTS).module, nn.Linear(2, 2))
    with pytest.raises(InputError, match="layers that are not from an ONNX graph"):
        writing.write_onnx_weights(module, Path("trained.onnx"))
