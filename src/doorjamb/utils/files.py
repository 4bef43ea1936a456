"""Path validation, atomic writes and file digests."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from doorjamb.exceptions import InputError

MAX_NAME_BYTES, MAX_PATH_BYTES = 255, 4000
JOB_FILE = "job.json"  # marks a directory that a command wrote


def expand_user_path(text: str | os.PathLike) -> Path:
    """Expand `~` in a path. Raise `InputError` if it is too long or cannot be encoded."""
    path = Path(os.path.expanduser(validate_utf8(os.fspath(text))))  # noqa: PTH111 (it never raises)
    if len(bytes(path)) > MAX_PATH_BYTES or any(len(part.encode()) > MAX_NAME_BYTES for part in path.parts):
        raise InputError(f"{str(path)!r:.60}... is too long for a path.")
    return path


def validate_utf8(text: str) -> str:
    if re.search("[\\0\\ud800-\\udfff]", text):
        raise InputError(f"{text!r:.200} is not UTF-8 text. If it is a file name, rename the file.")
    return text


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write a file such that after a crash `path` has either its old content or the complete new content."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        temporary_path.unlink(missing_ok=True)  # it could be a symlink to another file
        with temporary_path.open("xb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is missing or damaged: {error}.") from error


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
