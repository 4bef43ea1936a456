"""Writing of a loaded ONNX model as its original graph with new weights."""

from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, TensorProto
from torch import nn

from doorjamb.exceptions import InputError
from doorjamb.models.formats.onnx.module import find_onnx_module
from doorjamb.models.formats.onnx.outputs import select_output
from doorjamb.models.formats.onnx.parsing import get_constant_tensors, parse_graph
from doorjamb.models.formats.onnx.weights import find_weight_names
from doorjamb.models.model import Model
from doorjamb.utils.files import write_atomically

MAX_INLINE_BYTES = 2**31 - 2**27  # protobuf's limit for one message, less room for the graph
_DATA_FIELDS = ("raw_data", "float_data", "double_data", "int32_data")


def build_template(proto: ModelProto, weight_names: list[str]) -> bytes:
    """Remove the data of the weights from `proto`, and serialise it."""
    tensors = get_constant_tensors(proto.graph)
    for name in tensors.keys() & weight_names:
        _clear_tensor_data(tensors[name])
    return proto.SerializeToString()


def write_onnx_model(model: Model, path: Path) -> list[str]:
    """Write `model.module` in its original graph, with no other layer of the original."""
    reset_count = write_onnx_weights(model.module, path, reset_unused=True)
    return [f"In {path.name}, the layers that only other outputs use, such as a value, were reset."] * bool(reset_count)


def write_onnx_weights(module: nn.Module, path: Path, *, reset_unused: bool = False) -> int:
    """Write the ONNX graph that `module` was loaded from, with the module's current weights.

    The file has the inputs, outputs, data types and metadata of the original.

    Parameters
    ----------
    module
        The module of a model that was loaded from an ONNX file, in any wrappers that have no parameters.
    path
        The file to write. The weights go to `<path>.data` only if they exceed protobuf's size limit.
    reset_unused
        Whether to zero the weights that only other outputs use, such as a value head, and tensors that nothing uses.

    Returns
    -------
    int
        The number of tensors that were zeroed.
    """
    onnx_module = find_onnx_module(module)
    if onnx_module is None or len(list(module.parameters())) != len(onnx_module.interpreter.weights):
        raise InputError(f"{path} cannot be written: the model has layers that are not from an ONNX graph.")
    proto = ModelProto.FromString(onnx_module.template)
    tensors = get_constant_tensors(proto.graph)
    interpreter = onnx_module.interpreter
    weights = dict(zip(interpreter.weight_names, interpreter.weights, strict=True))
    for name, weight in (weights | interpreter.find_modified_constants()).items():
        if name not in tensors:
            raise InputError(f"the graph computes the modified tensor {name!r} from other constants")
        _set_tensor_data(tensors[name], weight.numpy(force=True))
    unused_names = _find_unused_weights(proto) if reset_unused else set()
    for name in unused_names:
        _set_tensor_data(tensors[name], np.zeros(tensors[name].dims))
    write_proto(proto, path)
    return len(unused_names)


def _find_unused_weights(proto: ModelProto) -> set[str]:
    graph = parse_graph(proto)
    unreferenced = graph.tensor_sources.keys() - graph.extract_subgraph(graph.outputs).constants.keys()
    names = {*find_weight_names(graph), *(name for name in unreferenced if np.ndim(graph.constants.get(name, 0)) > 1)}
    return names - select_output(graph).graph.constants.keys()


def _set_tensor_data(tensor: TensorProto, array: np.ndarray) -> None:
    _clear_tensor_data(tensor)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    tensor.raw_data = onnx.numpy_helper.from_array(array.astype(dtype)).raw_data


def _clear_tensor_data(tensor: TensorProto) -> None:
    for field in _DATA_FIELDS:
        tensor.ClearField(field)


def write_proto(proto: ModelProto, path: Path) -> None:
    if sum(len(tensor.raw_data) for tensor in proto.graph.initializer) <= MAX_INLINE_BYTES:
        write_atomically(path, proto.SerializeToString())
        return
    data_path = path.with_name(f"{path.name}.data")
    data_path.unlink(missing_ok=True)  # `save_model` appends
    onnx.save_model(proto, path, "protobuf", save_as_external_data=True, location=data_path.name)
