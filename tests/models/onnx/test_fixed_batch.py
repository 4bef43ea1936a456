import numpy as np
import pytest
import torch
from torch import nn

from doorjamb.models.graph import trace_module

INPUTS = np.random.default_rng(0).normal(0, 3, (4, 3, 5, 6)).astype(np.float32)


class HybridNetwork(nn.Module):
    """MobileNet's layers, then a vision transformer's."""

    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(3, 4, 2, 2), nn.Hardswish(), nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(4, 4, 2, groups=4)
        self.patches, self.token = nn.Sequential(*layers, nn.ReLU6()), nn.Parameter(torch.randn(1, 1, 4))
        self.attention, self.norm = nn.MultiheadAttention(4, 2, batch_first=True), nn.LayerNorm(4)

    def forward(self, x):
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1)
        return self.norm(self.attention(x, x, x, need_weights=False)[0])[:, 0]


class BatchFirstAttention(nn.Module):
    """A class token and attention as timm writes them."""

    def __init__(self):
        super().__init__()
        self.token, self.qkv = nn.Parameter(torch.randn(1, 1, 6)), nn.Linear(6, 12)

    def forward(self, x):
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x.flatten(1, 2)], 1)
        query, key, value = self.qkv(x).reshape(x.shape[0], 16, 3, 2, 2).permute(2, 0, 3, 1, 4)
        return ((query @ key.transpose(2, 3)).softmax(-1) @ value).transpose(1, 2).reshape(x.shape[0], 16, 4)[:, 0]


@pytest.mark.parametrize("batch_size", [1, 2])
def test_fixed_batch_graph_does_not_mix_rows(build_model, run_onnxruntime, batch_size):
    steps = ("Transpose", ["x"], {"perm": [1, 0, 2, 3]}), ("Reshape", ["0", [batch_size, -1]], {})
    module = build_model(*steps, shape=(batch_size, 3, 5, 6)).module
    expected = np.concatenate([run_onnxruntime(batch)[0] for batch in np.split(INPUTS, 4 // batch_size)])
    np.testing.assert_allclose(module(torch.tensor(INPUTS)), expected)
    assert module(torch.tensor(INPUTS[:3])).shape == (3, 90)


@pytest.mark.parametrize(
    ("network_class", "dynamic_batch", "is_traceable"),
    [(HybridNetwork, False, False), (HybridNetwork, True, True), (BatchFirstAttention, False, True)],
)
def test_attention_matches_outputs_and_gradients(export_model, network_class, dynamic_batch, is_traceable):
    network, inputs = network_class(), torch.tensor(INPUTS).requires_grad_()
    module = export_model(network, torch.tensor(INPUTS[:1]), dynamic_batch=dynamic_batch, opset_version=17).module
    actual, expected = (
        (outputs := each(inputs), torch.autograd.grad(outputs[:, 0].sum(), inputs)) for each in (module, network)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    if is_traceable:
        traced = trace_module(module, INPUTS.shape[1:], "model.onnx")
        torch.testing.assert_close(traced(inputs), expected[0], atol=1e-4, rtol=1e-4)
