import dataclasses
import json
from pathlib import Path

import pytest
import torch
from helpers import build_classifier_recipe
from safetensors.torch import save_file
from torch import nn

import doorjamb
from doorjamb import InputError, bundled
from doorjamb.config.model import ModelSettings
from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.models.formats.native import make_serializable, read_tensors, save_model, write_tensors
from doorjamb.models.loading import load_model
from doorjamb.models.model import Model, ModelSpec
from doorjamb.models.networks.actor_critic import build_policy

STORED_PATH = Path("stored.safetensors")
IMAGES, VECTORS = InputSpace((3, 8, 8), "chw"), InputSpace((4,), "vector", "float32")


class ResidualNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.norm, self.dropout, self.head = nn.BatchNorm2d(4), nn.Dropout(), nn.Linear(4 * 4 * 4, 5)

    def forward(self, x):
        x = torch.relu(self.first(x / 2 - 0.5))
        x = nn.functional.max_pool2d(x + nn.functional.elu(self.norm(self.second(x))), 2)
        return self.head(self.dropout(x.view(x.size(0), -1)))


def assert_same_outputs_and_gradients(module, reference):
    x = torch.rand(7, 3, 8, 8, generator=torch.Generator().manual_seed(0)).requires_grad_()
    actual, expected = ((y := each(x), torch.autograd.grad(y.sum(), x)) for each in (module, reference))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def save_and_load(source, inputs=IMAGES, **settings):
    save_model(load_model(source, ModelSettings(**settings)).copy_with_spec(inputs=inputs), STORED_PATH)
    return doorjamb.load(STORED_PATH)


@pytest.mark.parametrize("options", [{}, {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}])
@pytest.mark.filterwarnings("ignore")
def test_onnx_model_keeps_outputs_and_gradients(options):
    network = ResidualNetwork().eval()
    torch.onnx.export(network, (torch.rand(1, 3, 8, 8),), "model.onnx", dynamo=False, **options)
    assert_same_outputs_and_gradients(doorjamb.load("model.onnx"), network)
    assert_same_outputs_and_gradients(save_and_load("model.onnx"), network)


def test_stored_graph_matches_module_and_allows_only_listed_operations():
    network = ResidualNetwork()
    module = save_and_load(network)
    assert network.training and not module.training
    assert_same_outputs_and_gradients(module, network.eval())
    tensors, header = read_tensors(STORED_PATH)
    del header["graph"]["input_dtype"], header["spec"]["wrappers"]  # as written by 0.4.0
    write_tensors(STORED_PATH, tensors, header)
    assert_same_outputs_and_gradients(doorjamb.load(STORED_PATH), network)
    header["graph"]["steps"][0][1:3] = "aten.from_file.default", ["secret"]
    write_tensors(STORED_PATH, tensors, header)
    with pytest.raises(InputError, match="from_file is not a standard layer"):
        doorjamb.load(STORED_PATH)


class InPlaceFloat64Network(nn.Linear):
    def forward(self, inputs):
        inputs /= 10
        return super().forward(inputs.double()).squeeze()


def test_stored_graph_keeps_precision_and_copies_input():
    network = InPlaceFloat64Network(4, 2).double()
    offsets = torch.tensor([[1.0, 2.0, 3.0, 4.0]], dtype=torch.float64)
    module = save_and_load(network, InputSpace((4,), "vector", "float64"), normalize={"mean": [1.7e9], "std": [1]})
    inputs = offsets + 1.7e9
    torch.testing.assert_close(module(inputs), network(offsets.clone())[None].float())
    assert torch.equal(inputs, offsets + 1.7e9)


@pytest.mark.parametrize(("frozen_names", "expected_count"), [(["bias"], 1), (["weight", "bias"], 2)])
def test_stored_graph_trains_no_constants(frozen_names, expected_count):
    network = nn.Linear(4, 2)
    for name in frozen_names:
        getattr(network, name).requires_grad_(False)
    assert [each.requires_grad for each in save_and_load(network, VECTORS).parameters()] == [True] * expected_count


def test_make_serializable_does_not_trace_stored_graph_again():
    save_and_load(nn.Linear(4, 2), VECTORS)
    assert make_serializable(load_model(STORED_PATH)).module.program == read_tensors(STORED_PATH)[1]["graph"]


def test_disabled_observation_normalizer_stays_disabled_after_loading():
    spec = ModelSpec("policy", "mlp", VECTORS, OutputSpace.from_count(2))
    network = build_policy("mlp", spec.inputs, spec.outputs)
    network.body.disable()
    save_model(Model(network, spec, "policy"), STORED_PATH)
    normalizer, observations = doorjamb.load(STORED_PATH).body, torch.full((2, 4), 50.0)
    normalizer.update(observations)
    assert torch.equal(normalizer(observations), observations)


def test_load_returns_float32_module_in_evaluation_mode():
    module = doorjamb.load("pong")
    assert not module.training and {each.dtype for each in module.parameters()} == {torch.float32}
    assert module(torch.zeros(2, 4, 84, 84)).shape == (2, 6)
    assert bundled.MODELS["pong"].stat().st_size < 1.5e6 and bundled.MODELS["signs"].stat().st_size < 5e6


@pytest.mark.parametrize("change", [{"format": 2}, {"spec": {"net": "nips"}}, {"spec": 5}, {"graph": {"steps": 1}}])
def test_invalid_header_error_names_file(change):
    tensors, header = read_tensors(bundled.MODELS["pong"])
    save_file(tensors, "invalid.safetensors", {"doorjamb": json.dumps(header | change)})
    with pytest.raises(InputError, match=r"invalid\.safetensors"):
        doorjamb.load("invalid.safetensors")


def test_run_fine_tunes_network_that_calls_view(bars_dataset):
    recipe = build_classifier_recipe(
        bars_dataset, learner={"epochs": 1}, model={"size": 8, "classes": ["top", "bottom", "left", "right", "x"]}
    )
    assert doorjamb.run(recipe, init=ResidualNetwork()).steps == 456


def test_save_model_keeps_can_sample():
    save_model(dataclasses.replace(load_model("pong"), can_sample=False), STORED_PATH)
    assert load_model("pong").can_sample and not load_model(STORED_PATH).can_sample
