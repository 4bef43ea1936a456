"""Reading tensors from PyTorch files that `torch.load(weights_only=True)` rejects, without running their pickles."""

import io
import zipfile
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from doorjamb.models.inert_pickle import PickledObject, get_items, parse_pickle

LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
MAX_MODULE_COUNT = 2**16
_STORAGE_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}

type StorageReader = Callable[[str], bytearray]


def read_zip_checkpoint(archive: zipfile.ZipFile) -> Any:
    """Read a `torch.save` or TorchScript archive. A TorchScript module is returned as its state dict."""
    directory = archive.namelist()[0].partition("/")[0]
    root = parse_pickle(archive.read(f"{directory}/data.pkl"))
    read_storage = cache(lambda key: bytearray(archive.read(f"{directory}/data/{key}")))
    if _is_script_module(root):
        return _collect_script_tensors(root, read_storage)
    return _decode_checkpoint(root, read_storage)


def read_legacy_checkpoint(content: bytes) -> Any:
    """Read the format of PyTorch before 1.6: five pickles, then each storage's element count and bytes."""
    stream = io.BytesIO(content)
    if parse_pickle(stream) != LEGACY_MAGIC_NUMBER:
        return None
    _, system, root, keys = (parse_pickle(stream) for _ in range(4))
    if not system["little_endian"]:
        raise ValueError("big-endian checkpoints are not supported")
    dtypes, storages = _find_storage_dtypes(root), {}
    for key in map(str.strip, keys):  # rejects keys that are not strings
        element_count = int.from_bytes(stream.read(8), "little")
        storages[key] = bytearray(stream.read(element_count * dtypes[key].itemsize))
    return _decode_checkpoint(root, storages.__getitem__)


def _find_storage_dtypes(root: Any) -> dict[str, torch.dtype]:
    dtypes, pending, visited_ids = {}, [root], set()
    while pending:
        if id(value := pending.pop()) in visited_ids:
            continue
        visited_ids.add(id(value))
        match value:
            case PickledObject(name="persistent_id", args=["storage", storage_type, str(key), *_]):
                dtypes[key] = _STORAGE_DTYPES[storage_type.short_name]
            case PickledObject():
                pending += [value.args, value.state, value.items, value.elements]
            case dict():
                pending += value.values()
            case list() | tuple():
                pending += value
    return dtypes


def _decode_tensor(value: Any, read_storage: StorageReader) -> Any:
    """Return the tensor that `value` describes, or `value` if it is not a tensor."""
    match value:
        case PickledObject(short_name="_rebuild_parameter", args=[data, *_]):
            return _decode_tensor(data, read_storage)
        case PickledObject(
            short_name="_rebuild_tensor" | "_rebuild_tensor_v2",
            args=[PickledObject(args=["storage", storage_type, str(key), *_]), offset, shape, strides, *_],
        ):
            dtype, content = _STORAGE_DTYPES[storage_type.short_name], read_storage(key)
            storage = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
            return storage.as_strided(shape, strides, offset)
    return value


def _decode_checkpoint(value: Any, read_storage: StorageReader, depth: int = 2) -> Any:
    """Decode the tensors in dicts that are nested up to `depth` levels. Other objects stay inert."""
    is_mapping = isinstance(value, dict) or (isinstance(value, PickledObject) and value.short_name == "OrderedDict")
    if is_mapping and depth:
        return {key: _decode_checkpoint(item, read_storage, depth - 1) for key, item in get_items(value).items()}
    return _decode_tensor(value, read_storage)


def _is_script_module(value: Any) -> bool:
    return isinstance(value, PickledObject) and value.name.startswith("__torch__.") and isinstance(value.state, dict)


def _collect_script_tensors(root: PickledObject, read_storage: StorageReader) -> dict[str, Tensor]:
    tensors, modules = {}, [("", root)]
    for prefix, module in modules:
        if len(modules) > MAX_MODULE_COUNT:
            raise ValueError(f"the archive has more than the limit of {MAX_MODULE_COUNT} modules")
        for name, value in module.state.items():
            if _is_script_module(value):
                modules.append((f"{prefix}{name}.", value))
            elif isinstance(tensor := _decode_tensor(value, read_storage), Tensor):
                tensors[f"{prefix}{name}"] = tensor
    return tensors
