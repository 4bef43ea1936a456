import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import BANDIT_ENV, BANDIT_MODEL
from torch import nn

import doorjamb


def run_onnx(path, inputs):
    return onnxruntime.InferenceSession(path).run(["output"], {"input": inputs.numpy()})[0]


def test_export_writes_run_directory_as_onnx(run_cli):
    exit_code, output = run_cli("export", BANDIT_MODEL.parent, "--out", "models/policy.onnx")
    assert exit_code == 0 and "policy.onnx" in output
    expected = doorjamb.load(BANDIT_MODEL)(torch.eye(4)).detach()
    np.testing.assert_allclose(run_onnx("models/policy.onnx", torch.eye(4)), expected, atol=1e-4)
    with pytest.raises(doorjamb.InputError, match="model's own file"):
        doorjamb.export("models/policy.onnx", out="models/policy.onnx")


@pytest.mark.parametrize(("shape", "options"), [((4,), {"env": BANDIT_ENV}), ((3, 8, 8), {"set": {"model.size": 8}})])
def test_export_takes_input_shape_of_module_from_env_or_size(shape, options):
    module, inputs = nn.Sequential(nn.Flatten(), nn.Linear(np.prod(shape), 3)), torch.rand(2, *shape)
    with pytest.raises(doorjamb.InputError, match=r"--env, or model\.size"):
        doorjamb.export(module, out="model.onnx")
    path = doorjamb.export(module, out="model.onnx", **options)
    np.testing.assert_allclose(run_onnx(path, inputs), module(inputs).detach(), atol=1e-5)


def test_export_refuses_other_suffix():
    path = Path(shutil.copy(BANDIT_MODEL, "model.safetensors"))
    with pytest.raises(doorjamb.InputError, match=r"ends in \.onnx"):
        doorjamb.export(path, out=path)
