import numpy as np
import pytest
import torch
from onnx import TensorProto

from doorjamb.config.model import ModelSettings
from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.models.formats.onnx.adaptation import adapt_onnx_classifier, adapt_onnx_policy
from doorjamb.models.loading import load_model

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 3, 3, 3), np.uint8)
KERNEL = np.random.default_rng(1).normal(0, 0.01, (4, 3, 2, 2)).astype(np.float32)


def build_convolution_steps(first_step, permutation=(0, 3, 1, 2)):
    steps = [first_step, ("Transpose", ["0"], {"perm": permutation}) if permutation else ("Identity", ["0"], {})]
    return [*steps, ("Conv", ["1", KERNEL], {}), ("Flatten", ["2"], {})]


@pytest.mark.parametrize(
    ("first_step", "data_type", "dtype", "max_value"),
    [
        (("Identity", ["x"], {}), TensorProto.FLOAT, np.float32, 1),
        (("Sub", ["x", np.float32([0.5, 0.4, 0.3])], {}), TensorProto.FLOAT, np.float32, 1),
        (("Mul", ["x", np.float32(1 / 255)], {}), TensorProto.FLOAT, np.float32, 255),
        (("Sub", ["x", np.float32([103.9, 116.8, 123.7])], {}), TensorProto.FLOAT, np.float32, 255),
        (("Cast", ["x"], {"to": 1}), TensorProto.UINT8, np.uint8, 255),
        (("Cast", ["x"], {"to": 1}), TensorProto.DOUBLE, np.float64, 1),
        (("Cast", ["x"], {"to": 1}), TensorProto.FLOAT16, np.float16, 1),
    ],
)
def test_channels_last_classifier_takes_channels_first_unit_range(
    build_model, run_onnxruntime, first_step, data_type, dtype, max_value
):
    model = build_model(*build_convolution_steps(first_step), shape=(-1, 3, 3, 3), data_type=data_type)
    inputs = (torch.tensor(IMAGES).permute(0, 3, 1, 2) / 255).requires_grad_()
    outputs = adapt_onnx_classifier(model).module(inputs)
    (expected,) = run_onnxruntime((IMAGES / (255 / max_value)).astype(dtype))
    np.testing.assert_allclose(outputs.detach(), expected, atol=1e-4)
    assert torch.autograd.grad(outputs.sum(), inputs)[0].all()


def test_explicit_normalization_disables_byte_range(build_model):
    build_model(*build_convolution_steps(("Div", ["x", np.float32(255)], {})), shape=(-1, 3, 3, 3))
    assert adapt_onnx_classifier(load_model("model.onnx", ModelSettings(normalize="none"))).notes == ()


def test_channels_last_dense_graph_declares_channels_first_shape(build_model):
    assert build_model(("Flatten", ["x"], {}), shape=(-1, 8, 6, 3)).spec.inputs == InputSpace((3, 8, 6), "chw")


@pytest.mark.parametrize("is_env_channels_last", [False, True])
@pytest.mark.parametrize("is_graph_channels_last", [False, True])
def test_policy_takes_observations_in_layout_of_environment(
    build_model, run_onnxruntime, is_env_channels_last, is_graph_channels_last
):
    frames = np.random.default_rng(0).integers(0, 256, (2, 3, 5, 6)).astype(np.float32)
    observations, graph_inputs = (
        np.moveaxis(frames, 1, 3) if is_last else frames for is_last in (is_env_channels_last, is_graph_channels_last)
    )
    steps = build_convolution_steps(("Div", ["x", np.float32(255)], {}), (0, 3, 1, 2) * is_graph_channels_last)
    space = InputSpace(observations.shape[1:], "hwc" if is_env_channels_last else "stack")
    model = adapt_onnx_policy(
        build_model(*steps, shape=graph_inputs.shape), space, OutputSpace.from_count(80), observations
    )
    np.testing.assert_allclose(
        model.module(torch.tensor(observations)).detach(), run_onnxruntime(graph_inputs)[0], atol=1e-5
    )
    assert model.spec.inputs == space


def test_integer_input_keeps_integer_arithmetic(build_model, run_onnxruntime):
    steps = ("Div", ["x", 2], {}), ("Gather", [np.float32([5, 6, 7]), "0"], {})
    module = build_model(*steps, shape=(-1, 2), data_type=TensorProto.INT64).module
    assert module(torch.tensor([[3.0, 5.0]])).tolist() == run_onnxruntime([[3, 5]])[0].tolist() == [[6, 7]]


def test_float64_graph_normalizes_in_float64(build_model):
    steps = ("Sub", ["x", np.array([1e9 + 0.5])], {}), ("MatMul", ["0", np.array([[2.0]])], {})
    module = build_model(*steps, shape=(-1, 1), data_type=TensorProto.DOUBLE).module.float()
    outputs = module(torch.tensor([[1e9 + 2]], dtype=torch.float64))
    assert outputs.tolist() == [[3]] and outputs.dtype == torch.float32
