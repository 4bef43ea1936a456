import pytest
import torch
from torch import nn

import doorjamb
from doorjamb.training.flat_parameters import FlatParameters


def apply_sgd_step(flat, module, learning_rate):
    flat.weights -= learning_rate * flat.compute_gradient(sum(parameter.sum() for parameter in module))
    flat.update_copies()


def test_flat_parameters_keep_each_dtype():
    dtypes = [torch.float32, torch.float64, torch.float16]
    module = nn.ParameterList(torch.ones(2, dtype=dtype) for dtype in dtypes)
    module[1].data += 1e-12
    apply_sgd_step(FlatParameters(module), module, 0.25)
    assert [parameter.dtype for parameter in module] == dtypes
    assert [parameter[0].item() for parameter in module] == [0.75, (1 + 1e-12) - 0.25, 0.75]


def test_flat_parameters_accumulate_steps_below_half_precision():
    module = nn.ParameterList([torch.ones(1, dtype=torch.float16)])
    flat = FlatParameters(module)
    for _ in range(16):
        apply_sgd_step(flat, module, 2**-14)
    assert module[0].item() == 1 - 2**-10


def test_flat_parameters_use_loaded_half_precision_weights():
    module = nn.ParameterList([torch.ones(1, dtype=torch.float16)])
    flat = FlatParameters(module)
    module.load_state_dict({"0": torch.tensor([4.0])})
    apply_sgd_step(flat, module, 1)
    assert module[0].item() == 3


def test_flat_parameters_reject_module_without_parameters():
    with pytest.raises(doorjamb.InputError, match="cannot be trained"):
        FlatParameters(nn.Identity())
