import math

import pytest
import torch

from doorjamb.training.optimizers import Adam, TensorFlowRMSProp


def test_rmsprop_adds_epsilon_inside_square_root():
    weight, optimizer = torch.tensor([1.0]), TensorFlowRMSProp()
    optimizer.step(weight, torch.tensor([2.0]), optimizer.initialize_state(weight), 0.1)
    assert weight.item() == pytest.approx(1 - 0.1 * 2 / math.sqrt(0.99 + 0.01 * 4 + 0.1))


def test_adam_matches_torch_adamw():
    actual, expected, optimizer = torch.ones(5), torch.ones(5, requires_grad=True), Adam(weight_decay=0.05)
    state, reference = optimizer.initialize_state(actual), torch.optim.AdamW([expected], 0.1, weight_decay=0.05)
    for expected.grad in torch.randn(4, 5, generator=torch.Generator().manual_seed(0)):
        optimizer.step(actual, expected.grad, state, 0.1)
        reference.step()
    torch.testing.assert_close(actual, expected.detach())
