"""The side file that holds an ONNX model's tensors. A graph can name any path, so only a few names are accepted."""

import filecmp
import mmap
import os
from pathlib import Path
from typing import TYPE_CHECKING

from doorjamb.exceptions import InputError

if TYPE_CHECKING:
    from onnx import TensorProto

_SUFFIXES = (".data", "_data")
_ALIGNMENT_BYTES = 2**16  # the most padding that exporters add to a tensor


def find_external_data_files(path: Path) -> list[Path]:
    """Return the side files that the model at `path` may read, without parsing it.

    These are `<path>.data`, `<path>_data`, and any `*.onnx.data` or `*.onnx_data` beside it whose name it contains.
    """
    own_files = _find_own_files(path)
    if path.suffix.lower() != ".onnx" or not path.is_file():
        return own_files
    other_files = [
        file
        for suffix in _SUFFIXES
        for file in sorted(path.parent.glob(f"*.onnx{suffix}"))
        if file not in own_files and _is_file_beside(file, path)
    ]
    if not other_files or not path.stat().st_size:
        return own_files
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return own_files + [file for file in other_files if content.find(os.fsencode(file.name)) >= 0]


def load_external_data(tensors: list[TensorProto], path: Path) -> None:
    """Move the bytes of those `tensors` that are stored in a side file of the model at `path` into the tensors."""
    tensors = [tensor for tensor in tensors if tensor.data_location == tensor.EXTERNAL]
    if not tensors:
        return
    entries = [{entry.key: entry.value for entry in tensor.external_data} for tensor in tensors]
    locations = sorted({entry.get("location", "") for entry in entries})
    if len(locations) > 1:
        raise InputError(f"it stores tensors in several files, {locations[:3]}; only {path.name}.data is allowed")
    file = _resolve_location(locations[0], path)
    file_size = file.stat().st_size
    offsets = [int(entry.get("offset", 0)) for entry in entries]
    ends = [
        offset + int(entry["length"]) if "length" in entry else file_size
        for offset, entry in zip(offsets, entries, strict=True)
    ]
    is_renamed = locations[0] != file.name or file not in _find_own_files(path)
    if max(ends) > file_size or (is_renamed and max(ends) < file_size - _ALIGNMENT_BYTES):
        raise InputError(f"its tensors end at byte {max(ends)} of {file.name}, which has {file_size} bytes")
    with file.open("rb") as stream:
        for tensor, offset, end in zip(tensors, offsets, ends, strict=True):
            stream.seek(offset)
            tensor.raw_data = stream.read(end - offset)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")


def _resolve_location(location: str, path: Path) -> Path:
    """Return the file for the `location` in the graph, given that the model, or both files, may have been renamed."""
    if Path(location).name != location or not location.endswith(_SUFFIXES):
        raise InputError(f"it asks to read the file {location!r}; only {path.name}.data is allowed")
    named_file, own_files = path.with_name(location), _find_own_files(path)
    if named_file in own_files:
        return named_file
    if own_files:
        # onnxruntime reads `named_file`. If that is a candidate too, either could be the one that is deployed.
        if named_file.exists() and not (
            named_file in find_external_data_files(path) and filecmp.cmp(named_file, own_files[0], shallow=False)
        ):
            raise InputError(f"its tensors could be in {location!r} or in {own_files[0].name}; move one file away")
        return own_files[0]
    if named_file not in find_external_data_files(path):
        raise InputError(f"its tensors are in {location!r}; put that file beside it, named {path.name}.data")
    owner = path.with_name(location[: -len(".data")])
    if owner.is_file() and not filecmp.cmp(owner, path, shallow=False):
        raise InputError(
            f"it asks to read {location!r}, which belongs to {owner.name}; its own tensors must be in {path.name}.data"
        )
    return named_file


def _find_own_files(path: Path) -> list[Path]:
    return [file for suffix in _SUFFIXES if _is_file_beside(file := path.with_name(path.name + suffix), path)]


def _is_file_beside(file: Path, path: Path) -> bool:
    """Accept a symbolic link only if `path` is one into the same directory, as in the Hugging Face cache."""
    if file.is_symlink():
        return file.is_file() and path.is_symlink() and file.resolve().parent == path.resolve().parent
    return file.is_file()
