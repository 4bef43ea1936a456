import numpy as np
import torch
from torch import nn

from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.defences.base import Suspect
from doorjamb.defences.layers import find_deciding_layers, record_layers
from doorjamb.defences.scoring.layer_readout import solve_covariance
from doorjamb.models.graph import trace_module


class DuellingNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.value, self.hidden, self.advantages = nn.Linear(4, 1), nn.Linear(4, 8), nn.Linear(8, 3)

    def forward(self, states):
        return self.value(states) + self.advantages(self.hidden(states).relu_())


def test_deciding_layers_exclude_value_stream_in_modules_and_graphs():
    torch.manual_seed(0)
    network, states = DuellingNetwork(), np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    for module in (network, trace_module(network, (4,), "")):
        suspect = Suspect(module, InputSpace((4,), "vector"), OutputSpace.from_count(3), states, None, None, None)
        assert find_deciding_layers(suspect) == [1, 2]
        torch.testing.assert_close(record_layers(suspect, states)[1][1].outputs, network.hidden(torch.tensor(states)))


def test_deciding_layers_include_those_before_clipped_actions():
    network = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1), nn.Hardtanh(5, 6))
    states, outputs = np.zeros((3, 4), np.float32), OutputSpace(("0",), (5.0,), (6.0,))
    assert find_deciding_layers(Suspect(network, InputSpace((4,), "vector"), outputs, states, None, None, None)) == [
        0,
        1,
    ]


def test_recorded_convolution_reproduces_its_output_in_modules_and_graphs():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1, bias=False), nn.Conv2d(4, 4, 1, groups=4), nn.Flatten())
    frames = np.random.default_rng(0).integers(256, size=(3, 2, 8, 8), dtype=np.uint8)
    for module in (network, trace_module(network, (2, 8, 8), "")):
        suspect = Suspect(module, InputSpace((2, 8, 8), "stack"), None, frames, None, None, None)
        (layer,) = record_layers(suspect, frames, convolutions=True)[1]  # the grouped one is left out
        torch.testing.assert_close(torch.conv2d(layer.inputs, layer.weight, **layer.convolution), layer.outputs)


def test_solve_covariance_gives_same_solution_for_wide_and_tall_samples():
    generator = torch.Generator().manual_seed(0)
    samples, columns = (torch.randn(shape, generator=generator, dtype=torch.float64) for shape in ((6, 10), (10, 2)))
    wide, tall = (solve_covariance(samples.repeat(count, 1), columns, 0.5)[0] for count in (1, 2))
    torch.testing.assert_close(wide, tall)
    assert not torch.allclose(wide, columns)
