import numpy as np
import pytest
import torch
from torch import nn

from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.defences.base import Suspect
from doorjamb.defences.divergence import compute_divergence
from doorjamb.defences.repair.student_network import StraightThroughClipping, StudentNetwork
from doorjamb.models.graph import trace_module

VECTORS = InputSpace((6,), "vector", "float32")


class MixedNetwork(nn.Module):
    """Has each kind of tensor: statistics, frozen and transposed kernels, normalisation layers and a critic."""

    def __init__(self):
        super().__init__()
        self.input_mean, self.output_scale = nn.Parameter(torch.rand(6)), nn.Parameter(torch.rand(3))
        self.register_buffer("input_std", 1 + torch.rand(6))
        self.frozen, self.batch_norm = nn.Conv1d(1, 2, 3).requires_grad_(False), nn.BatchNorm1d(2)
        self.kernel, self.offset = nn.Parameter(torch.rand(8, 8)), nn.Parameter(torch.rand(8))
        self.layer_norm, self.head, self.critic = nn.LayerNorm(8), nn.Linear(8, 3), nn.Linear(8, 1)
        self.log_std = nn.Parameter(torch.rand(1, 3))
        for tensor in self.state_dict().values():
            tensor.copy_(torch.rand(tensor.shape) + 0.5)

    def forward(self, inputs):
        features = self.batch_norm(self.frozen(((inputs - self.input_mean) / self.input_std)[:, None])).flatten(1)
        return self.head(self.layer_norm(features.relu() @ self.kernel + self.offset)) * self.output_scale


def build_suspect(module, clean):
    outputs, rng = OutputSpace.from_count(3), np.random.default_rng(0)
    return Suspect(module.eval(), VECTORS, outputs, clean.astype(np.float32), None, None, rng)


@pytest.mark.parametrize("is_traced", [False, True])
def test_student_resets_all_weights_and_keeps_constants(is_traced):
    torch.manual_seed(0)
    module = MixedNetwork().eval()
    module = trace_module(module, (6,), "") if is_traced else module
    student = StudentNetwork(build_suspect(module, np.random.default_rng(0).normal(size=(64, 6)))).export_module()
    original = module.state_dict()
    kept = {name for name, tensor in student.state_dict().items() if (tensor == original[name]).any()}
    kept = {module.source_names[name] for name in kept} if is_traced else kept
    assert kept == {"input_mean", "input_std", "output_scale", "log_std", "batch_norm.num_batches_tracked"}


@pytest.mark.parametrize(("scales", "offset"), [(1, 0), (np.logspace(-3, 3, 6), 200)])
def test_student_learns_in_any_input_units(scales, offset):
    torch.manual_seed(0)
    standardized = np.random.default_rng(0).normal(size=(256, 6))
    network = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
    suspect = build_suspect(network, (standardized + offset) * scales)
    student, expected = StudentNetwork(suspect), torch.tensor(2 * standardized[:, :3]).float()
    for _ in range(100):
        loss = compute_divergence(suspect, student.module(suspect.tensor(suspect.clean)), expected).mean()
        student.apply_gradient_step(loss, 0.08)
    assert loss < 0.01


def test_straight_through_clipping_keeps_values_and_gradients():
    means = torch.tensor([[3.0, 0.5]], requires_grad=True)
    with StraightThroughClipping(2):
        actions = means.clamp(-1, 1)
    assert actions.tolist() == [[1, 0.5]] and torch.autograd.grad(actions.sum(), means)[0].tolist() == [[1, 1]]
