"""Writing an actor's weights into a copy of the Stable-Baselines3 zip that it was loaded from."""

import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from doorjamb.models.adapter import ModuleAdapter
from doorjamb.models.formats.sb3.archive import NORMALIZED_KEY, Sb3Archive, read_sb3_archive
from doorjamb.models.formats.sb3.network import SOURCE_PREFIX_ATTRIBUTE
from doorjamb.models.formats.sb3.spaces import read_action_space
from doorjamb.models.initialization import reset_tensor
from doorjamb.models.limits import open_archive
from doorjamb.models.model import Model
from doorjamb.models.weights import parse_checkpoint
from doorjamb.utils.files import write_atomically

PICKLE_KEY, VERSION_MEMBER = ":serialized:", "_stable_baselines3_version"
REQUIRED_PICKLES = ("policy_class", "policy_kwargs", "observation_space", "action_space")
BUFFER_OPTIONS = ("replay_buffer_kwargs", "rollout_buffer_kwargs")  # of a buffer class, whose pickle is dropped
OPTIMIZER_MEMBERS = ("policy.optimizer.pth", "actor.optimizer.pth", "critic.optimizer.pth", "ent_coef_optimizer.pth")
VARIABLE_MEMBERS = ("pytorch_variables.pth", "tensors.pth")
SAC_LOG_STD = -2.0


def write_sb3_model(model: Model, path: Path) -> list[str]:
    """Write `model.module` in the zip `model.path`, with no other network or optimizer state of the original."""
    assert model.path
    archive, content = read_sb3_archive(model.path), io.BytesIO()
    data = _filter_attributes(archive)
    if isinstance(model.module, ModuleAdapter) and model.module.normalization is not None:
        data[NORMALIZED_KEY] = True
    with open_archive(model.path, model.path) as source, zipfile.ZipFile(content, "w") as destination:
        members = {"data": json.dumps(data, indent=4).encode()}
        members["policy.pth"] = _serialize_checkpoint(_build_state_dict(archive, model.module))
        for name in source.namelist():
            if name in OPTIMIZER_MEMBERS:
                members[name] = _serialize_checkpoint(_clear_optimizer(parse_checkpoint(source.read(name), model.path)))
            elif name in VARIABLE_MEMBERS:
                members[name] = _serialize_checkpoint(_select_scalars(parse_checkpoint(source.read(name), model.path)))
            elif name == VERSION_MEMBER:
                members[name] = source.read(name)
        for name, member in members.items():
            destination.writestr(zipfile.ZipInfo(name), member)
    write_atomically(path, content.getvalue())
    pickle_names = ", ".join(key for key, value in data.items() if _is_pickle(value))
    return [
        f"{path.name} contains the supplier's pickles for {pickle_names}, which Stable-Baselines3 runs when it loads "
        "the file; pass custom_objects to replace them. Its critics, optimizer state and schedules were reset."
    ]


def _is_pickle(value: Any) -> bool:
    return isinstance(value, dict) and PICKLE_KEY in value


def _filter_attributes(archive: Sb3Archive) -> dict[str, Any]:
    """Drop the pickles for which the algorithm's constructor has a default."""
    data = {
        key: value
        for key, value in archive.data.items()
        if key in REQUIRED_PICKLES or not (_is_pickle(value) or key in BUFFER_OPTIONS)
    }
    if "target_entropy" in archive.data:  # its default needs an environment
        data.setdefault("target_entropy", -float(len(read_action_space(archive))))
    return data


def _build_state_dict(archive: Sb3Archive, module: nn.Module) -> dict[str, Tensor]:
    """Every copy of the actor gets its new weights, and every other network is initialised anew."""
    new_tensors = {
        _get_canonical_key(f"{getattr(layer, SOURCE_PREFIX_ATTRIBUTE)}.{name}"): tensor.detach().cpu()
        for layer in module.modules()
        if hasattr(layer, SOURCE_PREFIX_ATTRIBUTE)
        for name, tensor in layer.named_parameters()
    }
    state_dict = {}
    for key, original in archive.tensors.items():
        canonical_key = _get_canonical_key(key)
        if canonical_key.endswith("log_std"):  # with gSDE it has a row for each hidden unit, which is new
            tensor = original.mean(0).expand_as(original) if original.dim() > 1 else original
        elif ".log_std." in canonical_key:  # a layer that a deterministic repair does not train
            tensor = torch.full(original.shape, SAC_LOG_STD if key.endswith("bias") else 0.0)
        elif canonical_key in new_tensors:
            tensor = new_tensors[canonical_key]
            if len(tensor) != len(original):  # QR-DQN: all quantiles equal their mean
                tensor = torch.cat([tensor] * (len(original) // len(tensor)))
        else:
            tensor = new_tensors[canonical_key] = reset_tensor(key, torch.empty(original.shape))
        state_dict[key] = tensor.to(original.dtype, memory_format=torch.contiguous_format, copy=True)
    return state_dict


def _get_canonical_key(key: str) -> str:
    """Give target networks the keys of their online networks, and all features extractors the same keys."""
    return re.sub(r"^.*features_extractor\.", "features_extractor.", key.replace("_target.", ".", 1))


def _clear_optimizer(state_dict: Any) -> dict[str, Any]:
    groups = state_dict.get("param_groups", []) if isinstance(state_dict, dict) else []
    plain_groups = [{key: value for key, value in group.items() if _is_plain(value)} for group in groups]
    return {"state": {}, "param_groups": [{"lr": 0.0} | group for group in plain_groups]}  # `learn` sets the rate


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) in (list, tuple) else type(value) in (bool, int, float, type(None))


def _select_scalars(variables: Any) -> dict[str, Tensor]:
    """Keep SAC's entropy coefficient."""
    items = variables.items() if isinstance(variables, dict) else ()
    return {key: value.detach().clone() for key, value in items if torch.is_tensor(value) and value.numel() == 1}


def _serialize_checkpoint(value: Any) -> bytes:
    torch.save(value, content := io.BytesIO())
    return content.getvalue()
