"""The native model format: safetensors with a JSON header in its metadata. Reading it runs no code."""

import copy
import dataclasses
import json
from pathlib import Path
from typing import Any, Literal

import safetensors
import safetensors.torch
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from doorjamb.config.model import ModelSettings
from doorjamb.exceptions import InputError
from doorjamb.models.adapter import ModuleAdapter
from doorjamb.models.graph import SerializedGraph, trace_module
from doorjamb.models.limits import limit_loading_memory
from doorjamb.models.model import Model, ModelSpec
from doorjamb.models.networks.actor_critic import build_policy
from doorjamb.models.networks.vgg import build_vgg
from doorjamb.models.precision import WIDE_DTYPES
from doorjamb.models.weights import build_missing_architecture_error
from doorjamb.utils.files import compute_file_sha256, write_atomically

FORMAT_VERSION = 1
MAX_METADATA_BYTES = 2**24


class ModelHeader(BaseModel):
    format: Literal[1]
    spec: ModelSpec
    graph: dict[str, Any] | None = None
    can_sample: bool = True


def build_network(spec: ModelSpec) -> nn.Module:
    assert spec.inputs and spec.outputs and spec.net
    return (build_policy if spec.kind == "policy" else build_vgg)(spec.net, spec.inputs, spec.outputs)


def make_serializable(model: Model) -> Model:
    """Return a copy of `model` on the CPU that can be saved without its source code."""
    module, spec = copy.deepcopy(model.module).cpu().eval(), model.spec
    if isinstance(module, ModuleAdapter) and isinstance(module.inner, SerializedGraph) and module.is_transparent:
        module = module.inner
    if spec.net is None and not isinstance(module, SerializedGraph):
        assert spec.inputs
        dtype = torch.float64 if getattr(torch, spec.inputs.dtype, None) in WIDE_DTYPES else torch.float32
        module = trace_module(module, spec.inputs.shape, model.name, dtype)
    if spec.net is None and spec.act == "sample" and spec.outputs and spec.outputs.continuous:
        note = "The stored policy acts greedily, because it contains no standard deviation to sample with."
        model = model.copy_with_spec(act="greedy").copy_with_note(note)
    return dataclasses.replace(model, module=module, half_dtypes={})


def save_model(model: Model, path: Path, *, half: bool = False) -> None:
    """Write `model` to `path`. With `half`, the parameters of a bundled architecture are stored as float16."""
    model = make_serializable(model)
    graph = model.module.program if isinstance(model.module, SerializedGraph) else None
    half_names = dict(model.module.named_parameters()) if half and graph is None else {}
    tensors = {
        name: tensor.half() if name in half_names else tensor for name, tensor in model.module.state_dict().items()
    }
    header = {"format": FORMAT_VERSION, "spec": dataclasses.asdict(model.spec), "graph": graph}
    write_tensors(path, tensors, header | {"can_sample": model.can_sample})


def load_native_model(path: Path, settings: ModelSettings) -> Model:
    with limit_loading_memory(path):
        return read_model(path)


def read_model(path: Path) -> Model:
    tensors, metadata = read_tensors(path)
    if metadata is None:
        raise build_missing_architecture_error(path)
    if isinstance(metadata.get("format"), int) and metadata["format"] > FORMAT_VERSION:
        raise InputError(f"{path} has format {metadata['format']}, from a newer doorjamb. Upgrade to open it.")
    try:
        header = ModelHeader.model_validate(metadata)
        if header.graph:
            module: nn.Module = SerializedGraph(header.graph, tensors)
        else:
            with torch.device("meta"):  # so that a header that describes a huge network allocates nothing
                module = build_network(header.spec)
            module.load_state_dict(tensors, assign=True)
            module.float()
    except Exception as error:
        raise InputError(f"{path} is damaged: its tensors do not match its header. {error!s:.300}") from error
    sha256 = compute_file_sha256(path)
    return Model(module.eval(), header.spec, str(path), sha256, path, is_untrusted=True, can_sample=header.can_sample)


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
    contiguous = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    write_atomically(path, safetensors.torch.save(contiguous, {"doorjamb": json.dumps(metadata)}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """Return the tensors of a safetensors file, and its `doorjamb` metadata or None."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("doorjamb")
            if len(text or "") > MAX_METADATA_BYTES:
                raise ValueError(f"its metadata exceeds the limit of {MAX_METADATA_BYTES >> 20} MiB")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return tensors, None if text is None else dict(json.loads(text))
    except (OSError, ValueError, TypeError, RecursionError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is damaged or is not a safetensors file: {error}") from error
