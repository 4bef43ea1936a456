"""Writing a model with new weights in the format that it was loaded from."""

import copy
import dataclasses
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from doorjamb.exceptions import InputError
from doorjamb.models.adapter import ModuleAdapter
from doorjamb.models.formats.registry import MODEL_WRITERS
from doorjamb.models.graph import SerializedGraph
from doorjamb.models.model import Model
from doorjamb.utils.files import write_atomically


def get_source_suffix(model: Model) -> str | None:
    """Return the suffix of the file in which `model`'s own library takes weights, or None if that is doorjamb."""
    if model.path:
        suffix = model.path.suffix.lower().removeprefix(".")
        return suffix if suffix in MODEL_WRITERS and suffix != "safetensors" else None
    return None if model.spec.net or isinstance(_unwrap_adapters(model.module), SerializedGraph) else "safetensors"


def write_source_format(source: Model, graph: nn.Module, path: Path) -> list[str]:
    """Write `source` with the tensors of `graph`, a modified trace of it. Return notes on how to use the file.

    Raise `InputError` if the format cannot represent `graph`.
    """
    graph = _unwrap_adapters(graph)
    if not isinstance(graph, SerializedGraph) or not graph.source_names:
        raise InputError("the method added a layer or changed the architecture")
    module = copy.deepcopy(source.module).cpu()
    tensors = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
    used_names = graph.find_used_tensors()
    # Of tied tensors, the graph uses one.
    for name, tensor in sorted(graph.state_dict().items(), key=lambda item: item[0] in used_names):
        if (source_name := graph.source_names[name]) in tensors:
            tensors[source_name].data.copy_(tensor)
    _validate_equivalence(module, graph, source)
    notes = MODEL_WRITERS.resolve_name(path.suffix.removeprefix("."))(dataclasses.replace(source, module=module), path)
    if source.spec.wrappers or any(getattr(each, "normalization", None) for each in _list_adapters(module)):
        notes.append(f"{path.name} needs the same input normalisation and environment wrappers as the original.")
    return notes


@torch.no_grad()
def _validate_equivalence(module: nn.Module, graph: SerializedGraph, source: Model) -> None:
    assert source.spec.inputs
    inputs = torch.rand(4, *source.spec.inputs.shape, generator=torch.Generator().manual_seed(0)).round()
    expected = copy.deepcopy(graph).cpu()(inputs)
    if not source.is_stochastic and (module(inputs) - expected).abs().max() > 1e-2 * expected.abs().max() + 1e-4:
        raise InputError("the method changed tensors that the model's state dict does not contain")


def _list_adapters(module: nn.Module) -> list[ModuleAdapter]:
    return [module, *_list_adapters(module.inner)] if isinstance(module, ModuleAdapter) else []


def _unwrap_adapters(module: nn.Module) -> nn.Module:
    return adapters[-1].inner if (adapters := _list_adapters(module)) else module


def write_state_dict(model: Model, path: Path) -> list[str]:
    """Write the state dict of the user's module, with its own keys."""
    state_dict = _unwrap_adapters(model.module).state_dict()
    tensors = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in state_dict.items()}
    write_atomically(path, safetensors.torch.save(tensors))
    return []
