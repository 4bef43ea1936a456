"""Reading state dicts from safetensors and PyTorch files, without running any code in them."""

import io
import shlex
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from doorjamb.exceptions import InputError
from doorjamb.models.limits import open_archive
from doorjamb.models.torch_pickle import read_legacy_checkpoint, read_zip_checkpoint
from doorjamb.utils.user_code import translate_user_errors

PICKLE_PREFIX = b"\x80"


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Read a state dict, or a checkpoint that contains exactly one."""
    if not path.is_file():
        raise InputError(f"{path}: there is no such file.")
    if path.suffix.lower() == ".safetensors":
        with translate_user_errors(f"{path} is damaged"):
            return safetensors.torch.load_file(path)
    content = path.read_bytes()
    if _has_archive_entry(content, "archive_format", path):
        raise _build_unsafe_format_error(path, "torch.export.load(sys.argv[1]).module()")
    checkpoint = parse_checkpoint(content, path)
    if checkpoint is None:
        raise _build_unsafe_format_error(path, "pickle.load(open(sys.argv[1], 'rb'))")
    if not isinstance(checkpoint, dict):
        raise _build_unsafe_format_error(path, "torch.load(sys.argv[1], weights_only=False)")
    state_dicts = [candidate for candidate in (checkpoint, *checkpoint.values()) if is_state_dict(candidate)]
    if len(state_dicts) != 1:
        raise InputError(f"{path} contains {len(state_dicts)} state dicts; save only the model's, with torch.save.")
    return state_dicts[0]


def is_state_dict(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(map(torch.is_tensor, value.values()))


def parse_checkpoint(content: bytes, path: Path) -> Any:
    """Return the tensors and containers in a `torch.save` file, or None for a plain pickle. Errors name `path`."""
    try:
        if content.startswith(PICKLE_PREFIX):
            return read_legacy_checkpoint(content)
        if not zipfile.is_zipfile(io.BytesIO(content)):
            raise ValueError("neither a zip archive nor a pickle")
        with open_archive(io.BytesIO(content), path) as archive:
            # PyTorch's own reader supports more tensor types, but rejects a checkpoint with any unknown object.
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
            return read_zip_checkpoint(archive)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path} is damaged, or is not a supported model format.") from error


def _has_archive_entry(content: bytes, name: str, path: Path) -> bool:
    if not content.startswith(b"PK"):
        return False
    with open_archive(io.BytesIO(content), path) as archive:
        return any(entry.partition("/")[2] == name for entry in archive.namelist())


def _build_unsafe_format_error(path: Path, load_expression: str) -> InputError:
    script = (
        f"import pickle, sys, torch; m = {load_expression}; "
        "torch.save(m if isinstance(m, dict) else m.state_dict(), sys.argv[2])"
    )
    return InputError(
        f"{path} is in a format that can run code when opened, so it is refused. If you trust it, convert it:\n"
        f'  python -c "{script}" {shlex.quote(str(path))} weights.pt\n'
        "Then give the model as: file.py:function --weights weights.pt"
    )


def build_missing_architecture_error(path: Path) -> InputError:
    return InputError(
        f"{path} contains tensors, but no architecture that can be read without running code. Write a function that "
        f"returns the torch.nn.Module, and give the model as:\n  file.py:function --weights {path}"
    )
