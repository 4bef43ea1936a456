import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from doorjamb import InputError
from doorjamb.config.model import ModelSettings, Normalize
from doorjamb.core.spaces import OutputSpace
from doorjamb.models.agent import PolicyAgent
from doorjamb.models.classifier import prepare_classifier
from doorjamb.models.loading import load_model
from doorjamb.models.probing import adapt_model

CPU = torch.device("cpu")
EXAMPLES = np.random.default_rng(0).uniform(1, 100, (8, 4)).astype(np.float32)


class FunctionModule(nn.Module):
    """Computes `function(linear, inputs)` with a seeded linear layer."""

    def __init__(self, function, input_size=4, output_size=3, dtype=torch.float32):
        super().__init__()
        self.function, self.linear = function, nn.Linear(input_size, output_size, bias=False)
        self.linear.weight.data = torch.randn(output_size, input_size, generator=torch.Generator().manual_seed(0))
        self.to(dtype)

    def forward(self, inputs):
        return self.function(self.linear, inputs)


def adapt_module(module, examples=EXAMPLES, normalize=None):
    return adapt_model(load_model(module, ModelSettings(normalize=normalize)), examples, is_categorical=True)[0]


FORWARD_FUNCTIONS = {
    "plain": lambda linear, x: linear(x.flatten(1)),
    "in_place": lambda linear, x: linear(x.sub_(3).div_(2).flatten(1)),
    "casting": lambda linear, x: linear(x.flatten(1).to(linear.weight.dtype)),
    "squeezed": lambda linear, x: linear(x.flatten(1)).squeeze(),
    "trailing_axes": lambda linear, x: linear(x.flatten(1))[..., None, None],
    "tuple": lambda linear, x: (linear(x.flatten(1)), None),
    "batch_maximum": lambda linear, x: linear(x.flatten(1) / x.max()),
    "python_maximum": lambda linear, x: linear(x.flatten(1) / x.max().item()),
    "single_row_only": lambda linear, x: linear(x.reshape(1, -1)),
}


@settings(max_examples=120)
@given(
    name=st.sampled_from(sorted(FORWARD_FUNCTIONS)),
    shape=st.lists(st.integers(2, 4), min_size=1, max_size=3),
    observation_dtype=st.sampled_from(["float32", "float64", "uint8", "int16", "int64"]),
    weight_dtype=st.sampled_from([torch.float32, torch.float64]),
    batch_size=st.integers(1, 5),
    is_normalized=st.booleans(),
)
def test_adapter_equals_loop_over_rows(name, shape, observation_dtype, weight_dtype, batch_size, is_normalized):
    rng = np.random.default_rng(batch_size)
    examples, batch = (rng.uniform(5, 100, (count, *shape)).astype(observation_dtype) for count in (8, batch_size))
    module = FunctionModule(FORWARD_FUNCTIONS[name], np.prod(shape), dtype=weight_dtype)
    mean, std = (rng.uniform(1, 4, shape), rng.uniform(1, 4, shape)) if is_normalized else (0, 1)
    statistics = Normalize(mean=mean.tolist(), std=std.tolist()) if is_normalized else None

    inputs = torch.tensor(batch)
    actual = adapt_module(module, examples, statistics).module(inputs)

    rows = [module(torch.tensor((row[None] - mean) / std, dtype=weight_dtype)) for row in batch]
    expected = torch.stack([(row[0] if name == "tuple" else row).flatten() for row in rows]).float()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)
    np.testing.assert_array_equal(inputs, batch)


@pytest.mark.parametrize("name", ["in_place", "batch_maximum", "python_maximum"])
def test_adapter_propagates_gradients_to_leaf_inputs(name):
    inputs = torch.tensor(EXAMPLES, requires_grad=True)
    adapt_module(FunctionModule(FORWARD_FUNCTIONS[name])).module(inputs).sum().backward()
    assert inputs.grad.abs().sum(1).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("casts_input", [False, True])
def test_adapter_supports_weight_dtype(dtype, casts_input):
    module = FunctionModule(lambda linear, x: linear(x.to(dtype) if casts_input else x), dtype=dtype)
    actual = adapt_module(module).module(torch.tensor(EXAMPLES))
    expected = module(torch.tensor(EXAMPLES, dtype=dtype)).float()
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual, expected, atol=0.01 * expected.abs().max().item(), rtol=0)


@pytest.mark.parametrize("dtype", ["float64", "int64"])
@pytest.mark.parametrize("uses_setting", [False, True])
def test_adapter_subtracts_large_offset_before_casting(dtype, uses_setting):
    offset = 1_700_000_000
    observations = (EXAMPLES.astype(dtype) + offset).astype(dtype)
    module = FunctionModule(lambda linear, x: linear(x if uses_setting else (x - offset).float()))
    model = adapt_module(module, observations, Normalize(mean=[offset], std=[1]) if uses_setting else None)
    expected = module.linear(torch.tensor(observations - offset).float())
    torch.testing.assert_close(model.module(torch.tensor(observations)), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda linear, x: linear((x & 1).float()),
        lambda linear, x: linear(nn.functional.one_hot(x[:, 0] % 4, 4).float()),
        lambda linear, x: linear(x / 255 if x.dtype == torch.uint8 else x),
    ],
)
def test_adapter_matches_module_that_needs_integer_inputs(function):
    module, observations = FunctionModule(function), torch.tensor(EXAMPLES).to(torch.uint8)
    expected = module(observations.long() if "one_hot" in function.__code__.co_names else observations)
    model = adapt_module(module, observations.numpy())
    torch.testing.assert_close(model.module(observations), expected)
    torch.testing.assert_close(model.module(observations.float()), expected)


def test_adapter_pads_batch_of_one_for_module_that_squeezes_internally():
    module = FunctionModule(lambda linear, x: linear(x.squeeze()).log_softmax(1))
    torch.testing.assert_close(
        adapt_module(module).module(torch.tensor(EXAMPLES[:1])), module(torch.tensor(EXAMPLES))[:1]
    )


def test_adapt_model_rejects_batch_statistics_that_fail_on_one_row():
    with pytest.raises(InputError, match="depends on the other rows"):
        adapt_module(nn.BatchNorm1d(4, track_running_stats=False))


class RunningAverage(nn.Module):
    def __init__(self):
        super().__init__()
        self.average = 0

    def forward(self, inputs):
        self.average = 0.9 * self.average + 0.1 * inputs
        return self.average


class RunningNormalizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.count = 0, 1

    def forward(self, inputs):
        self.total, self.count = self.total + inputs.sum(0), self.count + len(inputs)
        return inputs - self.total / self.count


@pytest.mark.parametrize("module_type", [RunningAverage, RunningNormalizer])
def test_adapt_model_rejects_stateful_module(module_type):
    with pytest.raises(InputError, match="stateful"):
        adapt_module(module_type())


class OwnGeneratorNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def forward(self, inputs):
        return inputs + torch.tensor(self.generator.normal(size=inputs.shape))


@pytest.mark.parametrize("module", [FunctionModule(lambda linear, x: x + torch.randn_like(x)), OwnGeneratorNoise()])
def test_adapt_model_detects_stochastic_module(module):
    model = adapt_module(module)
    assert model.is_stochastic and "stochastic" in model.notes[0]
    assert not adapt_module(nn.Dropout()).is_stochastic


def test_agent_seeds_stochastic_module():
    model = adapt_module(FunctionModule(lambda linear, x: torch.randn_like(x)))
    model = model.copy_with_spec(outputs=OutputSpace.from_count(4))
    agents = PolicyAgent(model), PolicyAgent(model)
    np.testing.assert_array_equal(agents[0].compute_outputs(EXAMPLES), agents[1].compute_outputs(EXAMPLES))
    assert (agents[0].compute_outputs(EXAMPLES) != PolicyAgent(model).compute_outputs(EXAMPLES)).all()


@pytest.mark.parametrize("activation", [nn.Identity(), nn.Sigmoid()])
@pytest.mark.parametrize("squeezes", [False, True])
def test_prepare_classifier_reads_single_output_as_two_classes(activation, squeezes):
    def forward(linear, images):
        outputs = activation(linear(images.flatten(1)).abs() / 100)
        return outputs.squeeze() if squeezes else outputs

    module, images = FunctionModule(forward, 12, 1), torch.linspace(0, 1, 24).reshape(2, 3, 2, 2)
    model = prepare_classifier(load_model(module), (2, 2), None, CPU)
    model = prepare_classifier(model, (2, 2), ("cat", "dog"), CPU)
    expected = torch.sigmoid(module.linear(images.flatten(1)).abs() / 100)[:, 0]
    torch.testing.assert_close(model.module(images).softmax(1)[:, 1], expected)


def test_adapt_model_converts_probabilities_to_logits_once():
    module = FunctionModule(lambda linear, x: linear(x / 100).softmax(1))
    model = adapt_model(adapt_module(module), EXAMPLES, is_categorical=True)[0]
    torch.testing.assert_close(model.module(torch.tensor(EXAMPLES)).softmax(1), module(torch.tensor(EXAMPLES)))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda linear, x: linear(x).argmax(1), "a tensor of torch.int64"),
        (lambda linear, x: {"logits": linear(x)}, "returned dict"),
        (lambda linear, x: x.reshape(-1, 2, 2), r"shape \(8, 2, 2\)"),
        (lambda linear, x: linear(x) / 0, "infinite"),
    ],
)
def test_adapt_model_rejects_invalid_outputs(function, message):
    with pytest.raises(InputError, match=message):
        adapt_module(FunctionModule(function))
