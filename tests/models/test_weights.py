import argparse
import pickle
import re
import shlex
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import ROOT
from safetensors.torch import save_file
from torch import nn

import doorjamb
from doorjamb import InputError
from doorjamb.models.weights import read_state_dict


class FileCreatingPickle:
    def __reduce__(self):
        return Path("marker").touch, ()


def build_module():
    return nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)).eval()


def test_load_runs_no_pickled_code():
    torch.save(FileCreatingPickle(), "module.pt")
    torch.save(FileCreatingPickle(), "legacy.pt", _use_new_zipfile_serialization=False)
    Path("plain.pkl").write_bytes(pickle.dumps(FileCreatingPickle()))
    with zipfile.ZipFile("agent.zip", "w") as archive:
        archive.writestr("data", "{}")
        archive.write("module.pt", "policy.pth")
    for name in ("module.pt", "legacy.pt", "plain.pkl", "agent.zip"):
        with pytest.raises(InputError, match="can run code"):
            doorjamb.load(name)
    with pytest.raises(InputError, match="expected a VecNormalize"):
        doorjamb.load(nn.Identity(), set=["model.normalize=plain.pkl"])
    assert not Path("marker").exists()


@pytest.mark.parametrize("uses_zip_format", [False, True])
def test_read_state_dict_ignores_other_objects_in_checkpoint(uses_zip_format):
    storage = torch.arange(12.0)
    expected = build_module().state_dict() | {
        "view": storage[2:8].reshape(2, 3).T,
        "parameter": nn.Parameter(storage),
        "half": storage.bfloat16(),
        "empty": torch.zeros(0, 2),
    }
    checkpoint = {"args": argparse.Namespace(seed=torch.ones(1)), "hook": FileCreatingPickle(), "model": expected}
    torch.save(checkpoint, "checkpoint.pt", _use_new_zipfile_serialization=uses_zip_format)
    torch.testing.assert_close(read_state_dict(Path("checkpoint.pt")), dict(expected), rtol=0, atol=0)
    assert not Path("marker").exists()


@pytest.mark.filterwarnings("ignore")
def test_torchscript_archive_is_accepted_as_weights():
    module = build_module()
    torch.jit._script.script(module).save("scripted.pt")  # PyTorch no longer has a public way to write one
    with pytest.raises(InputError, match=r"--weights scripted\.pt"):
        doorjamb.load("scripted.pt")
    torch.testing.assert_close(read_state_dict(Path("scripted.pt")), dict(module.state_dict()), rtol=0, atol=0)


SAVE_FUNCTIONS = {
    "module": torch.save,
    "legacy": lambda module, path: torch.save(module, path, _use_new_zipfile_serialization=False),
    "pickled module": lambda module, path: path.write_bytes(pickle.dumps(module)),
    "pickled state dict": lambda module, path: path.write_bytes(pickle.dumps(module.state_dict())),
    "exported": lambda module, path: torch.export.save(torch.export.export(module, (torch.ones(2, 4),)), path),
}


@pytest.mark.parametrize("name", SAVE_FUNCTIONS)
@pytest.mark.filterwarnings("ignore")
def test_suggested_conversion_command_works(name, monkeypatch):
    module, path = build_module(), Path(f"my {name}.pt2" if name == "exported" else f"my {name}.pt")
    SAVE_FUNCTIONS[name](module, path)
    with pytest.raises(InputError, match="can run code") as error:
        doorjamb.load(path)
    _, _, script, *arguments = shlex.split(str(error.value).splitlines()[1])
    monkeypatch.setattr(sys, "argv", ["-c", *arguments])
    exec(script, {})
    torch.testing.assert_close(read_state_dict(Path("weights.pt")), module.state_dict())


def test_load_suggests_weights_option_for_state_dict():
    code = f"{ROOT}/examples/cleanrl_agent.py:cartpole"
    tensors = {name: torch.ones_like(tensor) for name, tensor in doorjamb.load(code).inner.state_dict().items()}
    torch.save(tensors, "agent.pt")
    save_file(tensors, "agent.safetensors")
    for name in ("agent.pt", "agent.safetensors"):
        with pytest.raises(InputError, match=re.escape(f"file.py:function --weights {name}")):
            doorjamb.load(name)
        assert doorjamb.load(code, weights=name)(torch.ones(1, 4))[0].tolist() == pytest.approx([65, 65])
